"""Counts how often any process opens some files. It uses inotify, so it works only on Linux."""

import ctypes
import os
import struct
import weakref
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_IN_OPEN = 0x20
_IN_CLOSE = 0x18
"""It is asked for only because the kernel merges equal events that have no other between them."""
_EVENT = struct.Struct("iIII")
"""An event about a file has no name. It begins with the number of its watch, and its kind."""


class FileOpens:
    """Watches some files until it is dropped. Raises OSError if the system's limit on that is reached."""

    def __init__(self, paths: Iterable[Path]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        weakref.finalize(self, os.close, self._descriptor)
        self._paths: dict[int, Path] = {}
        for path in paths:
            with suppress(FileNotFoundError, NotADirectoryError):
                watch = libc.inotify_add_watch(self._descriptor, os.fsencode(path), _IN_OPEN | _IN_CLOSE)
                self._paths[_checked(watch)] = path

    def take(self) -> Counter[Path]:
        """Return how often each file has been opened since the last call."""
        opens: Counter[Path] = Counter()
        with suppress(BlockingIOError):
            while data := os.read(self._descriptor, 4096 * _EVENT.size):
                events = _EVENT.iter_unpack(data)
                opens.update(self._paths[watch] for watch, kind, *_ in events if kind & _IN_OPEN)
        return opens


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
