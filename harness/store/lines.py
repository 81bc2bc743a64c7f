"""Reads and writes JSON Lines files.

Reading accepts the ways in which editors and git save a file, and explains any damage by line number.
Writing either replaces a file atomically or appends to it unbuffered, so a killed process loses nothing.
"""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.core import limits
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.fast_json import dumps, loads
from harness.core.lazy import lazy_regex
from harness.core.text import clip, inert
from harness.store.text_files import decode

MERGE_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
RESTORE = "Restore it from git, or record it again."
_REPAIR_DRAFT = "Delete that line and those after it, or the whole draft."
_STRING_OR_INFINITY = lazy_regex(rb'("(?>(?:[^"\\]++|\\.)*)")|Infinity')


class LineTooLong(FileError):
    """A record was not written, because its line would be too long to read back."""


def display_path(path: Path) -> str:
    """Return a path for use in a message: relative to the working directory if it is inside it."""
    with suppress(ValueError, OSError):
        path = path.absolute().relative_to(Path.cwd())
    return inert(str(path))


def line_error(path: Path, number: int, cause: str, remedy: str | None = None) -> FileError:
    """Return the error for a bad line. The default remedy depends on whether the file is a draft."""
    if remedy is None:
        remedy = _REPAIR_DRAFT if path.suffix.startswith(".draft") else RESTORE
    return FileError(f"{display_path(path)}, line {number}: {cause}. {remedy}")


def read_text(path: Path) -> str:
    """Return the text of a file that the harness wrote. Its parser decides whether a cut-off end is fatal."""
    try:
        data = _read_bytes(path)
    except OSError as error:
        raise FileError(f"Cannot read {display_path(path)}: {error.strerror}. Check the path.") from None
    return decode(data, display_path(path), allow_utf16=True, may_be_cut=True)


def _read_bytes(path: Path) -> bytes:
    """Read a file, but stop at an endless line, such as a device's, before it fills the memory."""
    with path.open("rb") as file:
        if 0 < os.fstat(file.fileno()).st_size <= limits.LINE:
            return file.read()
        lines: list[bytes] = []
        while line := file.readline(limits.LINE + 1):
            if len(line) > limits.LINE:
                cause = f"this line is longer than the limit of {limits.in_mib(limits.LINE)}"
                raise line_error(path, len(lines) + 1, cause)
            lines.append(line)
        return b"".join(lines)


def parse_json(text: str | bytes) -> Json:
    """Parse JSON from a file. Raise `PastLimit` if it is nested too deeply for later code to walk."""
    try:
        if isinstance(text, bytes):
            text = text.decode()
        value, limit = loads(text), limits.FILE_NESTING
        if not (limits.may_be_deeper(text, limit) and limits.is_deeper(value, limit)):
            return value
    except RecursionError:
        pass
    raise limits.too_deep("it", limits.FILE_NESTING)


def parse_lines(path: Path, text: str, *, may_be_cut: bool) -> Iterator[tuple[int, Json]]:
    """Yield the number and the parsed value of each line that is not blank.

    With `may_be_cut`, an incomplete last line is ignored, since a killed writer can leave one.
    """
    if not text.strip():
        raise line_error(path, 1, "the file is empty")
    if text.startswith("version https://git-lfs"):
        raise line_error(path, 1, "this is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    # str.splitlines would also split at characters such as U+2028, which JSON strings may contain.
    lines = text.rstrip().split("\n" if "\n" in text else "\r")
    first = next(number for number, line in enumerate(lines, 1) if line.strip())
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield number, parse_json(line)
        except limits.PastLimit as error:
            raise line_error(path, number, str(error)) from None
        except ValueError as error:
            if line.startswith(MERGE_MARKERS):
                remedy = "Two recordings cannot be merged: take one side whole, or record it again."
                raise line_error(path, number, "it holds a merge conflict marker", remedy) from None
            if number == first < len(lines) and line.strip() in ("{", "["):
                remedy = "Undo that formatting, with git or `jq -c`, and keep formatters away from *.jsonl."
                raise line_error(
                    path, first, "its JSON is spread over lines, but each record must be on one line", remedy
                ) from None
            if number < len(lines) or not line.startswith("{"):
                cause = clip(getattr(error, "msg", "a number is too long"))
                raise line_error(path, number, f"this is not a line of JSON ({cause})") from None
            if not may_be_cut or number == first:
                raise line_error(path, number, "the file is cut off in the middle of this line") from None


def to_line(record: Json) -> bytes:
    """Serialise a record as one line of JSON. Raise `LineTooLong` if it could not be read back."""
    line = dumps(record) + b"\n"
    if b"Infinity" in line:
        # A number too large for a float is parsed as infinity, but `Infinity` is not valid JSON.
        line = _STRING_OR_INFINITY.sub(lambda match: match[1] or b"1e999", line)
    if len(line) > limits.LINE:
        raise LineTooLong(
            f"A call or its result takes {len(line) // limits.MIB:,} MiB to store, and the limit for one "
            f"line of a file is {limits.in_mib(limits.LINE)}. "
            "Have the agent pass less at once, such as a path for a file's content."
        )
    return line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an OSError in the block into a FileError that says `path` cannot be written."""
    try:
        yield
    except OSError as error:
        raise _write_error(path, error) from None


def _write_error(path: Path, error: OSError) -> FileError:
    return FileError(
        f"Cannot write {display_path(path)}: {error.strerror}. Make room there, or check its permissions."
    )


def temporary_folder() -> Path:
    """Return the system's temporary folder, or raise a FileError if none is writable."""
    try:
        return Path(tempfile.gettempdir())
    except OSError:  # gettempdir tests each candidate folder by writing to it.
        raise FileError(
            "Cannot write to any temporary folder. Make room on the disk, or set TMPDIR to another folder."
        ) from None


def users_temporary_folder(name: str) -> Path:
    """Return the path of a temporary folder that all of this user's processes share. It may not exist."""
    user = os.getuid() if hasattr(os, "getuid") else ""
    return temporary_folder() / f"{name}-{user}"


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    """Replace a file atomically: whatever goes wrong, it is either unchanged or completely written."""
    with writing(path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file made in a temporary folder gets the usual permissions. One made by mkstemp would not.
        with tempfile.TemporaryDirectory(prefix=_temporary_prefix(path), dir=path.parent) as folder:
            new_file = Path(folder, "new")
            with new_file.open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(path, new_file)
            new_file.replace(path)


def remove_unfinished(path: Path) -> None:
    """Remove the temporary folders left by a process that was killed in `replace_file`.

    The caller must hold the file's lock, or this could remove a folder that is still in use.
    """
    with suppress(OSError):
        path = path.resolve()
        for folder in path.parent.glob(f"{_temporary_prefix(path)}*"):
            shutil.rmtree(folder, ignore_errors=True)


def _temporary_prefix(path: Path) -> str:
    return f".harness-{zlib.crc32(os.fsencode(path.name)):08x}-"


class Appender:
    """Appends records to a file without buffering, so that a killed process loses none of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._is_stopped = self._may_be_cut = False

    def append(self, record: Json) -> None:
        """Write a record as one line. After a failed write or `stop`, further records are ignored."""
        if self._is_stopped:
            return
        unwritten = to_line(record)
        try:
            if self._descriptor is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
                self._descriptor = os.open(self.path, flags, 0o666)
            if self._may_be_cut:
                # The last write was interrupted. Appending to its partial line would corrupt this one too.
                os.ftruncate(self._descriptor, self.path.read_bytes().rfind(b"\n") + 1)
            self._may_be_cut = True
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
            self._may_be_cut = False
        except OSError as error:
            self.stop()
            raise _write_error(self.path, error) from None

    def stop(self) -> None:
        """Ignore all further records, and close the file so that deleting it frees its disk space."""
        self._is_stopped = True
        with suppress(OSError):
            self.close()

    def close(self) -> None:
        """Close the file. A later `append` opens it again."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
