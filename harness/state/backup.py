"""Backs up whatever revert is about to overwrite, and records revert's progress in the snapshot."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from harness.core.exchange import Json
from harness.state.copies import digest_of, read_chunks
from harness.state.revert_plan import Undo
from harness.state.snapshots import RevertRecord, Snapshot
from harness.store.lines import replace_file, to_line, writing


class Backup:
    """The backup made by one revert."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._started: set[tuple[int, str]] = set()
        # Each revert gets its own folder, so that one backup never overwrites another.
        self.folder = snapshot.kept_folder / secrets.token_hex(4)

    def save_manifest(self, undos: Iterable[Undo]) -> None:
        """List the items to be overwritten. Rows, links and modes are stored in full, and files by digest."""
        entries: Iterable[Json] = ({"what": undo.history.title, "was": undo.current} for undo in undos)
        replace_file(self.folder / "overwritten.jsonl", map(to_line, entries))

    def save_file(self, undo: Undo, data: Iterable[bytes]) -> str:
        """Save a file's contents, and return the digest of what was written."""
        name = undo.history.name
        if name == ".":  # The watch is a single file.
            name = Path(undo.history.title).name
        path = self.folder / str(undo.history.watch) / name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x+b") as file:
                file.writelines(data)
                file.flush()
                os.fsync(file.fileno())
                file.seek(0)
                return digest_of(read_chunks(file))

    def begin(self, undo: Undo) -> None:
        """Record that revert has started on an item, so that an interrupted revert can be resumed."""
        watch, name = undo.history.watch, undo.history.name
        if (watch, name) not in self._started:
            self._started.add((watch, name))
            self._snapshot.add(RevertRecord(type="reverting", watch=watch, name=name))

    def finish(self, undo: Undo) -> None:
        """Record that an item has been reverted."""
        self._snapshot.add(RevertRecord(type="reverted", watch=undo.history.watch, name=undo.history.name))
