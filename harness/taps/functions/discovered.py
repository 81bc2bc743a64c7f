"""A tool that was found without being declared. The run decides how each of its calls is handled."""

import inspect
import json
import re
import traceback
from collections.abc import AsyncGenerator, Awaitable, Generator
from contextlib import AbstractContextManager, suppress
from dataclasses import field
from types import FunctionType
from typing import Any

from harness.core.exchange import Json
from harness.core.lazy import dataclass
from harness.core.tool_search import FoundTool, WantedTool
from harness.core.tools import Handling
from harness.taps.call import Call, UnrecordedCall
from harness.taps.inside import scope
from harness.taps.inside.scope import Owner
from harness.taps.inside.touches import Monitor
from harness.taps.port import Port

from . import heap, object_state, scalars
from .encoding import describe
from .receivers import Receiver
from .redirect import original_code
from .signatures import Signature
from .tool import Tool, ToolCall

_TEST_FILE = re.compile(r"(^|[/\\])(test_\w*|\w*_test|conftest)\.py$")
_DATA_TYPES = (str, int, float, bool, bytes, type(None), list, tuple, dict, set, frozenset)


@dataclass
class Findings:
    """What a run has learnt about one tool. All the functions that implement the tool share it."""

    found: FoundTool
    is_reported: bool = False
    has_touched: bool = False
    problems: list[str] = field(default_factory=list)
    """Why its calls could not be answered from a cassette. That only matters once it has reached outside."""


class DiscoveredFunction(Tool):
    """One function behind a discovered tool."""

    def __init__(
        self, owner: Owner, port: Port, function: FunctionType, wanted: WantedTool, findings: Findings
    ) -> None:
        super().__init__(owner, port, function, findings.found.function, wanted.skip)
        self.wanted = wanted
        self.findings = findings
        self._takes_one_object = bool(wanted.parameters) and Signature(function).names.isdisjoint(
            wanted.parameters
        )

    def overridden_by(self, function: FunctionType) -> Tool:
        """Return the same tool, as a subclass implements it."""
        return DiscoveredFunction(self.owner, self.port, function, self.wanted, self.findings)

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], parent: int | None) -> ToolCall | None:
        """Ask the run how to handle this call. Return None if it is to run as ordinary code."""
        if scope.inherited() is None and _is_helper_of_a_mock_server(self.function):
            return None
        if not self.findings.is_reported:
            self.port.tools.add_found([self.findings.found])
            self.findings.is_reported = True
        arguments = self.arguments(args, kwargs)
        if self._displaces_another(args):
            arguments["$function"] = self.function.__name__
        tool_call = _DiscoveredCall(self, arguments, parent)
        is_method = self._parameters.positional[:1] == ("self",)
        values = [*(args[1:] if is_method else args), *kwargs.values()]
        # A library's tool that gets the framework's context works on the agent's state, so it has to run.
        is_from_library = heap.origin_of(self.function) == "library"
        tool_call.must_run = is_from_library and any(map(_is_library_object, values))
        handling = self.port.tools.handling(self.name, tool_call.described_arguments())
        if handling == "ignore":
            return None
        tool_call.set_handling(handling)
        return tool_call

    def _displaces_another(self, args: tuple[Any, ...]) -> bool:
        """Return whether the tool's name belongs to a function beside this one, which this does not call.

        Calls are stored under the tool's name, so without a mark two tools could change places unnoticed.
        """
        name, function = self.wanted.name, self.function
        if self.findings.found.kind != "name" or function.__name__ in (name, "<lambda>"):
            return False
        other = function.__globals__.get(name)
        if args and self._parameters.positional[:1] == ("self",):
            other = heap.class_attribute(type(args[0]), name)
        return (
            type(other) is FunctionType
            and other.__name__ == name
            and heap.origin_of(function) == "user"
            and "<locals>" not in function.__qualname__
            and name not in original_code(function).co_names
        )

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the model's arguments, any others that are plain data, and the user's own objects.

        A library's object is taken to be a context or a client, which differs from run to run.
        """
        given = self._named_arguments(args, kwargs)
        is_users = bool(args) and heap.origin_of(self.function) == "user"
        receiver = self._receiver(args) if is_users else {}
        parameters = self.wanted.parameters
        if self._takes_one_object and given.keys().isdisjoint(parameters):
            for name, value in [*given.items(), *zip(["self"], args, strict=False)]:
                if (fields := _as_fields(value, parameters)) is not None:
                    given.pop(name, None)
                    receiver.pop(name, None)
                    given |= {key: item for key, item in fields.items() if key not in self.wanted.skip}
                    break
        if not parameters:  # The schema may be unknown, and then the user's own classes may be the arguments.
            return {name: value for name, value in given.items() if not _is_library_object(value)} | receiver
        arguments = {}
        declared = self._parameters.positional + self._parameters.keyword
        for name, value in given.items():
            if name in parameters or _is_data(value) or object_state.is_iterator(type(value)):
                arguments[name] = value
            elif not _is_library_object(value) and name in declared:
                held = Receiver(value, self.function, name, self.wanted.skip)
                if held.is_relevant:
                    arguments[name] = held
        return arguments | receiver


class _DiscoveredCall(ToolCall):
    """One call of a discovered tool. Its body runs under a monitor."""

    def __init__(self, tool: DiscoveredFunction, arguments: dict[str, Any], parent: int | None) -> None:
        super().__init__(tool, arguments, parent)
        self.must_run = False
        self._findings = tool.findings
        self._handling: Handling = "ignore"
        self._described: dict[str, Json] | None = None
        self._unmatchable: list[str] = []
        self._used_clock_or_random = False

    def set_handling(self, handling: Handling) -> None:
        self._handling = handling
        self.may_be_replayed = handling == "observe"
        if self.may_be_replayed:
            for problem in self._unmatchable:
                self.cannot_replay(problem)

    def open(self) -> Call:
        __tracebackhide__ = True
        return UnrecordedCall(None) if self._handling == "guard" else super().open()

    def described_arguments(self) -> dict[str, Json]:
        if self._described is None:
            self._described = super().described_arguments()
        return self._described

    def body_scope(self) -> AbstractContextManager[None]:
        if self._handling == "allow":
            return super().body_scope()
        if self._monitor is None:
            self._monitor = Monitor(
                self.tool.owner,
                self.index,
                self._findings.found.name,
                blocks=self._handling != "observe",
                on_touch=self._on_touch,
                on_clock_or_random=self._on_clock_or_random,
                observation=self._observation() if self._handling == "observe" else None,
            )
        return self._monitor

    def claim_native_traffic(self) -> list[str]:
        peers = super().claim_native_traffic()
        if peers and self._monitor is not None:
            self._monitor.touch_was_made(f"connected to {peers[0]}")
        return peers

    def cannot_replay(self, message: str) -> None:
        self._findings.problems.append(message)
        if self._findings.has_touched:
            super().cannot_replay(message)

    def finish(self) -> bool:
        can_be_answered = self.may_be_replayed and not self.must_run and not self._findings.problems
        if self._used_clock_or_random and can_be_answered:
            self.tool.port.tools.used_clock_or_random(self.tool.name)
        return super().finish()

    def supervise(self, result: Any) -> Any:
        """Keep watching the work that a plain function puts off by returning a coroutine or a generator."""
        if inspect.iscoroutine(result):
            return self._await(result)
        if inspect.isgenerator(result):
            return self._iterate(result)
        return self._iterate_async(result) if inspect.isasyncgen(result) else result

    async def _await(self, awaitable: Awaitable[Any]) -> Any:
        with self.body_scope():
            return await awaitable

    def _iterate(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        sent = None
        try:
            while True:
                with self.body_scope():
                    item = generator.send(sent)
                sent = yield item
        except StopIteration as stop:
            return stop.value
        finally:
            with self.body_scope():
                generator.close()

    async def _iterate_async(self, generator: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        sent = None
        try:
            while True:
                with self.body_scope():
                    item = await generator.asend(sent)
                sent = yield item
        except StopAsyncIteration:
            return
        finally:
            with self.body_scope():
                await generator.aclose()

    def _describe_unmatchable(self, value: object, problem: str) -> Json:
        self._unmatchable.append(f"{self.tool.name} cannot be replayed, because {problem}")
        return None if type(value) is Receiver else describe(value)

    def _on_touch(self, what: str) -> None:
        if self._handling != "observe":
            return
        self.tool.port.tools.touched(self.tool.name, what)
        if not self._findings.has_touched:
            self._findings.has_touched = True
            for problem in self._findings.problems:
                super().cannot_replay(problem)

    def _on_clock_or_random(self) -> None:
        self._used_clock_or_random = True


def _is_helper_of_a_mock_server(function: FunctionType) -> bool:
    """Return whether a function of a test file is being called by a server's request handler."""
    return bool(_TEST_FILE.search(function.__code__.co_filename)) and any(
        frame.f_globals.get("__name__") == "socketserver" for frame, _ in traceback.walk_stack(None)
    )


def _is_data(value: object) -> bool:
    return type(value) in _DATA_TYPES or scalars.write(value, subclasses=True) is not None


def _is_library_object(value: object) -> bool:
    return not _is_data(value) and heap.origin_of_class(type(value)) != "user"


def _as_fields(value: object, parameters: tuple[str, ...]) -> dict[str, Any] | None:
    """Return the model's arguments if this value holds them all, as a dict, as JSON text or as an object."""
    if type(value) is str:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    fields = heap.attributes_of(value)
    if type(value) is dict:
        return dict(fields) if not fields or not fields.keys().isdisjoint(parameters) else None
    return {name: fields[name] for name in parameters} if fields.keys() >= set(parameters) else None
