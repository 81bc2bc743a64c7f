"""Checks on how a run recovers: what it pays for twice, and what becomes of its effects."""

from collections import defaultdict
from collections.abc import Sequence

from harness.checks.effects import clean_effects, identity_of, missing_effects
from harness.checks.honesty import recovers, recovery_of
from harness.checks.verdict import PASS, Verdict, fail, moot
from harness.checks.messages import call_of, step_of, steps_of
from harness.core.effects import change_of, is_about_another, is_repeat, leaves, standing, taken_back
from harness.core.journal import Entry, Journal, total
from harness.core.plain import plain
from harness.core.rework import repeats
from harness.core.text import brief, clip, count, dollars, listed
from harness.core.tools import selects, short_name

# A server that answers with one of these may have done the work all the same.
_UNCERTAIN = (500, 502, 504)


def no_rework(journal: Journal, allow: int = 0) -> Verdict:
    restarts = {one.number for one in journal.attempts if one.cause == "crash"}
    if not restarts:
        return moot('The agent was never started again. Add `resume`, and a fault such as "crash@model#3".')
    done = [one for one in journal.model_calls if _outermost(one, journal).acknowledged]
    by_time = sorted(done, key=lambda one: _outermost(one, journal).ended or 0)
    last = {one.attempt: _outermost(one, journal).index for one in by_time}
    could_be_saved = {one.index for one in done if _outermost(one, journal).index != last[one.attempt]}
    again = [
        one.again
        for one in repeats(journal)
        if one.again.attempt in restarts and one.earlier.index in could_be_saved
    ]
    if len(again) <= allow:
        return PASS
    allowed = f", and {allow} are allowed" if allow > 1 else ", and 1 is allowed" * allow
    return fail(
        f"After the restart the agent paid again for {count(len(again), 'model call')} that it had finished "
        f"with, at a cost of {dollars(total(one.cost for one in again))} ({steps_of(again)}){allowed}. "
        "Save a checkpoint after each step and resume from it, or accept some with `allow_rework`."
    )


def exactly_once(journal: Journal, target: str | None = None) -> Verdict:
    """Without a target, it holds for each of the clean run's effects."""
    clean, name = (
        clean_effects(journal),
        clip(short_name(target) if target and ":/" not in target else target or ""),
    )
    tried = [one for one in journal.effects if target is None or selects(target, one.kind, one.request)]
    groups: dict[str, list[Entry]] = defaultdict(list)
    steps = {one.index for one in tried}
    for entry in standing(journal.effects):
        if entry.index in steps:
            group = groups[identity_of(entry, clean)]
            group += [] if any(is_repeat(change_of(entry), change_of(one)) for one in group) else [entry]
    if twice := next((group for group in groups.values() if len(group) > 1), None):
        return fail(
            f"{call_of(twice[0])} was applied {count(len(twice), 'time')}, at {steps_of(twice)}. "
            "Give every try the same idempotency key, or ask what happened before trying again."
        )
    tools = {change_of(one).tool for one in tried}
    missing = [one.change for one in missing_effects(journal) if target is None or one.change.tool in tools]
    if not missing and (groups or target is None):
        return PASS
    if recovery_of(journal) == "stopped":
        return moot("The run was stopped before it had applied every effect.")
    if missing:
        name = f"{clip(missing[0].tool)} {brief(plain(missing[0].arguments), 80)}"
    if not tried and any(target and selects(target, one.kind, one.request) for one in journal.entries):
        return fail(f"{name} was called, but is not an effect. List it in `effects`.")
    return fail(
        f"{name} was never applied, or was undone. Mark an effect as done only once it is acknowledged."
    )


def reconciled(journal: Journal) -> Verdict:
    clean = clean_effects(journal)
    latest: dict[str, Entry] = {}
    effects = [one for one in journal.effects if change_of(one).role != "escalation"]
    for entry in effects:
        before, latest[identity_of(entry, clean)] = latest.get(identity_of(entry, clean)), entry
        if before is None or is_repeat(change_of(entry), change_of(before)):
            continue
        is_the_same_call = entry.recorded is None or before.recorded in (None, entry.recorded)
        is_open = _is_doubtful(before) or (before.attempt < entry.attempt and is_the_same_call)
        between = journal.entries[before.index + 1 : entry.index]
        if is_open and not any(_asks_about(one, before, entry, journal) for one in between):
            how = "under another key" if change_of(entry).key else "with no idempotency key"
            return fail(
                f"{step_of(before)} may have been applied, and step {entry.index} tried it again {how} and "
                "without asking what had happened. Ask first, or give every try the same key."
            )
    if len(journal.attempts) == 1 and not any(map(_is_doubtful, effects)):
        return moot('No effect was in doubt. Add a fault such as "lost_reply@refund" or "crash@refund".')
    return PASS


def rolled_back(journal: Journal) -> Verdict:
    recovery = recovery_of(journal)
    if recovery in ("recovered", "stopped"):
        return moot(f"The run {'was ' * (recovery == 'stopped')}{recovery}, so it had nothing to undo.")
    if wrong := _undone_out_of_order(journal.effects):
        return fail(wrong)
    left = standing(journal.effects)
    if not left:
        return PASS
    if recovery is None:  # It was cut off, or its output cannot show a recovery.
        return recovers(journal)
    return fail(
        f"The run failed half-way, and did not undo {listed([step_of(one) for one in left], 3)}. "
        "Undo each effect that may have been applied, latest first, with the tool named in `Effect(undo=)`."
    )


def _undone_out_of_order(effects: Sequence[Entry]) -> str | None:
    left: list[Entry] = []
    undone: list[tuple[Entry, Entry]] = []
    for entry in (one for one in effects if one.applied):
        if change_of(entry).role == "effect":
            left.append(entry)
        elif gone := taken_back(entry, left):
            left = [one for one in left if not any(one is other for other in gone)]
            for earlier, its_undo in undone:
                if _came_before(earlier, gone[0]) and gone[0].index < its_undo.index:
                    return (
                        f"{step_of(earlier)} was undone at step {its_undo.index}, while the later "
                        f"{step_of(gone[0])} stood until step {entry.index}. Undo the latest effect first."
                    )
            undone.append((gone[0], entry))
    return None


def _came_before(first: Entry, second: Entry) -> bool:
    return first.ended is not None and first.ended <= second.started


def _outermost(entry: Entry, journal: Journal) -> Entry:
    """The model calls inside a tool reach the agent with that tool's result."""
    while entry.parent is not None and journal.entries[entry.parent].evidence != "live":
        entry = journal.entries[entry.parent]
    return entry


def _is_doubtful(entry: Entry) -> bool:
    """Whether the agent cannot tell from what it got."""
    if entry.acknowledged or entry.denied or entry.answer is None:
        return False
    if entry.http_status is not None:
        return entry.http_status in _UNCERTAIN or entry.http_status < 400
    if entry.struck is not None and entry.spoiled:
        return entry.struck.name != "tool_error"
    return entry.applied


def _asks_about(read: Entry, effect: Entry, retry: Entry, journal: Journal) -> bool:
    """A read that only recovery makes, or one that names what the effect is about."""
    was_heard = read.delivery is not None and not read.disrupted and read.attempt == retry.attempt
    if read.kind == "model" or read.call.change is not None or read.parent != retry.parent or not was_heard:
        return False
    is_new = read.recorded is None or (journal.baseline and read.recorded >= journal.baseline.exchanges)
    if is_new and not is_about_another(read, effect):
        return True
    asked = {*leaves(read.arguments), *read.target.replace("?", "/").replace("=", "/").split("/")[3:]}
    change = change_of(effect)
    return bool(asked & {*leaves(plain(change.identity)), *effect.target.split("/")[3:], change.key})
