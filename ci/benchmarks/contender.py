"""Measures one contender on one workload, in a process of its own, and prints the figures as JSON."""

import gc
import json
import sys
import time
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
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
        suffix = "jsonl" if self.family == "harness" else "yaml"
        return Path(self.folder, f"{self.family}-{self.client}-{self.steps}-{self.streamed}.{suffix}")

    @property
    def family(self) -> str:
        return self.contender.split()[0].rstrip(",")

    def agent(self, transport: object = None) -> workload.Agent:
        return workload.Agent(self.client, self.url, self.steps, self.streamed, transport)


def recorder(task: Task) -> AbstractContextManager[object]:
    """One of the peers, at work on the task's cassette."""
    mode = "all" if task.recording else "none"
    if task.family == "cassetter":
        from cassetter import use_cassette

        return use_cassette(task.cassette, record_mode=mode, match_on=["method", "uri", "json_body"])
    import vcr

    matched = {"match_on": ["method", "uri", "body"]} if "body" in task.contender else {}
    return vcr.use_cassette(str(task.cassette), record_mode=mode, **matched)


def perform(task: Task, agent: workload.Agent) -> float:
    """Returns the CPU time that the agent's loop took in another process."""
    if task.family != "harness":
        with recorder(task):
            agent()
        return 0
    from harness import Replay

    with Replay(task.cassette, record="all" if task.recording else "none") as replay:
        if "proxy" not in task.contender:
            replay.run(agent)
            return 0
        words = [workload.__file__, task.client, task.url, str(task.steps), str(task.streamed)]
        return float(replay.run([sys.executable, *words]).output)


def one_round(task: Task) -> tuple[float, float]:
    """The CPU time without the contender, and with it. A recording is set against the live calls alone."""
    if task.recording:
        task.cassette.unlink(missing_ok=True)
    bare = task.agent(None if task.recording else workload.in_memory(task.steps, task.streamed))
    agent = task.agent()
    gc.collect()  # No round pays for the garbage of the last.
    began = time.process_time()
    bare()
    middle = time.process_time()
    elsewhere = perform(task, agent)
    return middle - began, time.process_time() - middle + elsewhere


def peak_memory() -> int:
    """getrusage would count the parent's memory too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure(task: Task, rounds: int) -> dict[str, float]:
    """Medians, after a small round that pays for the imports."""
    one_round(task._replace(steps=2))
    pairs = [one_round(task) for _ in range(rounds)]
    return {
        "ratio": median(taken / bare for bare, taken in pairs),
        "extra": median(taken - bare for bare, taken in pairs) / task.steps,
        "bytes": task.cassette.stat().st_size,
        "peak": peak_memory(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(Task(*json.loads(sys.argv[1])), int(sys.argv[2]))))
