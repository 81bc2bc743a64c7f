"""Turns each call of a tool into an exchange.

There is one driver for each shape of function: plain, coroutine, generator and async generator. Each driver
runs the real body under a `Recording` if the pipeline has no reply for the call, and then performs a
`Playback` if there is one.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Generator
from types import FunctionType
from typing import Any

from harness.core.exchange import Delivery
from harness.taps.inside.swap import shape_of
from harness.taps.port import Port
from harness.taps.turns import await_turn, wait_for_turn

from .generators import AsyncStepper, Resumption
from .playback import Playback
from .recording import Recording
from .tool import Tool, ToolCall


def drive(tool_call: ToolCall, original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make one call of a tool, and return what the function would: a result, a coroutine or a generator."""
    __tracebackhide__ = True
    tool, shape = tool_call.tool, shape_of(original)
    body = functools.partial(original, *args, **kwargs)
    begin = functools.partial(_Invocation, tool, tool_call, "generator" in shape)
    if shape == "coroutine" and tool.port.has_cancelled():
        return _drive_unless_cancelled(tool.port, begin, body)
    result = DRIVERS[shape](begin(), body)
    return tool_call.supervise(result) if shape == "function" else result


class _Invocation:
    """One call of a tool. If `playback` is None, the real body has to run."""

    def __init__(self, tool: Tool, tool_call: ToolCall, generator: bool) -> None:
        __tracebackhide__ = True
        self._tool = tool
        self._call = call = tool_call.open()
        self.recording = Recording(tool_call, call, generator=generator)
        self.playback: Playback | None = None
        if call.delivery is not None:
            self.playback = Playback(tool, call, call.delivery)

    def wait_for_turn(self) -> None:
        """Block until the agent may see the end of the real call."""
        wait_for_turn(self._tool.port, self._call)

    async def await_turn(self) -> None:
        """Do the same as `wait_for_turn`, on the agent's event loop."""
        await await_turn(self._tool.port, self._call)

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
                invocation.wait_for_turn()
                raise
        else:
            if (playback := invocation.playback_for(recording.returned(value))) is None:
                invocation.wait_for_turn()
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
                await invocation.await_turn()
                raise
        else:
            if (playback := invocation.playback_for(recording.returned(value))) is None:
                await invocation.await_turn()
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
                invocation.wait_for_turn()
                return stop.value
        except BaseException as error:
            if (playback := invocation.playback_for(recording.raised(error))) is None:
                invocation.wait_for_turn()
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
                await invocation.await_turn()
                raise
            break
        if not more:
            if (playback := invocation.playback_for(recording.returned(None))) is None:
                await invocation.await_turn()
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


DRIVERS: dict[str, Callable[[_Invocation, Callable[[], Any]], Any]] = {
    "function": _drive_function,
    "coroutine": _drive_coroutine,
    "generator": _drive_generator,
    "async generator": _drive_async_generator,
}
