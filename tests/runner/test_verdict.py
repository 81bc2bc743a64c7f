"""`decide` on journals that are written by hand."""

from copy import deepcopy
from datetime import UTC, datetime

import pytest

from harness import CheckFailed, FileError, Inconclusive, Mismatch, UsageError
from harness.core.events import Ended, Judged, OffRecording, Problem, Started
from harness.core.journal import Journal
from harness.runner.options import Options
from harness.runner.verdict import Policy, decide

AGENTS_OWN = KeyError("order")
FAULT = "timeout@model#1"


def journal(*events, status="completed", faults=()):
    made = Journal(Started("id", "task", "c.jsonl", "replay", datetime.now(UTC), {}, 1, faults=faults))
    for event in (*events, Ended(0, status, "the reason")):
        made.apply(event)
    return made


def problem(kind):
    return Problem(0, kind, f"a {kind} problem")


FAILED_CHECK = Judged(0, FAULT, "fail", failed={"ends": "it hangs"})


@pytest.mark.parametrize(
    ("run", "agent_error", "policy", "verdict", "error", "is_sound"),
    [
        (journal(), None, {}, "pass", type(None), True),
        (journal(problem("miss")), None, {}, "fail", Mismatch, False),
        (journal(problem("miss")), AGENTS_OWN, {}, "fail", Mismatch, False),
        (journal(problem("left_over")), AGENTS_OWN, {}, "fail", KeyError, False),
        (journal(problem("miss"), problem("storage")), None, {}, "fail", FileError, False),
        (journal(problem("miss")), KeyboardInterrupt(), {}, "fail", KeyboardInterrupt, False),
        (journal(problem("miss")), UsageError(), {}, "fail", UsageError, False),
        (journal(status="hung"), None, {}, "fail", CheckFailed, False),
        (journal(status="failed"), None, {}, "pass", type(None), True),
        (journal(status="failed"), None, {"must_succeed": True}, "fail", CheckFailed, False),
        (journal(OffRecording(0, 0, "no answer")), None, {}, "inconclusive", Inconclusive, False),
        (journal(FAILED_CHECK, faults=(FAULT,)), AGENTS_OWN, {}, "fail", CheckFailed, True),
        (journal(Judged(0, FAULT, "pass"), faults=(FAULT,)), AGENTS_OWN, {}, "pass", type(None), True),
        (
            journal(Judged(0, FAULT, "inconclusive"), faults=(FAULT,)),
            None,
            {},
            "inconclusive",
            Inconclusive,
            True,
        ),
    ],
)
def test_the_verdict(run, agent_error, policy, verdict, error, is_sound):
    before = deepcopy(run)
    result = decide(run, agent_error, Policy(options=Options(), **policy))
    assert (result.verdict, type(result.error), result.is_sound) == (verdict, error, is_sound)
    assert run == before
