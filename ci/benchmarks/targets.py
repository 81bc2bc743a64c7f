"""Measure everything that has a target, and end with one Markdown table of the results.

Each part first prints its own details. A dash means that a peer did not finish, or has no such feature.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir

import compare
import long_runs
import startup
import view
import waits
import workload

Row = tuple[str, str, str, str, str]
_HEADINGS: Row = ("Work", "Compared with", "Peers", "Harness", "Target")
_TIMES = "\N{MULTIPLICATION SIGN}"
_REPLAY_TARGETS = {10: "Ahead of every peer", 50: f"≤ 2{_TIMES}", 500: f"≤ 1.25{_TIMES}"}


def _times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 100 else 1 if ratio >= 3 else 2}f}{_TIMES}"


def _listed(figures: dict[str, str]) -> str:
    return "; ".join(f"{name} {figure}" for name, figure in figures.items()) or "-"


def replay_rows(peers: str | None) -> Iterator[Row]:
    results = compare.measure(peers, [("bare", steps, False) for steps in _REPLAY_TARGETS])
    for steps, target in _REPLAY_TARGETS.items():
        finished = {name: row for name, row in results["bare", steps, False].items() if isinstance(row, dict)}
        ours = finished["harness"]
        others = {name: row for name, row in finished.items() if name in compare.PEERS}
        ratios = _listed({name: _times(row["ratio"]) for name, row in others.items()})
        yield f"Replay of {steps} steps, in process", "The floor", ratios, _times(ours["ratio"]), target
    sizes = _listed({name: f"{row['bytes'] / 1e6:.0f} MB" for name, row in others.items()})
    yield f"Cassette at {steps} steps", "-", sizes, f"{ours['bytes'] / 1e6:.1f} MB", "≤ 2.3 MB"
    share = f"{ours['journal'] / ours['bytes']:.0%}"
    yield f"A passing replay's journal, at {steps} steps", "Its cassette", "-", share, "Copies no bodies"


def memory_rows(peers: str | None) -> Iterator[Row]:
    results = long_runs.measure(peers)
    gained = {key: row[long_runs.REPLAY] for key, row in results.items() if long_runs.REPLAY in row}
    others = {
        name: f"{size:.0f} MB at {steps}" for (name, steps), size in gained.items() if name != "harness"
    }
    short, long = gained["harness", 500], gained["harness", 5000]
    ours = f"{_times(long / short)} ({long:.0f} and {short:.0f} MB)"
    yield "Memory gained in a replay of 5,000 steps", "500 steps", _listed(others), ours, "Linear"


def command_rows(peers: str | None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), workload.serving(startup.Handler) as url:
        times = startup.measure(url, peers or sys.executable, rounds=5)
    ratios = {name: _times(seconds / times[startup.ALONE]) for name, seconds in times.items()}
    print("| Command | CPU, ms | Ratio |\n|---|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1000:.0f} | {ratios[name]} |")
    others = {peer: ratio for peer in long_runs.PEERS for name, ratio in ratios.items() if peer in name}
    work = "`harness replay` of a 7-call agent, with start-up"
    yield work, "The agent alone", _listed(others), ratios["`harness replay`"], f"≤ 3{_TIMES}"
    yield "A scenario of `harness sweep`", "The agent alone", "-", ratios[startup.SWEEP], f"≤ 1.3{_TIMES}"


def wait_rows(peers: str | None) -> Iterator[Row]:
    ratios, target = waits.measure(peers), f"≤ 1.5{_TIMES}"
    yield "A scenario in process, wall time", "Its clean replay", "-", _times(ratios["scenario"]), target
    measured = [peer for peer in long_runs.PEERS if f"{peer} miss" in ratios]
    others = _listed({peer: f"{ratios[f'{peer} sleeps']:.0%}" for peer in measured})
    yield (
        "Replay of an agent that sleeps 6 s",
        "Its sleeps",
        others,
        f"{ratios['sleeps']:.1%}",
        "Waits for none",
    )
    others = _listed({peer: _times(ratios[f"{peer} miss"]) for peer in measured})
    yield "First miss of an agent that retries", "A clean replay", others, _times(ratios["miss"]), target


def view_rows(_: str | None) -> Iterator[Row]:
    [ratio] = view.measure().values()
    yield f"`harness view` of {view.STEPS:,} steps", "`harness verify`", "-", _times(ratio), f"≤ 2{_TIMES}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    peers = parser.parse_args().peers
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    rows: list[Row] = [_HEADINGS, ("---",) * 5]
    for part in (replay_rows, memory_rows, command_rows, wait_rows, view_rows):
        rows += part(peers and os.path.abspath(peers))
        print(flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
