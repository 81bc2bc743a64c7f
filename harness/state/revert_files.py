"""Puts files back. Every path is walked one folder at a time, so that no link is ever followed."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.state.copies import digest_of, pieces
from harness.state.folders import READING, FolderSource, thing_of
from harness.state.backup import Keeper
from harness.state.source import Thing
from harness.state.revert_plan import LeftAlone, Undo, is_folder
from harness.state.watches import SIDE_FILES
from harness.taps.inside.witness import signature

_MOVED = "it changed while revert was at work"


def check_files(source: FolderSource, undos: Sequence[Undo]) -> None:
    """Rule out whatever can be known beforehand, so that a dry run tells the truth."""
    by_name = {undo.history.name: undo for undo in undos}
    for undo in undos:
        undo.left = undo.left or _obstacle(source, undo)
    for undo in sorted(undos, key=_depth):
        parent = by_name.get(os.path.dirname(undo.history.name) or ".", undo)
        if undo.target and parent is not undo and not is_folder(parent.now if parent.left else parent.target):
            undo.left = undo.left or "the folder that held it is gone, and is not being brought back"
    gone = [undo.history.first for undo in undos if undo.left and undo.now is None]
    lost = {thing["sha256"] for thing in gone if thing and thing.get("size")}
    for undo in undos:
        if undo.now and undo.now.get("sha256") in lost and not undo.left:
            undo.left = "it holds the contents of a missing file that is not being brought back"
    for undo in sorted(undos, key=_depth, reverse=True):
        if not undo.left and is_folder(undo.now) and not is_folder(undo.target):
            undo.left = _occupant(source, undo.history.name, by_name)


def revert_files(source: FolderSource, undos: Sequence[Undo], keeper: Keeper) -> None:
    inwards = sorted(undos, key=_depth)
    # Folders are opened up first and closed last, in case their modes forbid writing.
    stages: list[tuple[Callable[[_Spot, Undo], None], list[Undo]]] = [
        (_open_up, [one for one in inwards if is_folder(one.now) and is_folder(one.target)]),
        (_remove, [one for one in reversed(inwards) if _must_go(one)]),
        (_put, [one for one in inwards if one.target and not (is_folder(one.now) and is_folder(one.target))]),
        (_close_up, [one for one in reversed(inwards) if is_folder(one.target)]),
    ]
    for work, chosen in stages:
        for undo in (one for one in chosen if not one.left):
            try:
                with _spot(source, undo, keeper) as spot:
                    keeper.begin(undo)
                    work(spot, undo)
            except (LeftAlone, FileError) as error:
                undo.left = str(error).rstrip(".")
            except OSError as error:
                undo.left = f"the system refused: {error.strerror}"
            if undo.done:
                keeper.finish(undo)


def _depth(undo: Undo) -> int:
    return 0 if undo.history.name == "." else 1 + undo.history.name.count("/")


def _must_go(undo: Undo) -> bool:
    return undo.now is not None and (undo.target is None or is_folder(undo.now) != is_folder(undo.target))


def _obstacle(source: FolderSource, undo: Undo) -> str | None:
    name = undo.history.name
    if name != "." and {"", ".", ".."} & set(name.split("/")):
        return "its name leads out of the watched folder"
    for thing in filter(None, (undo.now, undo.target)):
        if thing["kind"] not in ("file", "folder", "link"):
            return f"revert cannot copy or make this kind of thing ({thing['kind']})"
    if undo.target and undo.target["kind"] == "file":
        if not source.copies.has(undo.target["sha256"]):
            return "there is no copy of it (a file over `max_copy` is not copied)"
        try:
            digest_of(source.copies.read(undo.target["sha256"]))
        except FileError:
            return "its copy is damaged"
    path = source.path_of(name)
    is_side_file = any(path.endswith(end) and os.path.isfile(path.removesuffix(end)) for end in SIDE_FILES)
    if is_side_file or any(os.path.lexists(path + end) for end in SIDE_FILES):
        return 'it belongs to a SQLite database that is in use (watch it as "sqlite:PATH" instead)'
    return None


def _occupant(source: FolderSource, name: str, by_name: dict[str, Undo]) -> str | None:
    try:
        entries = sorted(os.listdir(source.path_of(name)))
    except OSError:
        return _MOVED
    for entry in entries:
        inner = by_name.get(entry if name == "." else f"{name}/{entry}")
        if inner is None or inner.left or inner.target:
            return f"it holds {entry}, which stays"
    return None


class _Spot:
    """One name in a folder that is held open."""

    def __init__(self, source: FolderSource, keeper: Keeper, at: int, name: str) -> None:
        self.source, self.keeper, self.at, self.name = source, keeper, at, name
        self.spare = f".harness-revert-{digest_of([os.fsencode(name)])[:16]}"
        self._signature: list[int] | None = None

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.at)
        except FileNotFoundError:
            return None

    def secure(self, undo: Undo, expected: Thing | None) -> None:
        """Keep a copy of what is here, which must be what was expected."""
        status, digest = self.status(), None
        if status and stat.S_ISREG(status.st_mode):
            with open(os.open(self.name, READING, dir_fd=self.at), "rb") as file:
                digest = self.keeper.keep_file(undo, pieces(file))
        if (status and thing_of(status, self.name, digest, self.at)) != expected:
            raise LeftAlone(_MOVED)
        self._signature = signature(status) if status else None

    def confirm(self) -> None:
        status = self.status()
        if (signature(status) if status else None) != self._signature:
            raise LeftAlone(_MOVED)

    def drop_spare(self) -> None:
        with suppress(FileNotFoundError):
            is_a_folder = stat.S_ISDIR(os.lstat(self.spare, dir_fd=self.at).st_mode)
            (os.rmdir if is_a_folder else os.unlink)(self.spare, dir_fd=self.at)

    @contextmanager
    def folder(self, name: str) -> Iterator[int]:
        descriptor = os.open(name, READING | os.O_DIRECTORY, dir_fd=self.at)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _spot(source: FolderSource, undo: Undo, keeper: Keeper) -> Iterator[_Spot]:
    top, *folders, name = Path(source.path_of(undo.history.name)).parts
    flags = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    at = os.open(top, flags)
    try:
        for folder in folders:
            try:
                outer, at = at, os.open(folder, flags, dir_fd=at)
            except OSError:
                raise LeftAlone(f"the way to it leads through {folder}, which is a link or is gone") from None
            os.close(outer)
        spot = _Spot(source, keeper, at, name)
        spot.drop_spare()
        try:
            yield spot
        finally:
            spot.drop_spare()
    finally:
        os.close(at)


def _open_up(spot: _Spot, undo: Undo) -> None:
    assert undo.target is not None
    spot.secure(undo, undo.now)
    with spot.folder(spot.name) as folder:
        os.fchmod(folder, undo.target["mode"] | 0o700)


def _close_up(spot: _Spot, undo: Undo) -> None:
    assert undo.target is not None
    with spot.folder(spot.name) as folder:
        _give_rights(folder, undo.target, undo.target["mode"])
    undo.done = True


def _remove(spot: _Spot, undo: Undo) -> None:
    spot.secure(undo, undo.now)
    spot.confirm()
    (os.rmdir if is_folder(undo.now) else os.unlink)(spot.name, dir_fd=spot.at)
    undo.done = undo.target is None


def _put(spot: _Spot, undo: Undo) -> None:
    target = undo.target
    assert target is not None
    if is_folder(target):
        os.mkdir(spot.spare, 0o700, dir_fd=spot.at)
        with spot.folder(spot.spare) as folder:
            _give_rights(folder, target, target["mode"] | 0o700)
    elif target["kind"] == "link":
        os.symlink(target["to"], spot.spare, dir_fd=spot.at)
    else:
        with open(
            os.open(spot.spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=spot.at), "wb"
        ) as file:
            file.writelines(spot.source.copies.read(target["sha256"]))
            file.flush()
            _give_rights(file.fileno(), target, target["mode"])
            os.fsync(file.fileno())
    spot.secure(undo, None if _must_go(undo) else undo.now)
    spot.confirm()
    os.rename(spot.spare, spot.name, src_dir_fd=spot.at, dst_dir_fd=spot.at)
    undo.done = not is_folder(target)


def _give_rights(descriptor: int, thing: Thing, mode: int) -> None:
    status = os.fstat(descriptor)
    if [status.st_uid, status.st_gid] != thing["owner"]:
        os.fchown(descriptor, *thing["owner"])
    os.fchmod(descriptor, mode)
