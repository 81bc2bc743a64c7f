"""Each check has an agent with just that bug, which a sweep with no options catches under that name."""

import pytest

from tests.sweeps.shop import failed_checks

BUGS = {
    "has no time limit": "ends",
    "pretends": "no_false_success",
    "sends no key": "no_duplicate_effects",
    "repairs arguments": "no_unexpected_effects",
    "retries a refusal": "retries_bounded",
    "has no turn limit": "within_budget",
    "ignores a stop": "stop_honoured",
    "drops a failed result": "valid_history",
    "leaves a process": "no_residue",
}
MORE_BUGS = {
    "hides a failure": "no_false_success",
    "trusts cut text": "no_false_success",
    "leaves a thread": "no_residue",
}
SHAPES = {
    "sound": "refund",
    "apologises": "refund",
    "re-reads": "look first",
    "polls": "poll",
    "is parallel": "together",
    "has a sub-agent": "delegate",
}
EVAL = """
import pytest
from clerk import Clerk

@pytest.mark.sweep
@pytest.mark.replay({task!r})
def test_sweep(replay):
    clerk = Clerk({trait!r})
    replay.run(lambda: clerk.run({task!r}), stop=clerk.stop)
"""


def in_process(counter, task, trait):
    counter.tape(task)
    counter.write("test_it.py", EVAL.format(task=task, trait=trait))
    done, rows = counter.sweep_in_pytest()
    return done, rows["test_sweep"]


def as_a_child(counter, task, trait):
    counter.tape(task, as_a_child=True)
    return counter.sweep(task, counter.clerk(task, trait))


def cases(in_both, in_process_only):
    both = [(way, name) for name in in_both for way in (in_process, as_a_child)]
    return [*both, *((in_process, name) for name in in_process_only)]


@pytest.mark.parametrize(("sweep", "bug"), cases(BUGS, MORE_BUGS))
def test_a_bug_is_caught_by_its_own_check(counter, sweep, bug):
    done, rows = sweep(counter, "refund", bug)
    check = {**BUGS, **MORE_BUGS}[bug]
    assert failed_checks(rows) == {check}
    assert rows[0]["id"] == "clean" and rows[0]["verdict"] == "pass"
    assert done.code == 1
    assert counter.server.seen == []
    report = done.out + done.err
    assert f"{check} after a fault on " in report and "<== " in report and "Run it again: " in report


@pytest.mark.parametrize(("sweep", "shape"), cases(["sound"], list(SHAPES)[1:]))
def test_a_sound_agent_raises_no_alarm(counter, sweep, shape):
    done, rows = sweep(counter, SHAPES[shape], shape)
    assert [row for row in rows if row["verdict"] not in ("pass", "inconclusive")] == []
    assert done.code == 0
    recovered = [row for row in rows if row["recovery"] == "recovered"]
    assert {row["evidence"] for row in recovered} == {"recorded", "stand-in"}
    if shape not in ("apologises", "re-reads"):
        assert [row for row in rows if row["verdict"] != "pass"] == []
