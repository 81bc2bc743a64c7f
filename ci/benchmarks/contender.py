"""Measure one contender on one workload, and print the results as JSON.

compare.py starts a new process of this script for each measurement.
"""

import gc
import json
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import workload


class Task(NamedTuple):
    """One measurement: which contender records or replays which workload."""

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
        """The name of the library, without the variant."""
        return self.contender.split()[0].rstrip(",")

    def agent(self, transport: object = None) -> Callable[[], int]:
        if self.client == "appending":
            return workload.AppendingAgent(self.url, self.steps)
        return workload.Agent(self.client, self.url, self.steps, self.streamed, transport)


def peer_cassette(task: Task) -> AbstractContextManager[object]:
    """Return the context in which vcrpy or cassetter records or replays the task's cassette."""
    mode = "all" if task.recording else "none"
    if task.family == "cassetter":
        from cassetter import use_cassette

        return use_cassette(task.cassette, record_mode=mode, match_on=["method", "uri", "json_body"])
    import vcr

    options = {"match_on": ["method", "uri", "body"]} if "body" in task.contender else {}
    return vcr.use_cassette(str(task.cassette), record_mode=mode, **options)


def run_agent(task: Task, agent: Callable[[], int]) -> float:
    """Run the agent under the contender. Return the CPU time that it used in a child process, if any."""
    if task.family != "harness":
        with peer_cassette(task):
            agent()
        return 0
    from harness import Replay

    with Replay(task.cassette, record="all" if task.recording else "none", live=[workload.TOOL]) as replay:
        if "proxy" not in task.contender:
            replay.run(agent)
            return 0
        arguments = [workload.__file__, task.client, task.url, str(task.steps), str(task.streamed)]
        waive = {"clean": "the agent prints its own CPU time"}
        return float(replay.run([sys.executable, *arguments], waive=waive).output)


def measure_round(task: Task) -> tuple[float, float]:
    """Return the CPU time without and with the contender. The baseline of a recording makes live calls."""
    if task.recording:
        task.cassette.unlink(missing_ok=True)
    bare = task.agent(None if task.recording else workload.in_memory(task.steps, task.streamed))
    agent = task.agent()
    gc.collect()  # Keep the previous round's garbage out of this round's time.
    start = time.process_time()
    bare()
    middle = time.process_time()
    child_time = run_agent(task, agent)
    return middle - start, time.process_time() - middle + child_time


def memory(field: str) -> int:
    """Return this process's VmRSS or VmHWM in bytes. getrusage would count the parent's memory too."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def measure(task: Task, rounds: int) -> dict[str, float]:
    """Return the medians of several rounds, after a small warm-up round that does the imports."""
    measure_round(task._replace(steps=2))
    pairs = [measure_round(task) for _ in range(rounds)]
    journals = Path(".harness/runs").glob("*.jsonl")
    return {
        "ratio": median(taken / bare for bare, taken in pairs),
        "extra": median(taken - bare for bare, taken in pairs) / task.steps,
        "bytes": task.cassette.stat().st_size,
        "peak": memory("VmHWM"),
        "journal": max(journals).stat().st_size if task.family == "harness" else 0,
    }


if __name__ == "__main__":
    print(json.dumps(measure(Task(*json.loads(sys.argv[1])), int(sys.argv[2]))))
