"""The waits of a tap: for some time to pass, or for its turn among calls that overlap."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from harness.taps.call import Call
from harness.taps.inside.compat import running_loop
from harness.taps.inside.scope import OUTSIDE, inherited
from harness.taps.port import Port

if TYPE_CHECKING:
    from concurrent.futures import Future

_POLL_INTERVAL = 0.02


def wait_for_turn(port: Port, call: Call, point: Literal["begin", "end"] = "end") -> None:
    """Block until the agent may see this point of the call."""
    # The garbage collector can close a response in the middle of the harness's own work.
    if inherited() is not OUTSIDE and (gate := port.turn(call.index, point)) is not None:
        gate.result()


async def await_turn(port: Port, call: Call, point: Literal["begin", "end"] = "end") -> None:
    """Do the same as `wait_for_turn`, on the agent's event loop."""
    if (gate := port.turn(call.index, point)) is not None:
        await await_gate(port, gate)


async def await_gate(port: Port, gate: "Future[None]") -> None:
    """Wait on the agent's event loop until a gate is open."""
    if running_loop() is not None:
        await sys.modules["asyncio"].wrap_future(gate)
    while not gate.done():  # Trio cannot await the future, so it has to poll.
        await port.await_(_POLL_INTERVAL)


async def sleep_on_running_loop(seconds: float | None) -> None:
    """Sleep on asyncio's or trio's event loop, for ever if `seconds` is None."""
    if "trio" in sys.modules and "anyio" in sys.modules:
        await sys.modules["anyio"].sleep(float("inf") if seconds is None else seconds)
        return
    import asyncio

    if seconds is None:
        await asyncio.get_running_loop().create_future()
    else:
        await asyncio.sleep(seconds)


def poll_with_turns(
    port: Port, poll_proxy: Callable[[], tuple[bool, float | None]]
) -> tuple[bool, float | None]:
    """Return whether the run's clock may skip, and the seconds until the next delivery or turn, if any."""
    turn = port.next_turn()
    if turn == 0:
        return False, None  # Asking the proxy would wake it, and the turn is waiting for it to be idle.
    quiet, delivery = poll_proxy()
    new_turn = port.next_turn()  # A call may have begun to wait for its turn while the proxy was asked.
    if new_turn == 0:
        return False, None
    due = [seconds for seconds in (turn, new_turn, delivery) if seconds is not None]
    return quiet, min(due, default=None)
