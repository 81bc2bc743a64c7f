"""Measure the delay that the harness adds to a stream, and the cost of sweep and crash scenarios.

Each result is compared with the same work without the overhead, in the same run. These are wall-clock
times, because they are about waiting.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from statistics import mean, median
from xml.etree import ElementTree

import httpx2
import workload
from tabulate import tabulate

ROOT = Path(__file__).parents[2]
STREAMS = 30
_SWEEPS = f"""
import pytest
from evals import test_durable_refund as durable, test_refund as plain

def marked(module):
    return pytest.mark.replay({str(ROOT / "cassettes/refund.jsonl")!r}, **module.pytestmark.kwargs)

@marked(plain)
@pytest.mark.parametrize("number", range(50))
def test_clean(replay, number):
    plain.test_survives_every_fault(replay)

@marked(plain)
@pytest.mark.sweep
def test_scenario(replay):
    plain.test_survives_every_fault(replay)

@marked(durable)
@pytest.mark.sweep(crash=True, faults=["crash"])
def test_crash(replay):
    durable.settle(replay)
"""


class _StreamHandler(BaseHTTPRequestHandler):
    """Sends an event that holds the current time, and ends the stream a little later."""

    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        self.wfile.write(b"data: %f\n\n" % time.monotonic())
        time.sleep(0.05)
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, format: str, *args: object) -> None:
        pass


def first_event_delay(url: str) -> float:
    """Return the median time that the first event of a stream takes to reach the agent."""
    delays = []
    with httpx2.Client() as client:
        for _ in range(STREAMS):
            with client.stream("GET", url) as response:
                lines = response.iter_lines()
                sent = float(next(lines).removeprefix("data: "))
                delays.append(time.monotonic() - sent)
                list(lines)
    return median(delays)


def stream_overheads(folder: Path) -> list[tuple[str, str]]:
    """Return table rows for the delay that recording adds to the first event of a stream."""
    from harness import Replay

    with workload.serving(_StreamHandler) as url:
        bare = first_event_delay(url)
        agents = {"in process": lambda: first_event_delay(url), "proxy": [sys.executable, __file__, url]}
        rows = []
        for name, agent in agents.items():
            with Replay(folder / f"{name}.jsonl", record="all") as replay:
                late = float(replay.run(agent).output) - bare
            rows.append((f"First stream event while recording, {name}", f"{late * 1e3:.1f} ms late"))
    return rows


def scenario_overheads(folder: Path) -> list[tuple[str, str]]:
    """Return table rows for the time that a sweep scenario and a crash scenario take."""
    (folder / "test_sweeps.py").write_text(_SWEEPS)
    _run(folder, "-m", "pytest", "test_sweeps.py", "--junitxml=times.xml")
    times: dict[str, list[float]] = {}
    for case in ElementTree.parse(folder / "times.xml").iter("testcase"):
        times.setdefault(case.attrib["name"].partition("[")[0], []).append(float(case.attrib["time"]))
    # Skip the first tests of each kind, which include the imports or the start of the fork server.
    clean, scenario = (mean(times[name][1:]) for name in ("test_clean", "test_scenario"))
    crash = mean(times["test_crash"][2:])
    interpreter = median(_timed(lambda: _run(folder, "-c", "import evals.refund.durable")) for _ in range(7))
    return [
        (
            f"A sweep scenario (mean of {len(times['test_scenario'])})",
            f"{scenario / clean:.2f} of a clean replay",
        ),
        (
            f"A crash scenario (mean of {len(times['test_crash']) - 2})",
            f"{crash / interpreter:.2f} of a new interpreter",
        ),
    ]


def _run(folder: Path, *arguments: str) -> None:
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    rows = []
    for part in (stream_overheads, scenario_overheads):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            rows += part(Path(folder))
    print(tabulate(rows, ["Overhead", "Measured"], "github"))


if __name__ == "__main__":
    if sys.argv[1:]:  # The script is running as the agent, behind the proxy.
        print(first_event_delay(sys.argv[1]))
    else:
        main()
