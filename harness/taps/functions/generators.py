"""Helpers for tools that are generators.

What the agent sends or throws into a generator is input, like an argument. It is stored with the item that it
produced, so that a replay can check it.
"""

import sys
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, NamedTuple

from harness.core.exchange import Json

from .classes import name_of
from .encoding import describe


class Resumption(NamedTuple):
    """How the agent resumed a generator. The default is a plain `next`."""

    sent: Any = None
    thrown: BaseException | None = None

    def described(self) -> Json:
        """Return the JSON that is stored for this resumption, which is None for a plain `next`."""
        if self.thrown is not None:
            return {"thrown": name_of(type(self.thrown))}
        if self.sent is not None:
            return {"sent": describe(self.sent)}
        return None


def wrap_step(resumption: Json, value: Json) -> Json:
    """Combine a stored item or result with the described resumption that produced it."""
    if resumption is None:
        return value
    return {"$type": "answer", "to": resumption, "value": value}


def unwrap_step(step: Json) -> tuple[Json, Json]:
    """Split what `wrap_step` returned into the described resumption and the value."""
    if isinstance(step, dict) and step.get("$type") == "answer":
        return step.get("to"), step.get("value")
    return None, step


class AsyncStepper:
    """Steps through an async generator on behalf of another one, since there is no async `yield from`."""

    def __init__(self, inner: AsyncGenerator[Any, Any]) -> None:
        self.item: Any = None
        self._inner = inner
        # The event loop must not learn of the inner generator. At shutdown it would close both at
        # once, and the outer one would find the inner one already running.
        hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
        try:
            self._step: Awaitable[Any] = inner.asend(None)
        finally:
            sys.set_asyncgen_hooks(*hooks)

    def send(self, value: Any) -> None:
        """Make the next `advance` send a value into the generator."""
        self._step = self._inner.asend(value)

    def throw(self, error: BaseException) -> None:
        """Make the next `advance` throw an exception into the generator."""
        self._step = self._inner.athrow(error)

    async def advance(self) -> bool:
        """Take the next step. Return False if the generator has ended, and otherwise set `item`."""
        __tracebackhide__ = True
        try:
            self.item = await self._step
        except StopAsyncIteration:
            return False
        return True
