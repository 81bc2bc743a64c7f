"""The files and hosts that one call of a tool, and the processes that it started, really reached.

A path is absolute, with its links resolved. If it lies in a folder that moves between machines or runs, it
begins with that folder's name instead: `<watch 0>`, `<tmp_path>`, `<pytest>`, `<project>` or `<home>`.
"""

from typing import Literal, TypeAlias

from harness.core.lazy import dataclass

Action: TypeAlias = Literal["read", "list", "write", "run", "connect"]

_PAST = {"read": "read", "list": "listed", "write": "wrote", "run": "ran", "connect": "connected to"}
_TRIED = {"connect": "connect to"}


# The docstrings of these classes are part of docs/cassette.schema.json.
@dataclass(frozen=True, slots=True)
class Access:
    """One file, folder or host that a tool reached, or tried to."""

    action: Action
    """`write` also covers creating, removing, renaming, linking and changing attributes."""
    target: str
    """A path, "host:port", or the path or "@name" of a Unix socket."""
    process: str | None = None
    """The program that did it. Absent if it was the tool's own code, in the agent's process."""
    refused: str | None = None
    """What stopped it, if the agent's own sandbox or the system did. It then reached nothing."""
    doubt: str | None = None
    """Why the harness cannot tell what it reached, if it cannot."""
    names: tuple[str, ...] = ()
    """The host names that are known to have the address."""
    below: bool = False
    """Whether it stands for several accesses somewhere below this folder."""


@dataclass(frozen=True, slots=True)
class Reach:
    """What a call was seen to reach while it really ran. Libraries and system data are left out."""

    accesses: tuple[Access, ...] = ()
    """In the order in which each first happened."""
    gaps: tuple[str, ...] = ()
    """What the call did that could not be observed."""
    changed_nothing: bool = False
    """Whether it ran a command from its arguments, was fully observed, and left no trace anywhere."""


def describe_access(access: Access) -> str:
    """Return a phrase such as "`cat` read /etc/passwd", which says so if the attempt was refused."""
    subject = f"`{access.process}`" if access.process else "its own code"
    target = f"files below {access.target}" if access.below else access.target
    if access.names:
        target += f" ({access.names[0]})"
    if access.refused is None and access.doubt is None:
        return f"{subject} {_PAST[access.action]} {target}"
    attempt = f"{subject} tried to {_TRIED.get(access.action, access.action)} {target}"
    if access.refused is not None:
        return f"{attempt}, and the agent's sandbox refused ({access.refused})"
    return f"{attempt}, with an unknown result ({access.doubt})"
