"""Collects what one call of a tool reaches. The hooks keep one log, and the kernel's observer another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import system_files

PERMISSION_DENIED = "permission denied"
READ_ONLY = "read-only file system"


class AccessLog:
    """The accesses of one call, each kept once. `now` reads a clock that all processes share."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.accesses: dict[tuple[str, str, bool], dict[str, Any]] = {}
        """The fields of each `harness.core.reach.Access`, and `at`."""
        self.gaps: dict[str, None] = {}
        self.has_changed = False
        """Whether the call has changed anything, apart from the files that it created."""
        self.created: set[str] = set()
        """The paths that did not exist until the call wrote them. They count unless it removes them again."""
        self.removed: set[str] = set()
        """The paths that the call has removed or renamed."""
        self._now = now

    def add_file(self, action: str, path: str, *, exists: bool = True, **details: Any) -> None:
        """Note an access to a file, unless it is one that any program makes."""
        if system_files.is_harmless(path):
            return
        if action != "write":
            if not (system_files.is_installed(path) or system_files.is_bytecode(path)):
                self._add(action, path, details)
            return
        is_bytecode = system_files.is_bytecode(path)
        if is_bytecode and (details.get("refused") or system_files.is_installed(path)):
            return
        if details.get("refused") or details.get("doubt") or (exists and path not in self.created):
            self.has_changed = True
        else:
            self.created.add(path)
        if not is_bytecode:
            self._add(action, path, details)

    def add_peer(self, target: str, **details: Any) -> None:
        """Note a connection or a datagram to "host:port", or to a Unix socket."""
        self.has_changed = True
        self._add("connect", target, details)

    def add_gap(self, what: str) -> None:
        """Note something that the call did, and whose reach cannot be seen."""
        self.gaps[what] = None

    def report(self) -> dict[str, Any]:
        """Return the log as JSON."""
        return {
            "accesses": list(self.accesses.values()),
            "gaps": list(self.gaps),
            "changed": self.has_changed,
            "created": list(self.created),
            "removed": list(self.removed),
        }

    def _add(self, action: str, target: str, details: dict[str, Any]) -> None:
        key = action, target, bool(details.get("refused") or details.get("doubt"))
        if key not in self.accesses:
            self.accesses[key] = {"at": self._now(), "action": action, "target": target, **details}
