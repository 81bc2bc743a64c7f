"""The fixture, the marker, the settings and the closing table."""

import re

import pytest

from tests.support.cli import KEY, PRICED, prompts

SHOP = """
import os, uuid
from client import ask

KEY_AT_IMPORT = os.environ["OPENAI_API_KEY"]

def look_up(order):
    with open("looked_up", "a") as file:
        file.write(order)
    return "damaged"

def task():
    return ask(f"{look_up('A3')} {uuid.uuid4()}").split()[0]
"""
EVALS = """
import os, pytest
from shop import look_up, task

pytestmark = pytest.mark.replay("shop", reads=[look_up])

def test_outcome(replay):
    replay.run(task).expect.completed().found(["DAMAGED"]).spend_under(0.01)

@pytest.mark.replay(max_calls=2)
def test_twice(replay):
    replay.run(task)
    replay.run(task).expect.clean()
"""
UNRELATED = """
import os

def test_has_no_dummy_key():
    assert "dummy" not in os.environ.get("OPENAI_API_KEY", "")
"""


@pytest.mark.slow
def test_evals_record_once_and_replay_for_nothing(project, model):
    project.write("pyproject.toml", '[tool.harness]\ncassettes = "tapes"\nvolatile = ["uuid"]\n' + PRICED)
    project.write("shop.py", SHOP)
    project.write("test_shop.py", EVALS)
    project.write("test_unrelated.py", UNRELATED)
    recorded = project.pytest("--harness-record=all", key=True).exits(0)
    assert "would-be spend $0.006, billed $0.002" in recorded.out
    assert (len(model.seen), (project / "looked_up").read_text()) == (1, "A3")
    assert project.holds(KEY) == []
    model.close()

    out = project.pytest().exits(0).out
    assert re.search(r"test_shop.py::test_outcome +1 +1 +120 +\$0.002 +\$0.00 +recorded\n", out)
    assert re.search(r"test_shop.py::test_twice +2 +2 +240 +\$0.004 +\$0.00 +recorded\n", out)
    assert "3 model calls, 3 tool calls, 360 tokens: would-be spend $0.006, billed $0.00\n" in out
    assert (project / "looked_up").read_text() == "A3"

    assert "exceeded the ceiling of $0.001" in project.pytest("--harness-max-spend=0.001").exits(1).out

    tape = "tapes/shop.jsonl"
    before = project.lines(tape)
    project.write("shop.py", SHOP.replace(".split()[0]", ".lower()"))
    assert (
        "because test_shop.py::test_outcome did not pass" in project.pytest("--harness-update").exits(1).out
    )
    assert project.lines(tape) == before
    project.write("shop.py", SHOP.replace(".split()[0]", ".split()[:1]"))
    project.pytest("--harness-update").exits(0)
    assert project.lines(tape) == [*before[:-1], {**before[-1], "output": ["DAMAGED"]}]

    project.write("shop.py", SHOP.replace('f"{', 'f"so {').replace(".split()[0]", ".split()[:1]"))
    relaxed = project.pytest("--harness-match=relaxed").exits(0)
    assert "Stale evidence in test_shop.py::test_outcome" in relaxed.out


@pytest.mark.slow
def test_xdist_workers_record_a_shared_trunk_once(project, model):
    project.write(
        "test_shared.py",
        """
        import os, pathlib, time, pytest
        from client import ask

        def task():
            return [ask("one"), time.sleep(0.3), ask("two")]

        @pytest.mark.replay("shared")
        @pytest.mark.parametrize("number", range(4))
        def test_shares(replay, number):
            pathlib.Path(os.environ["PYTEST_XDIST_WORKER"]).touch()
            while len(list(pathlib.Path().glob("gw*"))) < 2:
                time.sleep(0.01)
            assert replay.run(task).output == ["ONE", None, "TWO"]
        """,
    )
    done = project.pytest("--harness-record=all", "-n2", plugins=["xdist"], key=True).exits(0)
    assert prompts(model) == ["one", "two"]
    assert "8 model calls, 0 tool calls, 960 tokens: would-be spend $0.016, billed $0.004" in done.out
    assert project.cassettes() == ["shared.jsonl"]


def test_each_mistake_fails_its_own_test_and_says_why(project, model):
    project.write("cassettes/broken.jsonl", "<<<<<<< HEAD\n")
    project.write(
        "test_mistakes.py",
        """
        import pytest
        from client import ask

        def test_never_runs(replay):
            pass

        @pytest.mark.replay("chat")
        def test_no_fixture():
            ask("real")

        @pytest.mark.replay(volatil=["uuid"])
        def test_unknown_option(replay):
            replay.run(lambda: ask("one"))

        @pytest.mark.replay("a", "b")
        def test_two_names(replay):
            replay.run(lambda: ask("one"))

        @pytest.mark.replay("broken")
        def test_broken(replay):
            replay.run(lambda: ask("one"))

        def test_not_recorded(replay):
            replay.run(lambda: ask("one"))

        def test_called_too_soon(replay):
            replay.run("an answer")
        """,
    )
    out = project.pytest("--strict-markers", key=True).exits(1).out
    assert "4 failed, 3 errors" in out
    for words in (
        "takes `replay` but ran nothing",
        "does not take the `replay` fixture",
        "unknown option, 'volatil'. Did you mean volatile?",
        "takes one cassette",
        "cassettes/broken.jsonl, line 1: it holds a merge conflict marker",
        "Record it: pytest test_mistakes.py::test_not_recorded --harness-record=all",
        "run takes a callable with no arguments",
    ):
        assert words in out
    assert model.seen == []


@pytest.mark.slow
def test_a_thread_that_calls_during_a_later_test_is_blamed_on_its_own(project, model):
    project.write(
        "test_threads.py",
        """
        import threading
        from client import ask

        go, done = threading.Event(), threading.Event()

        def straggle():
            go.wait()
            try:
                ask("two")
            except BaseException:
                pass
            done.set()

        def test_a(replay):
            replay.run(lambda: (threading.Thread(target=straggle, daemon=True).start(), ask("one")))

        def test_b(replay):
            run = replay.run(lambda: (go.set(), done.wait(), ask("two"))[-1])
            assert (run.output, len(run.exchanges)) == ("TWO", 1)
        """,
    )
    for flags in (["--harness-record=all"], []):
        out = project.pytest(*flags, "--junitxml=report.xml", key=bool(flags)).exits(1).out
        assert "ERROR test_threads.py::test_a" in out
        assert "after its run had ended" in (project / "report.xml").read_text()
        assert "2 passed, 1 error" in out
        assert prompts(model) == ["one", "two"]


@pytest.mark.slow
def test_it_works_beside_other_plugins(project, model):
    project.write(
        "test_beside.py",
        """
        import asyncio, os, httpx, pytest
        from client import ask

        async def task(word):
            body = {"model": "scripted", "messages": [{"role": "user", "content": word}]}
            async with httpx.AsyncClient() as client:
                reply = await client.post(os.environ["MODEL_URL"] + "/v1/chat/completions", json=body)
            return reply.json()["choices"][0]["message"]["content"]

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.mark.asyncio
        async def test_asyncio(replay):
            assert (await replay.arun(lambda: task("one"))).output == "ONE"

        @pytest.mark.vcr
        def test_vcr():
            assert asyncio.run(task("two")) == "TWO"

        @pytest.mark.anyio
        async def test_anyio(replay):
            assert (await replay.arun(lambda: task("three"))).output == "THREE"

        def test_plain(replay):
            assert replay.run(lambda: task("four")).output == "FOUR"
        """,
    )
    plugins = ["recording", "asyncio", "anyio"]
    project.pytest("--harness-record=all", "--record-mode=once", plugins=plugins, key=True).exits(0)
    assert prompts(model) == ["one", "two", "three", "four"]
    model.close()
    out = project.pytest(plugins=plugins).exits(0).out
    assert "4 passed" in out and "3 model calls" in out and "Orphaned" not in out


def test_an_unrelated_run_imports_nothing_heavy_and_leaves_no_trace(project):
    project.write("pyproject.toml", "")
    project.write(
        "test_other.py",
        """
        import os, sys

        def test_other():
            assert "OPENAI_API_KEY" not in os.environ
            assert not {"pydantic", "click", "h11", "trustme", "genai_prices", "deepdiff"} & set(sys.modules)
            ours = {name for name in sys.modules if name.startswith("harness.")}
            assert "harness.pytest_plugin" in ours and len(ours) <= 4, ours
        """,
    )
    assert "replay-harness =" not in project.pytest().exits(0).out
    assert not (project / ".harness").exists()


def test_pytest_does_not_compile_the_harness_anew(project):
    project.write(
        "test_loader.py",
        """
        from importlib.machinery import SourceFileLoader
        from harness.core import errors

        def test_loader():
            assert type(errors.__loader__) is SourceFileLoader
        """,
    )
    project.pytest().exits(0)
