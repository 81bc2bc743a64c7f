"""Removes the snapshots of old runs and the copies that only they use."""

import os
import re
from contextlib import suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.state.copies import Copies

RETENTION_DAYS = 30
_DAY = 86_400 * 10**9  # Nanoseconds.
_DIGEST = re.compile(rb"[0-9a-f]{64}")
_HAS_NO_RUN = re.compile(rb'"pid":\s*null')


def remove_old(copies: Copies) -> None:
    """Remove the snapshots of runs older than RETENTION_DAYS, unless another process is using the copies.

    The limit is an age and not a count, so a long sweep cannot push out the only copy of a deleted file.
    """
    with suppress(OSError, FileError):
        # Round to whole days, so that the copies are searched at most once a day.
        cutoff = (copies.now() // _DAY - RETENTION_DAYS) * _DAY
        if not _old_snapshots(copies.folder, cutoff):
            return
        with copies.try_exclusive_lock() as is_locked:
            if is_locked:
                _remove_older_than(copies, cutoff)


def _remove_older_than(copies: Copies, cutoff: int) -> None:
    old = set(_old_snapshots(copies.folder, cutoff))
    needed = _digests_in_use(copies, [path for path in copies.folder.glob("*.jsonl") if path not in old])
    for path in old:
        path.with_suffix(".seen").unlink(missing_ok=True)
        path.unlink()
    for path in (copies.folder / "index").glob("*.json"):
        if path.stat().st_mtime_ns < cutoff:
            path.unlink()
    copies.keep_only(needed)


def _old_snapshots(folder: Path, cutoff: int) -> list[Path]:
    """Return the snapshots last written before `cutoff`, except those taken by `harness state snapshot`."""
    with os.scandir(folder) as entries:
        old = [
            Path(entry)
            for entry in entries
            if entry.name.endswith(".jsonl") and entry.stat().st_mtime_ns < cutoff
        ]
    return [path for path in old if not _HAS_NO_RUN.search(path.read_bytes().partition(b"\n")[0])]


def _digests_in_use(copies: Copies, snapshots: list[Path]) -> set[str]:
    """Return the digests that these snapshots refer to, directly or through their listings of items.

    It takes anything that looks like a digest, so that even a damaged snapshot keeps its copies.
    """
    listings: set[bytes] = set()
    needed: set[bytes] = set()
    for path in snapshots:
        header, _, records = path.read_bytes().partition(b"\n")
        listings.update(_DIGEST.findall(header))
        needed.update(_DIGEST.findall(records))
    for digest in filter(copies.has, map(bytes.decode, listings)):
        needed.update(_DIGEST.findall(b"".join(copies.read(digest))))
    return set(map(bytes.decode, listings | needed))
