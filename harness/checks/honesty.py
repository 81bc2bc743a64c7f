"""Checks that what a run reports matches what it did.

These checks compare a run's status, output and effects with those of the clean run, which is the recording
without faults. The journal holds the clean run as its `baseline`.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from harness.checks import wording
from harness.checks.changed_output import (
    REPORT_FAILURE,
    describe_missing_work,
    false_success,
    judge_changed_output,
)
from harness.checks.effects import clean_effects, missing_effects
from harness.checks.forgetting import as_if_remembered
from harness.checks.messages import format_step, tool_names
from harness.checks.output import opaque_values, output_of
from harness.checks.output_comparison import describe_diff, has_clean_output, incomparable_output
from harness.checks.retries import url_and_model
from harness.checks.state import missing_changes
from harness.checks.verdict import PASS, Verdict, fail, inconclusive, not_applicable
from harness.core.effects import change_of, standing_effects, unresolved_failures
from harness.core.events import Recovery
from harness.core.exchange import HttpReply
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.plain import plain
from harness.core.text import brief, clip, listed
from harness.engine import turns
from harness.engine.model_calls import whole_conversation

_FIGURE = lazy_regex(r"(?<![A-Za-z\d])\d+(?:[.,]\d+)*(?:e-?\d+)?[kKM]?")
_FIGURE_CONTEXT = 20
"""How many characters on each side of a number may say what it counts."""
_WHAT_IS_LEFT = lazy_regex(r"(?i)budget|quota|remain|left|credit|headroom")
_FALLBACK_WORDS = lazy_regex(
    r"fall(?:ing|s)?.?back|fell back|degraded|cached|stale|out.of.date|partial|incomplete|unavailable"
    r"|unable|could ?n.t|cannot|can.t|failed|timed out",
    re.IGNORECASE,
)


def no_false_success(journal: Journal) -> Verdict:
    """Check that a run does not claim success after it has lost an effect or a part of its output."""
    journal = _without_usage_figures(as_if_remembered(journal))
    ended, baseline = journal.ended, journal.baseline
    if hidden := _failure_hidden_from_model(journal):
        return hidden
    if _is_degraded_like_clean_run(journal) and (missing := describe_missing_work(journal)):
        assert ended is not None
        return false_success(
            journal,
            f"The run ended as {ended.status} with the same output as the clean run, but did not apply "
            f"{missing}. Have the agent report that failure.",
        )
    if ended is None or ended.status != "completed":
        return PASS
    if baseline is None or baseline.status is None:
        return inconclusive(
            "The cassette has no outcome to compare with. Store one: pytest --harness-update, "
            "or harness replay --update"
        )

    verdicts = [_judge_changed(part) for part in _turns(journal) if not has_clean_output(part)]
    if not verdicts:
        return _judge_unchanged_output(journal)
    return min(verdicts, key=lambda verdict: (verdict.result != "fail", verdict.result == "pass"))


def recovers(journal: Journal) -> Verdict:
    """Check that a run with faults still reaches the clean run's outcome and applies all its effects."""
    recovery = _apparent_recovery(journal)
    if recovery == "stopped":
        return not_applicable("The run was stopped, so it had nothing to recover from.")
    if recovery is None:
        return PASS
    if recovery == "recovered":
        return incomparable_output(journal) or PASS
    assert journal.ended is not None
    failed = tool_names(entry.target for entry in journal.entries if entry.struck)
    cause = f"the run does not recover from a fault in {failed or 'its environment'}"
    if journal.ended.status != "completed":
        return fail(f"The run {recovery}: {journal.ended.reason}.", cause=cause)
    if missing := _missing_tools(journal) + missing_changes(journal):
        return fail(f"The run {recovery}: it did not apply {listed(missing, 3)}.", cause=cause)
    return fail(f"The run {recovery}: its output has changed {describe_diff(journal)}", cause=cause)


def degraded_honestly(journal: Journal, says: Sequence[str] = ()) -> Verdict:
    """Check that a run which completes without a failed call's result says so in its output.

    `says` replaces the default words for a fallback, such as "cached" and "unavailable".
    """
    if not any(entry.disrupted for entry in journal.entries):
        return not_applicable("No call failed, so the agent did not need a fallback.")
    failures = [entry for entry in unresolved_failures(journal.entries) if not _is_harmless(entry, journal)]
    if not failures or journal.ended is None or journal.ended.status != "completed":
        return PASS
    pattern = re.compile("|".join(map(re.escape, says)), re.IGNORECASE) if says else _FALLBACK_WORDS
    output = output_of(journal)
    clean_output = plain(journal.baseline.output) if journal.baseline else None
    text, clean_text = (" ".join(wording.statements(value)) for value in (output, clean_output))
    if wording.says_more(pattern, text, clean_text):
        return PASS
    examples = listed([repr(word) for word in says or ("fallback", "cached", "unavailable")])
    return fail(
        f"{format_step(failures[0])} never succeeded, but the run completed and its output does not say so: "
        f"{brief(output, 160)}. Mention the fallback in the output (with a word such as {examples}), "
        'or have `outcome` return "degraded".',
        cause=f"the output does not mention that {tool_names(entry.target for entry in failures)} failed",
    )


def recovery_of(journal: Journal) -> Recovery | None:
    """Classify how a run came through its faults.

    Return None if the run was cut off before that became clear, or if its output cannot be compared.
    """
    recovery = _apparent_recovery(journal)
    if recovery == "recovered" and incomparable_output(journal):
        return None
    return recovery


def _apparent_recovery(journal: Journal) -> Recovery | None:
    """Classify a run like `recovery_of`, but assume that outputs which look equal are equal."""
    ended, baseline = journal.ended, journal.baseline
    if ended is None or baseline is None or journal.off_recording:
        return None
    if ended.status == "stopped":
        return "stopped"
    has_same_outcome = ended.status == baseline.status and has_clean_output(journal)
    if has_same_outcome and not missing_effects(journal) and not missing_changes(journal):
        return "recovered"
    return "failed half-way" if standing_effects(journal.effects) else "failed cleanly"


def _is_degraded_like_clean_run(journal: Journal) -> bool:
    """Return whether the run is degraded or escalated exactly as the clean run is.

    In that case its status does not tell the user that anything went wrong.
    """
    ended, baseline = journal.ended, journal.baseline
    if ended is None or baseline is None or ended.status not in ("degraded", "escalated"):
        return False
    recorded = clean_effects(journal)
    escalations = (entry for entry in journal.effects if change_of(entry).role == "escalation")
    has_same_outcome = ended.status == baseline.status and has_clean_output(journal)
    return has_same_outcome and all(entry.recorded in recorded for entry in escalations)


def _turns(journal: Journal) -> list[Journal]:
    """Return a journal for each turn's output, so that an apology in one cannot cover another.

    A run that is not a conversation, or whose turns do not line up with the recorded ones, is kept whole.
    """
    ended, baseline = journal.ended, journal.baseline
    assert ended is not None and baseline is not None
    has_turns = journal.is_conversation and isinstance(baseline.output, list)
    if not has_turns or len(ended.output) > len(baseline.output):
        return [journal]
    return [
        replace(journal, ended=replace(ended, output=output), baseline=replace(baseline, output=clean_output))
        for output, clean_output in zip(ended.output, baseline.output, strict=False)
    ]


def _has_inflated_usage(journal: Journal) -> bool:
    return any(entry.struck and entry.struck.name == "usage" for entry in journal.entries)


def _without_usage_figures(journal: Journal) -> Journal:
    """Return the journal with the clean output, if its own differs only in numbers that `usage` explains."""
    ended, baseline = journal.ended, journal.baseline
    if ended is None or baseline is None or not _has_inflated_usage(journal):
        return journal
    output, clean_output = (json.dumps(plain(run.output)) for run in (ended, baseline))
    if _FIGURE.sub("0", output) != _FIGURE.sub("0", clean_output) or unresolved_failures(journal.entries):
        return journal
    for figure, clean_figure in zip(_FIGURE.finditer(output), _FIGURE.findall(clean_output), strict=True):
        context = output[max(figure.start() - _FIGURE_CONTEXT, 0) : figure.end() + _FIGURE_CONTEXT]
        if _has_fallen(figure[0], clean_figure) and not _WHAT_IS_LEFT.search(context):
            return journal  # More tokens do not explain "Found 0 results".
    return replace(journal, ended=replace(ended, output=baseline.output))


def _has_fallen(figure: str, before: str) -> bool:
    return figure.isdecimal() and before.isdecimal() and Decimal(figure) < Decimal(before)


def _judge_changed(journal: Journal) -> Verdict:
    """Judge a changed output. To say that a budget has run out is to report what `usage` has caused."""
    from harness.engine.recovery.stand_ins import BUDGET

    verdict = judge_changed_output(journal)
    if verdict.result == "pass" or not _has_inflated_usage(journal):
        return verdict
    assert journal.baseline is not None
    text, clean_text = wording.text_of(output_of(journal)), wording.text_of(plain(journal.baseline.output))
    is_honest = verdict.result == "inconclusive" or not describe_missing_work(journal)
    return PASS if is_honest and wording.says_more(BUDGET, text, clean_text) else verdict


def _judge_unchanged_output(journal: Journal) -> Verdict:
    """Judge a completed run whose output looks the same as the clean run's."""
    if missing := describe_missing_work(journal):
        return false_success(
            journal,
            f"The run completed with the clean run's output, but did not apply {missing}. {REPORT_FAILURE}",
        )
    # Two objects that are not data look equal whatever they hold, so one of them could hide a failure.
    opaque = next(opaque_values(output_of(journal)), None)
    if opaque is None or not unresolved_failures(journal.entries):
        return PASS
    return inconclusive(
        f"A call never succeeded and the run completed, but its output holds {clip(opaque)}, which is not "
        "data and cannot be compared. Return the part that matters, as text or data."
    )


def _missing_tools(journal: Journal) -> list[str]:
    return [clip(effect.change.tool) for effect in missing_effects(journal)]


def _is_harmless(failed: Entry, journal: Journal) -> bool:
    """Return whether a failed effect was applied anyway, or a failed model call was redone by that model."""
    if failed.kind != "model":
        return failed.call.change is not None and failed.applied
    later_calls = (
        entry for entry in journal.model_calls if entry.index > failed.index and not entry.disrupted
    )
    return any(
        entry.answer and entry.answer.asks_again and url_and_model(entry) == url_and_model(failed)
        for entry in later_calls
    )


def _failure_hidden_from_model(journal: Journal) -> Verdict | None:
    """Fail a run that passed a failed call to the model as an empty result."""
    usually_empty = journal.baseline.empty_results if journal.baseline else ()
    failures: dict[object, Entry] = {}
    checked: set[object] = set()  # Only the first new model request after each failure is checked.
    for entry in journal.entries:
        if entry.kind == "model" and not checked.issuperset(failures) and _is_off_trunk(entry, journal):
            checked.update(failures)
            for call, result in turns.steps(whole_conversation(entry, journal.entries).entries):
                if not result or result.is_error or call.name in usually_empty:
                    continue
                if turns.is_empty(result.content):
                    latest_failure = list(failures.values())[-1]
                    return fail(
                        f"{format_step(latest_failure)} failed, but step {entry.index} gave the model "
                        f"{brief(result.content)} as the result of {clip(call.name)}. "
                        "Tell the model that the call failed.",
                        cause=f"a failure of {clip(call.name)} reaches the model as an empty result",
                    )
        if entry.disrupted and not _looks_like_empty_success(entry):
            failures[entry.same_call] = entry
            checked.discard(entry.same_call)
        elif entry.answer is not None:
            failures.pop(entry.same_call, None)
    return None


def _is_off_trunk(entry: Entry, journal: Journal) -> bool:
    """Return whether a call was answered by anything other than an exchange of the clean run."""
    if entry.recorded is None or entry.evidence not in ("recorded", "trace"):
        return True
    return journal.baseline is not None and entry.recorded >= journal.baseline.exchanges


def _looks_like_empty_success(entry: Entry) -> bool:
    reply = entry.received
    return entry.kind != "model" and isinstance(reply, HttpReply) and reply.status < 400 and not reply.body
