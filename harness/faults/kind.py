"""Defines `FaultKind`, the interface of a fault: a pure function from a call and its reply to a delivery."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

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
from harness.core.lazy import dataclass
from harness.core.mcp import McpRequest
from harness.core.usage import Finish, Reading, ToolCall
from harness.dialects.base import Dialect


@dataclass(frozen=True)
class UnresolvedFault:
    """A fault as the user gave it. Its target may be a tool object, which the run resolves to a name."""

    name: str
    target: object
    argument: object
    nth: int
    onward: bool


@dataclass(frozen=True)
class Scene:
    """The call to which a fault may be applied. Members that start with `_` are for the built-in faults."""

    kind: Kind
    """The kind of call, such as "model", "function" or "mcp"."""
    request: Request
    """The agent's request, with its secrets redacted."""
    reply: Reply | None
    """The real reply. It may be None for a fault that stops the call from arriving."""
    is_effect: bool = False
    """Whether the call has a side effect."""
    _raises: str | None = None
    """The exception type that the function was declared with."""
    _dialect: Dialect | None = None
    _reading: Reading | None = None
    _fresh_id: Callable[[], str] = lambda: "call_0"
    _is_summary: bool = False
    """Whether the reply is a summary that takes the place of a conversation's history."""

    @property
    def _turn(self) -> Reading | None:
        """The model's turn, if the call succeeded and its dialect can write replies."""
        succeeded = isinstance(self.reply, HttpReply) and self.reply.status < 400
        if succeeded and self._dialect and self._dialect.writable:
            return self._reading
        return None

    @property
    def _is_stdio(self) -> bool:
        """Whether the call goes to an MCP server over stdio, which has no HTTP status and no HTML pages."""
        return isinstance(self.request, McpRequest) and "://" not in self.request.server

    def _rewritten(self, text: str, calls: Sequence[ToolCall], finish: Finish) -> Delivery:
        """Return a delivery in which the model gives this turn instead, with the same usage."""
        assert self._dialect and self._reading and isinstance(self.request, HttpRequest)
        usage = self._reading.usage
        return Delivery(
            self._dialect.write(self.request, text=text, tool_calls=calls, finish=finish, usage=usage)
        )

    def _with_last_call(self, **changes: str) -> Delivery:
        """Return a delivery in which these fields of the model's last tool call are changed."""
        assert self._turn is not None
        *others, last = self._turn.tool_calls
        return self._rewritten(self._turn.text, [*others, replace(last, **changes)], "tool_calls")

    def raising(self, default: type[BaseException], message: str) -> Delivery:
        """Return a delivery in which the function raises its declared exception type, or else `default`."""
        return self._raising_after(None, default, message)

    def _raising_after(self, part: Reply | None, default: type[BaseException], message: str) -> Delivery:
        """Do the same as `raising`, but have a generator yield the items in `part` first."""
        error = Raised(self._raises or f"builtins:{default.__name__}", message)
        return Delivery(FunctionReply(None, error, part.items if isinstance(part, FunctionReply) else None))

    def _first_part(self, where: str | None = None) -> Reply | None:
        """Return the stream up to a point inside its last value, or None if it cannot be cut.

        `where` is "text" or "arguments" to choose the value, which only a model's stream allows.
        """
        reply = self.reply
        if isinstance(reply, FunctionReply):
            if where or not reply.items:
                return None
            return type(reply)(items=reply.items[: len(reply.items) // 2])
        if reply is None or not reply.streamed or reply.status >= 400 or len(reply.body) < 2:
            return None
        if self._turn is None:
            if where:
                return None
            return replace(reply, chunks=(Chunk(0, reply.body[: len(reply.body) // 2]),))
        assert self._dialect and isinstance(self.request, HttpRequest)
        in_arguments = where == "arguments" or (where is None and self._turn.tool_calls)
        return self._dialect.cut(self.request, self._turn, "arguments" if in_arguments else "text")


class FaultKind(ABC):
    """A kind of fault. To add your own, subclass this and list an instance in the `fault_kinds` option."""

    name: str
    """The name that selects this fault, such as "timeout" in "timeout@model"."""
    arguments: Sequence[str] = ()
    """The arguments that may follow the name and a colon."""
    repeats = True
    """Whether a sweep also tries the fault with `+`, which applies it to retries and later calls."""
    only_when_asked = False
    """Whether a sweep skips this fault unless its `faults` option names it."""
    spoils = True
    """Whether the fault prevents the agent from receiving the real reply."""
    follows = False
    """Whether the fault, once applied, also answers every later model call in the same conversation."""

    @abstractmethod
    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        """Return what the agent receives instead of the real reply, or None if the fault does not apply."""

    def accepts(self, argument: str) -> bool:
        """Return whether `argument` is valid for this fault. By default it must be in `arguments`."""
        return argument in self.arguments

    def arrives(self, argument: str | None) -> bool:
        """Return whether the call still reaches the other side, so that its effect is applied."""
        return True

    def swept(self, scene: Scene) -> Sequence[str | None]:
        """Return the arguments that a sweep tries on this call, where None means no argument.

        The sweep drops any for which `strike` returns None.
        """
        return self.arguments or [None]
