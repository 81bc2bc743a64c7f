"""Reads Linux's count of one thread's reads and writes, which includes those that C libraries make."""

from __future__ import annotations

import functools
import os

from ..scope import OUTSIDE, entered

_read_at = functools.partial(os.pread) if hasattr(os, "pread") else None
"""A profile function does not see a call through `partial`, and so does not take it for the tool's."""


class IoCounters:
    """The counters of the thread that made this object. Where there are none, they never change."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._bytes_read = self._writes = 0
        try:
            with entered(OUTSIDE):
                self._descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
        except OSError:
            return
        self.take()

    def take(self) -> tuple[int, bool]:
        """Return how many bytes the thread has read, and whether it has written, since the last call."""
        if self._descriptor is None or _read_at is None:
            return 0, False
        try:
            text = _read_at(self._descriptor, 512, 0)
            fields = text.split()
            bytes_read, writes = (
                int(fields[fields.index(b"rchar:") + 1]),
                int(fields[fields.index(b"syscw:") + 1]),
            )
        except (OSError, ValueError):
            self._descriptor = None  # The tool may have closed it, so its number may be in use again.
            return 0, False
        changes = bytes_read - self._bytes_read, writes > self._writes
        self._bytes_read, self._writes = bytes_read + len(text), writes
        return changes

    def close(self) -> None:
        """Stop counting."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close  # A worker thread may exit in the middle of a tool's work.
