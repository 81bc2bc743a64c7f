"""Measure the memory and the files of a long chat, at one length and at ten times it.

The agent resends its whole history, with short tool results. Each measurement has a process of its own, and
counts the rise in peak memory after a warm-up. The exit code is 1 if the harness's figures grow much faster
than the steps. It needs Linux.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import workload
from contender import Task, memory, run_agent

PEERS = ("vcrpy", "cassetter")
REPLAY, CASSETTE, JOURNAL = "Memory gained in a replay", "Cassette", "Journal"
_MAX_RATIO = 15  # Linear is 10 and quadratic is 100.
_NOISE_MB = 2
_PEER_SECONDS = 20
_MAX_PEER_STEPS = 1000  # A peer stores every request whole, which at 5,000 steps is over 5 GB.

Figures = dict[str, float]


def _journal() -> Path:
    return max(Path(".harness/runs").glob("*.jsonl"))


def _measure(job: str, task: Task) -> Figures:
    """Do one job in this process, and return its figures in MB."""
    short = task._replace(steps=2, recording=job == "record")
    run_agent(short, short.agent())
    if job == "record":
        run_agent(task._replace(recording=True), task.agent())
        return {CASSETTE: task.cassette.stat().st_size / 1e6}
    agent, before = task.agent(), memory("VmRSS")
    run_agent(task, agent)
    figures = {REPLAY: (memory("VmHWM") - before) / 1e6}
    if task.family == "harness":
        figures[JOURNAL] = _journal().stat().st_size / 1e6
    return figures


def _measure_loading(job: str, task: Task) -> Figures:
    from harness.store import cassettes, journals

    if job == "cassette":
        load, small, large = cassettes.load, task._replace(steps=2).cassette, task.cassette
    else:
        load, (small, large) = journals.load, sorted(_journal().parent.glob("*.jsonl"))[-2:]
    load(small)
    before = memory("VmRSS")
    load(large)
    return {f"Memory gained in loading the {job}": (memory("VmHWM") - before) / 1e6}


def _in_children(task: Task, python: str) -> Figures:
    """Return a contender's figures. A peer that fails or takes too long has only those up to there."""
    is_peer, figures = task.family in PEERS, {}
    for job in ("record", "replay") if is_peer else ("record", "replay", "cassette", "journal"):
        command = [python, __file__, "--child", job, json.dumps(task)]
        try:
            done = subprocess.run(
                command, cwd=task.folder, capture_output=True, timeout=_PEER_SECONDS if is_peer else None
            )
        except subprocess.TimeoutExpired:
            break
        if done.returncode and not is_peer:
            sys.exit(done.stderr.decode())
        if done.returncode:
            print(f"{task.contender}: {done.stderr.decode().strip()[-200:]}", file=sys.stderr)
            break
        figures |= json.loads(done.stdout)
    return figures


def measure(peers: str | None, steps: int = 500) -> dict[tuple[str, int], Figures]:
    """Print a Markdown table, and return the figures of each contender and length."""
    contenders = {"harness": sys.executable, **(dict.fromkeys(PEERS, peers) if peers else {})}
    lengths, results = (steps, 10 * steps), {}
    with workload.serving() as url:
        for name, python in contenders.items():
            for length in lengths:
                with tempfile.TemporaryDirectory() as folder:
                    task = Task(name, "appending", length, False, url, folder)
                    is_too_long = name in PEERS and length > _MAX_PEER_STEPS
                    results[name, length] = {} if is_too_long else _in_children(task, python)
    print(f"| MB at {lengths[0]:,} and {lengths[1]:,} steps | {' | '.join(contenders)} |")
    print("|---" * (len(contenders) + 1) + "|")
    for row in results["harness", steps]:
        pairs = ([results[name, length].get(row) for length in lengths] for name in contenders)
        cells = (" and ".join("-" if size is None else f"{size:.1f}" for size in pair) for pair in pairs)
        print(f"| {row} | {' | '.join(cells)} |", flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", metavar="PYTHON", help="an interpreter that has vcrpy and cassetter")
    parser.add_argument("--steps", type=int, default=500, help="the shorter length")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        job, task = arguments.child[0], Task(*json.loads(arguments.child[1]))
        print(json.dumps((_measure if job in ("record", "replay") else _measure_loading)(job, task)))
        return 0
    results = measure(arguments.peers, arguments.steps)
    short, long = results["harness", arguments.steps], results["harness", 10 * arguments.steps]
    too_steep = [
        row for row in short if long[row] > _MAX_RATIO * max(short[row], _NOISE_MB * ("Memory" in row))
    ]
    if too_steep:
        print(f"More than {_MAX_RATIO} times for 10 times the steps: {', '.join(too_steep)}")
    return 1 if too_steep else 0


if __name__ == "__main__":
    sys.exit(main())
