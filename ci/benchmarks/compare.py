"""Benchmark the harness against vcrpy and cassetter (the peers), and print Markdown tables.

Replay times are relative to the floor: the same client on an in-memory transport, with no recorder.
"""

import argparse
import json
import subprocess
import sys
import tempfile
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


class Benchmark:
    """Measures each contender in a separate process."""

    def __init__(self, peers: str | None, timeout: float, url: str, folder: str) -> None:
        self.contenders = (*OURS, *(PEERS if peers else ()))
        self._peers, self._timeout, self._url, self._folder = peers, timeout, url, folder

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
            done = subprocess.run(command, cwd=self._folder, capture_output=True, timeout=self._timeout)
        except subprocess.TimeoutExpired:
            return f"over {self._timeout:.0f} s"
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
        return 1 if is_peer or task.recording else 3
    if is_peer and task.steps > 10 and (task.client == "sdk" or "body" in task.contender):
        return 3
    return 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 50, 500])
    parser.add_argument("--clients", nargs="+", choices=["bare", "sdk"], default=["bare", "sdk"])
    parser.add_argument(
        "--timeout", type=float, default=120, help="time limit for one measurement, in seconds"
    )
    args = parser.parse_args()
    tables: dict[str, list[list[str]]] = {}
    with workload.serving() as url, tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(args.peers, args.timeout, url, folder)
        for client, steps, streamed in product(args.clients, args.steps, (False, True)):
            if client == "sdk" and steps > 100:
                continue  # The SDK's own work grows with the square of the steps, and would hide the rest.
            label = f"{steps} steps, {client} client, {'streamed' if streamed else 'plain'}"
            print(label, file=sys.stderr)
            for title, cells in _cells(benchmark.row(client, steps, streamed)).items():
                tables.setdefault(title, []).append([label, *cells])
    for title, rows in tables.items():
        print(tabulate(rows, [title, *benchmark.contenders], "github", disable_numparse=True), end="\n\n")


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
