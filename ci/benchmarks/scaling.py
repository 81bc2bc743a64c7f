"""Check that time and memory grow linearly, by running each job at one size and at ten times that size.

Each measurement runs in its own process. It counts CPU time and the rise in peak resident memory, after
the imports are done. The exit code is 1 if either grows much faster than the work. It needs Linux.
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
from typing import Any, Literal

from tests.support.provider import last_user_text, say
from tests.support.server import Seen, Server

# The smaller size of each job. The order matters: a job may replay what an earlier job recorded.
_SIZES = {
    "record": 5000,
    "replay": 5000,
    "replay faulted": 5000,
    "suite": 100,
    "dataset": 100,
    "collect": 1000,
    "import": 1000,
    "view": 500,
    "workspace record": 1000,
    "workspace replay": 1000,
}
_UNITS = {"suite": "cassettes", "dataset": "cases", "collect": "scenarios", "import": "traces"}
_UNITS["view"] = "steps"
_UNITS |= {"workspace record": "files", "workspace replay": "files"}
_FACTOR = 10
_MAX_RATIO = 15  # Linear is 10 and quadratic is 100. The margin allows for noise, caches and GC.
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
_DATASET = """
import pytest
from scaling import ask

@pytest.mark.dataset("{file}", min_score=0.85, by="topic")
def test_one(replay, case):
    run = replay.run(lambda: ask(case["input"]))
    run.expect.found([case["target"]]).judged("It repeats the question.", ask=ask)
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
    """Make calls in groups of five: a new question, a repeated one, a unique URL, a read and an effect."""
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


def ask(question: str) -> str:
    """Make one model call."""
    import httpx2

    with httpx2.Client(base_url=os.environ["MODEL_URL"], verify=False, trust_env=False) as client:
        body = {"model": "scripted", "messages": [{"role": "user", "content": question}]}
        return str(client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"])


def _run(cassette: str, size: int, **options: Any) -> None:
    from harness import Replay

    with Replay(cassette, reads=[look_up], effects=[store]) as replay:
        expect = replay.run(lambda: agent(size), **options).expect
        expect.completed().spend_under(100).called(store, times=size // 5).called(look_up, before=store)
        expect.no_duplicate_effects().no_unexpected_effects().valid_history().retries_bounded(3)
        expect.exactly_once(store).no_false_success()
        if "faults" in options:
            expect.recovers()
        else:
            expect.clean()


def _pytest(source: str, *flags: str) -> str:
    import pytest

    Path(name := f"test_{len(list(Path().glob('test_*')))}.py").write_text(source)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = pytest.main(["-q", "-p", "harness", name, *flags])
    assert code == 0, output.getvalue()[-2000:]
    return output.getvalue()


def _suite(size: int) -> Callable[[], object]:
    from harness.pytest_plugin.cassette_names import default_name

    _run("one", 10, record="all")
    for number in range(size):
        os.link("cassettes/one.jsonl", f"cassettes/{default_name(f'test_1.py::test_one[{number}]')}.jsonl")
    _pytest(_SUITE.format(size=1).replace("reads=", '"one", reads='))
    return lambda: _pytest(_SUITE.format(size=size), "--harness-json=r.json", "--harness-summary=r.md")


def _dataset(size: int) -> Callable[[], object]:
    """Give each case a cassette with a judge. One case in ten has a wrong answer."""
    from harness.pytest_plugin.cassette_names import default_name

    def source(file: str, size: int) -> str:
        rows = (f"{n},Say yes,{'no' if n % 10 == 9 else 'yes'},topic {n % 7}\n" for n in range(size))
        Path(file).write_text("id,input,target,topic\n" + "".join(rows))
        return _DATASET.format(file=file)

    def score() -> None:
        output = _pytest(source("all.csv", size), "--harness-json=r.json", "--harness-summary=r.md")
        assert f"of {size:,} cases passed" in output, output[-2000:]

    _pytest(source("one.csv", 1), "--harness-record=all")
    [recorded] = Path("cassettes").glob("*.jsonl")
    for number in range(size):
        os.link(recorded, f"cassettes/{default_name(f'test_1.py::test_one[{number}]')}.jsonl")
    return score


def _collect(size: int) -> Callable[[], object]:
    def collect(size: int) -> None:
        assert f"{size + 1} tests collected" in _pytest(_SWEEP.format(size=size), "--collect-only")

    _run("swept", 5, record="all")
    collect(5)
    _run("swept", max(5, size // 40 * 5), record="all")  # A little more than the budget needs.
    return lambda: collect(size)


def _import(size: int) -> Callable[[], object]:
    """Import OTLP traces of two calls each, whose spans are half a file apart."""
    from harness.cli import harness
    from tests.store.importers.exports import REPLIES, genai, otlp, span

    def write(name: str, size: int) -> None:
        spans = (span(at, genai(at), f"{number + 1:032x}") for at in REPLIES for number in range(size))
        with open(name, "w", encoding="utf-8") as file:
            file.writelines(f"{json.dumps(otlp(written))}\n" for written in spans)

    def run(name: str) -> None:
        harness(["import", f"{name}.jsonl", "-o", f"{name}/"], standalone_mode=False)

    write("warm.jsonl", 5)
    run("warm")
    write("traces.jsonl", size)
    return lambda: run("traces")


def edit_files(folder: str) -> None:
    """Edit one file in ten, in a process that no hook sees."""
    subprocess.run("sed -i s/old/new/ */*0.py", shell=True, cwd=folder, check=True)


def _workspace(size: int, record: Literal["all", "none"]) -> Callable[[], object]:
    """Record or replay one step that changes a tenth of the files in a new tree."""
    from harness import Replay

    def new_tree(size: int) -> str:
        folder = tempfile.mkdtemp(dir=Path.cwd())
        for number in range(size):
            path = Path(folder, f"package_{number // 100}", f"module_{number}.py")
            path.parent.mkdir(exist_ok=True)
            path.write_text("".join(f"value_{line} = {number}\n" for line in range(40)) + "old = True\n")
        return folder

    def run(cassette: str, folder: str, size: int) -> None:
        with Replay(cassette, effects=[edit_files], watch=[folder], allow_no_model=True) as replay:
            assert len(replay.run(lambda: edit_files(folder), record=record).changes) == -(-size // 10)

    run("warm", new_tree(10), 10)
    folder = new_tree(size)
    return lambda: run("tree", folder, size)


def _view(size: int) -> Callable[[], object]:
    """Write the page of one conversation, in which every request resends all the messages so far."""
    from view import write_conversation

    from harness.cli import harness

    def write_page(file: str) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            harness(["view", file, "-o", "page.html"], standalone_mode=False)

    write_conversation(Path("warm.jsonl"), 5)
    write_page("warm.jsonl")
    # In a process of its own, so that this one's peak memory is that of the page.
    code = f"import pathlib, view; view.write_conversation(pathlib.Path('long.jsonl'), {size})"
    subprocess.run([sys.executable, "-c", code], check=True)
    return lambda: write_page("long.jsonl")


def prepare(job: str, size: int) -> Callable[[], object]:
    """Do a job's set-up and warm-up, and return the function to measure."""
    if job.startswith("workspace"):
        return _workspace(size, "all" if job.endswith("record") else "none")
    if job == "suite":
        return _suite(size)
    if job == "dataset":
        return _dataset(size)
    if job == "import":
        return _import(size)
    if job == "view":
        return _view(size)
    if job == "collect":
        return _collect(size)
    options: dict[str, Any] = {"faults": ["timeout@look_up"]} if job == "replay faulted" else {}
    _run("warm", 5, record="all")
    _run("warm", 5, **options)
    return lambda: _run("long", size, record="all" if job == "record" else "none", **options)


def _megabytes(field: str) -> float:
    """Read a memory figure from /proc. The peak from getrusage would start at the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def _measure(job: str, size: int) -> dict[str, float]:
    work = prepare(job, size)
    start, before = time.process_time(), _megabytes("VmRSS")
    work()
    return {"seconds": time.process_time() - start, "megabytes": _megabytes("VmHWM") - before}


def _measure_in_child(job: str, size: int, folder: Path, url: str) -> dict[str, float]:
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
    """Act as the scripted model, which echoes the question or passes an output, and as the HTTP tool."""
    if seen.method != "POST":
        return {"items": [seen.path]}
    question = last_user_text(seen)
    return say(seen, '{"reason": "It does.", "pass": true}' if "Rubric:" in question else question)


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/scaling", description=__doc__)
    parser.add_argument("--divide", type=int, default=1, metavar="N", help="Make every size N times smaller.")
    parser.add_argument(
        "--job",
        choices=("suite", "dataset", "collect", "import", "view", "workspace"),
        help="Run only this job.",
    )
    arguments = parser.parse_args()
    divide, too_steep = arguments.divide, []
    if sys.platform != "linux":
        parser.error("it reads memory from /proc, so it needs Linux.")
    print("| Job | Sizes | CPU, s | Ratio | Memory, MB | Ratio |\n|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(respond) as model,
    ):
        for job, size in _SIZES.items():
            if arguments.job not in (None, job.split()[0]):
                continue
            sizes, unit = [max(1, size // divide) * n for n in (1, _FACTOR)], _UNITS.get(job, "exchanges")
            small, large = (_measure_in_child(job, n, Path(folder, f"{n}-{unit}"), model.url) for n in sizes)
            cells = [job, f"{sizes[0]:,} and {sizes[1]:,} {unit}"]
            for name, noise in _NOISE.items():
                ratio = f"{large[name] / small[name]:.1f}" if small[name] else "-"
                cells += [f"{small[name]:.1f} and {large[name]:.1f}", ratio]
                if large[name] > _MAX_RATIO * max(small[name], noise):
                    too_steep.append(f"{job} ({name})")
            print(f"| {' | '.join(cells)} |", flush=True)
    if too_steep:
        print(f"More than {_MAX_RATIO} times for {_FACTOR} times the work: {', '.join(too_steep)}")
    return 1 if too_steep else 0


if __name__ == "__main__":
    sys.exit(main())
