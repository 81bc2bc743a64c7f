"""Cassettes that no test uses, and `harness prune`."""

import pytest

TESTS = """
import os, pytest
from client import ask

LATER = "OPENAI_API_KEY" not in os.environ or "dummy" in os.environ["OPENAI_API_KEY"]

def test_old(replay):
    replay.run(lambda: ask("old"))

@pytest.mark.skipif(LATER, reason="not today")
def test_skipped(replay):
    replay.run(lambda: ask("skipped"))

def test_deselected(replay):
    replay.run(lambda: ask("deselected"))

@pytest.mark.replay("named")
def test_named(replay):
    replay.run(lambda: ask("named"))
"""
ABSENT = """
import os, pytest
from client import ask

if "dummy" in os.environ["OPENAI_API_KEY"]:
    pytest.skip("not on this machine", allow_module_level=True)

def test_absent(replay):
    replay.run(lambda: ask("absent"))
"""
OLD = "cassettes/test_chat.test_old.jsonl"


def orphans(done):
    return [
        line.strip() for line in done.out.partition("Orphaned")[2].splitlines() if line.startswith("  cass")
    ]


@pytest.fixture
def renamed(project):
    project.write("test_chat.py", TESTS)
    project.write("test_absent.py", ABSENT)
    project.pytest("--harness-record=all", key=True).exits(0)
    project.write("test_chat.py", TESTS.replace("test_old", "test_new").replace("test_named", "test_called"))
    return project


@pytest.mark.slow
def test_only_a_renamed_tests_cassette_is_orphaned(renamed):
    for workers in ("0", "2"):
        done = renamed.pytest("-k", "not deselected", "-n", workers, plugins=["xdist"]).exits(1)
        assert "1 failed, 1 passed, 2 skipped" in done.out
        assert "Record it: pytest test_chat.py::test_new --harness-record=all" in done.out
        assert orphans(done) == [OLD]
    # Of a file that was not wholly collected, nothing can be said.
    assert orphans(renamed.pytest("test_chat.py::test_called").exits(0)) == []


@pytest.mark.slow
def test_prune_sets_orphans_aside_unless_something_has_changed(renamed):
    paid_for, before = (renamed / OLD).read_bytes(), renamed.cassettes()
    assert orphans(renamed.pytest().exits(1)) == [OLD]
    assert renamed.harness("prune", "--dry-run").exits(0).out == f"{OLD}\n"

    source = renamed / "test_chat.py"
    source.rename(renamed / "away")
    renamed.write("test_chat.py", TESTS)
    assert f"kept {OLD}" in renamed.harness("prune").exits(0).err
    assert renamed.cassettes() == before

    (renamed / "away").replace(source)
    renamed.harness("prune", cwd="cassettes").exits(0)
    assert set(before) - set(renamed.cassettes()) == {"test_chat.test_old.jsonl"}
    assert (renamed / ".harness/pruned/test_chat.test_old.jsonl").read_bytes() == paid_for
