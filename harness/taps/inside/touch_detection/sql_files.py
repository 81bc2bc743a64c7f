"""Follows the files that SQLite uses for a tool, since it opens, reads and writes them from C."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

UNKNOWN_FILE = "gave SQLite a file whose name an expression computes"

_MAY_NAME_FILE = re.compile("attach|vacuum", re.IGNORECASE)
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?(?:\*/|\Z)|('(?:[^']|'')*'|"(?:[^"]|"")*"|`[^`]*`|\[[^]]*]|[?:@$]?\w+|\S)""", re.DOTALL
)
_SMALLEST_PAGE = 512


class Databases:
    """The SQLite files that one call has used."""

    def __init__(self) -> None:
        self.connections: set[int] = set()
        """The ids of the connections whose files are known. A newer one announces its file itself."""
        self._states: dict[str, object] = {}
        """The state of each file before the call used it."""
        self._logs: set[str] = set()

    def add(self, path: str) -> bool:
        """Note a file that is about to be used. Return whether it is new to the call."""
        if path in self._states:
            return False
        self._states[path] = _state(path)
        return True

    def changed(self) -> list[str]:
        """Return the files that have been written."""
        return [path for path, state in list(self._states.items()) if _state(path) != state]

    def note_logs(self) -> None:
        """Note which write-ahead logs exist."""
        self._logs = {log for path in list(self._states) if os.access(log := f"{path}-wal", os.F_OK)}

    def explain(self, bytes_read: int, *, has_written: bool) -> bool:
        """Return whether SQLite did this I/O without a call of a method.

        A loop over a cursor reads whole pages, and a connection that is dropped empties and removes its log.
        Another library's I/O may look the same, but `native_calls` sees that.
        """
        logs = self._logs
        self.note_logs()
        if logs - self._logs:
            return True
        return bool(self._states) and not has_written and bytes_read % _SMALLEST_PAGE == 0


def named_in(sql: str, parameters: Any) -> Iterator[str | None]:
    """Yield the file of each ATTACH and VACUUM INTO in a statement or a script, or None if it is computed."""
    if not _MAY_NAME_FILE.search(sql):
        return
    statement: list[str] = []
    for token in (*filter(None, _TOKEN.findall(sql)), ";"):
        if token != ";":
            statement.append(token)
            continue
        words = [word.upper() for word in statement]
        if words[:1] == ["ATTACH"] and "AS" in words:
            start = 2 if words[1] == "DATABASE" else 1
            yield _value(statement[start : words.index("AS")], parameters)
        elif words[:1] == ["VACUUM"] and "INTO" in words:
            yield _value(statement[words.index("INTO") + 1 :], parameters)
        statement = []


def _value(expression: list[str], parameters: Any) -> str | None:
    """Return the text that a literal or the statement's first parameter stands for."""
    if len(expression) != 1:
        return None
    first, rest = expression[0][0], expression[0][1:]
    if first in "'\"":
        return rest[:-1].replace(first * 2, first)
    if first in "?:@$" and isinstance(parameters, (Mapping, list, tuple)):
        with suppress(LookupError, TypeError):
            position = int(rest) - 1 if first == "?" and rest.isdigit() else 0
            return os.fsdecode(parameters[rest] if isinstance(parameters, Mapping) else parameters[position])
    return None


def _state(path: str) -> object:
    states = []
    for name in (path, f"{path}-wal"):
        with suppress(OSError):
            status = os.stat(name)
            if status.st_size or name == path:
                states.append((status.st_size, status.st_mtime_ns))
    return states
