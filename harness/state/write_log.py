"""Reads the write log, in which hooks inside the agent note each file or row that it is about to write."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.core.exchange import Json
from harness.state.databases import DatabaseSource, encode_value, row_name
from harness.state.folders import FolderSource
from harness.state.source import Items, Source


@dataclass(frozen=True)
class LoggedWrite:
    """A write by the run's own code, with the step and the intent under which it was made."""

    step: int | None
    intent: int | None
    pid: int
    has_other_writer: bool = False
    """Whether someone else had also written the item since the last scan."""


class WriteLog:
    """Reads the log incrementally, and picks out the writes to one source."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source, self._offset = path, source, 0
        self._signatures = getattr(source, "signatures", {})
        self._still_open: dict[str, LoggedWrite] = {}

    def new_writes(self, previous: Items) -> dict[str, LoggedWrite]:
        """Return the writes logged since the last call, by item name.

        Call this just after reading the source. `previous` holds the items from the scan before that.
        """
        source, entries = self._source, self._new_entries()
        if isinstance(source, DatabaseSource):
            return _row_writes(source, entries, previous)
        if not isinstance(source, FolderSource):
            return {}
        writes = self._file_writes(source, entries, previous)
        self._signatures = source.signatures
        # Writes to a file that stays open are not logged again, so carry it over to the next scan.
        open_paths = _open_for_writing({write.pid for write in writes.values()})
        self._still_open = {
            name: LoggedWrite(None, None, write.pid)
            for name, write in writes.items()
            if source.path_of(name) in open_paths
        }
        return writes

    def _new_entries(self) -> list[Json]:
        entries = []
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError):
                        entries.append(json.loads(line))
        return entries

    def _file_writes(
        self, source: FolderSource, entries: Iterable[Json], previous: Items
    ) -> dict[str, LoggedWrite]:
        writes = dict(self._still_open)
        for entry in entries:
            name = source.name_of(entry.get("path", ""))
            if name is None:
                continue
            if name in writes:
                has_other_writer = writes[name].has_other_writer
            else:
                # The hook logs the signature that it found. It differs if someone else wrote first.
                expected = self._signatures.get(name, []) if name in previous else None
                has_other_writer = entry["found"] != expected
            if entry["origin"] is not None:
                # Moving a file that someone else wrote does not make its contents the run's.
                origin = writes.get(source.name_of(entry["origin"]) or "")
                if origin is not None and origin.has_other_writer:
                    has_other_writer = True
            writes[name] = LoggedWrite(entry["step"], entry["intent"], entry["pid"], has_other_writer)
        return writes


def _row_writes(source: DatabaseSource, entries: Iterable[Json], previous: Items) -> dict[str, LoggedWrite]:
    writes = {}
    for entry in entries:
        table = previous.get(f"table {entry.get('table')}")
        if table and entry["database"] == source.file and len(table["key"]) == len(entry["key"]):
            values = (value if isinstance(value, dict) else encode_value(value) for value in entry["key"])
            name = row_name(entry["table"], zip(table["key"], values, strict=True))
            writes[name] = LoggedWrite(entry["step"], entry["intent"], entry["pid"])
    return writes


def _open_for_writing(pids: Iterable[int]) -> set[str]:
    paths = set()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            files = psutil.Process(pid).open_files()
            paths |= {file.path for file in files if getattr(file, "mode", "r") != "r"}
    return paths
