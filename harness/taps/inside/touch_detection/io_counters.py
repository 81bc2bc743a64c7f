"""Reads Linux's count of one thread's reads and writes, which includes those that C libraries make."""

from __future__ import annotations

import functools
import os
from collections import deque

from ..scope import OUTSIDE, entered

_KEPT_PAUSES = 64
"""Far more than can begin within one call of `take`."""
_read_at = functools.partial(os.pread) if hasattr(os, "pread") else None
"""A profile function does not see a call through `partial`, and so does not take it for the tool's."""


class IoCounters:
    """The counters of the thread that made this object. Where there are none, they never change."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._bytes_read = self._writes = 0
        self._paused_at: tuple[int, int, int] | None = None
        self._pauses = deque([(-1, 0, 0)], maxlen=_KEPT_PAUSES)
        """The bytes read before each of the latest pauses, and the bytes and writes of all pauses so far."""
        try:
            with entered(OUTSIDE):
                self._descriptor = os.open("/proc/thread-self/io", os.O_RDONLY)
        except OSError:
            return
        self.take()

    def take(self) -> tuple[int, bool]:
        """Return how many bytes the thread has read, and whether it has written, since the last call."""
        if self._paused_at is not None or (counts := self._read()) is None:
            return 0, False
        pauses = list(self._pauses)
        while len(pauses) > 1 and pauses[-1][0] > counts[0]:  # It has come since the reading.
            pauses.pop()
        bytes_read, writes = counts[0] - pauses[-1][1], counts[1] - pauses[-1][2]
        changes = bytes_read - self._bytes_read, writes > self._writes
        self._bytes_read, self._writes = bytes_read + counts[2], writes
        return changes

    def skip_one_write(self) -> None:
        """Leave one write, just made or about to be made, out of the next `take`."""
        self._writes += 1

    def pause(self) -> None:
        """Leave out what the thread does until `resume`. The garbage collector may call both at any point."""
        self._paused_at = self._read()

    def resume(self) -> None:
        """Count again."""
        before, now = self._paused_at, self._read()
        if before is not None and now is not None:
            _, bytes_read, writes = self._pauses[-1]
            bytes_read += now[0] + now[2] - before[0]
            self._pauses.append((before[0], bytes_read, writes + now[1] - before[1]))
        self._paused_at = None

    def _read(self) -> tuple[int, int, int] | None:
        """Return the bytes read, the number of writes, and the bytes that reading these two has added."""
        if self._descriptor is None or _read_at is None:
            return None
        try:
            text = _read_at(self._descriptor, 512, 0)
            fields = text.split()
            bytes_read, writes = fields[fields.index(b"rchar:") + 1], fields[fields.index(b"syscw:") + 1]
            return int(bytes_read), int(writes), len(text)
        except (OSError, ValueError):
            self._descriptor = None  # The tool may have closed it, so its number may be in use again.
            return None

    def close(self) -> None:
        """Stop counting."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = close  # A worker thread may exit in the middle of a tool's work.
