"""Each check has an agent with just that bug, which a sweep with no options catches under that name.

Whole sweeps are slow, so one buggy agent gets one. The others get every scenario of the kind of fault that
exposes them, or one scenario if they are commands. The whole sweeps of the sound agent, in process and as a
command, show that those are swept by default.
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
BUGS_IN_PROCESS = {
    **BUGS,
    "hides a failure": ("no_false_success", "tool_error@POST */refunds#1+"),
    "trusts cut text": ("no_false_success", "truncated@model#2"),
    "leaves a thread": ("no_residue", "status:403@model#1"),
}
WHOLLY_SWEPT = "makes new keys"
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

@pytest.mark.sweep(**{options!r})
@pytest.mark.replay({task!r})
def test_sweep(replay):
    clerk = Clerk({trait!r})
    replay.run(lambda: clerk.run({task!r}), stop=clerk.stop)
"""


def sweep_in_process(counter, task, trait, **options):
    counter.tape(task)
    counter.write("test_it.py", EVAL.format(task=task, trait=trait, options=options))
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


@pytest.mark.parametrize("bug", slow_except(BUGS_IN_PROCESS, WHOLLY_SWEPT))
def test_a_bug_is_caught_by_its_own_check(counter, bug):
    check, scenario = BUGS_IN_PROCESS[bug]
    options = {} if bug == WHOLLY_SWEPT else {"faults": [scenario.partition("@")[0], scenario]}
    done, rows = sweep_in_process(counter, "refund", bug, **options)
    assert_caught(counter, done, rows, check)
    assert {row["id"]: row["verdict"] for row in rows}[scenario] == "fail"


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
    if shape == "sound":
        assert {scenario for _, scenario in BUGS_IN_PROCESS.values()} <= {row["id"] for row in rows}


@pytest.mark.slow
def test_a_sound_command_raises_no_alarm(counter):
    done, rows = sweep_command(counter, "refund", "sound")
    assert_no_alarm(done, rows, "sound")
    assert {scenario for _, scenario in BUGS.values()} <= {row["id"] for row in rows}
