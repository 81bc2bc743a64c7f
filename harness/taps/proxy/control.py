"""The control channel, through which the hooks and the clock in a child process talk to the run.

Each request and each answer is one line holding a JSON object. A request's `op` says what to do.
"""

import json
from typing import Any, Protocol, TypeAlias

from harness.taps.port import Port
from harness.taps.proxy.link import Link

Message: TypeAlias = dict[str, Any]


class Clock(Protocol):
    """The part of the proxy that the channel drives."""

    def poll(self) -> tuple[bool, float | None]:
        """Return whether the proxy is idle, and the seconds until the next delivery is due, if any."""

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead."""


async def serve(link: Link, port: Port, clock: Clock) -> None:
    """Answer requests on a control channel until the child closes it."""
    unfinished = b""
    while data := await link.read():
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in filter(bytes.strip, lines):
            link.write(json.dumps(_answer(line, port, clock)).encode() + b"\n")


def _answer(line: bytes, port: Port, clock: Clock) -> Message:
    try:
        message = json.loads(line)
    except ValueError:
        message = None
    match message:
        case {"op": "poll"}:
            quiet, next_due = clock.poll()
            return {"quiet": quiet, "next": next_due, "holding": port.is_holding()}
        case {"op": "skip", "seconds": int(seconds) | float(seconds)} if 0 <= seconds < float("inf"):
            clock.skip(seconds)
        case {"op": "intent"}:
            return port.intend(message)
        case {"op": "hang"}:
            port.hang()
        case {"op": "refuse", "message": str(text)}:
            port.report("bypass", text)
        case {"op": "skip" | "refuse"}:
            return {"error": "skip needs `seconds`, a number from 0 up, and refuse needs a `message`."}
        case {"op": op}:
            return {"error": f"There is no op {op!r}. Use poll, skip, intent, hang or refuse."}
        case _:
            return {"error": 'Send one JSON object a line, such as {"op": "poll"}.'}
    return {}
