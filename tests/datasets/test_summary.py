"""What pytest's summary says about the cases of a data set."""

import pytest

pytestmark = pytest.mark.slow

EVAL = """
import pytest
from client import ask

def pay(word):
    pass

@pytest.mark.dataset("cases.csv", min_score=0.5)
def test_case(replay, case):
    replay.run(lambda: [ask(case["input"]), pay(case["pays"])], effects=[pay])
"""


def test_every_note_is_shown_once_and_misses_give_no_score(project):
    project.write("cases.csv", "id,input,pays\na,ant,x\nb,bee,y\nc,cow,y\n")
    project.write("test_it.py", EVAL)
    out = project.pytest("--harness-record=missing", key=True).exits(0).out
    assert out.count("Ran 1 effect for real") == 2
    assert "test_it.py::test_case[a]:\n  Ran" in out and "In each of test_it.py::test_case[b]" in out

    project.write("test_it.py", EVAL.replace('case["input"]', '"elk"'))
    assert "No score: 3 cases ran, and none could be judged" in project.pytest().exits(1).out


def test_the_judges_of_every_trial_are_counted(project):
    project.write("cases.csv", "id,input\na,ant\n")
    judged = 'replay.run(lambda: ask(case["input"])).expect.judged("Says ANT", ask=ask)\n'
    project.write("test_it.py", EVAL.partition("replay.run")[0] + judged)
    project.pytest("--harness-record=missing", key=True).exits(0)
    out = project.pytest("--harness-trials=3", "--harness-max-spend=1", key=True).exits(0).out
    assert "Judges, counted apart: 3 model calls" in out
