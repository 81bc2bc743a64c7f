"""Reports to the run what a tool's real body yields, returns and raises."""

import inspect
from contextlib import AbstractContextManager, suppress
from typing import Any

from harness.core.exchange import Delivery, Ending, Json, Raised
from harness.core.limits import PastLimit
from harness.taps.call import Call
from harness.taps.compat import derives_from

from .classes import Unstorable
from .encoding import describe, encode, encode_error
from .generators import Resumption, wrap_step
from .receivers import Receiver
from .tool import ToolCall

_MAX_BUFFERED_ITEMS = 10_000
"""A buffered generator is closed after this many items, since it may be endless."""


def ending_for(error: BaseException) -> Ending:
    """Return how an exchange ends when something other than the tool interrupts it."""
    cls = type(error)
    cancelled = derives_from(cls, "asyncio", "CancelledError") or derives_from(cls, "trio", "Cancelled")
    return "stalled" if cancelled else "abandoned"


class Recording:
    """Records one real call.

    The body runs inside `with recording:`, once for a function and once per step for a generator. The block
    makes nested calls children of this one, and detects arguments that the body changes in place.
    """

    def __init__(self, tool_call: ToolCall, call: Call, *, generator: bool) -> None:
        self.buffered = call.buffered
        self.resumption = Resumption()
        self.originals: list[tuple[Json | Raised, Any]] = []
        """For a buffered call: each item and then the result, as a pair of stored form and real object."""
        self._tool = tool_call.tool
        self._tool_call = tool_call
        self._call = call
        self._generator = generator
        self._arguments = dict(tool_call.arguments) if tool_call.may_be_replayed else {}
        self._arguments_before: dict[str, Json] = {}
        self._described_resumption: Json = None
        self._reported: set[str] = set()
        self._scope: AbstractContextManager[None]

    def __enter__(self) -> None:
        # The arguments are described at each step, since the agent may change one between steps.
        self._arguments_before = {name: _snapshot(value) for name, value in self._arguments.items()}
        self._described_resumption = self.resumption.described()
        self._scope = self._tool_call.body_scope()
        self._scope.__enter__()

    def __exit__(self, *_: object) -> None:
        # The garbage collector closes a forgotten coroutine in another context, where there is no scope to
        # leave and resetting it raises ValueError.
        with suppress(ValueError):
            self._scope.__exit__(None, None, None)
        self._tool_call.claim_native_traffic()
        for name, before in self._arguments_before.items():
            value = self._arguments[name]
            if (after := _snapshot(value)) == before:
                continue
            what, skip = f"its argument {name!r}", [name]
            if type(value) is Receiver:
                changed = (field for field in before | after if before.get(field) != after.get(field))
                skip = [f"{value.parameter}.{field}" for field in changed]
                what = " and ".join(skip)
            self._report(
                f"{self._tool.name} changes {what} in place, and replay would not. "
                f"List the tool as `live`, or add skip={skip!r} if nothing relies on the change."
            )

    def yielded(self, item: Any) -> None:
        """Record an item that the generator yielded."""
        self._call.item(self._encode(item, "yields"))
        if len(self.originals) >= _MAX_BUFFERED_ITEMS:
            self.resumption = Resumption(thrown=GeneratorExit())

    def returned(self, value: Any) -> Delivery | None:
        """Record the result. Return the delivery that replaces it, or None if the agent gets the result."""
        if isinstance(self.resumption.thrown, GeneratorExit):
            return self._interrupted("abandoned")
        self._call.result(self._encode(value, "returns"), generator=self._generator)
        return self._finish("complete")

    def raised(self, error: BaseException) -> Delivery | None:
        """Record an exception. Return the delivery that replaces it, or None if it should propagate."""
        if error is self.resumption.thrown:
            return self._interrupted("abandoned")
        if not isinstance(error, Exception | SystemExit):
            ending = ending_for(error)
            if self._interrupted(ending, type(error).__name__) is not None:
                self._call.delivered(ending)
            return None
        raised = encode_error(error)
        if self.buffered:
            self.originals.append((raised, error))
        self._call.result(wrap_step(self._described_resumption, None), raised, generator=self._generator)
        return self._finish("complete")

    def _interrupted(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        if self._generator:
            self._call.result(generator=True)
        return self._finish(ending, detail)

    def _finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        if not self._tool_call.finish() and not detail:
            # An exchange with a detail is never reused from a draft or a branch. Reusing this one would hide
            # the problem that was reported.
            detail = "it cannot be replayed"
        delivery = self._call.finish(ending, detail or None)
        return delivery if self.buffered else None

    def _encode(self, value: Any, verb: str) -> Json:
        try:
            stored = encode(value)
        except Unstorable as problem:
            stored = describe(value)
            if self._tool_call.may_be_replayed:
                self._report(
                    f"What {self._tool.name} {verb} cannot be stored: {problem}. {_advice_for(value)}"
                )
        if self.buffered:
            self.originals.append((stored, value))
        return wrap_step(self._described_resumption, stored)

    def _report(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._tool_call.cannot_replay(message)


def _snapshot(argument: object) -> Json:
    """Return a description that shows whether the body has changed an argument."""
    if type(argument) is not Receiver:
        return describe(argument)
    try:
        return argument.fields()
    except PastLimit:
        return {}


def _advice_for(value: object) -> str:
    if inspect.isawaitable(value):
        return "Declare the `async def` function that it calls instead, or make it one and await the result."
    if inspect.isgenerator(value) or inspect.isasyncgen(value):
        return "Declare the generator function that it calls instead, or make it one by yielding the items."
    return "List the tool as `live`, or declare a function that returns plain data."
