"""Marks a process, and all that it starts, with the tool call that it works for.

The mark is the soft limit on file locks, which Linux has ignored since 2.4.25. Unlike a variable or a
parent's id, it survives `env -i` and a daemon's double fork.
"""

from __future__ import annotations

from typing import NamedTuple

_RLIMIT_LOCKS = 10
_IS_MARK = 1 << 62


class Mark(NamedTuple):
    """What is known about a process."""

    run: int = 0
    """The port of the run's proxy, which no other run has at the same time."""
    step: int | None = None
    landlock: int = 0
    """The observer's number for the Landlock rules that the process is under, or 0."""


def read(pid: int) -> Mark:
    """Return the mark of a process or a thread. Raises `OSError` if it has gone."""
    import resource

    try:
        value = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except PermissionError:  # It is another user's.
        with open(f"/proc/{pid}/limits") as limits:
            text = limits.read().partition("Max file locks")[2].split()[:1]
        value = int(text[0]) if text and text[0].isdigit() else -1
    if value < _IS_MARK:
        return Mark()
    step = value & 0xFFFFFF
    return Mark(value >> 44 & 0xFFFF, step - 1 if step else None, value >> 24 & 0xFFFFF)


def write(pid: int, mark: Mark) -> None:
    """Mark a process, or this one if `pid` is 0. Raises `OSError` or `ValueError` if that is not allowed."""
    import resource

    value = _IS_MARK | mark.run << 44 | mark.landlock << 24 | (0 if mark.step is None else mark.step + 1)
    resource.prlimit(pid, _RLIMIT_LOCKS, (value, resource.prlimit(pid, _RLIMIT_LOCKS)[1]))
