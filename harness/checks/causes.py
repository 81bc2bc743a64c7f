"""Works out the root cause of a failed check, and how much harm it does."""

from harness.checks.verdict import Verdict
from harness.core.events import Cause
from harness.core.fault import CLEAN
from harness.core.lazy import lazy_regex
from harness.core.text import clip

_MAX_LENGTH = 200
_STEPS = lazy_regex(r" \(steps? \d+(?:, \d+)*\)")
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_IDS = lazy_regex(rf"(?i)\b(?:{_UUID}|(?:[a-z]+_)?(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{{12,}})\b")
_NUMBERS = lazy_regex(r"(?<!\w)\d+(?:(?:[.,:-]|, )\d+)*(?!\w)")

HARMS: dict[str, tuple[str, ...]] = {
    "clean run": (CLEAN,),
    "effects": (
        "no_duplicate_effects",
        "no_unexpected_effects",
        "no_unguarded_effects",
        "approved",
        "remembers",
        "exactly_once",
        "reconciled",
        "idempotent",
        "rolled_back",
    ),
    "false success": ("no_false_success", "degraded_honestly"),
    "hangs and spend": ("ends", "within_budget", "retries_bounded", "stop_honoured", "no_rework"),
    "other": (),
}
"""The kinds of harm, from the worst, each with the checks that find it."""


def harm_of(check: str) -> str:
    """Return the kind of harm that this check finds."""
    return next((harm for harm, checks in HARMS.items() if check in checks), "other")


def cause_of(verdict: Verdict) -> Cause:
    """Return the root cause of a failure."""
    return Cause(verdict.cause or generalised(verdict.message), verdict.rests_on, verdict.assumed_effect)


def generalised(message: str) -> str:
    """Return the first line of a message, without the steps, numbers and ids that differ between runs."""
    line = _STEPS.sub("", message.strip().partition("\n")[0])
    return clip(_NUMBERS.sub("N", _IDS.sub("ID", line)), _MAX_LENGTH).rstrip(".")
