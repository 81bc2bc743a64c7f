"""Lets the scenarios of a sweep take turns in a watched folder, when several processes run them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

_held: set[str] = set()
"""The folders that this process has locked. One scenario may run inside another's test."""


@contextmanager
def locked(paths: Iterable[str]) -> Iterator[None]:
    """Wait until no other process has locked any of these folders, and keep them locked in the block."""
    with ExitStack() as stack:
        for path in sorted(set(paths) - _held):
            # The run itself reports a path that cannot be watched, and a system that lacks `flock`.
            with suppress(OSError, ImportError):
                import fcntl

                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing it would not be enough, because a forked process may have a copy.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                _held.add(path)
                stack.callback(_held.discard, path)
        yield
