"""What a run's calls add up to: the effects that still stand, and the failures that were never made good."""

from collections.abc import Iterable, Iterator, Sequence

from harness.core.events import Change
from harness.core.exchange import HttpReply, Json
from harness.core.journal import Entry
from harness.core.plain import plain


def standing(effects: Iterable[Entry]) -> list[Entry]:
    """The effects that were applied and not undone. An undo or an escalation is not one itself."""
    left: list[Entry] = []
    for entry in effects:
        if not entry.applied:
            continue
        if change_of(entry).role == "effect":
            left.append(entry)
        elif undone := taken_back(entry, left):
            left = [one for one in left if not any(one is other for other in undone)]
    return left


def taken_back(undo: Entry, effects: Sequence[Entry]) -> list[Entry]:
    """The effect that this call undoes, with the repeats of it that changed nothing more."""
    change = change_of(undo)
    candidates = [one for one in effects if change.undoes and change_of(one).target == change.undoes]
    scored = [(score, one.index, one) for one in candidates if (score := _likeness(undo, one)) >= 0]
    if not scored:
        return []
    best = max(scored, key=lambda item: item[:2])[2]
    return [one for one in candidates if one is best or is_repeat(change_of(one), change_of(best))]


def is_repeat(change: Change, earlier: Change) -> bool:
    """Whether the other side would take the two for one."""
    is_covered = change.idempotent or (change.key is not None and change.key == earlier.key)
    return is_covered and (change.tool, change.arguments) == (earlier.tool, earlier.arguments)


def change_of(entry: Entry) -> Change:
    assert entry.call.change is not None
    return entry.call.change


def unmended(entries: Sequence[Entry]) -> list[Entry]:
    """The disrupted calls that no later try got through."""
    open_: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        if entry.disrupted:
            open_[entry.same_call] = entry
        elif open_ and entry.answer is not None:
            open_.pop(entry.same_call, None)
    return list(open_.values())


def is_permanent(entry: Entry) -> bool:
    """Whether the failure says that asking again cannot help."""
    return entry.denied or entry.http_status in (401, 403)


def leaves(value: Json) -> Iterator[str]:
    """Each number and text in a JSON value."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
        yield str(value)


def _likeness(undo: Entry, effect: Entry) -> int:
    """How many of an undo's values the effect holds. Negative if they plainly speak of different things."""
    asked, done = undo.arguments, plain(change_of(effect).identity)
    named = isinstance(asked, dict) and isinstance(done, dict)
    if named and any(asked[name] != done[name] for name in asked.keys() & done.keys()):
        return -1
    reply = effect.reply
    receipt = reply.body.decode(errors="replace") if isinstance(reply, HttpReply) else str(reply)
    held = {*leaves(effect.arguments), change_of(effect).key, *effect.target.split("/")[3:]}
    values = {*leaves(asked), *undo.target.split("/")[3:]}
    return sum(value in held or f'"{value}"' in receipt or f"'{value}'" in receipt for value in values)
