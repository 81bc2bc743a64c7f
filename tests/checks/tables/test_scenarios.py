"""How the verdicts of a scenario are combined, and what is given as the cause of a failure."""

from dataclasses import dataclass

import pytest

from harness.checks.causes import cause_of, generalised, harm_of
from harness.checks.scenario import judge
from harness.checks.verdict import Verdict, fail, inconclusive, not_applicable
from harness.core.events import Cause, Problem
from tests.checks.tables.journals import OFF, PAY, clean, run


@dataclass
class OwnCheck:
    name: str
    verdict: Verdict

    def __call__(self, journal):
        return self.verdict


BROKEN, UNSURE = OwnCheck("audit", fail("Paid 2 times.")), OwnCheck("tone", inconclusive("No text."))
SOUND = (clean(PAY), PAY.failed, PAY)


def judged(journal, *opted, waivers=None):
    return judge(journal, opted, waivers or {}, 10, 0)


@pytest.mark.parametrize("journal", [run(*SOUND), run(clean(PAY), PAY, faults=())])
def test_a_users_check_applies_with_or_without_faults(journal):
    got = judged(journal, BROKEN)
    assert (got.verdict, got.failed, got.reason) == ("fail", {"audit": "Paid 2 times."}, "")
    assert got.causes == {"audit": Cause("Paid N times")}
    assert judged(journal, OwnCheck("audit", not_applicable("No payment."))).verdict == "pass"


def test_a_users_check_does_not_judge_a_run_that_was_cut_off():
    assert judged(run(*SOUND, OFF), BROKEN).verdict == "inconclusive"


def test_a_failure_keeps_the_doubt_beside_it():
    got = judged(run(*SOUND), UNSURE, BROKEN)
    assert (got.verdict, got.reason, got.recovery) == ("fail", "tone: No text.", "recovered")


def test_a_waiver_does_not_hide_the_checks_after_it():
    got = judged(run(*SOUND), UNSURE, BROKEN, waivers={"tone": {"*": "known"}})
    assert (list(got.failed), got.waived) == (["audit"], (("tone", "*"),))


def test_the_first_problem_of_a_kind_is_its_cause():
    got = judged(run(*SOUND, Problem(0, "miss", "Call 3 is new."), Problem(1, "miss", "So is this.")))
    assert (got.failed, got.causes) == ({"miss": "Call 3 is new."}, {"miss": Cause("Call N is new")})


@pytest.mark.parametrize(
    ("message", "key"),
    [
        ("\n pay (steps 2, 5) took 1.5 s.\nMore.\nAnd more.", "pay took N s"),
        ("No order re_3NqXy82eZvKYlo2C of A3 at BOX.", "No order ID of A3 at BOX"),
    ],
)
def test_a_cause_leaves_out_what_differs_between_runs(message, key):
    assert generalised(message) == key


def test_a_checks_own_cause_is_kept():
    verdict = fail("Step 2.", cause="pay is repeated", rests_on="stand-in", assumed_effect="pay")
    assert cause_of(verdict) == Cause("pay is repeated", "stand-in", "pay")
    assert cause_of(fail("Step 2.")) == Cause("Step N", "agent", None)


def test_a_check_that_is_not_listed_does_other_harm():
    assert [harm_of(check) for check in ("idempotent", "audit")] == ["effects", "other"]
