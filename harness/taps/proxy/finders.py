"""Asks the run's child processes to find tools, over the channels on which they listen.

All the listening processes count as one `Finder` of the run. It blocks while the proxy's event loop carries
the messages, so it must be called on another thread. `control` describes the messages.
"""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Any, get_args

from harness.core.lazy import dataclass
from harness.core.tool_search import FoundTool, WantedTool
from harness.taps.inside.clock import real
from harness.taps.inside.scope import RunEnded
from harness.taps.port import Port
from harness.taps.proxy.link import Link

REPLY_TIMEOUT = 30.0
"""Real seconds after which a process that has not replied to a search fails the run."""
OPTIONAL_TIMEOUT = 2.0
"""Real seconds to wait for a process whose tools are intercepted whether or not it replies."""
_STATUS_INTERVAL = 0.05

_KINDS = get_args(FoundTool.__annotations__["kind"])


@dataclass(eq=False)
class _Listener:
    """A process that has asked to be sent searches."""

    link: Link
    loop: asyncio.AbstractEventLoop
    pid: int
    is_optional: bool
    asked: int = 0
    answered: int = 0
    needed: int = 0
    """How many searches it must have answered to know all the wanted tools."""
    is_unresponsive: bool = False
    """Whether it has missed a deadline, and has not caught up since."""
    has_gone: bool = False


class RemoteFinders:
    """The finders in a run's child processes."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._changed = threading.Condition()
        self._listeners: list[_Listener] = []
        self._wanted: dict[str, WantedTool] | None = None
        self._is_registered = False
        self._has_failed = False

    @property
    def has_listeners(self) -> bool:
        """Whether a model call may have to wait for another process."""
        return bool(self._listeners)

    async def serve(self, link: Link, replies: AsyncIterator[Any], pid: int, *, is_optional: bool) -> None:
        """Take the replies of a listening process until it closes its channel."""
        if not self._is_registered:
            self._is_registered = True
            self._port.tools.add_finder(self._find, at_every_call=True)
        listener = _Listener(link, asyncio.get_running_loop(), pid, is_optional)
        with self._changed:
            self._listeners.append(listener)
            link.write(self._search_message())
        try:
            async for reply in replies:
                self._take_reply(listener, reply)
        finally:
            with self._changed:
                listener.has_gone = True
                self._listeners.remove(listener)
                self._changed.notify_all()

    def add_found(self, tools: Sequence[FoundTool], problem: object) -> None:
        """Take the outcome of a process's search. A problem means that a tool could run there unseen."""
        self._port.tools.add_found(tools)
        if problem is not None:
            self._fail(str(problem))

    def _fail(self, message: str) -> None:
        self._has_failed = True
        self._port.report("bypass", message)
        self._port.cut("failed", "a tool would have run unseen")

    def _take_reply(self, listener: _Listener, reply: Any) -> None:
        found = parse_found(reply.get("found")) if isinstance(reply, dict) else None
        if found is None:
            self._fail(
                f"Process {listener.pid} sent an invalid list of its tools. "
                "This is a bug in replay-harness; please report it."
            )
        else:
            self.add_found(found, reply.get("problem"))
        with self._changed:
            listener.answered += 1
            if listener.answered >= listener.asked:
                listener.is_unresponsive = False
            self._changed.notify_all()

    def _find(self, wanted: Sequence[WantedTool]) -> Sequence[FoundTool]:
        """Have every process search. What they find reaches the run through `add_found`."""
        with self._changed:
            before = self._wanted
            self._wanted = {**(before or {}), **{tool.name: tool for tool in wanted}}
            message = self._search_message() if self._listeners else b""
            awaited = []
            for listener in self._listeners:
                listener.asked += 1
                if self._wanted != before or not listener.needed:
                    listener.needed = listener.asked
                awaited.append((listener, listener.asked))
                with suppress(RuntimeError):  # The proxy has closed.
                    listener.loop.call_soon_threadsafe(listener.link.write, message)
        began = real.monotonic()
        for listener, count in awaited:
            self._wait_for(listener, count, began)
        if self._has_failed:
            raise RunEnded
        return ()

    def _wait_for(self, listener: _Listener, count: int, began: float) -> None:
        deadline = began + (OPTIONAL_TIMEOUT if listener.is_optional else REPLY_TIMEOUT)

        def is_done() -> bool:
            return (
                listener.answered >= count
                or listener.has_gone
                or listener.is_unresponsive
                or self._has_failed
            )

        while True:
            with self._changed:
                if is_done() or (self._changed.wait(_STATUS_INTERVAL) and is_done()):
                    return
            # The fault `redeliver:during` stops a process for as long as a second one is running.
            is_up_to_date = listener.answered >= listener.needed or listener.is_optional
            if is_up_to_date and _is_stopped(listener.pid):
                return
            if real.monotonic() > deadline and not is_done():
                break
        listener.is_unresponsive = True
        if not listener.is_optional:
            self._fail(
                f"Process {listener.pid} did not look for the model's tools within {REPLY_TIMEOUT:.0f} s, so "
                "they could run there unseen. It is stopped, or busy in native code that blocks its other "
                "threads. Let it finish or end it before the model is called."
            )

    def _search_message(self) -> bytes:
        wanted = None if self._wanted is None else [tool._asdict() for tool in self._wanted.values()]
        return json.dumps({"find": wanted, "functions": self._port.tools.known_functions()}).encode() + b"\n"


def parse_found(tools: Any) -> list[FoundTool] | None:
    """Return the tools in a list that a child has sent, or None if it is malformed."""
    if not isinstance(tools, list):
        return None
    found = []
    for tool in tools:
        match tool:
            case {"name": str(name), "function": str(function)} if tool.get("kind", "name") in _KINDS:
                found.append(FoundTool(name, function, tool.get("kind", "name")))
            case _:
                return None
    return found


def _is_stopped(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except (psutil.Error, ValueError):
        return False
