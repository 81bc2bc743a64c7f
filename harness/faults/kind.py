"""What every kind of fault is: a pure function from a call and its true answer to a delivery."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness.core.exchange import (
    Chunk,
    Delivery,
    FunctionReply,
    HttpReply,
    HttpRequest,
    Kind,
    Raised,
    Reply,
    Request,
)
from harness.core.mcp import McpRequest
from harness.core.usage import Finish, Reading, ToolCall
from harness.dialects.base import Dialect


@dataclass(frozen=True)
class Scene:
    """The call that a fault may strike."""

    kind: Kind
    request: Request
    reply: Reply | None
    """The true reply. A fault that keeps a call from arriving may be asked before there is one."""
    is_effect: bool = False
    raises: str | None = None
    """The exception type that the function was declared with."""
    dialect: Dialect | None = None
    reading: Reading | None = None
    fresh_id: Callable[[], str] = lambda: "call_0"

    @property
    def turn(self) -> Reading | None:
        """The model's turn, if it went well and its dialect can write another."""
        went_well = isinstance(self.reply, HttpReply) and self.reply.status < 400
        return self.reading if went_well and self.dialect and self.dialect.writable else None

    @property
    def is_piped(self) -> bool:
        """Whether it goes to an MCP server over stdio, where there is no status and no page."""
        return isinstance(self.request, McpRequest) and "://" not in self.request.server

    def rewritten(self, text: str, calls: Sequence[ToolCall], finish: Finish) -> Delivery:
        assert self.dialect and self.reading and isinstance(self.request, HttpRequest)
        usage = self.reading.usage
        return Delivery(
            self.dialect.write(self.request, text=text, tool_calls=calls, finish=finish, usage=usage)
        )

    def with_last_call(self, **changes: str) -> Delivery:
        assert self.turn is not None
        *others, last = self.turn.tool_calls
        return self.rewritten(self.turn.text, [*others, replace(last, **changes)], "tool_calls")

    def raising(self, default: type[BaseException], message: str) -> Delivery:
        return Delivery(FunctionReply(error=Raised(self.raises or f"builtins:{default.__name__}", message)))

    def first_part(self, where: str | None = None) -> Reply | None:
        """The stream up to a point inside its last value. None if the reply is not a stream."""
        reply = self.reply
        if isinstance(reply, FunctionReply):
            return (
                type(reply)(items=reply.items[: len(reply.items) // 2]) if reply.items and not where else None
            )
        if reply is None or not reply.streamed or reply.status >= 400 or len(reply.body) < 2:
            return None
        if self.turn is None:
            half = Chunk(0, reply.body[: len(reply.body) // 2])
            return None if where else replace(reply, chunks=(half,))
        assert self.dialect and isinstance(self.request, HttpRequest)
        in_arguments = where == "arguments" or (where is None and self.turn.tool_calls)
        return self.dialect.cut(self.request, self.turn, "arguments" if in_arguments else "text")


class FaultKind(ABC):
    """Subclass this for a fault of your own, and list an instance in the `fault_kinds` option."""

    name: str
    arguments: Sequence[str] = ()
    """What may follow the colon."""
    repeats = True
    """Whether a sweep also tries it from then on."""
    only_when_asked = False
    """Whether a sweep leaves it out unless its `faults` name it."""
    spoils = True
    """Whether it keeps the true reply from the agent."""
    follows = False
    """Whether it goes on to answer every model call that continues the conversation it has struck."""

    @abstractmethod
    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        """What the agent gets instead. None if this fault makes no sense for this call."""

    def accepts(self, argument: str) -> bool:
        return argument in self.arguments

    def arrives(self, argument: str | None) -> bool:
        """Whether the call reaches the other side first, so that an effect applies."""
        return True

    def swept(self, scene: Scene) -> Sequence[str | None]:
        """The arguments that a sweep tries on this call. It drops those that do not fit."""
        return self.arguments or [None]
