"""Runs the proxy's blocking work on separate threads.

asyncio's executor is not used, because its threads would be counted as the agent's.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from harness.taps.inside.clock.real import monotonic
from harness.taps.inside.scope import start_own_thread

T = TypeVar("T")


class Workers:
    """Starts a thread for each piece of blocking work, and keeps track of those that are still running."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []

    async def run(self, name: str, work: Callable[[], T]) -> T:
        """Run `work` on a new thread, and return its result or raise its exception."""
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
        """Wait for the threads, for at most `seconds`. A DNS look-up or a `stop` cannot be interrupted."""
        deadline = monotonic() + seconds
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - monotonic()))
