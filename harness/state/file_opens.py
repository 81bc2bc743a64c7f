"""Tells whether any process has opened some files. It uses inotify, so it works only on Linux."""

import ctypes
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_IN_OPEN = 0x20
_EVENT_SIZE = 16
"""An event about a file has four integers and no name. The second is its kind."""


class FileOpens:
    """Watches some files until it is dropped. Raises OSError if the system's limit on that is reached."""

    def __init__(self, paths: Iterable[Path]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        weakref.finalize(self, os.close, self._descriptor)
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                _checked(libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_OPEN))

    def has_new(self) -> bool:
        """Return whether one of the files has been opened since the last call."""
        is_opened = False
        with suppress(BlockingIOError):
            while events := os.read(self._descriptor, 4096 * _EVENT_SIZE):
                is_opened |= any(kind & _IN_OPEN for kind in memoryview(events).cast("I")[1::4])
        return is_opened


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
