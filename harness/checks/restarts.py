"""Checks on recovery after a crash or a failure: repeated model calls, and what happens to effects."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

from harness.checks.effects import clean_effects, effect_identity, ended_before, missing_effects
from harness.checks.honesty import recovers, recovery_of
from harness.checks.messages import format_call, format_effect, format_step, format_steps, tool_names
from harness.checks.verdict import PASS, Verdict, fail, not_applicable
from harness.core.effects import (
    apply_undos,
    change_of,
    is_about_another,
    is_repeat,
    leaves,
    standing_effects,
)
from harness.core.journal import Entry, Journal, repeated_model_calls, total
from harness.core.plain import plain
from harness.core.text import clip, count, dollars, listed
from harness.core.tools import selects, short_name

# A server that answers with one of these may still have done the work.
_UNCERTAIN_STATUSES = (500, 502, 504)


def no_rework(journal: Journal, allow: int = 0) -> Verdict:
    """Check that after a crash the agent repeats at most `allow` model calls that it could have saved."""
    restarts = {attempt.number for attempt in journal.attempts if attempt.cause == "crash"}
    if not restarts:
        return not_applicable(
            'The agent was never restarted. Add `resume`, and a fault such as "crash@model#3".'
        )
    saveable = _saveable_model_calls(journal)
    repeated = [
        repeat.again
        for repeat in repeated_model_calls(journal)
        if repeat.again.attempt in restarts and repeat.earlier.index in saveable
    ]
    if len(repeated) <= allow:
        return PASS
    cost = total(entry.cost for entry in repeated)
    detail = f" The limit is {allow}." if allow else ""
    return fail(
        f"After the restart the agent paid again for {count(len(repeated), 'model call')} that had already "
        f"finished, at a cost of {dollars(cost)} ({format_steps(repeated)}).{detail} Save a checkpoint "
        "after each step and resume from it, or allow some repeats with `allow_rework`.",
        cause="a restart pays again for model calls that had finished",
    )


def exactly_once(journal: Journal, target: str | None = None) -> Verdict:
    """Check that each effect of `target` is applied exactly once. Without a target, check every effect."""
    attempted = [
        entry for entry in journal.effects if target is None or selects(target, entry.kind, entry.request)
    ]
    groups = _standing_by_identity(journal, attempted)
    if repeated := [group for group in groups if len(group) > 1]:
        first = repeated[0]
        return fail(
            f"{format_call(first[0])} was applied {count(len(first), 'time')}, at {format_steps(first)}. "
            "Send the same idempotency key with every retry, or check whether the first call succeeded "
            "before retrying.",
            cause=f"{tool_names(group[0].target for group in repeated)} is applied more than once",
        )

    tools = {change_of(entry).tool for entry in attempted}
    missing = [effect for effect in missing_effects(journal) if target is None or effect.change.tool in tools]
    if not missing and (groups or target is None):
        return PASS
    if recovery_of(journal) == "stopped":
        return not_applicable("The run was stopped before it had applied every effect.")
    if missing:
        name = format_effect(missing[0].change)
    else:
        assert target is not None
        name = clip(target if ":/" in target else short_name(target))
    if target and not attempted and any(selects(target, call.kind, call.request) for call in journal.entries):
        return fail(f"{name} was called, but is not an effect. List it in `effects`.")
    return fail(
        f"{name} was never applied, or was undone. Mark an effect as done only after its call has succeeded.",
        cause=f"{tool_names(effect.change.tool for effect in missing) or name} is never applied",
    )


def reconciled(journal: Journal) -> Verdict:
    """Check that an effect with an unknown result is retried only under the same key, or after a look-up.

    The result is unknown after a restart, or if the reply was lost, unreadable, or a 500, 502 or 504. Whether
    the agent heeds what it looked up is left to `no_duplicate_effects`.
    """
    clean = clean_effects(journal)
    latest: dict[str, Entry] = {}
    effects = [entry for entry in journal.effects if change_of(entry).role != "escalation"]
    for entry in effects:
        identity = effect_identity(entry, clean)
        previous = latest.get(identity)
        latest[identity] = entry
        if previous is None or is_repeat(change_of(entry), change_of(previous)):
            continue
        is_same_call = entry.recorded is None or previous.recorded in (None, entry.recorded)
        is_unknown = _is_in_doubt(previous) or (previous.attempt < entry.attempt and is_same_call)
        between = journal.entries[previous.index + 1 : entry.index]
        if is_unknown and not any(_is_status_query(call, previous, entry, journal) for call in between):
            how = "with a different idempotency key" if change_of(entry).key else "with no idempotency key"
            return fail(
                f"{format_step(previous)} may have been applied, but step {entry.index} retried it {how} "
                "and without checking first. Look up whether it succeeded, or send the same key with "
                "every retry.",
                cause=f"{tool_names([entry.target])} is retried blindly when its result is unknown",
            )
    if len(journal.attempts) == 1 and not any(map(_is_in_doubt, effects)):
        return not_applicable(
            'No effect was in doubt. Add a fault such as "lost_reply@refund" or "crash@refund".'
        )
    return PASS


def rolled_back(journal: Journal) -> Verdict:
    """Check that a run which fails undoes all its effects, latest first."""
    recovery = recovery_of(journal)
    if recovery == "recovered":
        return not_applicable("The run recovered, so it had nothing to undo.")
    if recovery == "stopped":
        return not_applicable("The run was stopped, so it had nothing to undo.")
    if message := _undone_out_of_order(journal.effects):
        return fail(message, cause="effects are undone in the wrong order")
    standing = standing_effects(journal.effects)
    if not standing:
        return PASS
    if recovery is None:  # The run was cut off, or its output cannot show whether it recovered.
        return recovers(journal)
    return fail(
        f"The run failed half-way, and did not undo {listed([format_step(entry) for entry in standing], 3)}. "
        "Undo each effect that may have been applied, latest first, with the tool named in `Effect(undo=)`.",
        cause=f"{tool_names(entry.target for entry in standing)} is not undone when the run fails",
    )


def _saveable_model_calls(journal: Journal) -> set[int]:
    """Return the indexes of the model calls whose results the agent had time to save.

    The last result of each attempt is left out, because the crash may have come before its checkpoint.
    """
    calls = [(entry, _delivering_call(entry, journal)) for entry in journal.model_calls]
    delivered = [(entry, outer) for entry, outer in calls if outer.acknowledged]
    delivered.sort(key=lambda pair: pair[1].ended or 0)
    last_of_attempt = {entry.attempt: outer.index for entry, outer in delivered}
    return {entry.index for entry, outer in delivered if outer.index != last_of_attempt[entry.attempt]}


def _delivering_call(entry: Entry, journal: Journal) -> Entry:
    """Return the call whose reply brings this result to the agent: the replayed tool around it, if any."""
    while entry.parent is not None and journal.entries[entry.parent].evidence != "live":
        entry = journal.entries[entry.parent]
    return entry


def _standing_by_identity(journal: Journal, attempted: Sequence[Entry]) -> list[list[Entry]]:
    """Group the attempted effects that still stand by identity, without the repeats that change nothing."""
    clean = clean_effects(journal)
    indexes = {entry.index for entry in attempted}
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in standing_effects(journal.effects):
        if entry.index in indexes:
            group = groups[effect_identity(entry, clean)]
            if not any(is_repeat(change_of(entry), change_of(earlier)) for earlier in group):
                group.append(entry)
    return list(groups.values())


def _undone_out_of_order(effects: Sequence[Entry]) -> str | None:
    """Describe an effect that was undone while a later one still stood, or return None."""
    _, undos = apply_undos(effects)
    for (earlier, earlier_undo), (effect, undo) in combinations(undos, 2):
        if ended_before(earlier, effect) and effect.index < earlier_undo.index:
            return (
                f"{format_step(earlier)} was undone at step {earlier_undo.index}, but the later "
                f"{format_step(effect)} was not undone until step {undo.index}. Undo the latest effect first."
            )
    return None


def _is_in_doubt(entry: Entry) -> bool:
    """Return whether the agent cannot tell, from what it received, if the effect was applied."""
    if entry.acknowledged or entry.denied or entry.answer is None:
        return False
    if entry.http_status is not None:
        return entry.http_status in _UNCERTAIN_STATUSES or entry.http_status < 400
    if entry.struck is not None and entry.spoiled:
        return entry.struck.name != "tool_error"
    return entry.applied


def _is_status_query(call: Entry, effect: Entry, retry: Entry, journal: Journal) -> bool:
    """Return whether a call looks up the result of an effect before its retry.

    It must be a read whose reply the agent received. It must also be either a read that the clean run never
    makes, or one that shares a value with the effect.
    """
    was_received = call.delivery is not None and not call.disrupted and call.attempt == retry.attempt
    is_read = call.kind != "model" and call.call.change is None and not journal.is_only_its_calls(call)
    if not is_read or journal.enclosing_call(call) is not journal.enclosing_call(retry) or not was_received:
        return False
    is_new = call.recorded is None or (journal.baseline and call.recorded >= journal.baseline.exchanges)
    if is_new and not is_about_another(call, effect):
        return True
    url_parts = call.target.replace("?", "/").replace("=", "/").split("/")[3:]
    call_values = {*leaves(call.arguments), *url_parts}
    change = change_of(effect)
    effect_values = {*leaves(plain(change.identity)), *effect.target.split("/")[3:], change.key}
    return bool(call_values & effect_values)
