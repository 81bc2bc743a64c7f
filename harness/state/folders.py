"""Watches a folder or a single file. A file is read again only if its size, inode or times have changed."""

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
from harness.state.copies import Copies, digest_of, read_chunks
from harness.state.source import Item, Items, Source, Unreadable
from harness.store.lines import replace_file
from harness.taps.inside.clock import real
from harness.taps.inside.write_hooks.files import signature
from harness.taps.platforms import need_posix

CACHES = ("__pycache__", ".pytest_cache")
_ALWAYS_EXCLUDED = (".harness", ".harness-revert-*", ".git", *CACHES)
_is_always_excluded = re.compile("|".join(map(fnmatch.translate, _ALWAYS_EXCLUDED))).match
_DRAFT_SUFFIX = re.compile(r"(?<=\.jsonl)\.draft\d*$")
_TIMESTAMP_RESOLUTION = 20_000_000
"""Two writes that are fewer nanoseconds apart than this may get the same timestamp."""
_SECOND = 1_000_000_000
_SMALL_FILE_SIZE = 1 << 20
_CAT_SCRIPT = "import shutil, sys; shutil.copyfileobj(open(sys.argv[1], 'rb'), sys.stdout.buffer)"
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0)


class FolderSource(Source):
    """A folder, whose items are named by their paths within it. The item `.` is the watched path itself.

    `path` must contain no symbolic link. `skip` lists absolute paths to leave out, namely watched databases
    and the harness's own files.
    """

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
        need_posix("Watching a folder or a file", "the times at which files change")
        self.label, self.path, self.copies = label, path, copies
        self.exclude, self.max_copy, self.skip = list(exclude), max_copy, list(skip)
        self.signatures: dict[str, list[int]] = {}
        """The signature (inode, and for a file its size and times) of each item at the last scan."""
        self.repositories: list[str] = []
        """The folders that had a `.git` at the last scan."""
        self._excluded = re.compile("|".join(map(fnmatch.translate, (*_ALWAYS_EXCLUDED, *exclude)))).match
        self._index_path = copies.folder / "index" / f"{digest_of([os.fsencode(path)])}.json"
        self._index: dict[str, list[Json]] | None = None
        """For each file that need not be read again, its signature followed by its digest."""

    def spec(self) -> dict[str, Json]:
        return {name: getattr(self, name) for name in ("label", "path", "exclude", "max_copy", "skip")}

    def title(self, name: str) -> str:
        if name == ".":
            return self.label
        if self.label == ".":
            return name
        return f"{self.label}/{name}"

    def path_of(self, name: str) -> str:
        """Return the absolute path of an item."""
        return self.path if name == "." else os.path.join(self.path, name)

    def name_of(self, path: str) -> str | None:
        """Return the item name for an absolute path, or None if the path is outside the folder."""
        if path == self.path:
            return "."
        prefix = self.path.rstrip(os.sep) + os.sep
        return path.removeprefix(prefix) if path.startswith(prefix) else None

    def is_excluded(self, name: str) -> bool:
        """Return whether a path within the folder is left out, itself or with a folder above it."""
        return any(self._leaves_out(str(path)) for path in (Path(name), *Path(name).parents[:-1]))

    def read(self, *, can_wait: bool = True) -> Items:
        statuses = dict(self._walk())
        files = {name: status for name, status in statuses.items() if stat.S_ISREG(status.st_mode)}
        self.signatures = {name: signature(status) for name, status in statuses.items()}
        digests = self._digests(files, can_wait)
        items = {
            name: make_item(status, self.path_of(name), digests.get(name))
            for name, status in statuses.items()
        }
        return {name: item for name, item in items.items() if item is not None}

    def comparable(self, item: Item) -> Json:
        """Return an item without its owner and its group write bit, which often differ between machines."""
        mode = item.get("mode", 0) & ~stat.S_IWGRP
        if item["kind"] != "file":
            return [item["kind"], mode, item.get("to"), item.get("signature")]
        content = item["sha256"]
        if item["size"] <= _SMALL_FILE_SIZE:
            with suppress(FileError, UnicodeDecodeError):
                content = b"".join(self.copies.read(content)).decode()
        return ["file", mode, content]

    def detail(self, before: Item | None, after: Item | None) -> str:
        old, new = _describe(before), _describe(after)
        if before and after and before.get("mode") != after.get("mode") and before["kind"] == after["kind"]:
            old, new = f"{old}, mode {before['mode']:o}", f"{new}, mode {after['mode']:o}"
        return f"{old} -> {new}" if old and new else old or new

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        pending, self.repositories = ["."], []
        while pending:
            name = pending.pop()
            path = self.path_of(name)
            try:
                status = os.lstat(path)
                entries = os.listdir(path) if stat.S_ISDIR(status.st_mode) else ()
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError as error:
                raise Unreadable(
                    f"Cannot read {self.title(name)}: {error.strerror}. "
                    "Check its permissions, or leave it out with Folder(..., exclude=[...])."
                ) from None
            yield name, status
            if ".git" in entries:
                self.repositories.append(name)
            for entry in entries:
                child = entry if name == "." else f"{name}/{entry}"
                if not self._leaves_out(child):
                    pending.append(child)

    def _leaves_out(self, name: str) -> bool:
        if self._excluded(name) or self._excluded(name.rpartition("/")[2]):
            return True
        return _DRAFT_SUFFIX.sub("", f"{self.path}/{name}") in self.skip

    def _digests(self, files: dict[str, os.stat_result], can_wait: bool) -> dict[str, str | None]:
        """Return the digest of each file, reading only those that the index does not cover."""
        if self._index is None:
            self._index = self._load_index()
        index = {
            name: entry for name, entry in self._index.items() if entry[:-1] == self.signatures.get(name)
        }
        digests: dict[str, str | None] = {name: entry[-1] for name, entry in index.items()}
        if unread := {name: status for name, status in files.items() if name not in index}:
            now = self.copies.now()
            ages = (now - status.st_ctime_ns for status in unread.values())
            if can_wait and any(0 <= age < _TIMESTAMP_RESOLUTION for age in ages):
                # A file that was written just now cannot be indexed until its timestamp is in the past.
                real.sleep(2 * _TIMESTAMP_RESOLUTION / _SECOND)
                now = self.copies.now()
            open_inodes = _open_inodes()
            for name, status in unread.items():
                digests[name] = self._digest(name, status, (status.st_dev, status.st_ino) in open_inodes)
                if digests[name] and _is_settled(status, now):
                    index[name] = [*self.signatures[name], digests[name]]
        self._index = index
        if can_wait and unread:
            replace_file(self._index_path, [json.dumps(index).encode()])
        return digests

    def _digest(self, name: str, status: os.stat_result, is_open_here: bool) -> str | None:
        """Hash a file, and copy it unless it is over `max_copy`. Return None if it cannot be read."""
        try:
            with _open_for_reading(self.path_of(name), is_open_here) as file:
                if status.st_size > self.max_copy:
                    return digest_of(read_chunks(file))
                if status.st_size <= _SMALL_FILE_SIZE:
                    return self.copies.add_small(file.read())
                return self.copies.add(read_chunks(file))
        except OSError:
            return None

    def _load_index(self) -> dict[str, list[Json]]:
        """Load the index that an earlier process saved. It is only a cache, so a damaged one is ignored."""
        try:
            return {
                name: entry
                for name, entry in json.loads(self._index_path.read_bytes()).items()
                if entry[1] > self.max_copy or self.copies.has(entry[-1])
            }
        except (OSError, ValueError, TypeError, AttributeError, LookupError):
            return {}


def is_never_watched(name: str) -> bool:
    """Return whether a path is in a folder such as .git, also on a file system that ignores case."""
    return any(map(_is_always_excluded, name.lower().split("/")))


def make_item(
    status: os.stat_result, path: str, digest: str | None, dir_fd: int | None = None
) -> Item | None:
    """Return the item for a directory entry, or None for a link that has just disappeared.

    `digest` is the hash of a regular file's contents, or None if the file could not be read.
    """
    permissions = {"mode": stat.S_IMODE(status.st_mode), "owner": [status.st_uid, status.st_gid]}
    if stat.S_ISDIR(status.st_mode):
        return {"kind": "folder", **permissions}
    if stat.S_ISLNK(status.st_mode):
        try:
            return {"kind": "link", "to": os.readlink(path, dir_fd=dir_fd)}
        except OSError:
            return None
    if not stat.S_ISREG(status.st_mode):
        return {"kind": "special file", **permissions}
    if digest is None:
        return {"kind": "unreadable file", "signature": signature(status), **permissions}
    return {"kind": "file", "sha256": digest, "size": status.st_size, **permissions}


def _describe(item: Item | None) -> str:
    if item is None:
        return ""
    if item["kind"] == "link":
        return f"link to {item['to']}"
    return count(item["size"], "byte") if item["kind"] == "file" else str(item["kind"])


def _is_settled(status: os.stat_result, now: int) -> bool:
    """Return whether another write would change the file's times. Some file systems store whole seconds."""
    return now - status.st_ctime_ns >= (
        _TIMESTAMP_RESOLUTION if status.st_ctime_ns % _SECOND else 2 * _SECOND
    )


def _open_inodes() -> set[tuple[int, int]]:
    """Return the device and inode of every file that this process has open."""
    inodes = set()
    with suppress(OSError):
        for number in os.listdir("/dev/fd"):
            with suppress(OSError):
                status = os.fstat(int(number))
                inodes.add((status.st_dev, status.st_ino))
    return inodes


@contextmanager
def _open_for_reading(path: str, is_open_here: bool) -> Iterator[IO[bytes]]:
    if not is_open_here:
        with open(os.open(path, READ_FLAGS), "rb", buffering=0) as file:
            yield file
        return
    # Read it in a child process. Closing it here would drop the agent's POSIX locks on the file.
    command = [sys.executable, "-I", "-S", "-c", _CAT_SCRIPT, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as reader:
        assert reader.stdout is not None
        yield reader.stdout
    if reader.returncode:
        raise OSError(path)
