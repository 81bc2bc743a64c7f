"""Reads the write log, in which hooks inside the agent note what it writes, and checks changes against it."""

import json
import os
from contextlib import suppress
from pathlib import Path

from harness.core.exchange import Json
from harness.state.databases import DatabaseSource
from harness.state.file_writes import FileWrites
from harness.state.folders import FolderSource
from harness.state.row_writes import RowWrites
from harness.state.source import Evidence, Item, Items, Source


class WriteLog:
    """Reads the log incrementally, and picks out the writes to one source."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source, self._offset = path, source, 0
        self._signatures = getattr(source, "signatures", {})
        self._postponed: list[Json] = []
        self._writes: FileWrites | RowWrites | None = None

    def scan(self, previous: Items, *, can_wait: bool = True) -> Items:
        """Read the source, and the writes that have been logged since the scan that gave `previous`."""
        source = self._source
        size = 0
        with suppress(OSError):
            size = os.path.getsize(self._path)
        current = source.read(can_wait=can_wait)
        # Another thread or process may write while the source is read, so the scan may or may not show these.
        entries, overlapping = self._postponed + self._read(size), self._read(None)
        if isinstance(source, FolderSource):
            self._writes = FileWrites(source, previous, self._signatures, entries, overlapping)
            self._signatures, self._postponed = source.signatures, self._writes.postponed
        elif isinstance(source, DatabaseSource):
            self._writes = RowWrites(source, previous, current, entries + overlapping)
        return current

    def evidence(self, name: str, before: Item | None, after: Item | None) -> Evidence | None:
        """Return what the log says about a change that the last scan found, or None if it says nothing."""
        return self._writes.evidence(name, before, after) if self._writes else None

    def _read(self, end: int | None) -> list[Json]:
        entries = []
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") or (end is not None and self._offset >= end):
                    break
                self._offset += len(line)
                with suppress(ValueError):
                    entries.append(json.loads(line))
        return entries
