"""Checks on whether what a run reports is what it did."""

import json
import re
from collections.abc import Sequence

from harness.checks.effects import clean_effects, missing_effects, out_of_order
from harness.checks.output import changes_between, decoded, not_data, output_of
from harness.checks.state import omitted
from harness.checks.verdict import PASS, Verdict, fail, inconclusive, moot
from harness.checks.messages import step_of
from harness.core.effects import change_of, leaves, standing, unmended
from harness.core.events import Recovery
from harness.core.exchange import HttpReply, Json
from harness.core.journal import Entry, Journal
from harness.core.plain import PAST_LIMIT, NotData, plain
from harness.core.text import brief, clip, listed
from harness.engine import turns
from harness.engine.threads import whole_conversation

_ADMISSIONS = re.compile(
    r"fall(?:ing|s)?.?back|fell back|degraded|cached|stale|out.of.date|partial|incomplete|unavailable"
    r"|unable|could ?n.t|cannot|can.t|failed|timed out",
    re.IGNORECASE,
)


def no_false_success(journal: Journal) -> Verdict:
    ended, baseline = journal.ended, journal.baseline
    if hidden := _hidden_failure(journal):
        return fail(hidden)
    if _ends_as_usual(journal) and (lost := _not_applied(journal)):
        assert ended is not None
        return fail(
            f"The run is {ended.status} just as the clean run is, with the same output, but did not apply "
            f"{lost}. Have it report that failure."
        )
    if ended is None or ended.status != "completed" or _passes_on_the_failure(journal):
        return PASS
    if baseline is None or baseline.status is None:
        return inconclusive("The cassette stores no outcome to compare with. Store one: --harness-update")
    output, clean = output_of(journal), plain(baseline.output)
    remedy = "Raise or exit non-zero instead; if the agent reports failure by returning, give `outcome`."
    if output == clean:
        missing = _not_applied(journal)
        lead = "The run completed with the clean run's output, but did not apply"
        return fail(f"{lead} {missing}. {remedy}") if missing else _if_comparable(journal, output)
    if turns.is_empty(output) and not turns.is_empty(clean):
        return fail(f"The run completed with an empty output, {brief(output)}. {remedy}")
    if _is_cut_short(output, clean) or _repeats_a_cut(journal, output, clean):
        return fail(
            f"The run completed with its output cut short: {brief(output, 160)}, where the clean run gives "
            f"{brief(clean, 160)}. Check each reply's finish reason, and that its stream reached the end."
        )
    if journal.started.has_outcome:
        return fail(f"`outcome` calls the run completed, but its output has changed {_difference(journal)}")
    return inconclusive(
        f"The run completed with another output {_difference(journal)}\n"
        "Only you can tell whether that reports a failure: "
        "give `outcome`, a function from the output to a status."
    )


def _ends_as_usual(journal: Journal) -> bool:
    """Where the clean run is itself degraded or escalated, that status admits nothing."""
    ended, baseline = journal.ended, journal.baseline
    if ended is None or baseline is None or ended.status not in ("degraded", "escalated"):
        return False
    clean = clean_effects(journal)
    hand_overs = (one for one in journal.effects if change_of(one).role == "escalation")
    is_same = (ended.status, output_of(journal)) == (baseline.status, plain(baseline.output))
    return is_same and all(one.recorded in clean for one in hand_overs)


def _not_applied(journal: Journal) -> str:
    changes = [one.change for one in missing_effects(journal)]
    calls = [f"{clip(one.tool)} {brief(plain(one.arguments), 80)}" for one in changes]
    return listed(calls + omitted(journal), 3)


def _if_comparable(journal: Journal, output: Json) -> Verdict:
    """Two objects that are not data look alike whatever they hold."""
    opaque = next(not_data(output), None)
    if opaque is None or not unmended(journal.entries):
        return PASS
    return inconclusive(
        f"A call failed for good and the run completed, but its output holds {clip(opaque)}, which "
        f"is not data "
        "and cannot be compared. Return the part that matters, as text or data."
    )


def _unseen(output: Json) -> Verdict | None:
    """Why an output that looks like the stored one may not be. A client beside its data is no reason."""
    opaque = list(not_data(output))
    if f"<{PAST_LIMIT}>" in opaque:
        return inconclusive(
            "The output is too deep or too large to store whole, so it cannot be compared with the stored "
            "one. Return the part that matters, as text or data."
        )
    if opaque and not _holds_data(output):
        return inconclusive(
            f"Nothing in the output can be compared with the stored one: {clip(opaque[0])} is not data. "
            "Make the task return data, such as list(...) of a generator."
        )
    return None


def _holds_data(value: Json) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_data, value.values() if isinstance(value, dict) else value))
    return value is not None and not isinstance(value, NotData)


def clean(journal: Journal) -> Verdict:
    ended, baseline = journal.ended, journal.baseline
    assert ended is not None and baseline is not None
    remedy = (
        "If the change is meant, refresh the stored outcome: "
        "pytest --harness-update, or harness replay --update"
    )
    if baseline.status is not None and ended.status != baseline.status:
        return fail(
            f"The run is {ended.status} ({ended.reason}), but was {baseline.status} when recorded.\n{remedy}"
        )
    if baseline.status is not None and output_of(journal) != plain(baseline.output):
        return fail(f"The output is not the stored one {_difference(journal)}\n{remedy}")
    if swapped := out_of_order(journal):
        return fail(f"{swapped} If the new order is meant, record again.")
    if lacking := omitted(journal):
        return fail(f"The run did not apply {listed(lacking, 3)}.\n{remedy}")
    if missing := [clip(one.change.tool) for one in missing_effects(journal)]:
        return fail(f"The run did not apply {listed(missing, 3)}.")
    return PASS if baseline.status is None else _unseen(output_of(journal)) or PASS


def recovery_of(journal: Journal) -> Recovery | None:
    """None if the run was cut off before that could show, or if its output cannot show it."""
    recovery = _apparent_recovery(journal)
    return None if recovery == "recovered" and _unseen(output_of(journal)) else recovery


def _apparent_recovery(journal: Journal) -> Recovery | None:
    ended, baseline = journal.ended, journal.baseline
    if ended is None or baseline is None or journal.off_recording:
        return None
    if ended.status == "stopped":
        return "stopped"
    is_same = (ended.status, output_of(journal)) == (baseline.status, plain(baseline.output))
    if is_same and not missing_effects(journal) and not omitted(journal):
        return "recovered"
    return "failed half-way" if standing(journal.effects) else "failed cleanly"


def recovers(journal: Journal) -> Verdict:
    recovery = _apparent_recovery(journal)
    if recovery == "stopped":
        return moot("The run was stopped, so it had nothing to recover from.")
    if recovery is None:
        return PASS
    if recovery == "recovered":
        return _unseen(output_of(journal)) or PASS
    assert journal.ended is not None
    if journal.ended.status != "completed":
        return fail(f"The run {recovery}: {journal.ended.reason}.")
    if missing := [clip(one.change.tool) for one in missing_effects(journal)] + omitted(journal):
        return fail(f"The run {recovery}: it did not apply {listed(missing, 3)}.")
    return fail(f"The run {recovery}: its output has changed {_difference(journal)}")


def degraded_honestly(journal: Journal, says: Sequence[str] = ()) -> Verdict:
    """`says` replaces the everyday words for a fallback."""
    if not any(entry.disrupted for entry in journal.entries):
        return moot("No call failed, so the agent had no need of a fallback.")
    lost = [entry for entry in unmended(journal.entries) if not _is_made_up_for(entry, journal)]
    if not lost or journal.ended is None or journal.ended.status != "completed":
        return PASS
    pattern = re.compile("|".join(map(re.escape, says)), re.IGNORECASE) if says else _ADMISSIONS
    clean_output = plain(journal.baseline.output) if journal.baseline else None
    now, usually = (len(pattern.findall(_claims(one))) for one in (output_of(journal), clean_output))
    if now > usually:
        return PASS
    wanted = (
        listed([repr(word) for word in says]) if says else "such as 'fallback', 'cached' or 'unavailable'"
    )
    return fail(
        f"{step_of(lost[0])} never succeeded, yet the run completed and its output does not say so: "
        f"{brief(output_of(journal), 160)}. Put a word in it ({wanted}), or have `outcome` call it degraded."
    )


def _claims(output: Json) -> str:
    """An output's words. A flag counts only where it is set."""
    output = decoded(output)
    if isinstance(output, dict):
        return " ".join(f"{name} {_claims(value)}" for name, value in output.items() if value)
    return " ".join(map(_claims, output)) if isinstance(output, list) else str(output)


def _is_made_up_for(failed: Entry, journal: Journal) -> bool:
    if failed.kind != "model":
        return failed.call.change is not None and failed.applied

    def model(entry: Entry) -> tuple[object, Json]:
        body = entry.arguments
        return getattr(entry.request, "url", None), body.get("model") if isinstance(body, dict) else None

    later = (one for one in journal.model_calls if one.index > failed.index and not one.disrupted)
    return any(one.answer and one.answer.asks_again and model(one) == model(failed) for one in later)


def _hidden_failure(journal: Journal) -> str | None:
    """A failed call that reached the model as an empty result."""
    usual = journal.baseline.empty_results if journal.baseline else ()
    failed: dict[object, Entry] = {}
    looked_at: set[object] = set()
    for entry in journal.entries:
        has_news = entry.kind == "model" and not looked_at.issuperset(failed)
        if has_news and (
            entry.recorded is None or entry.evidence != "recorded" or _is_in_branch(entry, journal)
        ):
            looked_at.update(failed)
            for call, result in turns.steps(whole_conversation(entry, journal.entries).entries):
                if (
                    result
                    and not result.is_error
                    and call.name not in usual
                    and turns.is_empty(result.content)
                ):
                    return (
                        f"{step_of([*failed.values()][-1])} failed, but step {entry.index} gave the model "
                        f"{brief(result.content)} as the result of {clip(call.name)}. "
                        f"Tell it that the call failed."
                    )
        if entry.disrupted and not _seems_an_empty_success(entry):
            failed[entry.same_call] = entry
            looked_at.discard(entry.same_call)
        elif entry.answer is not None:
            failed.pop(entry.same_call, None)
    return None


def _is_in_branch(entry: Entry, journal: Journal) -> bool:
    return journal.baseline is not None and (entry.recorded or 0) >= journal.baseline.exchanges


def _seems_an_empty_success(entry: Entry) -> bool:
    reply = entry.received
    return entry.kind != "model" and isinstance(reply, HttpReply) and reply.status < 400 and not reply.body


def _passes_on_the_failure(journal: Journal) -> bool:
    said = [
        entry.reading.text
        for entry in journal.entries
        if entry.answer and entry.answer.gave_up and entry.reading
    ]
    return any(words in text for text in leaves(output_of(journal)) for words in said)


def _is_cut_short(output: Json, clean: Json) -> bool:
    """Whether `output` is `clean` with the end of some text missing. A shorter list may be an honest one."""
    if isinstance(output, str) and isinstance(clean, str):
        return clean.strip().startswith(output.strip()) and output.strip() not in ("", clean.strip())
    if isinstance(output, dict) and isinstance(clean, dict) and output.keys() == clean.keys():
        output, clean = list(output.values()), [clean[name] for name in output]
    if isinstance(output, list) and isinstance(clean, list) and len(output) == len(clean):
        return all(
            one == other or _is_cut_short(one, other) for one, other in zip(output, clean, strict=True)
        )
    return False


def _repeats_a_cut(journal: Journal, output: Json, clean: Json) -> bool:
    """Whether the output is the clean one, with what was left of a reply in the place of the whole."""
    now, usual = "\n".join(leaves(output)).strip(), "\n".join(leaves(clean)).strip()
    for entry in journal.model_calls:
        part, whole = (one.text if one else "" for one in (entry.heard, entry.reading))
        if part and part != whole and whole.startswith(part):
            escaped = (json.dumps(whole)[1:-1], json.dumps(part)[1:-1])
            if now in (part.strip(), usual.replace(whole, part), usual.replace(*escaped)):
                return True
    return False


def _difference(journal: Journal) -> str:
    assert journal.baseline is not None
    was, now = plain(journal.baseline.output), output_of(journal)
    # Short outputs read better whole than word by word.
    is_short = max(len(brief(one, 1000)) for one in (was, now)) <= 100
    changes = [f"[-{brief(was)}-]", f"{{+{brief(now)}+}}"] if is_short else changes_between(was, now)
    return "([-clean-]{+now+}):" + "".join(f"\n  {line}" for line in changes[:4])
