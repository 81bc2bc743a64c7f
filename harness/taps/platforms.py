"""Rejects features that the operating system cannot support, before they fail inside the agent."""

import os

from harness.core.errors import UsageError


def need_posix(what: str, why: str) -> None:
    """Raise `UsageError` unless this is a POSIX system. `what` is the feature and `why` is what it uses."""
    if not hasattr(os, "fork"):
        raise UsageError(f"{what} needs a POSIX system, for {why}. Run this on Linux, macOS or WSL.")
