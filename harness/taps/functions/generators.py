"""What an agent sends or throws into a generator. It is input like any argument, so replay checks it."""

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
        if self.thrown is not None:
            return {"thrown": name_of(type(self.thrown))}
        return None if self.sent is None else {"sent": describe(self.sent)}


def wrap_step(resumption: Json, value: Json) -> Json:
    """An item or a result, with the described prompt that it answered."""
    return value if resumption is None else {"$type": "answer", "to": resumption, "value": value}


def unwrap_step(step: Json) -> tuple[Json, Json]:
    if isinstance(step, dict) and step.get("$type") == "answer":
        return step.get("to"), step.get("value")
    return None, step


class AsyncStepper:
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
        self._step = self._inner.asend(value)

    def throw(self, error: BaseException) -> None:
        self._step = self._inner.athrow(error)

    async def advance(self) -> bool:
        """Take the next step. False if the generator has ended; otherwise `item` is what it yielded."""
        __tracebackhide__ = True
        try:
            self.item = await self._step
        except StopAsyncIteration:
            return False
        return True
