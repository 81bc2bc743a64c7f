"""Answers the reads that a fault leads to, and whose true reply the recording cannot give.

A read with arguments from a spoiled model reply asks for something that does not exist, so it fails.

A read that is repeated after an effect may see that effect or not. Serving the old reply to an agent that
checks before it acts would frame that agent, and so both possibilities are weighed:

- If the reply has a field that tracks the effect, such as `"refunded": false`, the effect has set it.
- If it has none and the model asked for the read, the stand-in does the same with either reply. The recorded
  one is served, as `stale` evidence.
- Otherwise the agent's own code may act on a change that cannot be guessed, and the read has no answer.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from harness.core.effects import change_of, leaves
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, HttpReply, Json, Raised, Reply
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpReply, McpRequest, is_protocol, refusal
from harness.dialects.replies import json_reply
from harness.dialects.values import parse
from harness.engine.recovery.script import asks_for, words_of
from harness.engine.recovery.words import Words
from harness.engine.sources import Found

_NOT_FOUND = "nothing was found for these arguments"
_NAME_PART = lazy_regex(r"[A-Z]?[a-z]+")
_IRREGULAR_PARTICIPLES = {"pay": "paid", "payment": "paid", "send": "sent", "hold": "held", "buy": "bought"}
_NEGATIONS = frozenset({"not", "no", "can", "may", "be"})


def spoiled_read_answer(entry: Entry, journal: Journal, raises: str | None) -> Found | None:
    """Return a "not found" error if the read comes from a spoiled model reply, and otherwise None."""
    turn = _latest_turn(entry, journal)
    received = turn and turn.spoiled and turn.received_reading
    if not received or not (received.text or received.tool_calls) or is_protocol(entry.request):
        return None
    # The read must use a value that only the spoiled reply has, or lack one that the true reply had.
    assert turn is not None and turn.reading is not None
    true_words, received_words = (
        Words([reading.text, [call.arguments for call in reading.tool_calls]]).counts.keys()
        for reading in (turn.reading, received)
    )
    request = entry.request
    own_words = words_of(request)
    has_spoiled_value = not own_words.counts.keys().isdisjoint(received_words - true_words)
    lacks_value = own_words.counts.keys().isdisjoint(true_words - received_words)
    is_asked_for = asks_for(received, request) or asks_for(turn.reading, request)
    if not has_spoiled_value and not (lacks_value and is_asked_for):
        return None
    reply: Reply = json_reply(404, {"error": _NOT_FOUND})
    if isinstance(request, McpRequest):
        reply = refusal(request, _NOT_FOUND)
    elif isinstance(request, FunctionRequest):
        reply = FunctionReply(None, Raised(raises or "builtins:LookupError", _NOT_FOUND))
    return Found(Exchange(-1, entry.kind, request, reply), "stand-in")


def stale_read_answer(
    entry: Entry, recorded: Found, effects: Sequence[Entry], journal: Journal
) -> Found | None:
    """Return the answer to a read that was recorded before `effects`, or None if it cannot be known."""
    reply = recorded.exchange.reply
    updated = reply
    for effect in effects:
        updated = _after_effect(entry, updated, effect)
    if updated is not reply:
        return replace(recorded, exchange=replace(recorded.exchange, reply=updated), evidence="stand-in")
    turn = _latest_turn(entry, journal)
    if turn is None or any(effect.index > turn.index for effect in journal.effects):
        return None
    # A turn that led to the effect may have asked for a tool that makes this read as a check.
    is_check = any(_asks_for_effect(turn, effect, journal) for effect in effects)
    is_requested = asks_for(turn.received_reading, entry.request) and not is_check
    return replace(recorded, evidence="stale") if is_requested else None


def _asks_for_effect(turn: Entry, effect: Entry, journal: Journal) -> bool:
    """Return whether this turn repeats the one that led to an effect."""
    earlier = _latest_turn(effect, journal)
    return earlier is not None and earlier.recorded == turn.recorded


def _latest_turn(entry: Entry, journal: Journal) -> Entry | None:
    earlier = reversed(journal.entries[: entry.index])
    return next((call for call in earlier if call.kind == "model" and call.attempt == entry.attempt), None)


def _after_effect(read: Entry, reply: Reply | None, effect: Entry) -> Reply | None:
    """Return the reply with the fields that track this effect set, or the same reply if it has none."""
    request = read.request
    subject = Words(read.arguments if isinstance(request, FunctionRequest) else urlsplit(request.url)[2:4])
    if not any(subject.count(Words(value)) for value in leaves(effect.arguments)):
        return reply  # The read is about something else.
    if isinstance(reply, HttpReply):
        value = parse(reply.body)
        updated = _with_fields_set(value, effect)
        return reply if updated is value else json_reply(reply.status, updated)
    if reply is None or isinstance(reply, McpReply) or not isinstance(request, FunctionRequest):
        return reply
    if reply.value is False and _tracks(request.name.rpartition(":")[2], effect):
        return replace(reply, value=True)
    updated = _with_fields_set(reply.value, effect)
    return reply if updated is reply.value else replace(reply, value=updated)


def _with_fields_set(value: Json, effect: Entry) -> Json:
    if not isinstance(value, dict):
        return value
    arguments = effect.arguments.values() if isinstance(effect.arguments, dict) else ()
    amounts = [item for item in arguments if type(item) in (int, float)]
    changes: dict[str, Json] = {}
    for name, item in value.items():
        if item is False and _tracks(name, effect):
            changes[name] = True
        elif type(item) in (int, float) and item == 0 and len(amounts) == 1 and _tracks(name, effect):
            changes[name] = amounts[0]
    return {**value, **changes} if changes else value


def _tracks(name: str, effect: Entry) -> bool:
    """Return whether a name, such as `is_refunded`, says that an effect, such as `refund`, has happened."""
    parts = {part.lower() for part in _NAME_PART.findall(name)}
    tool = re.split(r"[:/.]", change_of(effect).tool.partition("?")[0].rstrip("/"))[-1]
    for word in _NAME_PART.findall(tool):
        verb = word.lower().removesuffix("s")
        participles = {f"{verb}ed", f"{verb}d", f"{verb}{verb[-1:]}ed", _IRREGULAR_PARTICIPLES.get(verb)}
        if not parts.isdisjoint(participles):
            return parts.isdisjoint(_NEGATIONS)
    return False
