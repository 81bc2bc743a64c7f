"""Removes the snapshots of old runs, and the copies that only they needed. Copies are not redacted."""

import os
import re
from contextlib import suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.state.copies import Copies

KEPT_DAYS = 30
_DAY = 86_400 * 10**9
_DIGEST = re.compile(rb"[0-9a-f]{64}")
_BY_HAND = re.compile(rb'"pid":\s*null')


def forget_old(copies: Copies) -> None:
    """By age and not by number: a long sweep must not take away the only copy of what an agent deleted."""
    with suppress(OSError, FileError):
        # In whole days, so that the copies are gone through once a day at most.
        limit = (copies.now() // _DAY - KEPT_DAYS) * _DAY
        if not _old_runs(copies.folder, limit):
            return
        with copies.alone() as is_alone:
            if is_alone:
                _forget(copies, limit)


def _forget(copies: Copies, limit: int) -> None:
    old = set(_old_runs(copies.folder, limit))
    needed = _needed(copies, [path for path in copies.folder.glob("*.jsonl") if path not in old])
    for path in old:
        path.with_suffix(".seen").unlink(missing_ok=True)
        path.unlink()
    for path in (copies.folder / "index").glob("*.json"):
        if path.stat().st_mtime_ns < limit:
            path.unlink()
    copies.keep_only(needed)


def _old_runs(folder: Path, limit: int) -> list[Path]:
    with os.scandir(folder) as entries:
        old = [Path(one) for one in entries if one.name.endswith(".jsonl") and one.stat().st_mtime_ns < limit]
    return [path for path in old if not _BY_HAND.search(path.read_bytes().partition(b"\n")[0])]


def _needed(copies: Copies, snapshots: list[Path]) -> set[str]:
    """Whatever looks like a digest, so that a snapshot which cannot be loaded loses nothing either."""
    listings: set[bytes] = set()
    needed: set[bytes] = set()
    for path in snapshots:
        header, _, records = path.read_bytes().partition(b"\n")
        listings.update(_DIGEST.findall(header))
        needed.update(_DIGEST.findall(records))
    for digest in filter(copies.has, map(bytes.decode, listings)):
        needed.update(_DIGEST.findall(b"".join(copies.read(digest))))
    return set(map(bytes.decode, listings | needed))
