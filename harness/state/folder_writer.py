"""Writes into a watched folder, and nowhere else.

Every path is opened one folder at a time, without following links, so no link can lead a write outside. A
file that has other hard links is replaced rather than written, because one of those may be outside.
"""

import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from harness.state.folders import CACHES, FolderSource
from harness.state.source import Items


class Target(NamedTuple):
    """What is to be at a path: a "file", a "folder", a "link", a "hard link", or nothing if "absent"."""

    kind: str
    data: bytes = b""
    to: str = ""
    mode: int = 0


class FolderWriter:
    """Changes one watched folder during a run.

    A folder that is to be deleted may hold something that is not watched, such as `.git` or `node_modules`.
    There is no copy of that, so it is never deleted. It follows a renamed folder, or else moves to `kept`.
    """

    def __init__(self, source: FolderSource, kept: Path) -> None:
        self._source, self._kept = source, kept
        self._carried: dict[str, str] = {}
        """The original name of each unwatched item that has followed its folder, by its new name."""
        self._set_aside: dict[str, Path] = {}
        """Where in `kept` each other one is, by its original name."""

    def write(self, items: Items, targets: Mapping[str, Target], renamed: Mapping[str, str]) -> None:
        """Change the folder, which now has `items`. `renamed` has new names of folders. Raises OSError."""
        moved = _write_targets(self._source, items, targets, self._kept / secrets.token_hex(4))
        for name, path in moved.items():
            original = self._carried.pop(name, name)
            folder, _, base = name.rpartition("/")
            if folder in renamed and self._move_in(path, f"{renamed[folder]}/{base}"):
                self._carried[f"{renamed[folder]}/{base}"] = original
            else:
                self._set_aside[original] = path

    def back_up(self, items: Items, names: Iterable[str]) -> None:
        """Copy those of these items that are files to `kept`. Raises OSError."""
        folder = self._kept / secrets.token_hex(4)
        for name in names:
            if items[name]["kind"] == "file":
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._source.path_of(name), folder / name, follow_symlinks=False)

    def put_back_unwatched(self) -> None:
        """Return what was set aside to where it came from, if its folder exists again."""
        for name, path in list(self._set_aside.items()):
            if self._move_in(path, name):
                del self._set_aside[name]

    def _move_in(self, path: Path, name: str) -> bool:
        """Move something into the folder unless its name is taken, and return whether it was moved."""
        with suppress(OSError), _parent(self._source, name):
            if not os.path.lexists(self._source.path_of(name)):
                shutil.move(path, self._source.path_of(name))
                return True
        return False


def _write_targets(
    source: FolderSource, items: Items, targets: Mapping[str, Target], kept: Path
) -> dict[str, Path]:
    """Write the targets, and return where each unwatched item that was in the way has gone."""
    moved: dict[str, Path] = {}
    names = sorted(targets, key=lambda name: (name != ".", name))
    for name in reversed(names):
        kind = items[name]["kind"] if name in items else None
        if kind and not (kind == targets[name].kind and kind in ("file", "folder")):
            with _parent(source, name) as (folder, base):
                if kind == "folder":
                    moved |= _remove_folder(source, name, folder, base, kept)
                else:
                    os.unlink(base, dir_fd=folder)
    for name in sorted(names, key=lambda name: targets[name].kind == "hard link"):
        if (target := targets[name]).kind != "absent":
            with _parent(source, name) as (folder, base):
                _create(source, folder, base, target)
    for name in reversed(names):
        if targets[name].kind == "folder":
            with _parent(source, name) as (folder, base), _opened(base, folder) as descriptor:
                os.fchmod(descriptor, targets[name].mode)
    _remove_bytecode(source, [name for name in names if name in items and name.endswith(".py")])
    return moved


def _create(source: FolderSource, folder: int, base: str, target: Target) -> None:
    if target.kind == "folder":
        with suppress(FileExistsError):
            os.mkdir(base, 0o700, dir_fd=folder)
    elif target.kind == "link":
        os.symlink(target.to, base, dir_fd=folder)
    elif target.kind == "hard link":
        with _parent(source, target.to) as (other, name):
            os.link(name, base, src_dir_fd=other, dst_dir_fd=folder, follow_symlinks=False)
    elif not _overwrite(folder, base, target):
        temporary = f".harness-revert-{secrets.token_hex(4)}"
        try:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(descriptor, "wb") as file:
                file.write(target.data)
                os.fchmod(file.fileno(), target.mode)
            os.replace(temporary, base, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=folder)
            raise


def _overwrite(folder: int, base: str, target: Target) -> bool:
    """Write a file in place if that is safe, since the agent may have it open. Return whether it was."""
    try:
        descriptor = os.open(base, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    except OSError:
        return False
    with open(descriptor, "wb") as file:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_nlink != 1:
            return False
        if stat.S_IMODE(status.st_mode) != target.mode:
            os.fchmod(descriptor, target.mode)
        file.write(target.data)
        file.truncate()
    return True


def _remove_folder(source: FolderSource, name: str, folder: int, base: str, kept: Path) -> dict[str, Path]:
    moved = {}
    with _opened(base, folder) as descriptor:
        for entry in os.listdir(descriptor):
            if entry in CACHES:
                shutil.rmtree(entry, dir_fd=descriptor)
            else:
                (kept / name).mkdir(parents=True, exist_ok=True)
                shutil.move(os.path.join(source.path_of(name), entry), kept / name / entry)
                moved[f"{name}/{entry}"] = kept / name / entry
    os.rmdir(base, dir_fd=folder)
    return moved


def _remove_bytecode(source: FolderSource, modules: list[str]) -> None:
    """Remove cached bytecode. Python would trust it after an edit of the same size in the same second."""
    stems: dict[str, set[str]] = {}
    for module in modules:
        folder, slash, base = module.rpartition("/")
        stems.setdefault(f"{folder}{slash}__pycache__/any", set()).add(base.partition(".")[0])
    for path, stale in stems.items():
        with suppress(OSError), _parent(source, path) as (cache, _):
            for entry in os.listdir(cache):
                if entry.partition(".")[0] in stale:
                    os.unlink(entry, dir_fd=cache)


@contextmanager
def _parent(source: FolderSource, name: str) -> Iterator[tuple[int, str]]:
    """Yield the folder that holds an item, open and writable, and the item's name in it."""
    outside, root = os.path.split(source.path)
    if os.path.realpath(outside) != outside:
        raise NotADirectoryError(0, "a link now leads to the watched folder")
    *folders, base = [root] if name == "." else [root, *name.split("/")]
    if not folders:
        os.makedirs(outside, exist_ok=True)
    with ExitStack() as stack:
        descriptor = stack.enter_context(_opened(outside, None))
        for folder in folders:
            descriptor = stack.enter_context(_opened(folder, descriptor))
        mode = stat.S_IMODE(os.fstat(descriptor).st_mode)
        if folders and not mode & stat.S_IWUSR:
            os.fchmod(descriptor, mode | stat.S_IWUSR)
            stack.callback(os.fchmod, descriptor, mode)
        yield descriptor, base


@contextmanager
def _opened(name: str, folder: int | None) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
