"""Gives the cause of a run's failure if that is a change, and the advice that needs no key."""

import re

from harness.checks.output_comparison import describe_diff
from harness.core.changes import Accepted, ChangeCause
from harness.core.text import count
from harness.engine.matching.causes import cause_key, shows_only_ids, sides_of
from harness.runner.frontend import FrontendName
from harness.runner.verdict import RunResult

_UPDATE = {"pytest": "--harness-update", "cli": "--update", "python": "update=True"}
_ACCEPT = {
    "pytest": "--harness-match=relaxed --harness-update",
    "cli": "--match=relaxed --update",
    "python": 'match="relaxed", update=True',
}
_CHANGED_OUTPUT = "clean: The output differs from the stored one"


def free_advice(
    cause: ChangeCause | None, likely_names: dict[str, str], frontend: FrontendName
) -> str | None:
    """Return the next step for a miss that can be put right with no key, or None for any other."""
    if likely_names:
        return rename_advice(likely_names, frontend)
    if cause is not None and cause.remedy == "accept":
        return (
            "The model does not read this, so no key is needed. If the change is meant, replay once with "
            f"{_ACCEPT[frontend]}"
        )
    return None


def rename_advice(likely_names: dict[str, str], frontend: FrontendName) -> str:
    """Return how to confirm that functions or classes were only renamed."""
    from harness.taps.renames import describe_renames

    return (
        f"If {describe_renames(likely_names)}, no key is needed. To confirm that, replay once with "
        f"{_UPDATE[frontend]}"
    )


def failure_cause(result: RunResult) -> ChangeCause | None:
    """Return the change that made a run fail, or None if it failed for another reason."""
    message = str(result.error)
    for problem in result.journal.problems:
        if problem.cause and message.startswith(problem.message):
            return problem.cause
    if message.startswith(_CHANGED_OUTPUT):
        diff = "\n".join(line.strip() for line in describe_diff(result.journal).splitlines()[1:])
        if shows_only_ids(diff):
            return ChangeCause(cause_key("the output"), "the output", diff, "volatile")
        return ChangeCause(cause_key("the output", *_changed_parts(diff)), "the output", diff, "update")
    return None


def describe_accepted(accepted: Accepted, cassette: str) -> list[str]:
    """Return the lines that say what an update has stored besides the outcome."""
    from harness.taps.renames import describe_renames

    lines = []
    if accepted.names:
        lines.append(f"Updated the names in {cassette}: {describe_renames(accepted.names)}.")
    stale = sum(bool(request["stale"]) for request in accepted.requests)
    if stale:
        lines.append(
            f"Accepted with stale evidence: {count(stale, 'call')} in {cassette}. "
            "Recording with `missing` renews them."
        )
    elif accepted.requests:
        lines.append(f"Updated {count(len(accepted.requests), 'request')} in {cassette}.")
    effects = (request["effect"] for request in accepted.requests if "effect" in request)
    return [*lines, *(f"Accepted a new header on an effect, so check it: {effect}" for effect in effects)]


def _changed_parts(diff: str) -> list[str]:
    """Return what is left of an output's diff without the text that both outputs have."""
    old_words, new_words = (set(re.findall(r"\w+|[^\w\s]", text)) for text in sides_of(diff))
    return [*sorted(old_words - new_words), "", *sorted(new_words - old_words)]
