"""Runs the harness, the floor and the peers side by side, and prints Markdown tables."""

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
Figures = dict[str, float]


class Bench:
    def __init__(self, peers: str | None, patience: float, url: str, folder: str) -> None:
        self.contenders = (*OURS, *(PEERS if peers else ()))
        self._peers, self._patience, self._url, self._folder = peers, patience, url, folder

    def row(self, client: str, steps: int, streamed: bool) -> list[tuple[Figures | str, Figures | str]]:
        """For each contender: its recording's figures and its replay's, or why there are none."""
        tasks = [Task(name, client, steps, streamed, self._url, self._folder) for name in self.contenders]
        row: list[tuple[Figures | str, Figures | str]] = []
        for task in tasks:
            # With the body matched, vcrpy replays the cassette that its default matchers have just recorded.
            recording = (
                row[-1][0] if "body" in task.contender else self._measure(task._replace(recording=True))
            )
            row.append((recording, recording if isinstance(recording, str) else self._measure(task)))
        for task in tasks:
            task.cassette.unlink(missing_ok=True)
        return row

    def _measure(self, task: Task) -> Figures | str:
        is_peer = task.contender in PEERS
        is_slow = task.steps > 10 and (task.client == "sdk" or "body" in task.contender)
        rounds = (
            (1 if is_peer or task.recording else 3) if task.steps > 100 else 3 if is_slow and is_peer else 9
        )
        script = Path(__file__).with_name("contender.py")
        command = [
            str(self._peers if is_peer else sys.executable),
            str(script),
            json.dumps(task),
            str(rounds),
        ]
        try:
            done = subprocess.run(command, cwd=self._folder, capture_output=True, timeout=self._patience)
        except subprocess.TimeoutExpired:
            return f"over {self._patience:.0f} s"
        if done.returncode and not is_peer:
            sys.exit(done.stderr.decode())
        if done.returncode:
            print(f"  {task.contender}: {done.stderr.decode().strip()[-200:]}", file=sys.stderr)
        return "failed" if done.returncode else dict(json.loads(done.stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 50, 500])
    parser.add_argument("--clients", nargs="+", choices=["bare", "sdk"], default=["bare", "sdk"])
    parser.add_argument("--patience", type=float, default=120, help="seconds for one measurement")
    given = parser.parse_args()
    tables: dict[str, list[list[str]]] = {}
    with workload.serving() as url, tempfile.TemporaryDirectory() as folder:
        bench = Bench(given.peers, given.patience, url, folder)
        for client, steps, streamed in product(given.clients, given.steps, (False, True)):
            if client == "sdk" and steps > 100:
                continue  # The SDK's own work grows with the square of the steps, and would hide the rest.
            label = f"{steps} steps, {client} client, {'streamed' if streamed else 'plain'}"
            print(label, file=sys.stderr)
            for title, cells in _cells(bench.row(client, steps, streamed)).items():
                tables.setdefault(title, []).append([label, *cells])
    for title, rows in tables.items():
        print(tabulate(rows, [title, *bench.contenders], "github", disable_numparse=True), end="\n\n")


def _cells(row: list[tuple[Figures | str, Figures | str]]) -> dict[str, list[str]]:
    forms = {
        "Replay, times the floor": (1, lambda one: f"{one['ratio']:.2f}"),
        "Recording, extra ms a step": (0, lambda one: f"{one['extra'] * 1e3:.1f}"),
        "Cassette, MB": (0, lambda one: f"{one['bytes'] / 1e6:.2f}"),
        "Peak memory of a replay, MB": (1, lambda one: f"{one['peak'] / 1e6:.0f}"),
    }
    return {
        title: [one if isinstance(one := pair[side], str) else form(one) for pair in row]
        for title, (side, form) in forms.items()
    }


if __name__ == "__main__":
    main()
