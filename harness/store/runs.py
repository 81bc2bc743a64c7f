"""The state of each run, from its journal and from whether the process that writes it lives."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from harness.core.errors import HarnessError
from harness.core.exchange import Json
from harness.store.formats import current_lines, is_current
from harness.store.lines import parse_json, read_text, to_line

_SLACK = 2.0  # Seconds. The system gives a process's start only roughly.


@dataclass(frozen=True)
class RunState:
    run_id: str
    status: str
    """A run's status, or `running`, or `unreadable`."""
    reason: str
    task: str = ""
    mode: str = ""
    faults: tuple[str, ...] = ()
    started_at: str | None = None
    steps: int = 0


def is_writing(pid: int, path: Path) -> bool:
    """A process that began after the file was last written has only inherited the number."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return not is_dead and process.create_time() <= path.stat().st_mtime + _SLACK
    except psutil.AccessDenied:
        return True
    except (psutil.Error, OSError, ValueError):
        return False


def state_of(path: Path) -> RunState:
    try:
        return _read(path)
    except (OSError, ValueError, LookupError, TypeError, HarnessError):
        return RunState(path.stem, "unreadable", f"`harness verify` says what is wrong with {path.name}")


def _read(path: Path) -> RunState:
    with path.open("rb") as file:
        lines: Iterator[bytes] = file
        first = next(lines, b"")
        # Lines are told apart by how they begin, unless someone has saved the file in another way.
        started: Json = (
            parse_json(first) if first.startswith(b'{"type":"journal"') and b"\r" not in first else None
        )
        if not is_current(started, "journal"):
            records = current_lines(path, "journal", read_text(path), may_be_cut=True)
            started, lines = (
                next(records)[1],
                (to_line({"type": record["type"], **record}) for _, record in records),
            )
        # Asked first: a run that ends while its journal is being read must not look as if it had died.
        lives = is_writing(started["pid"], path)
        steps, ended = 0, None
        for line in lines:
            steps += line.startswith(b'{"type":"attempted"')
            if line.startswith(b'{"type":"ended"'):
                with suppress(ValueError):  # A kill may have cut it off.
                    ended = parse_json(line)
    if ended is not None:
        status, reason = ended["status"], ended["reason"]
    elif lives:
        status, reason = "running", f"in process {started['pid']}"
    else:
        status, reason = "died", f"process {started['pid']} is gone, and never ended the run"
    about = started["task"], started["mode"], tuple(started.get("faults", ())), started["started_at"]
    return RunState(path.stem, status, reason, *about, steps)
