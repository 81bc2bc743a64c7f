"""Benchmark the harness against vcrpy and cassetter (the peers), and print Markdown tables.

Replay times are relative to the floor: the same client on an in-memory transport, with no recorder.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import workload
from contender import Task
from tabulate import tabulate

OURS = ("harness", "harness, proxy")
PEERS = ("vcrpy", "vcrpy, body matched", "cassetter")
Measurement = dict[str, float]
# A measurement, or a short text that says why there is none.
Result = Measurement | str
# The client, the number of steps, and whether the replies are streamed.
Workload = tuple[str, int, bool]


class Benchmark:
    """Measures each contender in a separate process."""

    def __init__(self, peers: str | None, url: str, folder: str) -> None:
        self.contenders = (*OURS, *(PEERS if peers else ()))
        self._peers, self._url, self._folder = peers, url, folder

    def row(self, client: str, steps: int, streamed: bool) -> list[tuple[Result, Result]]:
        """Return the results of a recording and of a replay, for each contender."""
        tasks = [Task(name, client, steps, streamed, self._url, self._folder) for name in self.contenders]
        row: list[tuple[Result, Result]] = []
        for task in tasks:
            if "body" in task.contender:
                # vcrpy with body matching replays the cassette that plain vcrpy has just recorded.
                recording = row[-1][0]
            else:
                recording = self._measure(task._replace(recording=True))
            if isinstance(recording, str):
                row.append((recording, recording))
            else:
                row.append((recording, self._measure(task)))
        for task in tasks:
            task.cassette.unlink(missing_ok=True)
        return row

    def _measure(self, task: Task) -> Result:
        is_peer = task.contender in PEERS
        script = Path(__file__).with_name("contender.py")
        command = [
            str(self._peers if is_peer else sys.executable),
            str(script),
            json.dumps(task),
            str(_rounds(task)),
        ]
        try:
            done = subprocess.run(command, cwd=self._folder, capture_output=True, timeout=_time_limit(task))
        except subprocess.TimeoutExpired as error:
            return f"over {error.timeout:.0f} s"
        if done.returncode and not is_peer:
            sys.exit(done.stderr.decode())
        if done.returncode:
            print(f"  {task.contender}: {done.stderr.decode().strip()[-200:]}", file=sys.stderr)
            return "failed"
        return dict(json.loads(done.stdout))


def _rounds(task: Task) -> int:
    """Return how many times to repeat a measurement. Slow ones are repeated less often."""
    is_peer = task.contender in PEERS
    if task.steps > 100:
        return 3 if task.contender == "harness" and not task.recording else 1
    if task.steps > 10 and "body" in task.contender:
        return 1
    if task.recording or "proxy" in task.contender or (is_peer and task.steps > 10):
        return 3
    return 9


def _time_limit(task: Task) -> float | None:
    """Return how long to wait. A peer that matches bodies needs many minutes for a long run."""
    if task.contender not in PEERS:
        return None
    return 15 if task.steps > 100 and task.contender != "vcrpy" else 120


def measure(peers: str | None, workloads: Iterable[Workload]) -> dict[Workload, dict[str, Result]]:
    """Print the tables, and return each contender's replay of each workload."""
    tables: dict[str, list[list[str]]] = {}
    replays = {}
    with workload.serving() as url, tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(peers, url, folder)
        for client, steps, streamed in workloads:
            if client == "sdk" and steps > 100:
                continue  # The SDK's own work grows with the square of the steps, and would hide the rest.
            label = f"{steps} steps, {client} client, {'streamed' if streamed else 'plain'}"
            print(label, file=sys.stderr)
            row = benchmark.row(client, steps, streamed)
            results = (replay for _, replay in row)
            replays[client, steps, streamed] = dict(zip(benchmark.contenders, results, strict=True))
            for title, cells in _cells(row).items():
                tables.setdefault(title, []).append([label, *cells])
    for title, rows in tables.items():
        print(tabulate(rows, [title, *benchmark.contenders], "github", disable_numparse=True), end="\n\n")
    return replays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 50, 500])
    parser.add_argument("--clients", nargs="+", choices=["bare", "sdk"], default=["bare", "sdk"])
    args = parser.parse_args()
    measure(args.peers, product(args.clients, args.steps, (False, True)))


def _cells(row: list[tuple[Result, Result]]) -> dict[str, list[str]]:
    """Return this row's cells for each table, by the table's title."""
    formats = {
        "Replay, times the floor": (1, lambda result: f"{result['ratio']:.2f}"),
        "Recording, extra ms a step": (0, lambda result: f"{result['extra'] * 1e3:.1f}"),
        "Cassette, MB": (0, lambda result: f"{result['bytes'] / 1e6:.2f}"),
        "Peak memory of a replay, MB": (1, lambda result: f"{result['peak'] / 1e6:.0f}"),
    }
    return {
        title: [pair[side] if isinstance(pair[side], str) else format_cell(pair[side]) for pair in row]
        for title, (side, format_cell) in formats.items()
    }


if __name__ == "__main__":
    main()
