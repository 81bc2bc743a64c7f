"""What a run's calls add up to: the effects that still stand, and the failures that were never made good."""

import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from harness.core.events import Change
from harness.core.exchange import HttpReply, Json
from harness.core.journal import Entry
from harness.core.plain import plain

_ID = r"(?:\w+_)?(?:id|ID)|\w+Id"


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


def is_about_another(call: Entry, effect: Entry) -> bool:
    """Whether the call gives another value for a part of the effect's identity."""
    asked, done = call.arguments, plain(change_of(effect).identity)
    named = isinstance(asked, dict) and isinstance(done, dict)
    return named and any(asked[name] != done[name] for name in asked.keys() & done.keys())


def _likeness(undo: Entry, effect: Entry) -> int:
    """How many of an undo's values the effect holds. Negative if they plainly speak of different things."""
    if is_about_another(undo, effect):
        return -1
    reply = effect.reply
    receipt = reply.body.decode(errors="replace") if isinstance(reply, HttpReply) else str(reply)
    held = {*leaves(effect.arguments), change_of(effect).key, *effect.target.split("/")[3:]}
    values = {*leaves(undo.arguments), *undo.target.split("/")[3:]}
    is_named = any(
        value in held or re.search(rf"(?<!\w){re.escape(value)}(?!\w)", receipt)
        for value in (*leaves(undo.arguments), *_below(undo, effect))
    )
    if not is_named and _goes_by_receipt(undo, effect, receipt):
        return -1
    return sum(value in held or f'"{value}"' in receipt or f"'{value}'" in receipt for value in values)


def _goes_by_receipt(undo: Entry, effect: Entry, receipt: str) -> bool:
    """Whether the undo takes an id, of a kind that the effect's reply gave."""
    fields = set(re.findall(r"""["'](\w+)\\?["']\s*:""", receipt))
    names = undo.arguments if isinstance(undo.arguments, dict) else {}
    takes_an_id = bool(_below(undo, effect)) or any(re.fullmatch(_ID, name) for name in names)
    is_shared = any(name in fields and len(names) == 1 for name in names)
    return is_shared or (takes_an_id and any(re.fullmatch(_ID, field) for field in fields))


def _below(undo: Entry, effect: Entry) -> list[str]:
    """The last part of DELETE /holds/7, after POST /holds."""
    folder, _, name = undo.target.partition(" ")[2].partition("?")[0].rstrip("/").rpartition("/")
    is_below = undo.target.startswith("DELETE ") and folder == effect.target.partition(" ")[2].rstrip("/")
    return [unquote(name)] if is_below else []
