"""Shows that time and memory grow in line with the work: each job runs at one size and at ten times it.

Each measurement has a process of its own. It counts CPU time, and how far the peak of resident memory
rose, once the imports are done. Exits with 1 if either grows much faster than the work. It needs Linux.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.provider import last_user_text, say
from tests.support.server import Seen, Server

# Each job's smaller size. One may replay what the one above it recorded.
_SIZES = {"record": 5000, "replay": 5000, "replay faulted": 5000, "suite": 100, "collect": 1000}
_UNITS = {"suite": "cassettes", "collect": "scenarios"}
_FACTOR = 10
_MOST = 15  # Linear is 10 and quadratic is 100. The rest is for noise, caches and the collector.
_NOISE = {"seconds": 0.2, "megabytes": 2}
PRICES = "[tool.harness.prices]\nscripted = { input = 1, output = 5 }\n"
_SUITE = """
import pytest
from scaling import agent, look_up, store

pytestmark = pytest.mark.replay(reads=[look_up], effects=[store])

@pytest.mark.parametrize("number", range({size}))
def test_one(replay, number):
    replay.run(lambda: agent(10)).expect.completed().spend_under(1)
"""
_SWEEP = """
import pytest
from scaling import look_up, store

@pytest.mark.replay("swept", reads=[look_up], effects=[store])
@pytest.mark.sweep(budget={size})
def test_one(replay):
    pass
"""


def look_up(number: int) -> dict[str, object]:
    return {"order": number, "damaged": True}


def store(number: int) -> str:
    return f"Stored {number}"


def agent(exchanges: int) -> int:
    """Of every five: a new question, a repeated one, a URL of its own, a read and an effect."""
    import httpx2

    with httpx2.Client(base_url=os.environ["MODEL_URL"], verify=False, trust_env=False) as client:
        for number in range(exchanges // 5):
            for question in (f"Say {number}", "Anything new?"):
                body = {"model": "scripted", "messages": [{"role": "user", "content": question}]}
                reply = client.post("/v1/chat/completions", json=body)
                assert reply.json()["choices"][0]["message"]["content"] == question
            client.get(f"/orders/{number}/items").raise_for_status()
            try:
                look_up(number)
            except TimeoutError:
                look_up(number)
            store(number)
    return exchanges


def _run(cassette: str, size: int, **options: Any) -> None:
    from harness import Replay

    with Replay(cassette, reads=[look_up], effects=[store]) as replay:
        expect = replay.run(lambda: agent(size), **options).expect
        expect.completed().spend_under(100).called(store, times=size // 5).called(look_up, before=store)
        expect.no_duplicate_effects().no_unexpected_effects().valid_history().retries_bounded(3)
        expect.exactly_once(store).no_false_success()
        expect.recovers() if "faults" in options else expect.clean()


def _pytest(source: str, *flags: str) -> str:
    import pytest

    Path(name := f"test_{len(list(Path().glob('test_*')))}.py").write_text(source)
    with contextlib.redirect_stdout(io.StringIO()) as said:
        code = pytest.main(["-q", "-p", "harness", name, *flags])
    assert code == 0, said.getvalue()[-2000:]
    return said.getvalue()


def _suite(size: int) -> Callable[[], object]:
    from harness.pytest_plugin.cassette_names import default_name

    _run("one", 10, record="all")
    for number in range(size):
        os.link("cassettes/one.jsonl", f"cassettes/{default_name(f'test_1.py::test_one[{number}]')}.jsonl")
    _pytest(_SUITE.format(size=1).replace("reads=", '"one", reads='))
    return lambda: _pytest(_SUITE.format(size=size), "--harness-json=r.json", "--harness-summary=r.md")


def _collect(size: int) -> Callable[[], object]:
    def collect(size: int) -> None:
        assert f"{size + 1} tests collected" in _pytest(_SWEEP.format(size=size), "--collect-only")

    _run("swept", 5, record="all")
    collect(5)
    _run("swept", max(5, size // 40 * 5), record="all")  # A little more than the budget needs.
    return lambda: collect(size)


def prepared(job: str, size: int) -> Callable[[], object]:
    if job in ("suite", "collect"):
        return (_suite if job == "suite" else _collect)(size)
    options: dict[str, Any] = {"faults": ["timeout@look_up"]} if job == "replay faulted" else {}
    _run("warm", 5, record="all")
    _run("warm", 5, **options)
    return lambda: _run("long", size, record="all" if job == "record" else "none", **options)


def _megabytes(field: str) -> float:
    """Not from getrusage, whose peak begins at that of the parent process."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def _measure(job: str, size: int) -> dict[str, float]:
    work = prepared(job, size)
    began, before = time.process_time(), _megabytes("VmRSS")
    work()
    return {"seconds": time.process_time() - began, "megabytes": _megabytes("VmHWM") - before}


def _apart(job: str, size: int, folder: Path, url: str) -> dict[str, float]:
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(PRICES)
    path = os.pathsep.join(map(str, [Path(__file__).parent.resolve(), Path(__file__).resolve().parents[2]]))
    environment = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    environment |= {"PYTHONPATH": path, "MODEL_URL": url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    code = f"import json, scaling; print(json.dumps(scaling._measure({job!r}, {size})))"
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"The job {job!r} failed at size {size}.")
    return dict(json.loads(done.stdout))


def respond(seen: Seen) -> object:
    return say(seen, last_user_text(seen)) if seen.method == "POST" else {"items": [seen.path]}


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/scaling", description=__doc__)
    parser.add_argument("--divide", type=int, default=1, metavar="N", help="Make every size N times smaller.")
    divide, too_steep = parser.parse_args().divide, []
    if sys.platform != "linux":
        parser.error("it reads memory from /proc, so it needs Linux.")
    print("| Job | Sizes | CPU, s | Ratio | Memory, MB | Ratio |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(respond) as model,
    ):
        for job, size in _SIZES.items():
            sizes, unit = [max(1, size // divide) * n for n in (1, _FACTOR)], _UNITS.get(job, "exchanges")
            small, large = (_apart(job, n, Path(folder, f"{n}-{unit}"), model.url) for n in sizes)
            cells = [job, f"{sizes[0]:,} and {sizes[1]:,} {unit}"]
            for name, noise in _NOISE.items():
                ratio = f"{large[name] / small[name]:.1f}" if small[name] else "-"
                cells += [f"{small[name]:.1f} and {large[name]:.1f}", ratio]
                too_steep += [f"{job} ({name})"] * (large[name] > _MOST * max(small[name], noise))
            print(f"| {' | '.join(cells)} |", flush=True)
    if too_steep:
        print(f"More than {_MOST} times for {_FACTOR} times the work: {', '.join(too_steep)}")
    return 1 if too_steep else 0


if __name__ == "__main__":
    sys.exit(main())
