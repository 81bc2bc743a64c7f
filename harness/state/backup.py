"""Keeps what revert is about to overwrite, and notes how far it has got."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from harness.core.exchange import Json
from harness.state.copies import digest_of, pieces
from harness.state.snapshots import RevertRecord, Snapshot
from harness.state.revert_plan import Undo
from harness.store.lines import replace_file, to_line, writing


class Keeper:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._begun: set[tuple[int, str]] = set()
        # A folder for each go, so that no copy ever replaces another.
        self.folder = snapshot.path.parent / "kept" / snapshot.id / secrets.token_hex(4)

    def list(self, undos: Iterable[Undo]) -> None:
        """Rows, links and modes are kept here in full, and files by their digests."""
        entries: Iterable[Json] = ({"what": undo.history.title, "was": undo.now} for undo in undos)
        replace_file(self.folder / "overwritten.jsonl", map(to_line, entries))

    def keep_file(self, undo: Undo, data: Iterable[bytes]) -> str:
        name = undo.history.name
        path = (
            self.folder / str(undo.history.watch) / (Path(undo.history.title).name if name == "." else name)
        )
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x+b") as file:
                file.writelines(data)
                file.flush()
                os.fsync(file.fileno())
                file.seek(0)
                return digest_of(pieces(file))

    def begin(self, undo: Undo) -> None:
        if (thing := (undo.history.watch, undo.history.name)) not in self._begun:
            self._begun.add(thing)
            self._snapshot.add(RevertRecord(type="reverting", watch=thing[0], name=thing[1]))

    def finish(self, undo: Undo) -> None:
        self._snapshot.add(RevertRecord(type="reverted", watch=undo.history.watch, name=undo.history.name))
