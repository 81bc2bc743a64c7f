"""Logs the run's writes to watched files and SQLite rows, to tell them from other programs' writes.

Each write becomes a line in one log file, so any process of the run can append to it. A line holds hashes of
what was written, and never the data. `harness.state` checks each change that it finds against those lines.

    log     appends the lines
    files   sees file operations, and the bytes that are written
    rows    sees the rows that a SQLite connection commits
"""

from __future__ import annotations

import functools

from ..patches import Patches
from . import files, rows
from .log import intent, watching

__all__ = ["install", "intent", "watching"]


def install(patches: Patches) -> None:
    """Start logging the writes of runs that watch files or databases."""
    files.install(patches)
    patches.when_imported("sqlite3", functools.partial(rows.install, patches))
