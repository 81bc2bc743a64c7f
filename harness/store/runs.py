"""Works out the status of a run from its journal and from whether its process is still alive."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import HarnessError
from harness.core.exchange import Json
from harness.store.formats import current_lines, is_current
from harness.store.lines import parse_json, read_text, to_line

_START_TIME_TOLERANCE = 2.0  # Seconds. The system reports a process's start time only roughly.


@dataclass(frozen=True)
class RunState:
    """The summary of one run that `harness runs` lists."""

    run_id: str
    status: str
    """The status that the run ended with, or `running`, `died` or `unreadable`."""
    reason: str
    task: str = ""
    mode: str = ""
    faults: tuple[str, ...] = ()
    started_at: str | None = None
    steps: int = 0


def is_writing(pid: int, path: Path) -> bool:
    """Return whether the process that wrote `path` is still alive.

    A process that started after the file's last write is a different one that has reused the pid.
    """
    import psutil

    try:
        process = psutil.Process(pid)
        is_dead = process.status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        return not is_dead and process.create_time() <= path.stat().st_mtime + _START_TIME_TOLERANCE
    except psutil.AccessDenied:
        return True
    except (psutil.Error, OSError, ValueError):
        return False


def state_of(path: Path) -> RunState:
    """Return the state of the run whose journal is at `path`. A damaged journal is `unreadable`."""
    try:
        return _read_state(path)
    except (OSError, ValueError, LookupError, TypeError, HarnessError):
        return RunState(
            path.stem, "unreadable", f"run `harness verify` to see what is wrong with {path.name}"
        )


def _read_state(path: Path) -> RunState:
    with path.open("rb") as file:
        started, lines = _header_and_lines(path, file)
        # Check the process before reading on, or a run that ends meanwhile would look as if it had died.
        is_alive = is_writing(started["pid"], path)
        steps, ended = 0, None
        for line in lines:
            if line.startswith(b'{"type":"attempted"'):
                steps += 1
            elif line.startswith(b'{"type":"ended"'):
                with suppress(ValueError):  # The line is cut off if the process was killed while writing it.
                    ended = parse_json(line)
    if ended is not None:
        status, reason = ended["status"], ended["reason"]
    elif is_alive:
        status, reason = "running", f"in process {started['pid']}"
    else:
        status, reason = "died", f"process {started['pid']} exited without ending the run"
    return RunState(
        path.stem,
        status,
        reason,
        task=started["task"],
        mode=started["mode"],
        faults=tuple(started.get("faults", ())),
        started_at=started["started_at"],
        steps=steps,
    )


def _header_and_lines(path: Path, file: Iterator[bytes]) -> tuple[Json, Iterator[bytes]]:
    """Return a journal's parsed header and its other lines, each of which begins with its type."""
    first = next(file, b"")
    if first.startswith(b'{"type":"journal"') and b"\r" not in first:
        header = parse_json(first)
        if is_current(header, "journal"):
            return header, file
    # The file is in an older format, or another program has saved it, so every line has to be parsed.
    records = current_lines(path, "journal", read_text(path), may_be_cut=True)
    _, header = next(records)
    return header, (to_line({"type": record["type"], **record}) for _, record in records)
