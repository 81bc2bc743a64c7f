"""Copies a captured request's calls of its tools, in the form that the function tap stores them."""

import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import CodeType, FunctionType
from typing import Any, cast

from harness.core.exchange import FunctionRequest
from harness.core.tools import Effect, Read
from harness.taps.functions import name_of, resolve
from harness.taps.functions.calls import DRIVERS
from harness.taps.functions.generators import AsyncStepper, Resumption
from harness.taps.functions.recording import Recording
from harness.taps.functions.tool import Tool, ToolCall
from harness.taps.inside.patches import Patches, acquire
from harness.taps.inside.swap import hooked_code, shape_of

from . import blocks
from .tape import Tape, TapedCall


def listen(block: blocks.Block, tools: Iterable[object], on_end: Callable[[Callable[[], None]], Any]) -> None:
    """Tape a block's calls of these tools. `on_end` is given what restores each function."""
    for given in tools:
        declared = given if isinstance(given, Read | Effect) else Read(given)
        function = resolve(declared.tool)
        on_end(acquire(functools.partial(_hook, function), key=(_hook, function)))
        block.tools[id(_originals[function])] = declared, function


_originals: dict[FunctionType, CodeType] = {}
"""The code of each function that is hooked at present."""


def _hook(function: FunctionType, patches: Patches) -> None:
    original = _originals[function] = function.__code__
    patches.on_undo(lambda: _originals.pop(function))
    function.__code__ = _hooked(original, id(original))
    patches.on_undo(lambda: setattr(function, "__code__", original))


@functools.lru_cache(maxsize=1024)
def _hooked(code: CodeType, identity: int) -> CodeType:
    """Code objects compare by value, so the id is part of the cache's key."""
    return hooked_code(code, _dispatch)


def _dispatch(original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    shape, body = shape_of(original), functools.partial(original, *args, **kwargs)
    place, invocation = blocks.current(), None
    if place and place.block.is_recording and (known := place.block.tools.get(id(original.__code__))):
        tape = cast(Tape, place.block.tape)
        with tape.shielded():
            declared, function = known
            skip = (declared.skip,) if isinstance(declared.skip, str) else declared.skip
            tool = Tool(cast(Any, None), cast(Any, _Port(place, tape)), function, name_of(function), skip)
            tool_call = _TapedToolCall(tool, tool.arguments(args, kwargs), place)
            call = tool_call.open()
            invocation = _Invocation(tape, Recording(tool_call, call, generator="generator" in shape))
    result = body() if invocation is None else DRIVERS[shape](cast(Any, invocation), body)
    return AsyncStepper(result) if shape == "async generator" else result


class _Port:
    """As much of a run's `Port` as it takes to record a tool."""

    def __init__(self, place: blocks.Place, tape: Tape) -> None:
        self._place, self._tape = place, tape

    def open(self, request: FunctionRequest, parent: int | None = None) -> TapedCall:
        return self._place.open(request)

    def report(self, kind: str, message: str) -> None:
        message = message.replace(" was not called, ", " cannot be recorded, ")
        self._tape.spoil(message.replace("List the tool as `live`", "Leave the tool out of `tools`"))


class _TapedToolCall(ToolCall):
    def __init__(self, tool: Tool, arguments: dict[str, Any], place: blocks.Place) -> None:
        super().__init__(tool, arguments, place.parent)
        self._place = place

    def body_scope(self) -> AbstractContextManager[None]:
        return blocks.entered(self._place._replace(parent=self.index))

    def claim_native_traffic(self) -> list[str]:
        return []


class _Invocation:
    """What the function tap's drivers ask of a call and of its recording. It never waits or raises."""

    playback = None
    buffered = False

    def __init__(self, tape: Tape, recording: Recording) -> None:
        self.resumption = Resumption()
        self._tape, self._recording = tape, recording

    @property
    def recording(self) -> "_Invocation":
        return self

    def __enter__(self) -> None:
        self._report("__enter__")

    def __exit__(self, *_: object) -> None:
        self._report("__exit__")

    def yielded(self, item: Any) -> None:
        self._report("yielded", item)

    def returned(self, value: Any) -> None:
        self._report("returned", value)

    def raised(self, error: BaseException) -> None:
        self._report("raised", error)

    def playback_for(self, delivery: None) -> None:
        return None

    def wait_for_turn(self) -> None:
        return None

    async def await_turn(self) -> None:
        return None

    def _report(self, method: str, *arguments: Any) -> None:
        with self._tape.shielded():
            self._recording.resumption = self.resumption
            getattr(self._recording, method)(*arguments)
