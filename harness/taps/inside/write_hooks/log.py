"""Appends entries to the write log of the run that the calling code belongs to."""

from __future__ import annotations

import hashlib
import json
import os
from contextvars import ContextVar
from typing import Any

from ..scope import OUTSIDE, Scope, entered, inherited

_SINCE = os.times().elapsed

intent: ContextVar[int | None] = ContextVar("harness_intent", default=None)
"""The number that the run gave to the intent that this thread or task last declared."""


def watching() -> Scope | None:
    """Return this code's scope if its run watches state. Threads that the run did not start get None."""
    scope = inherited()
    return scope if scope is not None and scope.owner is not None and scope.owner.watch else None


def short_hash(data: bytes | memoryview) -> str:
    """Return the hash that stands for some written data in the log."""
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def author(scope: Scope) -> dict[str, Any]:
    """Return the fields of an entry that say which step, intent and process made the write."""
    return {"step": scope.parent, "intent": intent.get(), "since": _SINCE}


def append(scope: Scope, *entries: dict[str, Any]) -> None:
    """Append entries in one write, so that those of other processes do not come between them."""
    assert scope.owner is not None
    lines = "".join(json.dumps({**author(scope), **entry}) + "\n" for entry in entries)
    with entered(OUTSIDE):
        descriptor = os.open(scope.owner.watch["write_log"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, lines.encode())
        finally:
            os.close(descriptor)
