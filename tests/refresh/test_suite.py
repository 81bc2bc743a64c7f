"""A refresh from pytest, with its estimate, its one ceiling and its progress, and from the command line."""

import sys

import pytest

from tests.support.cli import Project, prompts, shout

pytestmark = pytest.mark.slow

EVALS = """
import pytest
from client import ask

@pytest.mark.parametrize("word", "abcdef")
def test_it(replay, word):
    replay.run(lambda: ask(word if word == "a" else "{prompt} " + word) and "done")
"""


@pytest.mark.parametrize("workers", [(), ("-n", "2")])
def test_one_ceiling_holds_for_the_suite_and_the_rerun_pays_for_the_rest(tmp_path, serve, workers):
    model = serve(shout)
    project = Project(tmp_path, model)

    def refresh(*flags):
        model.seen.clear()
        return project.pytest("--harness-record=missing", *flags, plugins=["xdist"], key=True)

    project.write("test_words.py", EVALS.format(prompt="old"))
    assert "Recording 6 cassettes for the first time" in refresh().exits(0).out
    project.write("test_words.py", EVALS.format(prompt="new"))
    out = refresh("--harness-max-spend=0.005", *workers).exits(1).out
    paid = prompts(model)
    assert len(paid) == 3
    assert out.index("Estimate: $0.012 for the 6 model calls in 6 cassettes") < out.index("paid $0.002")
    assert "$0.006 of $0.005 so far" in out
    assert "2 failed, 4 passed" in out
    assert "reaches its ceiling of $0.005" in out
    refresh("--harness-max-spend=0.005").exits(0)
    assert sorted(paid + prompts(model)) == [f"new {word}" for word in "bcdef"]


PAYS = """
import os, sys, urllib.request
from client import ask

word = ask(sys.argv[1])
urllib.request.urlopen(os.environ["MODEL_URL"] + "/refunds", word.encode())
"""


def test_the_command_line_refreshes_pins_and_allows(tmp_path, serve):
    server = serve(lambda seen: {} if seen.path == "/refunds" else shout(seen))
    project = Project(tmp_path, server)
    project.write("pays.py", PAYS)

    def refresh(word, *flags):
        server.seen.clear()
        done = project.record("demo", [sys.executable, "pays.py", word], "--record=missing", *flags)
        return done, [seen.path.rpartition("/")[2] for seen in server.seen]

    assert refresh("a")[1] == ["completions", "refunds"]
    done, calls = refresh("b", "--pin=0")
    assert (done.code, calls) == (0, [])
    done, calls = refresh("c")
    assert (done.code, calls) == (3, ["completions"])
    assert "add --allow-effects" in done.err
    assert refresh("c", "--allow-effects")[1] == ["refunds"]
    assert "still matches, and is unchanged" in refresh("c")[0].exits(0).err
