"""Blocking work, off the loop. asyncio's executor is no use: its threads would count as the agent's."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import TypeVar

from harness.taps.inside.scope import start_own_thread

T = TypeVar("T")


class Workers:
    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    async def run(self, name: str, work: Callable[[], T]) -> T:
        loop = asyncio.get_running_loop()
        done = asyncio.Event()
        results: list[T] = []
        errors: list[BaseException] = []

        def run() -> None:
            try:
                results.append(work())
            except BaseException as error:
                errors.append(error)
            with suppress(RuntimeError):  # The proxy has closed meanwhile.
                loop.call_soon_threadsafe(done.set)

        self._threads = [*filter(threading.Thread.is_alive, self._threads), start_own_thread(name, run)]
        await done.wait()
        if errors:
            raise errors[0]
        return results[0]

    def join(self, seconds: float) -> None:
        """A name look-up or the user's `stop` cannot be interrupted, hence the limit."""
        deadline = monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - monotonic()))
