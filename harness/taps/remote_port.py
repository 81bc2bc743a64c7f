"""The `Port` of a run that lives in another process, reached over the control channel.

A child loads this module under a private name (see `inside.private_import`), so it and all that it imports
use only the standard library. Many children hold no tool, so only what a search needs is imported at the top.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, NoReturn

from harness.core.tool_search import FoundTool, WantedTool
from harness.taps import functions, late_imports
from harness.taps.inside.control import Control
from harness.taps.inside.scope import Owner, RunEnded, start_own_thread
from harness.taps.remote_requests import ask_run, journal_name

if TYPE_CHECKING:
    from concurrent.futures import Future

    from harness.core.exchange import FunctionRequest, Json, WireRequest
    from harness.core.tools import Handling
    from harness.taps.call import Call
    from harness.taps.messages import Message
    from harness.taps.tool_port import Finder

_HOLD_AFTER_STOP = 0.1
"""Seconds for which an async call stays open after a stop, so that the loop can run its signal handlers."""
_PROXY_ONLY = "Only the process that has the run's journal uses this."


class RemoteTools:
    """A `ToolPort` that forwards to the run. The run's searches reach its finders through `find`."""

    def __init__(self, control: Control, finders: Sequence[Finder] = ()) -> None:
        self._control = control
        self._finders = list(finders)
        self.observed: Callable[[int], Json] = lambda step: None
        """Returns the log of a step's processes, if it is this process that has them observed."""

    def add_finder(self, finder: Finder, *, at_every_call: bool = False) -> None:
        self._finders.append(finder)

    def remove_finder(self, finder: Finder) -> None:
        self._finders = [other for other in self._finders if other != finder]

    def known_functions(self) -> dict[str, list[str]]:
        known: dict[str, list[str]] = ask_run(self._control, "known")["functions"]
        if sys.modules["__main__"].__name__ != "__mp_main__":
            return known
        return {tool: [_worker_name(name) for name in names] for tool, names in known.items()}

    def find(self, wanted: list[Message]) -> list[Message]:
        """Pass one of the run's searches to the finders of this process."""
        tools = [_read_wanted(tool) for tool in wanted]
        found = [tool for finder in self._finders for tool in finder(tools)]
        if missing := late_imports.not_found(tools, found):
            found += late_imports.expected(missing, self.known_functions())
        return list(map(_describe, found))

    def add_found(self, tools: Sequence[FoundTool]) -> None:
        with suppress(OSError):  # The run has ended.
            ask_run(self._control, "found", tools=list(map(_describe, tools)))

    def handling(self, function: str, arguments: dict[str, Json]) -> Handling:
        answer = ask_run(self._control, "handling", function=journal_name(function), arguments=arguments)
        handling: Handling = answer["handling"]
        return handling

    def touched(self, function: str, what: str) -> None:
        ask_run(self._control, "touched", function=journal_name(function), what=what)

    def reached(self, step: int, report: dict[str, Json]) -> None:
        report = {**report, "children": self.observed(step)}
        with suppress(OSError):  # The run has ended.
            self._control.ask({"op": "reached", "call": step, "report": report})

    def used_clock_or_random(self, function: str) -> None:
        ask_run(self._control, "clock_or_random", function=journal_name(function))

    def unresolved_request(self) -> str | None:
        return self._control.unresolved_request()


class RemotePort:
    """A `Port` that forwards to the run. It is also the `Tap` that `inside.child_tools` drives."""

    def __init__(self, owner: Owner, control: Control, finders: Sequence[Finder] = ()) -> None:
        self.tools = RemoteTools(control, finders)
        self._owner = owner
        self._control = control
        self._over = threading.Event()

    def find(self, wanted: list[Message]) -> list[Message]:
        """Intercept the functions behind these tools, and return them."""
        return self.tools.find(wanted)

    def declare(self, function: FunctionType, settings: Message) -> None:
        """Intercept a function that the user has declared in the process that started the run."""
        from harness.taps.functions.classes import Unstorable, find_class

        types = []
        for name in settings["types"]:
            with suppress(Unstorable):  # Decoding says so if the class is ever needed.
                types.append(find_class(name))
        functions.tap(self._owner, self, function, skip=settings["skip"], types=types, live=settings["live"])

    def end(self) -> None:
        """Wake the calls that are waiting, because the run has ended."""
        self._over.set()

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        from harness.taps.remote_call import open_call

        return open_call(self._control, request, parent)

    def report(self, kind: str, message: str) -> None:
        with suppress(OSError):  # The run has ended.
            if kind == "unread":
                ask_run(self._control, "unread", target=message)
            else:
                ask_run(self._control, "refuse", kind=kind, message=message)

    def now(self) -> float:
        seconds: float = ask_run(self._control, "time")["now"]
        return seconds

    def skip(self, seconds: float) -> None:
        ask_run(self._control, "skip", seconds=seconds)

    def idle_for(self) -> float:
        seconds: float = ask_run(self._control, "time")["idle"]
        return seconds

    def is_holding(self) -> bool:
        return bool(ask_run(self._control, "poll")["holding"])

    def turn(self, step: int, point: str) -> Future[None] | None:
        return ask_for_turn(self._control, step, point)

    def next_turn(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    def hang(self) -> None:
        ask_run(self._control, "hang")

    def wait(self, seconds: float | None) -> None:
        if self._over.wait(seconds):
            raise RunEnded

    async def await_(self, seconds: float | None) -> None:
        from harness.taps.turns import sleep_on_running_loop

        await sleep_on_running_loop(seconds)

    def has_cancelled(self) -> bool:
        return False

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        return self._control.ask(message)

    def stop(self) -> None:
        ask_run(self._control, "stop")

    async def astop(self) -> None:
        self.stop()
        await self.await_(_HOLD_AFTER_STOP)

    def cut(self, status: str, reason: str) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    @property
    def has_missed(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    @property
    def direct_calls(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    @property
    def mcp(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)


def install(owner: Owner, control: Control) -> RemotePort:
    """Install tool discovery in a child process, and return its port."""
    from harness.taps.functions import discovery

    port = RemotePort(owner, control)
    discovery.install(owner, port)
    return port


def ask_for_turn(control: Control, step: int, point: str) -> Future[None] | None:
    """Return a local copy of the gate at which a call must wait, or None if it may go on."""
    from concurrent.futures import Future  # This imports `logging`, which a small agent does not need.

    gate: Future[None] = Future()
    gate.set_running_or_notify_cancel()

    def must_wait(*, block: bool) -> bool:
        with suppress(OSError):  # The run has ended.
            return bool(control.ask({"op": "turn", "call": step, "point": point, "block": block}).get("wait"))
        return False

    def open_in_turn() -> None:
        must_wait(block=True)
        gate.set_result(None)

    if not must_wait(block=False):
        return None
    start_own_thread("turn", open_in_turn)
    return gate


def _worker_name(function: str) -> str:
    return "__mp_main__" + function.removeprefix("__main__") if function.startswith("__main__:") else function


def _read_wanted(tool: Message) -> WantedTool:
    fields: Message = {name: tuple(item) if isinstance(item, list) else item for name, item in tool.items()}
    return WantedTool(**fields)


def _describe(tool: FoundTool) -> Message:
    return {**tool._asdict(), "function": journal_name(tool.function)}
