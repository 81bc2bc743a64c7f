"""Refuses what the operating system cannot do, before it can go wrong inside the agent."""

import os

from harness.core.errors import UsageError


def need_posix(what: str, why: str) -> None:
    if not hasattr(os, "fork"):
        raise UsageError(f"{what} needs a POSIX system, for {why}. Run this on Linux, macOS or WSL.")
