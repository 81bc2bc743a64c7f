"""Stopping and retrying, shared by the example agents."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

ATTEMPTS = 3
FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 120


class Stopped(Exception):
    """The agent was asked to stop before it had finished."""


class Control:
    """Retries the calls of one task, and keeps any call from starting after a stop."""

    def __init__(self) -> None:
        self._stop = threading.Event()

    def stop(self) -> None:
        self._stop.set()

    def check(self) -> None:
        if self._stop.is_set():
            raise Stopped("Stopped on request, before the task was finished.")

    def back_off(self, failures: int, at_least: float = 0) -> None:
        """Wait, twice as long after each failure. A stop cuts the wait short."""
        self._stop.wait(max(FIRST_WAIT_SECONDS * 2 ** (failures - 1), at_least))

    def retry(self, call: Callable[[], T], on: tuple[type[Exception], ...]) -> T:
        """Make a call, and retry it after a wait if it raises one of `on`. Raise the last error."""
        for attempt in range(1, ATTEMPTS):
            self.check()
            try:
                return call()
            except on as error:
                if _retry_after(error) > LONGEST_WAIT_SECONDS:
                    raise
                self.back_off(attempt, at_least=_retry_after(error))
        self.check()
        return call()


def _retry_after(error: Exception) -> float:
    """Return the seconds that the server asked us to wait, or 0."""
    response = getattr(error, "response", None)
    try:
        return 0 if response is None else float(response.headers.get("retry-after", 0))
    except ValueError:
        return 0
