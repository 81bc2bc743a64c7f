"""Looks at a folder. A file is read only if the system says that it may have changed."""

import fnmatch
import json
import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.text import count
from harness.state.copies import Copies, digest_of, pieces
from harness.state.source import Source, Thing, Things, Unreadable
from harness.store.lines import replace_file
from harness.taps.inside.clock import real
from harness.taps.inside.witness import signature
from harness.taps.platforms import need_posix

_NEVER = (".harness", ".harness-revert-*", ".git", "__pycache__", ".pytest_cache")
_DRAFT = re.compile(r"(?<=\.jsonl)\.draft\d*$")
_TICK = 20_000_000  # Nanoseconds. Two writes closer together than this may get one time.
_SECOND = 1_000_000_000
_SMALL = 1 << 20
_CAT = "import shutil, sys; shutil.copyfileobj(open(sys.argv[1], 'rb'), sys.stdout.buffer)"
READING = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class FolderSource(Source):
    kind = "folder"

    def __init__(
        self,
        copies: Copies,
        label: str,
        path: str,
        exclude: Sequence[str],
        max_copy: int,
        skip: Sequence[str] = (),
    ) -> None:
        """`path` has no link in it. `skip` holds whole paths: watched databases, and our own files."""
        need_posix("Watching a folder or a file", "the times at which files change")
        self.label, self.path, self.copies = label, path, copies
        self.exclude, self.max_copy, self.skip = list(exclude), max_copy, list(skip)
        self.signatures: dict[str, list[int]] = {}
        """Of each file at the last look."""
        self._excluded = re.compile("|".join(map(fnmatch.translate, (*_NEVER, *exclude)))).match
        self._index = copies.folder / "index" / f"{digest_of([os.fsencode(path)])}.json"
        self._known: dict[str, list[Json]] | None = None

    def spec(self) -> dict[str, Json]:
        return {name: getattr(self, name) for name in ("label", "path", "exclude", "max_copy", "skip")}

    def title(self, name: str) -> str:
        return self.label if name == "." else name if self.label == "." else f"{self.label}/{name}"

    def path_of(self, name: str) -> str:
        return self.path if name == "." else os.path.join(self.path, name)

    def name_of(self, path: str) -> str | None:
        inside = self.path.rstrip(os.sep) + os.sep
        return "." if path == self.path else path[len(inside) :] if path.startswith(inside) else None

    def read(self, *, patient: bool = True) -> Things:
        if self._known is None:
            self._known = self._load_index()
        found = dict(self._walk())
        files = {name: status for name, status in found.items() if stat.S_ISREG(status.st_mode)}
        self.signatures = {name: signature(status) for name, status in files.items()}
        known = {name: old for name, old in self._known.items() if old[:-1] == self.signatures.get(name)}
        digests: dict[str, str | None] = {name: old[-1] for name, old in known.items()}
        if unread := {name: status for name, status in files.items() if name not in known}:
            now = self.copies.now()
            if patient and any(0 <= now - status.st_ctime_ns < _TICK for status in unread.values()):
                real.sleep(2 * _TICK / _SECOND)
                now = self.copies.now()
            held = _held_open()
            for name, status in unread.items():
                digests[name] = self._digest(name, status, (status.st_dev, status.st_ino) in held)
                if digests[name] and _is_settled(status, now):
                    known[name] = [*self.signatures[name], digests[name]]
        self._known = known
        if patient and unread:
            replace_file(self._index, [json.dumps(known).encode()])
        things = {name: thing_of(one, self.path_of(name), digests.get(name)) for name, one in found.items()}
        return {name: thing for name, thing in things.items() if thing is not None}

    def meaning(self, thing: Thing) -> Json:
        """Without the owner and the group's right to write, in which machines commonly differ."""
        mode = thing.get("mode", 0) & ~stat.S_IWGRP
        if thing["kind"] != "file":
            return [thing["kind"], mode, thing.get("to"), thing.get("signature")]
        content = thing["sha256"]
        if thing["size"] <= _SMALL:
            with suppress(FileError, UnicodeDecodeError):
                content = b"".join(self.copies.read(content)).decode()
        return ["file", mode, content]

    def detail(self, before: Thing | None, after: Thing | None) -> str:
        old, new = _words(before), _words(after)
        if before and after and before.get("mode") != after.get("mode") and before["kind"] == after["kind"]:
            old, new = f"{old}, mode {before['mode']:o}", f"{new}, mode {after['mode']:o}"
        return f"{old} -> {new}" if old and new else old or new

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        pending, skip = ["."], set(self.skip)
        while pending:
            name = pending.pop()
            path = self.path_of(name)
            try:
                status = os.lstat(path)
                inside = os.listdir(path) if stat.S_ISDIR(status.st_mode) else ()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise Unreadable(
                    f"Cannot look into {self.title(name)}: {error.strerror}. "
                    "Allow it, or leave it out with Folder(..., exclude=[...])."
                ) from None
            yield name, status
            for entry in inside:
                child = entry if name == "." else f"{name}/{entry}"
                if not (
                    self._excluded(entry)
                    or self._excluded(child)
                    or _DRAFT.sub("", f"{path}/{entry}") in skip
                ):
                    pending.append(child)

    def _digest(self, name: str, status: os.stat_result, is_held: bool) -> str | None:
        try:
            with _opened(self.path_of(name), is_held) as file:
                if status.st_size > self.max_copy:
                    return digest_of(pieces(file))
                is_small = status.st_size <= _SMALL
                return self.copies.add_small(file.read()) if is_small else self.copies.add(pieces(file))
        except OSError:
            return None

    def _load_index(self) -> dict[str, list[Json]]:
        """It only saves time, so a damaged one is as good as none."""
        try:
            return {
                name: entry
                for name, entry in json.loads(Path(self._index).read_bytes()).items()
                if entry[1] > self.max_copy or self.copies.has(entry[-1])
            }
        except (OSError, ValueError, TypeError, AttributeError, LookupError):
            return {}


def thing_of(status: os.stat_result, path: str, digest: str | None, at: int | None = None) -> Thing | None:
    rights = {"mode": stat.S_IMODE(status.st_mode), "owner": [status.st_uid, status.st_gid]}
    if stat.S_ISDIR(status.st_mode):
        return {"kind": "folder", **rights}
    if stat.S_ISLNK(status.st_mode):
        try:
            return {"kind": "link", "to": os.readlink(path, dir_fd=at)}
        except OSError:
            return None
    if not stat.S_ISREG(status.st_mode):
        return {"kind": "special file", **rights}
    if digest is None:
        return {"kind": "unreadable file", "signature": signature(status), **rights}
    return {"kind": "file", "sha256": digest, "size": status.st_size, **rights}


def _words(thing: Thing | None) -> str:
    if thing is None:
        return ""
    if thing["kind"] == "link":
        return f"link to {thing['to']}"
    return count(thing["size"], "byte") if thing["kind"] == "file" else str(thing["kind"])


def _is_settled(status: os.stat_result, now: int) -> bool:
    """Whether a further write would change the file's times. Some file systems count whole seconds."""
    return now - status.st_ctime_ns >= (_TICK if status.st_ctime_ns % _SECOND else 2 * _SECOND)


def _held_open() -> set[tuple[int, int]]:
    held = set()
    with suppress(OSError):
        for number in os.listdir("/dev/fd"):
            with suppress(OSError):
                status = os.fstat(int(number))
                held.add((status.st_dev, status.st_ino))
    return held


@contextmanager
def _opened(path: str, is_held: bool) -> Iterator[IO[bytes]]:
    if not is_held:
        with open(os.open(path, READING), "rb", buffering=0) as file:
            yield file
        return
    # Closing a file drops every POSIX lock that this process has on it, the agent's too.
    command = [sys.executable, "-I", "-S", "-c", _CAT, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        assert reader.stdout is not None
        yield reader.stdout
    if reader.returncode:
        raise OSError(path)
