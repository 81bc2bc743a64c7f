"""Calls between our own processes. They go over a socket pair, which nobody else can reach."""

import functools
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from harness.taps.inside.scope import OUTSIDE, RunEnded, entered


class Line:
    """The calling end. Any thread may use it."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()
        self._number = 0
        self._is_asking = False

    def ask(self, path: str, *args: Any, **kwargs: Any) -> Any:
        """Call what the other end has under this dotted path. Raises `RunEnded` if it has gone."""
        with entered(OUTSIDE), self._lock:
            # The garbage collector or a signal's handler may report something in the middle of a question.
            is_nested, self._is_asking = self._is_asking, True
            try:
                self._number += not is_nested
                self._connection.send((None if is_nested else self._number, path, args, kwargs))
                if is_nested:
                    return None
                while (answer := self._connection.recv())[0] != self._number:
                    pass  # It answers a question that an exception cut short.
            except (EOFError, ConnectionError):
                raise RunEnded from None
            finally:
                self._is_asking = is_nested
        _, value, error = answer
        if error is not None:
            raise error
        return value


class Remote:
    """Stands for an object at the other end, whose methods can be called."""

    def __init__(self, line: Line, path: str) -> None:
        self._line = line
        self._path = path

    def __getattr__(self, name: str) -> "Remote":
        return Remote(self._line, f"{self._path}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._line.ask(self._path, *args, **kwargs)


def serve(connection: Connection, root: object, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Answer a `Line` until its process has gone."""
    with connection, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            number, path, args, kwargs = connection.recv()
            if not is_wanted():
                continue
            value = error = None
            try:
                method: Any = functools.reduce(getattr, path.split("."), root)
                value = method(*args, **kwargs)
            except (Exception, RunEnded) as raised:
                error = raised
            if number is not None:
                connection.send((number, value, error))
