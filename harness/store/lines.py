"""Files of one JSON object a line: reading them as people save them, and writing them without loss."""

import json
import os
import re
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
from harness.core.text import clip, inert

_MERGE_MARKERS = ("<<<<<<<", "=======", ">>>>>>>", "|||||||")
RESTORE = "Restore it from git, or record it again."
_MEND_DRAFT = "Delete that line and those after it, or the whole draft."
_STRING_OR_INFINITY = re.compile(rb'("(?>(?:[^"\\]++|\\.)*)")|Infinity')


class LineTooLong(FileError):
    """It is not written, since it could not be read."""


def shown(path: Path) -> str:
    """A path as short as the working directory allows."""
    with suppress(ValueError, OSError):
        path = path.absolute().relative_to(Path.cwd())
    return inert(str(path))


def bad_line(path: Path, number: int, cause: str, remedy: str | None = None) -> FileError:
    remedy = remedy or (_MEND_DRAFT if path.suffix.startswith(".draft") else RESTORE)
    return FileError(f"{shown(path)}, line {number}: {cause}. {remedy}")


def read_text(path: Path) -> str:
    try:
        data = _within_limit(path)
    except OSError as error:
        raise FileError(f"Cannot read {shown(path)}: {error.strerror}. Check the path.") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            return data.decode(encoding, "replace")  # Cut off inside a character, so its last line is too.
        raise bad_line(path, data.count(b"\n", 0, error.start) + 1, "this is not UTF-8 text") from None


def _within_limit(path: Path) -> bytes:
    """Stops at an endless line, as of a device, before it has filled the memory."""
    with path.open("rb") as file:
        if 0 < os.fstat(file.fileno()).st_size <= limits.LINE:
            return file.read()
        lines: list[bytes] = []
        while line := file.readline(limits.LINE + 1):
            if len(line) > limits.LINE:
                cause = f"this line is longer than the limit of {limits.in_mib(limits.LINE)}"
                raise bad_line(path, len(lines) + 1, cause)
            lines.append(line)
        return b"".join(lines)


def parse_json(text: str | bytes) -> Json:
    """JSON from a file. Raises `PastLimit` for what later steps could not recurse into."""
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        value, limit = loads(text), limits.FILE_NESTING
        if not (limits.may_be_deeper(text, limit) and limits.is_deeper(value, limit)):
            return value
    except RecursionError:
        pass
    raise limits.too_deep("it", limits.FILE_NESTING)


def parse_lines(path: Path, text: str, *, may_be_cut: bool) -> Iterator[tuple[int, Json]]:
    """`may_be_cut` is for files that a kill can leave with half a last line."""
    if not text.strip():
        raise bad_line(path, 1, "the file is empty")
    if text.startswith("version https://git-lfs"):
        raise bad_line(path, 1, "this is a Git LFS pointer, not the file itself", "Run `git lfs pull`.")
    # Not splitlines, which also splits at characters inside strings.
    lines = text.rstrip().split("\n" if "\n" in text else "\r")
    first = next(number for number, line in enumerate(lines, 1) if line.strip())
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield number, parse_json(line)
        except limits.PastLimit as error:
            raise bad_line(path, number, str(error)) from None
        except ValueError as error:
            if line.startswith(_MERGE_MARKERS):
                remedy = "Two recordings cannot be merged: take one side whole, or record it again."
                raise bad_line(path, number, "it holds a merge conflict marker", remedy) from None
            if number == first < len(lines) and line.strip() in ("{", "["):
                remedy = "Undo that formatting, with git or `jq -c`, and keep formatters away from *.jsonl."
                raise bad_line(
                    path, first, "its JSON is spread over lines, but each record must have one", remedy
                ) from None
            if number < len(lines) or not line.startswith("{"):
                cause = clip(getattr(error, "msg", "a number is too long"))
                raise bad_line(path, number, f"this is not a line of JSON ({cause})") from None
            if not may_be_cut or number == first:
                raise bad_line(path, number, "the file is cut off in the middle of this line") from None


def to_line(record: Json) -> bytes:
    line = dumps(record) + b"\n"
    if b"Infinity" in line:  # What a number too large for a float is read as. JSON has no such word.
        line = _STRING_OR_INFINITY.sub(lambda found: found[1] or b"1e999", line)
    if len(line) > limits.LINE:
        raise LineTooLong(
            f"A call or its result takes {len(line) // limits.MIB:,} MiB to store, and the limit for one "
            f"line of a file is {limits.in_mib(limits.LINE)}. "
            "Have the agent pass less at once, such as a path for a file's content."
        )
    return line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _cannot_write(path, error) from None


def _cannot_write(path: Path, error: OSError) -> FileError:
    return FileError(
        f"Cannot write {shown(path)}: {error.strerror}. Make room there, or check its permissions."
    )


def temporary_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except OSError:  # It tries each candidate by writing to it.
        raise FileError(
            "Cannot write to any temporary folder. Make room on the disk, or set TMPDIR to one that has some."
        ) from None


def replace_file(path: Path, lines: Iterable[bytes]) -> None:
    """Whatever goes wrong, the file is either as it was or wholly new."""
    with writing(path):
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        # A folder of its own gives the new file the usual permissions, which mkstemp would not.
        with tempfile.TemporaryDirectory(prefix=_unfinished(path), dir=path.parent) as folder:
            fresh = Path(folder, "new")
            with fresh.open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(path, fresh)
            fresh.replace(path)


def remove_unfinished(path: Path) -> None:
    """What a kill during `replace_file` has left. Only for the holder of that file's lock."""
    with suppress(OSError):
        path = path.resolve()
        for folder in path.parent.glob(f"{_unfinished(path)}*"):
            shutil.rmtree(folder, ignore_errors=True)


def _unfinished(path: Path) -> str:
    return f".harness-{zlib.crc32(os.fsencode(path.name)):08x}-"


class Appender:
    """Hands each record to the system at once, so that no kill can lose it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None
        self._is_stopped = self._may_be_cut = False

    def append(self, record: Json) -> None:
        if self._is_stopped:
            return
        rest = to_line(record)
        try:
            if self._descriptor is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_BINARY", 0)
                self._descriptor = os.open(self.path, flags, 0o666)
            if self._may_be_cut:  # By an interrupt. A line after half a line would spoil both.
                os.ftruncate(self._descriptor, self.path.read_bytes().rfind(b"\n") + 1)
            self._may_be_cut = True
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
            self._may_be_cut = False
        except OSError as error:
            self.stop()
            raise _cannot_write(self.path, error) from None

    def stop(self) -> None:
        """Nothing more is written. The file is closed, since an open one would keep its room if deleted."""
        self._is_stopped = True
        with suppress(OSError):
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
