"""What a model call's request and reply mean, in whichever dialect they are."""

from harness.core.conversation import Conversation
from harness.core.exchange import Exchange, HttpReply, HttpRequest, Kind, Reply, Request
from harness.core.usage import Reading, ToolCall
from harness.dialects import Dialect, recognise


def dialect_of(kind: Kind, request: Request) -> Dialect | None:
    return recognise(request) if kind == "model" and isinstance(request, HttpRequest) else None


def read(kind: Kind, request: Request, reply: Reply | None) -> Reading | None:
    if kind != "model" or not isinstance(request, HttpRequest):
        return None
    assert isinstance(reply, HttpReply | None)
    dialect = recognise(request)
    return dialect.read(request, reply) if dialect else Reading()


def reading_of(exchange: Exchange) -> Reading | None:
    return read(exchange.kind, exchange.request, exchange.reply)


def calls_in(exchange: Exchange) -> tuple[ToolCall, ...]:
    reading = reading_of(exchange)
    return reading.tool_calls if reading else ()


def conversation_of(kind: Kind, request: Request) -> Conversation:
    """Empty for anything but a model call whose history can be read."""
    dialect = dialect_of(kind, request)
    if dialect is None or not isinstance(request, HttpRequest):
        return Conversation(None, {}, ())
    return dialect.conversation(request)
