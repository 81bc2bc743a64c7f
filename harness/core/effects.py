"""Works out which of a run's side effects are still in place, and which failed calls never succeeded.

An effect "stands" if it was applied and no later call undid it. An undo carries no reference to the effect
that it reverses, so the two are paired by the values that they have in common.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from harness.core.events import Change
from harness.core.exchange import HttpReply, Json, header
from harness.core.journal import Entry
from harness.core.plain import plain

_ID_FIELD = r"(?:\w+_)?(?:id|ID)|\w+Id"


def standing_effects(effects: Iterable[Entry]) -> list[Entry]:
    """Return the effects that were applied and not undone. Undos and escalations are not included."""
    standing, _ = apply_undos(effects)
    return standing


def apply_undos(effects: Iterable[Entry]) -> tuple[list[Entry], list[tuple[Entry, Entry]]]:
    """Return the effects that stand, and each effect that was undone with its undo, in the undos' order."""
    standing: list[Entry] = []
    undos = []
    for entry in effects:
        if not entry.applied:
            continue
        if change_of(entry).role == "effect":
            standing.append(entry)
        elif undone := undone_by(entry, standing):
            standing = without(standing, undone)
            undos.append((undone[0], entry))
    return standing, undos


def without(entries: Iterable[Entry], removed: Sequence[Entry]) -> list[Entry]:
    """Return the entries that are not in `removed`, comparing by identity."""
    return [entry for entry in entries if not any(entry is other for other in removed)]


def undone_by(undo: Entry, effects: Sequence[Entry]) -> list[Entry]:
    """Return the effect that an undo reverses, together with any deduplicated repeats of that effect.

    The best match wins, and the latest effect wins a tie. The list is empty if no effect matches.
    """
    change = change_of(undo)
    candidates = [effect for effect in effects if change.undoes and change_of(effect).target == change.undoes]
    scored = [
        (score, effect.index, effect) for effect in candidates if (score := _match_score(undo, effect)) >= 0
    ]
    if not scored:
        return []
    _, _, best = max(scored, key=lambda match: match[:2])
    return [
        effect for effect in candidates if effect is best or is_repeat(change_of(effect), change_of(best))
    ]


def is_repeat(change: Change, earlier: Change) -> bool:
    """Return whether the receiving service would treat `change` as a repeat of `earlier`, and ignore it."""
    is_deduplicated = change.idempotent or (change.key is not None and change.key == earlier.key)
    return is_deduplicated and (change.tool, change.arguments) == (earlier.tool, earlier.arguments)


def change_of(entry: Entry) -> Change:
    """Return the `Change` of an entry, which must be one of `Journal.effects`."""
    assert entry.call.change is not None
    return entry.call.change


def unresolved_failures(entries: Sequence[Entry]) -> list[Entry]:
    """Return the calls that a fault disrupted and that no later retry completed."""
    failures: dict[tuple[str, int], Entry] = {}
    for entry in entries:
        if entry.disrupted:
            failures[entry.same_call] = entry
        elif failures and entry.answer is not None:
            failures.pop(entry.same_call, None)
    return list(failures.values())


def is_permanent(entry: Entry) -> bool:
    """Return whether the call failed in a way that retrying cannot fix."""
    return entry.denied or (entry.http_status in (401, 403) and not is_rate_limited(entry))


def is_rate_limited(entry: Entry) -> bool:
    """Return whether a 403 only asks the client to wait, as GitHub's rate limits do."""
    reply = entry.received
    if not isinstance(reply, HttpReply) or reply.status != 403:
        return False
    return bool(header(reply.headers, "retry-after")) or header(reply.headers, "x-ratelimit-remaining") == "0"


def leaves(value: Json) -> Iterator[str]:
    """Yield every number and non-empty string in a JSON value, as text."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
        yield str(value)


def is_about_another(call: Entry, effect: Entry) -> bool:
    """Return whether a call has a different value for one of the arguments that identify an effect."""
    arguments = call.arguments
    identity = plain(change_of(effect).identity)
    if not isinstance(arguments, dict) or not isinstance(identity, dict):
        return False
    return any(arguments[name] != identity[name] for name in arguments.keys() & identity.keys())


def _match_score(undo: Entry, effect: Entry) -> int:
    """Count the undo's values that also appear in the effect. Return -1 if it is clearly for another one."""
    if is_about_another(undo, effect):
        return -1
    reply = effect.reply
    reply_text = reply.body.decode(errors="replace") if isinstance(reply, HttpReply) else str(reply)
    effect_values = {*leaves(effect.arguments), change_of(effect).key, *effect.target.split("/")[3:]}
    undo_values = {*leaves(undo.arguments), *undo.target.split("/")[3:]}
    names_effect = any(
        value in effect_values or re.search(rf"(?<!\w){re.escape(value)}(?!\w)", reply_text)
        for value in (*leaves(undo.arguments), *_deleted_ids(undo, effect))
    )
    if not names_effect and _takes_id_from_reply(undo, effect, reply_text):
        return -1
    return sum(
        value in effect_values or f'"{value}"' in reply_text or f"'{value}'" in reply_text
        for value in undo_values
    )


def _takes_id_from_reply(undo: Entry, effect: Entry, reply_text: str) -> bool:
    """Return whether the undo takes an id of the kind that the effect's reply contained."""
    fields = set(re.findall(r"""["'](\w+)\\?["']\s*:""", reply_text))
    names = undo.arguments if isinstance(undo.arguments, dict) else {}
    takes_an_id = bool(_deleted_ids(undo, effect)) or any(re.fullmatch(_ID_FIELD, name) for name in names)
    is_shared = any(name in fields and len(names) == 1 for name in names)
    return is_shared or (takes_an_id and any(re.fullmatch(_ID_FIELD, field) for field in fields))


def _deleted_ids(undo: Entry, effect: Entry) -> list[str]:
    """Return ["7"] if the undo is DELETE /holds/7 and the effect is POST /holds, and otherwise []."""
    undo_url = undo.target.partition(" ")[2].partition("?")[0].rstrip("/")
    collection, _, resource_id = undo_url.rpartition("/")
    if undo.target.startswith("DELETE ") and collection == effect.target.partition(" ")[2].rstrip("/"):
        return [unquote(resource_id)]
    return []
