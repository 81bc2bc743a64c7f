"""Snapshot files, format 1: a header that names the state, then a line for each thing that happened to it."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from harness.core.errors import FileError, UsageError
from harness.core.text import clip, listed
from harness.core.watch import By
from harness.state.commands import CommandSource
from harness.state.copies import Copies
from harness.state.databases import DatabaseSource
from harness.state.source import Source, Things
from harness.state.watches import source_from
from harness.store.cassettes import blaming
from harness.store.formats import current_lines
from harness.store.journals import new_id, state_folder
from harness.store.lines import (
    RESTORE,
    Appender,
    read_text,
    replace_file,
    shown,
    to_line,
)


class _Strict(BaseModel):
    """A revert must not act on a line of which it understands only a part."""

    model_config = ConfigDict(extra="forbid")


class WatchRecord(_Strict):
    kind: Literal["folder", "command", "database"]
    spec: dict[str, Any]
    things: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    """The digest of a JSON object among the copies: each thing, by its name."""


class HeaderRecord(_Strict):
    type: Literal["snapshot"] = "snapshot"
    version: Literal[1] = 1
    taken_at: datetime
    pid: int | None = None
    """Of the process that watches the run. None where there is no run."""
    watches: list[WatchRecord]


class ChangeRecord(_Strict):
    type: Literal["change"] = "change"
    watch: Annotated[int, Field(ge=0)]
    name: str
    before: dict[str, Any] | None
    after: dict[str, Any] | None
    by: By
    step: int | None = None
    during: bool = False
    intent: str | None = None
    intent_from: Literal["agent", "model"] | None = None


class EndedRecord(_Strict):
    """The run's last look has been taken."""

    type: Literal["ended"] = "ended"


class RevertRecord(_Strict):
    type: Literal["reverting", "reverted"]
    watch: int
    name: str


Record = ChangeRecord | EndedRecord | RevertRecord


def copies_in(root: Path) -> Copies:
    return Copies(state_folder(root) / "state")


class Snapshot:
    def __init__(
        self, path: Path, header: HeaderRecord, sources: Sequence[Source], things: Sequence[Things]
    ) -> None:
        self.path, self.header = path, header
        self.sources, self.things = list(sources), list(things)
        self.records: list[Record] = []
        self.copies = Copies(path.parent)
        self._file = Appender(path)

    @property
    def id(self) -> str:
        return self.path.stem

    @property
    def sightings(self) -> Path:
        """Where the run's own processes say what they are about to write."""
        return self.path.with_suffix(".seen")

    @property
    def has_ended(self) -> bool:
        return any(isinstance(record, EndedRecord) for record in self.records)

    def add(self, record: Record) -> None:
        self.records.append(record)
        self._file.append(record.model_dump())

    def close(self) -> None:
        self._file.close()

    def mend(self) -> None:
        """So that more can follow: in today's format, and without the half line that a kill may have left."""
        self.close()
        lines = current_lines(self.path, "snapshot", read_text(self.path), may_be_cut=True)
        replace_file(self.path, [to_line(record) for _, record in lines])


def take(copies: Copies, sources: Sequence[Source], run_id: str | None = None) -> Snapshot:
    copies.prepare()
    things = [source.read() for source in sources]
    for source, found in zip(sources, things, strict=True):
        _refuse_blind(source, found)
    now = datetime.now(UTC)
    watches = [
        WatchRecord.model_validate({"kind": one.kind, "spec": one.spec(), "things": copies.add_json(found)})
        for one, found in zip(sources, things, strict=True)
    ]
    header = HeaderRecord(taken_at=now, pid=os.getpid() if run_id else None, watches=watches)
    name = run_id or new_id(now)
    snapshot = Snapshot(copies.folder / f"{name}.jsonl", header, sources, things)
    snapshot._file.append({**header.model_dump(), "taken_at": now.isoformat()})
    snapshot.close()
    return snapshot


def _refuse_blind(source: Source, found: Things) -> None:
    """A watch that can see nothing would pass every check."""
    if isinstance(source, CommandSource) and source.failure:
        raise UsageError(f"Cannot watch {source.label}, which fails: {source.failure}")
    if isinstance(source, DatabaseSource) and source.file is None:
        missing = [name for name in source.tables if f"table {name}" not in found]
        if missing or not found:
            raise UsageError(
                f"Cannot watch {source.label}: it shows no table {listed(missing) or 'at all'}. Make it "
                'first, or name the tables and their keys: Database(..., tables={"orders": ["id"]}).'
            )


def load(path: Path) -> Snapshot:
    try:
        return _load(path)
    except FileError as error:
        remedy = "Nothing can be reverted with it: delete it, and take a new snapshot."
        raise FileError(str(error).replace(RESTORE, remedy)) from None


def _load(path: Path) -> Snapshot:
    lines = current_lines(path, "snapshot", read_text(path), may_be_cut=True)
    number, first = next(lines)
    copies = Copies(path.parent)
    with blaming(path, number):
        header = HeaderRecord.model_validate(first)
        try:
            sources = [source_from(watch.kind, watch.spec, copies) for watch in header.watches]
        except (TypeError, LookupError, AttributeError):
            raise ValueError("a watch is not described in full") from None
    snapshot = Snapshot(path, header, sources, [copies.read_json(watch.things) for watch in header.watches])
    adapter: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])
    for number, line in lines:
        with blaming(path, number):
            record = adapter.validate_python(line)
            if getattr(record, "watch", 0) >= len(sources):
                raise ValueError("it speaks of a watch that the header does not have")
            snapshot.records.append(record)
    return snapshot


def find(folder: Path, name: str | None) -> Path:
    """By any part of its id that no other has. With no name, the newest."""
    paths = sorted(folder.glob("*.jsonl"))
    if not paths:
        raise FileError(
            f"There is no snapshot in {shown(folder)}. "
            "Run the agent with `watch`, or take one: harness state snapshot --watch FOLDER"
        )
    found = paths[-1:] if name is None else [path for path in paths if name in path.stem]
    if len(found) != 1:
        raise UsageError(
            f"{'Several snapshots have' if found else 'No snapshot has'} {clip(str(name))!r} in the id. "
            f"The newest are {', '.join(path.stem for path in (found or paths)[:-4:-1])}."
        )
    return found[0]
