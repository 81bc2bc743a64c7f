"""Reads the paths and flags in the audit events for files."""

from __future__ import annotations

import os
import sys
from typing import Any

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""The flags with which opening a file can change it."""


def resolved(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str:
    """Return the real path behind an audit event's path or descriptor. `follow` resolves a final link."""
    if isinstance(path, int):
        return path_of(path)
    text = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        text = os.path.join(resolved(dir_fd), text)
    folder, name = os.path.split(text.rstrip(os.sep))
    return os.path.realpath(text) if follow else os.path.join(os.path.realpath(folder), name)


def path_of(descriptor: int) -> str:
    """Return the path of an open file."""
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")
