"""Parses the request and the reply of a model call, whichever provider's dialect they are in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.conversation import Called, Conversation, Said
from harness.core.conversation import Entry as ConversationEntry
from harness.core.exchange import Exchange, HttpReply, HttpRequest, Kind, Reply, Request
from harness.core.journal import Entry
from harness.core.usage import Reading, ToolCall
from harness.dialects import Dialect, recognise
from harness.dialects.values import parse


def dialect_of(kind: Kind, request: Request) -> Dialect | None:
    """Return the dialect of a model call, or None for any other call."""
    if kind != "model" or not isinstance(request, HttpRequest):
        return None
    return recognise(request)


def read(kind: Kind, request: Request, reply: Reply | None) -> Reading | None:
    """Return the text, tool calls and usage in a model's reply, or None if this is not a model call."""
    if kind != "model" or not isinstance(request, HttpRequest):
        return None
    assert isinstance(reply, HttpReply | None)
    dialect = recognise(request)
    return dialect.read(request, reply) if dialect else Reading()


def reading_of(exchange: Exchange) -> Reading | None:
    """Return the parsed reply of an exchange, or None if it is not a model call."""
    return read(exchange.kind, exchange.request, exchange.reply)


def calls_in(exchange: Exchange) -> tuple[ToolCall, ...]:
    """Return the tool calls that the model asked for in an exchange's reply."""
    reading = reading_of(exchange)
    return reading.tool_calls if reading else ()


def conversation_of(kind: Kind, request: Request) -> Conversation:
    """Return the conversation in a request. It is empty unless this is a model call in a known dialect."""
    dialect = dialect_of(kind, request)
    if dialect is None or not isinstance(request, HttpRequest):
        return Conversation(None, {}, ())
    return dialect.conversation(request)


def whole_conversation(call: Entry | Exchange, among: Sequence[Entry | Exchange]) -> Conversation:
    """Return a call's conversation, including the earlier turns that are stored by the provider.

    A request may refer to a previous response or to a thread instead of resending its history. Those turns
    are rebuilt from `among`, which is the run or the trunk that the call belongs to.
    """
    conversation = conversation_of(call.kind, call.request)
    if conversation.after is None and conversation.thread is None:
        return conversation
    parts = [conversation.entries]  # Newest first.
    previous_id = conversation.after
    reply_entries: tuple[ConversationEntry, ...] | None = None
    for earlier in reversed(among):
        if earlier.kind != "model" or earlier.index >= call.index or not (previous_id or conversation.thread):
            continue
        reading = earlier.received_reading if isinstance(earlier, Entry) else reading_of(earlier)
        if reading is None or reading.stored is None or previous_id not in (None, reading.stored.id):
            continue
        if reply_entries is None and not reading.stored.pending:
            reply_entries = tuple(_reply_entries(reading))
        if reading.stored.fetched:  # This call only fetched the response. An earlier call created it.
            continue
        earlier_conversation = conversation_of(earlier.kind, earlier.request)
        if previous_id or earlier_conversation.thread == conversation.thread:
            parts += [reply_entries or (), earlier_conversation.entries]
            previous_id = earlier_conversation.after
        reply_entries = None
    if previous_id:  # That response was created outside the run, so only its id is known.
        parts.append((Said("previous_response", previous_id),))
    return replace(conversation, entries=tuple(entry for part in reversed(parts) for entry in part))


def _reply_entries(reading: Reading) -> Iterator[ConversationEntry]:
    if reading.text:
        yield Said("assistant", reading.text)
    for call in reading.tool_calls:
        yield Called(call.id, call.name, parse(call.arguments, otherwise=call.arguments))
