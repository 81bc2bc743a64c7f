"""A cassette that is named after its test has a name that every file system takes."""

import re
from pathlib import PureWindowsPath

from harness.pytest_plugin.cassette_names import default_name

IDS = ["a:b?", "a/b", "A", "a", "x" * 300 + "1", "x" * 300 + "2"]


def assert_portable(names):
    assert len({name.lower() for name in names}) == len(names)
    for name in names:
        assert re.fullmatch(r"\w[\w.-]{0,109}", name, re.ASCII), name
        assert name.partition(".")[0].upper() not in {"CON", "NUL", "AUX", "PRN", "COM1", "LPT1"}
        assert PureWindowsPath(name).name == name


def test_a_plain_test_gets_a_plain_name():
    assert default_name("evals/test_shop.py::test_refund") == "evals.test_shop.test_refund"


def test_node_ids_that_look_alike_get_different_names():
    tests = [
        "a/b.py::test",
        "a.b.py::test",
        "a.py::b::test",
        "A/b.py::test",
        "con.py::test",
        "nul/a.py::test",
    ]
    tests += [f"t.py::test[{one}]" for one in ("é", "e\u0301", "\ud800", "a::b", "a.b", "../x", " ", ".", "")]
    assert_portable([f"{default_name(test)}.jsonl" for test in tests])


def test_awkward_parameter_ids_record_and_replay(project, model):
    project.write(
        "test_ids.py",
        f"""
        import pytest
        from client import ask

        @pytest.mark.parametrize("word", {IDS!r})
        def test_asks(replay, word):
            assert replay.run(lambda: ask(word)).output == word.upper()
        """,
    )
    project.pytest("--harness-record=all", key=True).exits(0)
    assert len(project.cassettes()) == len(IDS)
    assert_portable(project.cassettes())
    model.close()
    assert "6 passed" in project.pytest().exits(0).out
