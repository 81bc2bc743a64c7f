"""Writes and loads snapshot files, in format 2.

The header describes each source and its items at the start. Each later line records a change, the end of
the run, or the progress of a revert. Lines that name an item are encrypted, as the copies are.
"""

import base64
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from harness.core.errors import FileError, UsageError
from harness.core.exchange import Json
from harness.core.text import clip, listed
from harness.core.watch import By
from harness.state.commands import CommandSource
from harness.state.copies import Copies
from harness.state.databases import DatabaseSource
from harness.state.source import Items, Source
from harness.state.watches import source_from_spec
from harness.store.formats import current_lines
from harness.store.journals import new_id, state_folder
from harness.store.lines import RESTORE, Appender, display_path, read_text, replace_file, to_line
from harness.store.records import validating_line

_RECENT_RUNS = 20


class _Strict(BaseModel):
    """Rejects unknown fields, since revert must not act on a line that it only partly understands."""

    model_config = ConfigDict(extra="forbid")


class WatchRecord(_Strict):
    """One source in the header."""

    kind: Literal["folder", "command", "database"]
    spec: dict[str, Any]
    things: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    """The digest of the copy that holds the source's initial items, as a JSON object keyed by name."""


class HeaderRecord(_Strict):
    """The first line of a snapshot file."""

    type: Literal["snapshot"] = "snapshot"
    version: Literal[2] = 2
    taken_at: datetime
    pid: int | None = None
    """The process that watches the run, or None if the snapshot was taken outside a run."""
    key: str | None = None
    """The id of the key that the snapshot is encrypted with. It is None in one that began as format 1."""
    watches: list[WatchRecord]


class ChangeRecord(_Strict):
    """A change to one item between two scans. `before` or `after` is None where the item was absent."""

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
    has_other_writer: bool = False
    """Whether the run wrote the item, but its writes do not account for all of the change."""
    moved_from: str | None = None
    """Where a file was before the run moved it here."""


class EndedRecord(_Strict):
    """Marks that the run has made its final scan."""

    type: Literal["ended"] = "ended"


class RevertRecord(_Strict):
    """Marks that a revert has started or finished with one item."""

    type: Literal["reverting", "reverted"]
    watch: int
    name: str


class EncryptedRecord(_Strict):
    """Holds one of the other records."""

    type: Literal["encrypted"] = "encrypted"
    copies: list[str]
    """The digests of the copies that the record refers to, so that they are kept."""
    data: str


Record = ChangeRecord | EndedRecord | RevertRecord


def copies_in(root: Path) -> Copies:
    """Return a project's store of copies. Its folder also holds the snapshots."""
    return Copies(state_folder(root) / "state")


class Snapshot:
    """A snapshot file and its contents."""

    def __init__(
        self, path: Path, header: HeaderRecord, sources: Sequence[Source], initial_items: Sequence[Items]
    ) -> None:
        self.path, self.header = path, header
        self.sources = list(sources)
        self.initial_items = list(initial_items)
        """The items of each source when the snapshot was taken."""
        self.records: list[Record] = []
        self.copies = Copies(path.parent)
        self._file = Appender(path)

    @property
    def id(self) -> str:
        """The snapshot's id, which is the run's id if it belongs to a run."""
        return self.path.stem

    @property
    def write_log_path(self) -> Path:
        """The file in which the run's processes log what they are about to write."""
        return self.path.with_suffix(".seen")

    @property
    def kept_folder(self) -> Path:
        """The folder that holds what a revert has overwritten, and what a replay has set aside."""
        return self.path.parent / "kept" / self.id

    @property
    def has_ended(self) -> bool:
        """Whether the run has made its final scan."""
        return any(isinstance(record, EndedRecord) for record in self.records)

    def write_header(self) -> None:
        """Start the file."""
        self._file.append({**self.header.model_dump(), "taken_at": self.header.taken_at.isoformat()})
        self.close()

    def add(self, record: Record) -> None:
        """Append a record to the file."""
        self.records.append(record)
        line = record.model_dump()
        if self.header.key is not None and not isinstance(record, EndedRecord):
            items = filter(None, (line.get("before"), line.get("after")))
            data = b"".join(self.copies.key.encrypt([json.dumps(line).encode()]))
            digests = [item["sha256"] for item in items if "sha256" in item]
            line = EncryptedRecord(copies=digests, data=base64.b64encode(data).decode()).model_dump()
        self._file.append(line)

    def close(self) -> None:
        """Close the file. A later `add` opens it again."""
        self._file.close()

    def prepare_to_append(self) -> None:
        """Rewrite the file in the current format, without any partial last line that a kill has left."""
        self.close()
        lines = current_lines(self.path, "snapshot", read_text(self.path), may_be_cut=True)
        replace_file(self.path, [to_line(record) for _, record in lines])


def take(copies: Copies, sources: Sequence[Source], run_id: str | None = None) -> Snapshot:
    """Read the sources, and write a new snapshot of them. `run_id` is None outside a run."""
    copies.prepare()
    initial_items = [source.read() for source in sources]
    for source, items in zip(sources, initial_items, strict=True):
        _check_watchable(source, items)
    now = datetime.now(UTC)
    watches = [
        WatchRecord.model_validate(
            {"kind": source.kind, "spec": source.spec(), "things": copies.add_json(items)}
        )
        for source, items in zip(sources, initial_items, strict=True)
    ]
    header = HeaderRecord(
        taken_at=now, pid=os.getpid() if run_id else None, key=copies.key.id, watches=watches
    )
    name = run_id or new_id(now)
    snapshot = Snapshot(copies.folder / f"{name}.jsonl", header, sources, initial_items)
    snapshot.write_header()
    return snapshot


def _check_watchable(source: Source, items: Items) -> None:
    """Refuse a source that can see nothing, because it would pass every check."""
    if isinstance(source, CommandSource) and source.failure:
        cause = source.failure.rstrip(".")
        raise UsageError(f"Cannot watch {source.label}, which fails: {cause}. Check the command.")
    if isinstance(source, DatabaseSource) and source.file is None:
        missing = [name for name in source.tables if f"table {name}" not in items]
        if missing or not items:
            raise UsageError(
                f"Cannot watch {source.label}: it has no table {listed(missing) or 'at all'}. "
                "Create it first, or name the tables and their keys: "
                'Database(..., tables={"orders": ["id"]}).'
            )


def load(path: Path) -> Snapshot:
    """Load a snapshot file, or raise a FileError if it is damaged."""
    try:
        return _load(path)
    except FileError as error:
        remedy = "Nothing can be reverted with it: delete it, and take a new snapshot."
        raise FileError(str(error).replace(RESTORE, remedy)) from None


def _load(path: Path) -> Snapshot:
    lines = current_lines(path, "snapshot", read_text(path), may_be_cut=True)
    number, first = next(lines)
    copies = Copies(path.parent)
    with validating_line(path, number):
        header = HeaderRecord.model_validate(first)
        try:
            sources = [source_from_spec(watch.kind, watch.spec, copies) for watch in header.watches]
        except (TypeError, LookupError, AttributeError):
            raise ValueError("a watch is not described in full") from None
    if header.key is not None and header.key != copies.key.id:
        raise FileError(
            f"{display_path(path)} is encrypted with another key than {copies.key.path}. "
            "Run this as the user who took the snapshot, on that machine and with the same XDG_STATE_HOME."
        )
    snapshot = Snapshot(path, header, sources, [copies.read_json(watch.things) for watch in header.watches])
    adapter: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="type")])
    for number, line in lines:
        with validating_line(path, number):
            record = adapter.validate_python(_decrypted(line, copies))
            if getattr(record, "watch", 0) >= len(sources):
                raise ValueError("it refers to a watch that the header does not have")
            snapshot.records.append(record)
    return snapshot


def _decrypted(line: Json, copies: Copies) -> Json:
    if not isinstance(line, dict) or line.get("type") != "encrypted":
        return line
    data = base64.b64decode(EncryptedRecord.model_validate(line).data)
    return json.loads(b"".join(copies.key.decrypt([data])))


def last_run_to_leave(snapshot: Snapshot, watch: int) -> str | None:
    """Return the id of the newest recent run whose changes to a folder are still there at this snapshot."""
    place, items = snapshot.sources[watch].spec().get("path"), snapshot.initial_items[watch]
    paths = sorted(path for path in snapshot.path.parent.glob("*.jsonl") if path < snapshot.path)
    for path in reversed(paths[-_RECENT_RUNS:]):
        with suppress(FileError):
            earlier = load(path)
            for record in earlier.records:
                if (
                    isinstance(record, ChangeRecord)
                    and record.by in ("run", "likely")
                    and earlier.sources[record.watch].spec().get("path") == place
                    and record.after
                    == items.get(record.name)
                    != earlier.initial_items[record.watch].get(record.name)
                ):
                    return earlier.id
    return None


def find(folder: Path, name: str | None) -> Path:
    """Return the path of the only snapshot whose id contains `name`, or of the newest if `name` is None."""
    paths = sorted(folder.glob("*.jsonl"))
    if not paths:
        raise FileError(
            f"There is no snapshot in {display_path(folder)}. "
            "Run the agent with `watch`, or take one: harness state snapshot --watch FOLDER"
        )
    if name is None:
        return paths[-1]
    matches = [path for path in paths if name in path.stem]
    if len(matches) != 1:
        subject = "Several snapshots have" if matches else "No snapshot has"
        newest = ", ".join(path.stem for path in reversed((matches or paths)[-3:]))
        raise UsageError(f"{subject} {clip(name)!r} in the id. The newest are {newest}.")
    return matches[0]
