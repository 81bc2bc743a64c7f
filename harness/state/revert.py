"""Undoes what a run did to watched state, and says what still differs from its snapshot."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from harness.core.errors import UsageError
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.histories import History, histories
from harness.state.backup import Keeper
from harness.state.revert_files import check_files, revert_files
from harness.state.revert_rows import check_rows, revert_rows
from harness.state.snapshots import Snapshot
from harness.state.revert_plan import Consent, Undo, decide
from harness.store.runs import is_writing


@dataclass(frozen=True)
class Reverted:
    undos: Sequence[Undo]
    kept: Path | None = None
    """Where the copies are of all that was overwritten."""


def revert(snapshot: Snapshot, consent: Consent, *, dry_run: bool = False) -> Reverted:
    pid = snapshot.header.pid
    if pid is not None and not snapshot.has_ended and is_writing(pid, snapshot.path):
        raise UsageError(f"Run {snapshot.id} is still going, in process {pid}. Wait for it, or stop it.")
    with _alone(snapshot):
        plans = _plan(snapshot, consent)
        undos = [undo for plan in plans for undo in plan]
        if dry_run or all(undo.left for undo in undos):
            return Reverted(undos)
        keeper = Keeper(snapshot)
        keeper.list(undo for undo in undos if not undo.left)
        snapshot.mend()
        try:
            for source, plan in zip(snapshot.sources, plans, strict=True):
                if isinstance(source, FolderSource):
                    revert_files(source, plan, keeper)
                elif isinstance(source, DatabaseSource):
                    revert_rows(source, plan, keeper)
        finally:
            snapshot.close()
        return Reverted(undos, keeper.folder)


def remaining(snapshot: Snapshot) -> list[History]:
    """What is not as it was at the snapshot, by a fresh look."""
    return [history for history in histories(snapshot) if not history.is_back]


def _plan(snapshot: Snapshot, consent: Consent) -> list[list[Undo]]:
    plans: list[list[Undo]] = [[] for _ in snapshot.sources]
    for history in histories(snapshot):
        # A command's output only reflects other state, so it is verified and never written.
        if history.source.kind != "command" and (undo := decide(history, consent)):
            plans[history.watch].append(undo)
    for source, first, plan in zip(snapshot.sources, snapshot.things, plans, strict=True):
        if isinstance(source, FolderSource):
            check_files(source, plan)
        else:
            check_rows(plan, first)
    return plans


@contextmanager
def _alone(snapshot: Snapshot) -> Iterator[None]:
    lock = FileLock(snapshot.path.with_name("revert.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise UsageError("Another revert is at work in this project. Wait for it to end.") from None
    try:
        yield
    finally:
        lock.release()
