"""Reverts files, folders and links.

Every path is opened one folder at a time, so that no symbolic link is ever followed. Each replacement is
built under a temporary name and then renamed into place.

A file is checked just before it is replaced, but cannot be locked, so another writer can still race with the
revert. Times, extended attributes and hard links are not restored.
"""

import filecmp
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.state.backup import Backup
from harness.state.copies import digest_of, read_chunks
from harness.state.folders import READ_FLAGS, FolderSource, make_item
from harness.state.revert_plan import CHANGED_DURING_REVERT, CannotRevert, Undo, is_folder
from harness.state.source import Item
from harness.state.watches import SIDE_FILES
from harness.taps.inside.write_hooks.files import signature


def check_files(source: FolderSource, undos: Sequence[Undo]) -> None:
    """Set `skip_reason` on each undo that is known in advance to fail, so that a dry run is accurate."""
    by_name = {undo.history.name: undo for undo in undos}
    for undo in undos:
        if not undo.skip_reason:
            undo.skip_reason = _reason_to_skip(source, undo)

    # An item cannot be restored unless its parent will be a folder.
    for undo in sorted(undos, key=_depth):
        parent = by_name.get(os.path.dirname(undo.history.name) or ".", undo)
        if undo.skip_reason or not undo.target or parent is undo:
            continue
        if not is_folder(parent.current if parent.skip_reason else parent.target):
            undo.skip_reason = "its parent folder is gone, and is not being restored"

    # If the run moved a file and the original cannot be restored, the moved file is the only copy.
    missing = [undo.history.initial for undo in undos if undo.skip_reason and undo.current is None]
    missing_digests = {item["sha256"] for item in missing if item and item.get("size")}
    for undo in undos:
        if not undo.skip_reason and undo.current and undo.current.get("sha256") in missing_digests:
            undo.skip_reason = "it has the contents of a missing file that is not being restored"

    # A folder cannot be removed unless everything in it is.
    for undo in sorted(undos, key=_depth, reverse=True):
        if not undo.skip_reason and is_folder(undo.current) and not is_folder(undo.target):
            undo.skip_reason = _reason_folder_must_stay(source, undo.history.name, by_name)


def revert_files(source: FolderSource, undos: Sequence[Undo], backup: Backup) -> None:
    """Carry out the undos for one folder. Each ends up either `done` or with a `skip_reason`."""
    parents_first = sorted(undos, key=_depth)
    children_first = parents_first[::-1]
    # Folders are made writable first and get their real modes last, in case those modes forbid writing.
    stages: list[tuple[Callable[[_Entry, Undo], None], list[Undo]]] = [
        (_copy_back, [undo for undo in parents_first if undo.move_back_to]),
        (_make_writable, [undo for undo in parents_first if _stays_a_folder(undo)]),
        (_remove, [undo for undo in children_first if _must_be_removed(undo)]),
        (_restore, [undo for undo in parents_first if undo.target and not _stays_a_folder(undo)]),
        (_restore_folder_mode, [undo for undo in children_first if is_folder(undo.target)]),
    ]
    for action, stage_undos in stages:
        for undo in stage_undos:
            if undo.skip_reason:
                continue
            try:
                with _open_entry(source, undo, backup) as entry:
                    backup.begin(undo)
                    action(entry, undo)
            except (CannotRevert, FileError) as error:
                undo.skip_reason = str(error).rstrip(".")
            except OSError as error:
                undo.skip_reason = f"the system refused: {error.strerror}"
            if undo.done:
                backup.finish(undo)


def _stays_a_folder(undo: Undo) -> bool:
    return is_folder(undo.current) and is_folder(undo.target)


def _depth(undo: Undo) -> int:
    return 0 if undo.history.name == "." else 1 + undo.history.name.count("/")


def _must_be_removed(undo: Undo) -> bool:
    """Return whether the item has no target, or has one that a rename cannot put in its place."""
    return undo.current is not None and (
        undo.target is None or is_folder(undo.current) != is_folder(undo.target)
    )


def _reason_to_skip(source: FolderSource, undo: Undo) -> str | None:
    name = undo.history.name
    if name != "." and {"", ".", ".."} & set(name.split("/")):
        return "its path leads outside the watched folder"
    for item in filter(None, (undo.current, undo.target)):
        if item["kind"] not in ("file", "folder", "link"):
            return f"revert cannot copy or create this kind of file ({item['kind']})"
    if undo.target and undo.target["kind"] == "file":
        if not source.copies.has(undo.target["sha256"]):
            return "there is no copy of it (a file over `max_copy` is not copied)"
        try:
            digest_of(source.copies.read(undo.target["sha256"]))
        except FileError:
            return "its copy is damaged"
    path = source.path_of(name)
    if undo.move_back_to and not _is_free_for(undo.move_back_to, path):
        return f"the run moved it here from {undo.move_back_to}, and something else is there now"
    is_side_file = any(
        path.endswith(suffix) and os.path.isfile(path.removesuffix(suffix)) for suffix in SIDE_FILES
    )
    if is_side_file or any(os.path.lexists(path + suffix) for suffix in SIDE_FILES):
        return 'it belongs to a SQLite database that is in use (watch it as "sqlite:PATH" instead)'
    return None


def _is_free_for(origin: str, path: str) -> bool:
    """Return whether nothing is at `origin`, or only the copy that an interrupted revert has put there."""
    if not os.path.lexists(origin):
        return True
    if os.path.islink(origin) or os.path.islink(path):
        return os.path.islink(origin) and os.path.islink(path) and os.readlink(origin) == os.readlink(path)
    if os.path.isdir(path):
        return os.path.isdir(origin)
    return os.path.isfile(origin) and filecmp.cmp(origin, path, shallow=False)


def _reason_folder_must_stay(source: FolderSource, name: str, by_name: dict[str, Undo]) -> str | None:
    try:
        entries = sorted(os.listdir(source.path_of(name)))
    except OSError:
        return CHANGED_DURING_REVERT
    for entry in entries:
        child = by_name.get(entry if name == "." else f"{name}/{entry}")
        if child is None or child.skip_reason or child.target:
            return f"it contains {entry}, which is not being removed"
    return None


class _Entry:
    """A name in a folder. All access goes through the folder's descriptor, so the path cannot be swapped."""

    def __init__(self, source: FolderSource, backup: Backup, dir_fd: int, name: str) -> None:
        self.source, self.backup, self.dir_fd, self.name = source, backup, dir_fd, name
        self.temporary_name = f".harness-revert-{digest_of([os.fsencode(name)])[:16]}"
        self._signature: list[int] | None = None

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.dir_fd)
        except FileNotFoundError:
            return None

    def back_up(self, undo: Undo, expected: Item | None) -> None:
        """Back up the entry if it is a file. Raise `CannotRevert` unless it is in the expected state."""
        status, digest = self.status(), None
        if status and stat.S_ISREG(status.st_mode):
            with open(os.open(self.name, READ_FLAGS, dir_fd=self.dir_fd), "rb") as file:
                digest = self.backup.save_file(undo, read_chunks(file))
        if (status and make_item(status, self.name, digest, self.dir_fd)) != expected:
            raise CannotRevert(CHANGED_DURING_REVERT)
        self._signature = signature(status) if status else None

    def check_unchanged(self) -> None:
        """Raise `CannotRevert` if the entry has changed since `back_up`."""
        status = self.status()
        if (signature(status) if status else None) != self._signature:
            raise CannotRevert(CHANGED_DURING_REVERT)

    def remove_temporary(self) -> None:
        with suppress(FileNotFoundError):
            if stat.S_ISDIR(os.lstat(self.temporary_name, dir_fd=self.dir_fd).st_mode):
                os.rmdir(self.temporary_name, dir_fd=self.dir_fd)
            else:
                os.unlink(self.temporary_name, dir_fd=self.dir_fd)

    @contextmanager
    def open_folder(self, name: str) -> Iterator[int]:
        descriptor = os.open(name, READ_FLAGS | os.O_DIRECTORY, dir_fd=self.dir_fd)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _open_entry(source: FolderSource, undo: Undo, backup: Backup) -> Iterator[_Entry]:
    """Open the folder that contains an item, without following any link on the way."""
    root, *folders, name = Path(source.path_of(undo.history.name)).parts
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    dir_fd = os.open(root, flags)
    try:
        for folder in folders:
            try:
                parent_fd, dir_fd = dir_fd, os.open(folder, flags, dir_fd=dir_fd)
            except OSError:
                raise CannotRevert(f"its path goes through {folder}, which is a link or is gone") from None
            os.close(parent_fd)
        entry = _Entry(source, backup, dir_fd, name)
        entry.remove_temporary()  # An interrupted revert may have left one.
        try:
            yield entry
        finally:
            entry.remove_temporary()
    finally:
        os.close(dir_fd)


def _copy_back(entry: _Entry, undo: Undo) -> None:
    """Put an item back where the run moved it from. A later stage removes it from the watched folder."""
    path, origin = entry.source.path_of(undo.history.name), undo.move_back_to
    assert origin is not None
    if not _is_free_for(origin, path):
        raise CannotRevert(CHANGED_DURING_REVERT)
    if os.path.lexists(origin):
        return
    os.makedirs(os.path.dirname(origin), exist_ok=True)
    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(origin, stat.S_IMODE(status.st_mode) | 0o700)
    else:
        temporary = Path(origin).with_name(entry.temporary_name)
        temporary.unlink(missing_ok=True)
        shutil.copy2(path, temporary, follow_symlinks=False)
        temporary.rename(origin)
    with suppress(PermissionError):
        os.lchown(origin, status.st_uid, status.st_gid)


def _make_writable(entry: _Entry, undo: Undo) -> None:
    assert undo.target is not None
    entry.back_up(undo, undo.current)
    with entry.open_folder(entry.name) as folder:
        os.fchmod(folder, undo.target["mode"] | 0o700)


def _restore_folder_mode(entry: _Entry, undo: Undo) -> None:
    assert undo.target is not None
    with entry.open_folder(entry.name) as folder:
        _set_owner_and_mode(folder, undo.target, undo.target["mode"])
    undo.done = True


def _remove(entry: _Entry, undo: Undo) -> None:
    entry.back_up(undo, undo.current)
    entry.check_unchanged()
    if is_folder(undo.current):
        os.rmdir(entry.name, dir_fd=entry.dir_fd)
    else:
        os.unlink(entry.name, dir_fd=entry.dir_fd)
    undo.done = undo.target is None


def _restore(entry: _Entry, undo: Undo) -> None:
    target = undo.target
    assert target is not None
    if is_folder(target):
        os.mkdir(entry.temporary_name, 0o700, dir_fd=entry.dir_fd)
        with entry.open_folder(entry.temporary_name) as folder:
            _set_owner_and_mode(folder, target, target["mode"] | 0o700)
    elif target["kind"] == "link":
        os.symlink(target["to"], entry.temporary_name, dir_fd=entry.dir_fd)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(entry.temporary_name, flags, 0o600, dir_fd=entry.dir_fd), "wb") as file:
            file.writelines(entry.source.copies.read(target["sha256"]))
            file.flush()
            _set_owner_and_mode(file.fileno(), target, target["mode"])
            os.fsync(file.fileno())
    entry.back_up(undo, None if _must_be_removed(undo) else undo.current)
    entry.check_unchanged()
    os.rename(entry.temporary_name, entry.name, src_dir_fd=entry.dir_fd, dst_dir_fd=entry.dir_fd)
    undo.done = not is_folder(target)


def _set_owner_and_mode(descriptor: int, item: Item, mode: int) -> None:
    status = os.fstat(descriptor)
    if [status.st_uid, status.st_gid] != item["owner"]:
        os.fchown(descriptor, *item["owner"])
    os.fchmod(descriptor, mode)
