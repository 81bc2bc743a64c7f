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
class Aimed:
    """A fault whose target is still the user's own object. The run turns that into a name."""

    name: str
    target: object
    argument: object
    nth: int
    onward: bool


@dataclass(frozen=True)
class Scene:
    """The call that a fault may strike. The members with an underscore are for the built-in kinds."""

    kind: Kind
    request: Request
    reply: Reply | None
    """The true reply. A fault that keeps a call from arriving may be asked before there is one."""
    is_effect: bool = False
    _raises: str | None = None
    """The exception type that the function was declared with."""
    _dialect: Dialect | None = None
    _reading: Reading | None = None
    _fresh_id: Callable[[], str] = lambda: "call_0"

    @property
    def _turn(self) -> Reading | None:
        """The model's turn, if it went well and its dialect can write another."""
        went_well = isinstance(self.reply, HttpReply) and self.reply.status < 400
        return self._reading if went_well and self._dialect and self._dialect.writable else None

    @property
    def _is_piped(self) -> bool:
        """Whether it goes to an MCP server over stdio, where there is no status and no page."""
        return isinstance(self.request, McpRequest) and "://" not in self.request.server

    def _rewritten(self, text: str, calls: Sequence[ToolCall], finish: Finish) -> Delivery:
        assert self._dialect and self._reading and isinstance(self.request, HttpRequest)
        usage = self._reading.usage
        return Delivery(
            self._dialect.write(self.request, text=text, tool_calls=calls, finish=finish, usage=usage)
        )

    def _with_last_call(self, **changes: str) -> Delivery:
        assert self._turn is not None
        *others, last = self._turn.tool_calls
        return self._rewritten(self._turn.text, [*others, replace(last, **changes)], "tool_calls")

    def raising(self, default: type[BaseException], message: str) -> Delivery:
        """The function raises the type that it was declared with, or else `default`."""
        return self._raising_after(None, default, message)

    def _raising_after(self, part: Reply | None, default: type[BaseException], message: str) -> Delivery:
        error = Raised(self._raises or f"builtins:{default.__name__}", message)
        return Delivery(FunctionReply(None, error, part.items if isinstance(part, FunctionReply) else None))

    def _first_part(self, where: str | None = None) -> Reply | None:
        """The stream up to a point inside its last value. None if the reply is not a stream."""
        reply = self.reply
        if isinstance(reply, FunctionReply):
            return (
                type(reply)(items=reply.items[: len(reply.items) // 2]) if reply.items and not where else None
            )
        if reply is None or not reply.streamed or reply.status >= 400 or len(reply.body) < 2:
            return None
        if self._turn is None:
            half = Chunk(0, reply.body[: len(reply.body) // 2])
            return None if where else replace(reply, chunks=(half,))
        assert self._dialect and isinstance(self.request, HttpRequest)
        in_arguments = where == "arguments" or (where is None and self._turn.tool_calls)
        return self._dialect.cut(self.request, self._turn, "arguments" if in_arguments else "text")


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
