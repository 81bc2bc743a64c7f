"""Turns each call of a declared function into an exchange.

There is one driver for each shape of function: plain, coroutine, generator and async generator. Each driver
runs the real body under a `Recording` if the pipeline has no reply for the call, and then performs a
`Playback` if there is one.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from types import FunctionType
from typing import Any

from harness.core.errors import CheckFailed, UsageError
from harness.core.exchange import Delivery, FunctionRequest, Json
from harness.core.limits import PastLimit
from harness.taps.inside import scope
from harness.taps.inside.patches import Patches
from harness.taps.inside.scope import Owner
from harness.taps.inside.swap import shape_of, swap
from harness.taps.port import Port

from .encoding import describe_fully
from .generators import AsyncStepper, Resumption
from .playback import Playback
from .recording import Recording
from .resolve import clear_caches
from .tool import Tool

_tools: dict[tuple[int, FunctionType], Tool] = {}
"""The tapped functions, by the id of their run's owner and the function. Runs may overlap."""


def tap(
    owner: Owner,
    port: Port,
    function: FunctionType,
    *,
    skip: Sequence[str] = (),
    types: Sequence[type] = (),
    live: bool = False,
) -> None:
    """Send this run's calls of `function` to `port`, until the run's hooks are released.

    A `live` tool is never replayed, so it may return what cannot be stored and change its arguments.
    """
    tool = Tool(owner, port, function, skip, types, live)
    key = (id(owner), function)
    for other in list(_tools.values()):
        if other.owner is owner and other.name == tool.name and other.function is not function:
            raise UsageError(
                f"Two different tools are both named {tool.name}, so a cassette could not tell them apart. "
                "Use functools.wraps in their decorator, or give each its own __qualname__."
            )

    def swap_code(patches: Patches) -> None:
        # A warm cache would hide calls from this run, and carry replayed values out of it.
        clear_caches(function)
        patches.on_undo(lambda: clear_caches(function))
        patches.on_undo(swap(function, functools.partial(_dispatch, function)))

    def register(patches: Patches) -> None:
        patches.on_undo(lambda: _tools.pop(key))

    owner.install(swap_code, key=(swap, function))
    owner.install(register, key=key)
    _tools[key] = tool
    if not live:
        owner.replayed.add(tool.name)


def _dispatch(
    function: FunctionType, original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Handle a call of a tapped function. A call from outside the runs that declared it runs as usual."""
    __tracebackhide__ = True
    current_scope, shape = scope.current(), shape_of(original)
    tool = _tools.get((id(current_scope.owner), function))
    if tool is None:
        result = original(*args, **kwargs)
    else:
        body = functools.partial(original, *args, **kwargs)
        begin = functools.partial(
            _Invocation, tool, tool.arguments(args, kwargs), current_scope.parent, "generator" in shape
        )
        if shape == "coroutine" and tool.port.has_cancelled():
            return _drive_unless_cancelled(tool.port, begin, body)
        result = _DRIVERS[shape](begin(), body)
    if shape == "async generator":
        return AsyncStepper(result)
    return result


def _describe_argument(tool: Tool, name: str, value: object) -> Json:
    """Return the JSON on which an argument is matched. Fail the run if the argument is too large."""
    try:
        return describe_fully(value)
    except PastLimit as cause:
        message = (
            f"{tool.name} was not called, because its argument {name!r} cannot be matched: {cause}. "
            f"Pass less, or add skip=[{name!r}]."
        )
    tool.port.report("unsupported", message)
    raise CheckFailed(message)


class _Invocation:
    """One call of a tool. If `playback` is None, the real body has to run."""

    def __init__(self, tool: Tool, arguments: dict[str, Any], parent: int | None, generator: bool) -> None:
        __tracebackhide__ = True
        described = {name: _describe_argument(tool, name, value) for name, value in arguments.items()}
        self._tool = tool
        self._call = call = tool.port.open(FunctionRequest(tool.name, described), parent)
        self.recording = Recording(tool, call, arguments, generator=generator)
        self.playback: Playback | None = None
        if call.delivery is not None:
            self.playback = Playback(tool, call, call.delivery)

    def playback_for(self, delivery: Delivery | None) -> Playback | None:
        """Return the playback that replaces the real outcome, or None if the real outcome stands."""
        if delivery is None:
            return None
        return Playback(self._tool, self._call, delivery, self.recording.originals)


def _drive_function(invocation: _Invocation, body: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    recording, playback = invocation.recording, invocation.playback
    if playback is None:
        try:
            with recording:
                value = body()
        except BaseException as error:
            if (playback := invocation.playback_for(recording.raised(error))) is None:
                raise
        else:
            if (playback := invocation.playback_for(recording.returned(value))) is None:
                return value
    with playback:
        playback.check_shape(generator=False)
        playback.wait()
        return playback.result()


async def _drive_coroutine(invocation: _Invocation, body: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    recording, playback = invocation.recording, invocation.playback
    if playback is None:
        try:
            with recording:
                value = await body()
        except BaseException as error:
            if (playback := invocation.playback_for(recording.raised(error))) is None:
                raise
        else:
            if (playback := invocation.playback_for(recording.returned(value))) is None:
                return value
    with playback:
        playback.check_shape(generator=False)
        await playback.await_()
        return playback.result()


async def _drive_unless_cancelled(
    port: Port, begin: Callable[[], _Invocation], body: Callable[[], Any]
) -> Any:
    """Yield to the event loop before opening the call, so that a pending cancellation arrives first.

    The real body would be cancelled at its first `await`, before it had sent anything.
    """
    await port.await_(0)
    return await _drive_coroutine(begin(), body)


def _drive_generator(invocation: _Invocation, body: Callable[[], Any]) -> Generator[Any, Any, Any]:
    __tracebackhide__ = True
    recording, playback = invocation.recording, invocation.playback
    real: Any = body() if playback is None else None
    while playback is None:
        sent, thrown = recording.resumption
        try:
            with recording:
                item = real.send(sent) if thrown is None else real.throw(thrown)
        except StopIteration as stop:
            if (playback := invocation.playback_for(recording.returned(stop.value))) is None:
                return stop.value
        except BaseException as error:
            if (playback := invocation.playback_for(recording.raised(error))) is None:
                raise
        else:
            recording.yielded(item)
            if not recording.buffered:
                try:
                    recording.resumption = Resumption(sent=(yield item))
                except BaseException as error:
                    recording.resumption = Resumption(thrown=error)
    with playback:
        playback.check_shape(generator=True)
        playback.wait()
        while playback.has_item:
            item = playback.item()
            try:
                resumption = Resumption(sent=(yield item))
            except BaseException as error:
                resumption = Resumption(thrown=error)
            playback.resumed(resumption)
            playback.wait()
        return playback.result()


async def _drive_async_generator(
    invocation: _Invocation, body: Callable[[], Any]
) -> AsyncGenerator[Any, Any]:
    __tracebackhide__ = True
    recording, playback = invocation.recording, invocation.playback
    real: Any = AsyncStepper(body()) if playback is None else None
    while playback is None:
        try:
            with recording:
                more = await real.advance()
        except BaseException as error:
            if (playback := invocation.playback_for(recording.raised(error))) is None:
                raise
            break
        if not more:
            if (playback := invocation.playback_for(recording.returned(None))) is None:
                return
            break
        recording.yielded(real.item)
        if not recording.buffered:
            try:
                recording.resumption = Resumption(sent=(yield real.item))
            except BaseException as error:
                recording.resumption = Resumption(thrown=error)
        sent, thrown = recording.resumption
        if thrown is None:
            real.send(sent)
        else:
            real.throw(thrown)
    with playback:
        playback.check_shape(generator=True)
        await playback.await_()
        while playback.has_item:
            item = playback.item()
            try:
                resumption = Resumption(sent=(yield item))
            except BaseException as error:
                resumption = Resumption(thrown=error)
            playback.resumed(resumption)
            await playback.await_()
        playback.result()


_DRIVERS: dict[str, Callable[[_Invocation, Callable[[], Any]], Any]] = {
    "function": _drive_function,
    "coroutine": _drive_coroutine,
    "generator": _drive_generator,
    "async generator": _drive_async_generator,
}
