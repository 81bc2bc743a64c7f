"""Describes a tool: which arguments identify a call, which classes it may return, and how its body runs."""

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FunctionType
from typing import TYPE_CHECKING, Any

from harness.core.errors import CheckFailed
from harness.core.exchange import FunctionRequest, Json
from harness.core.limits import PastLimit
from harness.taps.call import Call
from harness.taps.compat import derives_from
from harness.taps.inside import native_sockets
from harness.taps.inside.scope import OUTSIDE, Owner, entered
from harness.taps.inside.swap import Parameters
from harness.taps.inside.touches import Monitor
from harness.taps.port import Port

from . import heap
from .classes import Unstorable
from .contents import content_of
from .encoding import describe, describe_fully
from .receivers import Receiver
from .signatures import defaults_of

if TYPE_CHECKING:
    from harness.taps.inside.touch_detection.observation import Observation

# Frameworks pass these objects to a tool. They differ in every run, so they do not identify a call.
_CONTEXT_CLASSES = {
    "pydantic_ai": ("RunContext",),
    "agents": ("RunContextWrapper", "ToolContext"),
    "langgraph": ("ToolRuntime", "Runtime"),
    "langchain": ("ToolRuntime",),
    "langchain_core": ("BaseCallbackManager", "BaseRunManager"),
    "google": ("ReadonlyContext", "ToolContext"),
    "workflows": ("Context",),
    "mcp": ("Context",),
    "fastmcp": ("Context",),
}
# A RunnableConfig is a plain dict at run time and a callback manager may be None, so these are recognised
# by their annotations.
_CONTEXT_ANNOTATION = re.compile(
    r"\b(RunnableConfig|(Async)?CallbackManagerForToolRun|Injected(State|Store|ToolCallId))\b"
)
_STATE_FIELD = re.compile(r"""InjectedState\((?:field=)?['"](\w+)""")


class Tool:
    """A function that one run treats as a tool. This class is for those that the user has declared."""

    def __init__(
        self,
        owner: Owner,
        port: Port,
        function: FunctionType,
        name: str,
        skip: Sequence[str] = (),
        types: Sequence[type] = (),
        live: bool = False,
    ) -> None:
        self.owner = owner
        self.port = port
        self.function = function
        self.name = name
        """The name under which its calls are journalled. Several functions may share it."""
        self.live = live
        self._types = tuple(types)
        self._parameters = Parameters.of(function.__code__)
        self._given_skip = skip
        self._skip = skipped_parameters(function, skip)

    def overridden_by(self, function: FunctionType) -> "Tool":
        """Return the same tool, as a subclass implements it."""
        return Tool(self.owner, self.port, function, self.name, self._given_skip, self._types, self.live)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], parent: int | None) -> "ToolCall | None":
        """Return the call that these arguments make, or None if the function is to run as ordinary code."""
        return ToolCall(self, self.arguments(args, kwargs), parent)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments that identify a call, by name, and the object of a method as `self`."""
        return self._named_arguments(args, kwargs) | self._receiver(args)

    def at_default(self, arguments: dict[str, Any]) -> tuple[str, ...]:
        """Return the names of the arguments that have their default value."""
        defaults = defaults_of(self.function)
        return tuple(
            name for name, value in defaults.items() if name in arguments and _is_same(arguments[name], value)
        )

    def _receiver(self, args: tuple[Any, ...]) -> dict[str, Receiver]:
        first = "".join(self._parameters.positional[:1])
        if first not in ("self", "cls") or not args or first in self._given_skip or _is_context(args[0]):
            return {}
        receiver = Receiver(args[0], self.function, first, self._given_skip)
        return {"self": receiver} if receiver.is_relevant else {}

    def _named_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments by name. Those in `**kwargs` keep their own names."""
        positional, star, _, double_star = self._parameters
        named = dict(zip(positional, args, strict=False))
        if star:
            named[star] = [value for value in args[len(positional) :] if not _is_context(value)]
        for name, value in kwargs.items():
            # A keyword may repeat the name of a positional-only parameter.
            named[f"{double_star}.{name}" if name in named else name] = value
        return {
            name: value for name, value in named.items() if name not in self._skip and not _is_context(value)
        }

    @property
    def declared_errors(self) -> list[type]:
        """The exceptions that the user has declared the function to raise."""
        return list(self._types)

    def types(self) -> list[type]:
        """Return the classes that decoding may not find by name, such as those defined inside a test."""
        hints = list(_annotations(self.function).values())
        hints += filter(heap.is_class, heap.closure_of(self.function).values())
        return [*self._types, *_classes_in(hints)]


class ToolCall:
    """One call of a tool. It decides what the real body may do, and what happens if it cannot be stored."""

    def __init__(self, tool: Tool, arguments: dict[str, Any], parent: int | None) -> None:
        self.tool = tool
        self.arguments = arguments
        self.parent = parent
        self.index = parent
        """The step that the calls inside this one belong to."""
        self.may_be_replayed = not tool.live
        self.is_running = False
        self.on_open: Callable[[ToolCall], None] | None = None
        self._is_replayable = True
        self._monitor: Monitor | None = None
        self._journalled: dict[str, Json] = {}

    def open(self) -> Call:
        """Begin the exchange."""
        __tracebackhide__ = True
        defaults = self.tool.at_default(self.arguments)
        request = FunctionRequest(self.tool.name, self.described_arguments(), defaults=defaults)
        call = self.tool.port.open(request, self.parent)
        self._journalled = request.arguments
        self.index, self.is_running = call.index, call.delivery is None
        if self.on_open is not None and self.is_running:
            self.on_open(self)
        return call

    def described_arguments(self) -> dict[str, Json]:
        """Return the JSON on which the call is matched."""
        __tracebackhide__ = True
        described, contents = {}, {}
        for name, value in self.arguments.items():
            try:
                described[name] = value.describe() if type(value) is Receiver else describe_fully(value)
            except (PastLimit, Unstorable) as cause:
                is_oversized = isinstance(cause, PastLimit)
                if self.tool.live and not is_oversized:  # It really runs, so nothing rests on its match.
                    described[name] = describe(value)
                    continue
                remedy = "Pass less" if is_oversized else "Pass plain data, such as a list"
                advice = f"{remedy}, or add skip=[{name!r}]."
                problem = f"its argument {name!r} cannot be matched: {cause}. {advice}"
                described[name] = self._describe_unmatchable(value, problem)
            if (content := content_of(value)) is not None:
                contents[name] = content
        return {**described, "$content": contents} if contents else described

    def body_scope(self) -> AbstractContextManager[None]:
        """Return the context in which the real body runs, or one step of it."""
        if self._monitor is None:
            owner, name, observation = self.tool.owner, self.tool.name, self._observation()
            self._monitor = Monitor(
                owner, self.index, name, blocks=False, observation=observation, unguarded=True
            )
        return self._monitor

    def claim_native_traffic(self) -> list[str]:
        """Take the connections that native code has just used to be the body's, and return their peers."""
        return native_sockets.claim_for_tool(self.tool.owner)

    def cannot_replay(self, message: str) -> None:
        """Fail the run, because a replay could not reproduce what the body did."""
        self._is_replayable = False
        self.tool.port.report("unsupported", message)

    def finish(self) -> bool:
        """Note that the real body has ended. Return False if the run was failed on its account."""
        self.is_running = False
        if self._monitor is not None and self._monitor.observation is not None:
            # A tool that runs in every replay may do something else each time.
            self._monitor.observation.end(self._journalled if self.may_be_replayed else None)
        return self._is_replayable

    def supervise(self, result: Any) -> Any:
        """Return what the agent gets for the result of a plain function."""
        return result

    def _observation(self) -> "Observation | None":
        """Return what notes the files and hosts that the body reaches, if the call is a step."""
        if self.index is None or self.index < 0:
            return None
        with entered(OUTSIDE):
            from harness.taps.inside.touch_detection.observation import Observation

        send = functools.partial(self.tool.port.tools.reached, self.index)
        return Observation(self.tool.owner, self.index, send)

    def _describe_unmatchable(self, value: object, problem: str) -> Json:
        __tracebackhide__ = True
        message = f"{self.tool.name} was not called, because {problem}"
        self.tool.port.report("unsupported", message)
        raise CheckFailed(message) from None


def skipped_parameters(function: FunctionType, skip: Sequence[str]) -> set[str]:
    """Return the parameters that are not arguments: `skip`, `self`, `cls` and framework contexts."""
    first = Parameters.of(function.__code__).positional[:1]
    hints = _annotations(function).items()
    contexts = (name for name, hint in hints if _is_context_annotation(hint))
    return {*skip, *(name for name in first if name in ("self", "cls")), *contexts}


def _annotations(function: FunctionType) -> dict[str, Any]:
    """Return a function's annotations, even if they use names that only a type checker imports."""
    if sys.version_info >= (3, 14):
        import annotationlib

        return inspect.get_annotations(function, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(function)


def _is_context_annotation(hint: object) -> bool:
    """Return whether an annotation marks a parameter that a framework fills with its own context.

    A single field of a graph's state is an ordinary argument. The exception is `messages`, whose ids are new
    in each run.
    """
    fields = [getattr(metadata, "field", None) for metadata in getattr(hint, "__metadata__", ())]
    fields += _STATE_FIELD.findall(str(hint))
    return bool(_CONTEXT_ANNOTATION.search(str(hint))) and all(
        field in (None, "messages") for field in fields
    )


def _is_same(value: object, default: object) -> bool:
    """A framework may pass a copy of the default. Only built-in types are compared, so no user code runs."""
    is_simple = type(value) is type(default) and type(value) in (str, int, float, list, dict, tuple)
    return value is default or (is_simple and describe(value) == describe(default))


def _is_context(value: object) -> bool:
    cls = type(value)
    return cls.__module__ != "builtins" and any(
        derives_from(cls, package, *names) for package, names in _CONTEXT_CLASSES.items()
    )


def _classes_in(hints: Iterable[Any]) -> Iterator[type]:
    for hint in hints:
        if issubclass(type(hint), type):
            yield hint
        else:
            yield from _classes_in(typing.get_args(hint))
