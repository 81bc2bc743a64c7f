"""Undoes a run's changes to watched state, and reports what still differs from the snapshot."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from harness.core.errors import UsageError
from harness.state.backup import Backup
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.histories import History, histories
from harness.state.revert_files import check_files, revert_files
from harness.state.revert_plan import RevertScope, Undo, plan_undo
from harness.state.revert_rows import check_rows, revert_rows
from harness.state.snapshots import Snapshot
from harness.store.runs import is_writing


@dataclass(frozen=True)
class RevertResult:
    """What a revert did, or in a dry run would do, with each changed item."""

    undos: Sequence[Undo]
    kept: Path | None = None
    """The folder with the backup of everything that was overwritten, or None if nothing was."""


def revert(snapshot: Snapshot, scope: RevertScope, *, dry_run: bool = False) -> RevertResult:
    """Undo the changes that are in `scope`. It is safe to interrupt this and run it again."""
    pid = snapshot.header.pid
    if pid is not None and not snapshot.has_ended and is_writing(pid, snapshot.path):
        raise UsageError(f"Run {snapshot.id} is still going, in process {pid}. Wait for it, or stop it.")
    with _revert_lock(snapshot):
        plans = _plan(snapshot, scope)
        undos = [undo for plan in plans for undo in plan]
        if dry_run or all(undo.skip_reason for undo in undos):
            return RevertResult(undos)
        backup = Backup(snapshot)
        backup.save_manifest(undo for undo in undos if not undo.skip_reason)
        snapshot.prepare_to_append()
        try:
            for source, plan in zip(snapshot.sources, plans, strict=True):
                if isinstance(source, FolderSource):
                    revert_files(source, plan, backup)
                elif isinstance(source, DatabaseSource):
                    revert_rows(source, plan, backup)
        finally:
            snapshot.close()
        return RevertResult(undos, backup.folder)


def remaining(snapshot: Snapshot) -> list[History]:
    """Scan the sources, and return the history of each item that differs from the snapshot."""
    return [history for history in histories(snapshot) if not history.matches_snapshot]


def _plan(snapshot: Snapshot, scope: RevertScope) -> list[list[Undo]]:
    """Return a list of undos for each source."""
    plans: list[list[Undo]] = [[] for _ in snapshot.sources]
    for history in histories(snapshot):
        # A command's output only reflects other state, so it is verified and never written.
        if history.source.kind != "command" and (undo := plan_undo(history, scope)):
            plans[history.watch].append(undo)
    for undo in (undo for plan in plans for undo in plan):
        if undo.move_back_to and _is_watched(undo.move_back_to, snapshot):
            undo.move_back_to = None  # It has an undo of its own there.
    for source, initial, plan in zip(snapshot.sources, snapshot.initial_items, plans, strict=True):
        if isinstance(source, FolderSource):
            check_files(source, plan)
        else:
            check_rows(plan, initial)
    return plans


def _is_watched(path: str, snapshot: Snapshot) -> bool:
    folders = (source for source in snapshot.sources if isinstance(source, FolderSource))
    return any((name := folder.name_of(path)) and not folder.is_excluded(name) for folder in folders)


@contextmanager
def _revert_lock(snapshot: Snapshot) -> Iterator[None]:
    lock = FileLock(snapshot.path.with_name("revert.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UsageError("Another revert is running in this project. Wait for it to finish.") from None
    try:
        yield
    finally:
        lock.release()
