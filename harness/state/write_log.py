"""Reads what the run's own code said that it was about to write."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from harness.core.exchange import Json
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.source import Source, Things
from harness.state.values import encode, row_name


@dataclass(frozen=True)
class Sighting:
    step: int | None
    intent: int | None
    pid: int
    shared: bool = False
    """Whether somebody else had written it since the last look."""


class Sightings:
    """Those of one source, since its last look."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source, self._offset = path, source, 0
        self._signatures = getattr(source, "signatures", {})
        self._still_open: dict[str, Sighting] = {}

    def take(self, old: Things) -> dict[str, Sighting]:
        """By the thing's name. Call it just after a look, with the things of the look before."""
        source, lines = self._source, self._new_lines()
        if isinstance(source, DatabaseSource):
            return _of_rows(source, lines, old)
        if not isinstance(source, FolderSource):
            return {}
        seen = self._of_files(source, lines, old)
        self._signatures = source.signatures
        # A file that stays open is written with no further sighting.
        writing = _open_for_writing({sighting.pid for sighting in seen.values()})
        self._still_open = {
            name: Sighting(None, None, one.pid)
            for name, one in seen.items()
            if source.path_of(name) in writing
        }
        return seen

    def _new_lines(self) -> list[Json]:
        lines = []
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError):
                        lines.append(json.loads(line))
        return lines

    def _of_files(self, source: FolderSource, lines: Iterable[Json], old: Things) -> dict[str, Sighting]:
        seen = dict(self._still_open)
        for line in lines:
            name = source.name_of(line.get("path", ""))
            if name is None:
                continue
            expected = self._signatures.get(name, []) if name in old else None
            shared = seen[name].shared if name in seen else line["found"] != expected
            if line["origin"] is not None:
                # Moving somebody's work does not make it the run's.
                origin = seen.get(source.name_of(line["origin"]) or "")
                shared = shared or (origin is not None and origin.shared)
            seen[name] = replace(_sighting(line), shared=shared)
        return seen


def _sighting(line: Json) -> Sighting:
    return Sighting(line["step"], line["intent"], line["pid"])


def _of_rows(source: DatabaseSource, lines: Iterable[Json], old: Things) -> dict[str, Sighting]:
    seen = {}
    for line in lines:
        table = old.get(f"table {line.get('table')}")
        if table and line["database"] == source.file and len(table["key"]) == len(line["key"]):
            values = (value if isinstance(value, dict) else encode(value) for value in line["key"])
            seen[row_name(line["table"], zip(table["key"], values, strict=True))] = _sighting(line)
    return seen


def _open_for_writing(pids: Iterable[int]) -> set[str]:
    paths = set()
    for pid in pids:
        with suppress(psutil.Error, OSError):
            paths |= {
                one.path for one in psutil.Process(pid).open_files() if getattr(one, "mode", "r") != "r"
            }
    return paths
