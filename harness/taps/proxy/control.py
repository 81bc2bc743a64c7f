"""The channel through which the clock inside an agent talks to the run: one JSON object a line."""

import json
from typing import Any, Protocol, TypeAlias

from harness.taps.port import Port
from harness.taps.proxy.link import Link

Message: TypeAlias = dict[str, Any]


class Clock(Protocol):
    """The part of the proxy that the channel drives."""

    def poll(self) -> tuple[bool, float | None]: ...

    def skip(self, seconds: float) -> None: ...


async def serve(link: Link, port: Port, clock: Clock) -> None:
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
