"""Tells the kernel's observer which folders a tool's Python process lists on purpose.

The import system lists the working folder and the import path with the same system calls as any other code.
So before other code lists a folder, a hook opens it with flags that have no other use.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

from .. import process_marks
from ..scope import OUTSIDE, current, entered
from .origins import origin_of_action

EVENTS = ("os.listdir", "os.scandir")
FLAGS = os.O_DIRECTORY | os.O_DSYNC | os.O_NOCTTY if sys.platform == "linux" else 0


def announce(_event: str, arguments: tuple[Any, ...]) -> None:
    """Announce the listing of an audit event, if this process is being observed."""
    if not FLAGS or current().parent is None:
        return
    with entered(OUTSIDE), suppress(OSError, TypeError, ValueError):
        if process_marks.read(0).step is not None and origin_of_action(()) == "tool":
            path = arguments[0]
            is_open = isinstance(path, int)
            os.close(os.open("." if is_open or not path else path, FLAGS, dir_fd=path if is_open else None))
