"""Steps through an async generator on behalf of another one."""

import sys
from collections.abc import AsyncGenerator, Awaitable
from typing import Any


class Relay:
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
