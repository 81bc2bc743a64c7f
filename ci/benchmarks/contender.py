"""Measures one contender on one workload, in a process of its own, and prints the figures as JSON."""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import workload


class Task(NamedTuple):
    contender: str
    client: str
    steps: int
    streamed: bool
    url: str
    folder: str
    recording: bool = False

    @property
    def cassette(self) -> Path:
        family = self.contender.split()[0].rstrip(",")
        suffix = "jsonl" if family == "harness" else "yaml"
        return Path(self.folder, f"{family}-{self.client}-{self.steps}-{self.streamed}.{suffix}")


def prepared(task: Task) -> Callable[[], float]:
    """The work to measure, which returns the time that it spent in another process."""
    transport = workload.in_memory(task.steps, task.streamed) if task.contender == "floor" else None
    agent = workload.Agent(task.client, task.url, task.steps, task.streamed, transport)

    def floor() -> float:
        return agent() and 0

    def harness() -> float:
        from harness import Replay

        command = [
            sys.executable,
            workload.__file__,
            task.client,
            task.url,
            str(task.steps),
            str(task.streamed),
        ]
        with Replay(task.cassette, record="all" if task.recording else "none") as replay:
            return float(replay.run(command).output) if "proxy" in task.contender else replay.run(agent) and 0

    def vcrpy() -> float:
        import vcr

        matched = {"match_on": ["method", "uri", "body"]} if "body" in task.contender else {}
        with vcr.use_cassette(str(task.cassette), record_mode="all" if task.recording else "none", **matched):
            return floor()

    def cassetter() -> float:
        from cassetter import use_cassette

        mode = "all" if task.recording else "none"
        with use_cassette(task.cassette, record_mode=mode, match_on=["method", "uri", "json_body"]):
            return floor()

    return {one.__name__: one for one in (floor, harness, vcrpy, cassetter)}[
        task.contender.split()[0].rstrip(",")
    ]


def measure(task: Task, rounds: int) -> dict[str, float]:
    """The least of some rounds, after a small one that pays for the imports."""
    prepared(task._replace(steps=2))()
    times = []
    for _ in range(rounds):
        if task.recording:
            task.cassette.unlink(missing_ok=True)
        work = prepared(task)
        began = time.process_time()
        times.append(work() + time.process_time() - began)
    size = task.cassette.stat().st_size if task.contender != "floor" else 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": min(times), "bytes": size, "peak": peak}


if __name__ == "__main__":
    print(json.dumps(measure(Task(*json.loads(sys.argv[1])), int(sys.argv[2]))))
