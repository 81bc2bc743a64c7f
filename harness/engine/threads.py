"""A model call's whole conversation, with the earlier turns that only the provider holds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.conversation import Called, Conversation, Said
from harness.core.conversation import Entry as Piece
from harness.core.exchange import Exchange
from harness.core.journal import Entry
from harness.core.usage import Reading
from harness.dialects.values import parse
from harness.engine.model_calls import conversation_of, reading_of


def whole_conversation(call: Entry | Exchange, among: Sequence[Entry | Exchange]) -> Conversation:
    """`among` is the run or the trunk to which the call belongs."""
    own = conversation_of(call.kind, call.request)
    if own.after is None and own.thread is None:
        return own
    parts, wanted = [own.entries], own.after
    said: tuple[Piece, ...] | None = None
    for earlier in reversed(among):
        if earlier.kind != "model" or earlier.index >= call.index or not (wanted or own.thread):
            continue
        reading = earlier.heard if isinstance(earlier, Entry) else reading_of(earlier)
        if reading is None or reading.stored is None or wanted not in (None, reading.stored.id):
            continue
        if said is None and not reading.stored.pending:
            said = tuple(_said(reading))
        if reading.stored.fetched:  # The call that began it is further back.
            continue
        before = conversation_of(earlier.kind, earlier.request)
        if wanted or before.thread == own.thread:
            parts += [said or (), before.entries]
            wanted = before.after
        said = None
    if wanted:  # It began outside the run, so its id is all that is known of it.
        parts.append((Said("previous_response", wanted),))
    return replace(own, entries=tuple(piece for part in reversed(parts) for piece in part))


def _said(reading: Reading) -> Iterator[Piece]:
    if reading.text:
        yield Said("assistant", reading.text)
    for call in reading.tool_calls:
        yield Called(call.id, call.name, parse(call.arguments, otherwise=call.arguments))
