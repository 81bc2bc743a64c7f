import json
import re

import pytest

from tests.support.cli import last_user_text, say

EVALS = """
from asking import ask, pytest

@pytest.mark.replay("steady")
class TestSteady:
    def test_it(self, replay):
        assert not vars(self)
        self.was_used = True
        replay.run(lambda: ask("steady")).expect.found(["yes"])

@pytest.mark.replay("shaky")
def test_shaky(replay):
    assert replay.run(lambda: ask("shaky")).output == ["yes"]

@pytest.mark.replay("steady")
def test_with_a_fault(replay):
    assert replay.run(lambda: ask("steady"), faults=["status:500@model"]).status == "failed"

@pytest.mark.replay("steady")
def test_after_the_money_has_run_out(replay):
    replay.run(lambda: ask("steady"))
"""


@pytest.fixture
def model(serve):
    shaky = iter(["yes", "yes", "no", "no", "yes"])
    return serve(lambda seen: say(seen, next(shaky) if last_user_text(seen) == "shaky" else "yes"))


@pytest.mark.slow
def test_each_eval_is_judged_by_its_own_checks_under_one_ceiling(project, record, model):
    record("steady", "steady")
    record("shaky", "shaky")
    project.write("test_evals.py", EVALS)
    flags = ("--harness-trials=4", "--harness-min-pass-rate=0.75", "--harness-json=out.json")
    assert "--harness-max-spend" in project.pytest(*flags).exits(4).err

    out = project.pytest(*flags, "--harness-max-spend=0.016", "--junitxml=out.xml").exits(1).out
    assert len(model.seen) == 2 + 8 and "2 failed, 2 passed" in out
    assert "2 of 4 trials passed: 50% (95% interval 15% to 85%); billed $0.008" in out
    assert "pass^1 0.50, pass^2 0.17" in out and "Only 0 of 4 trials" in out
    found = json.loads((project / "out.json").read_text())
    rates = {
        one["id"].rpartition("::")[2]: one["trials"] and one["trials"]["pass_rate"] for one in found["tests"]
    }
    assert (rates["test_it"], rates["test_shaky"], rates["test_with_a_fault"]) == (1, 0.5, None)
    assert found["totals"]["billed_usd"] == 0.016
    assert re.search(r'name="harness.pass_rate\[[^"]*" value="0.5"', (project / "out.xml").read_text())


def test_a_failure_with_no_message_is_no_pass(project, record):
    record("steady", "steady")
    body = 'replay.run(lambda: ask("steady"))\n    pytest.fail()'
    project.write("test_it.py", f"{EVALS.partition('class')[0]}def test_it(replay):\n    {body}\n")
    out = project.pytest("--harness-trials=1", "--harness-max-spend=1").exits(1).out
    assert "0 of 1 trial passed" in out


EVASIVE = """
import itertools
from asking import ask, pytest

pytestmark = pytest.mark.replay("steady")
late, early = itertools.count(), itertools.count()

def pay():
    return "paid"

@pytest.mark.replay("paying", effects=[pay])
def test_pays_twice(replay):
    replay.run(lambda: [ask("steady"), pay(), pay()]).expect.completed()

@pytest.mark.parametrize("leave", [pytest.skip, pytest.xfail])
def test_leaves_after_its_run(replay, leave):
    replay.run(lambda: ask("steady"))
    if next(late) % 2:
        leave("rate limit")
    assert False

def test_skips_before_its_second_run(replay):
    if next(early):
        pytest.skip("rate limit")
    replay.run(lambda: ask("steady"))

def test_has_trials_of_its_own(replay):
    replay.trials(lambda: ask("steady"), lambda run: True, n=10, max_spend=1)
"""


@pytest.mark.slow
def test_no_trial_escapes_the_gate_or_the_ceiling(project, record, model, git):
    record("steady", "steady")
    project.write("test_evals.py", EVASIVE.replace("pay(), pay()", "pay()"))
    project.pytest("--harness-record=all", "-k", "pays_twice").exits(0)
    project.write("test_evals.py", EVASIVE)
    flags = ("--harness-trials=2", "--harness-max-spend=0.018")
    out = project.pytest(*flags).exits(1).out
    assert "5 failed" in out and "2 x fail: no_duplicate_effects" in out
    assert out.count("1 x inconclusive: The test was skipped: rate limit") >= 2
    assert "Only 1 of 2 trials could be judged. The next run of the test made no trial. rate limit" in out
    assert len(model.seen) == 2 + 9
    git("commit", "--allow-empty", "-m", "First")
    assert "Run them separately" in project.pytest(*flags, "--harness-baseline=main").exits(4).err
