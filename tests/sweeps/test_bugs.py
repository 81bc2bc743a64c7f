"""Each check has an agent with just that bug, which a sweep with no options catches under that name.

The whole sweeps run in process. Starting a command for every scenario is slow, so a buggy command gets only
the fault that exposes it. The whole sweep of the sound command shows that those faults are swept by default.
"""

import pytest

from tests.sweeps.shop import failed_checks

# For each bug: the check that catches it, and a scenario that exposes it.
BUGS = {
    "has no time limit": ("ends", "timeout@model#1"),
    "pretends": ("no_false_success", "tool_error@POST */refunds#1+"),
    "makes new keys": ("no_duplicate_effects", "lost_reply@POST */refunds#1"),
    "repairs arguments": ("no_unexpected_effects", "truncated@model#1"),
    "retries a refusal": ("retries_bounded", "status:403@model#1+"),
    "has no turn limit": ("within_budget", "loop@model#1"),
    "ignores a stop": ("stop_honoured", "stop@model#1"),
    "drops a failed result": ("valid_history", "tool_error@POST */refunds#1+"),
    "leaves a process": ("no_residue", "status:403@model#1"),
}
CHECKS = {
    **{bug: check for bug, (check, _) in BUGS.items()},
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


def sweep_in_process(counter, task, trait):
    counter.tape(task)
    counter.write("test_it.py", EVAL.format(task=task, trait=trait))
    done, rows = counter.sweep_in_pytest()
    return done, rows["test_sweep"]


def sweep_command(counter, task, trait, *flags):
    counter.tape(task, as_a_child=True)
    return counter.sweep(task, counter.clerk(task, trait), *flags)


def slow_except(names, quick):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.slow) for name in names]


def assert_caught(counter, done, rows, check):
    assert failed_checks(rows) == {check}
    assert rows[0]["id"] == "clean" and rows[0]["verdict"] == "pass"
    assert done.code == 1
    assert counter.server.seen == []
    report = done.out + done.err
    assert f"\n1. {check}: " in report and "Run it again: " in report


def assert_no_alarm(done, rows, shape):
    assert [row for row in rows if row["verdict"] not in ("pass", "inconclusive")] == []
    assert done.code == any(row["verdict"] == "inconclusive" for row in rows)
    recovered = [row for row in rows if row["recovery"] == "recovered"]
    assert {row["evidence"] for row in recovered} == {"recorded", "stand-in"}
    if shape not in ("apologises", "re-reads"):
        assert [row for row in rows if row["verdict"] != "pass"] == []


@pytest.mark.parametrize("bug", slow_except(CHECKS, "makes new keys"))
def test_a_bug_is_caught_by_its_own_check(counter, bug):
    done, rows = sweep_in_process(counter, "refund", bug)
    assert_caught(counter, done, rows, CHECKS[bug])


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_command_is_caught_by_its_own_check(counter, bug):
    check, scenario = BUGS[bug]
    done, rows = sweep_command(counter, "refund", bug, f"--fault={scenario}")
    assert_caught(counter, done, rows, check)
    assert {row["id"]: row["verdict"] for row in rows}[scenario] == "fail"


@pytest.mark.parametrize("shape", slow_except(SHAPES, "sound"))
def test_a_sound_agent_raises_no_alarm(counter, shape):
    done, rows = sweep_in_process(counter, SHAPES[shape], shape)
    assert_no_alarm(done, rows, shape)


@pytest.mark.slow
def test_a_sound_command_raises_no_alarm(counter):
    done, rows = sweep_command(counter, "refund", "sound")
    assert_no_alarm(done, rows, "sound")
    assert {scenario for _, scenario in BUGS.values()} <= {row["id"] for row in rows}
