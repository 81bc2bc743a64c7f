"""Resolves a path as another process sees it, which may be inside a chroot or another mount namespace."""

import os
import re
import stat
from contextlib import ExitStack
from typing import NamedTuple

_MAX_LINKS = 40
_PROC_ROOT_INODE = 1
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "mqueue", "rootfs")
_KERNEL_FOLDERS = {"proc": "/proc", "sysfs": "/sys", "cgroup2": "/sys/fs/cgroup", "devpts": "/dev/pts"}


class Found(NamedTuple):
    """The file that a path leads to."""

    path: str | None
    """Its path as the harness sees it. None if it has none, like a pipe or a sandbox's own temporary file."""
    status: os.stat_result | None
    """None if it does not exist."""
    folders: tuple[os.stat_result, ...] = ()
    """The folders that were searched on the way. The last one holds the file, or would."""
    has_folder: bool = True
    is_read_only: bool = False
    is_unsearchable: bool = False
    """Whether a folder on the way is closed even to the harness."""
    is_foreign: bool = False
    """Whether it is on a file system that the harness does not have, so that `path` is the caller's own."""


class _Mount(NamedTuple):
    device: str
    root: str
    point: str
    kind: str


def is_sandboxed(thread: int) -> bool:
    """Return whether a thread has other mounts or another root than this process."""
    return not shares_namespace(thread, "mnt") or os.readlink(f"/proc/{thread}/root") != "/"


def shares_namespace(thread: int, kind: str) -> bool:
    """Return whether a thread is in this process's "mnt", "net" or "pid" namespace."""
    return os.readlink(f"/proc/{thread}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}")


def find(thread: int, folder: int | None, path: str, *, follow: bool, is_root: bool = False) -> Found:
    """Walk a path as the kernel will. `folder` is the thread's descriptor to which it is relative.

    With `is_root`, that folder also stands for "/".
    """
    process = f"/proc/{thread}"
    with ExitStack() as handles:

        def handle(name: str, parent: int | None = None, flags: int = 0) -> int:
            descriptor = os.open(name, os.O_PATH | flags, dir_fd=parent)
            handles.callback(os.close, descriptor)
            return descriptor

        start = f"{process}/cwd" if folder is None else f"{process}/fd/{folder}"
        root = handle(start if is_root else f"{process}/root")
        here = root if path.startswith("/") else handle(start)
        status = os.fstat(here)
        follow = follow or path.endswith("/")
        pending, folders, links = _names(path), [], 0
        proc_devices = {os.stat("/proc").st_dev}
        while pending:
            name = pending.pop()
            if name == ".." and os.path.samestat(status, os.fstat(root)):
                continue
            folders.append(status)
            is_proc_root = status.st_ino == _PROC_ROOT_INODE and _has_link(here, "self")
            if is_proc_root:
                proc_devices.add(status.st_dev)
            try:
                child = handle(name, here, os.O_NOFOLLOW)
            except OSError as error:
                found = _describe(thread, here, status)
                return found._replace(
                    path=found.path and os.path.normpath(os.path.join(found.path, name, *pending[::-1])),
                    status=None,
                    folders=tuple(folders),
                    has_folder=not pending and isinstance(error, FileNotFoundError),
                    is_unsearchable=isinstance(error, PermissionError),
                )
            if stat.S_ISLNK(os.fstat(child).st_mode) and (pending or follow):
                if (links := links + 1) > _MAX_LINKS:
                    return Found(None, None, has_folder=False)
                if is_proc_root and name in ("self", "thread-self"):
                    child = handle(process)
                elif status.st_dev in proc_devices and not is_proc_root:
                    if name in ("0", "1", "2") and not pending and _is_own_descriptors(here, process):
                        return Found(None, status)  # A standard stream was judged when it was opened.
                    child = handle(name, here)  # Such a link leads to a file, and not to a path.
                else:
                    target = os.readlink(name, dir_fd=here)
                    pending += _names(target)
                    child = root if target.startswith("/") else here
            here, status = child, os.fstat(child)
        return _describe(thread, here, status)._replace(folders=tuple(folders))


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name not in ("", ".")]


def _has_link(folder: int, name: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode)
    except OSError:
        return False


def _is_own_descriptors(folder: int, process: str) -> bool:
    return os.readlink(f"/proc/self/fd/{folder}") == f"{process}/fd"


def _describe(thread: int, handle: int, status: os.stat_result) -> Found:
    """Name the file behind one of our handles as the harness sees it."""
    path = os.readlink(f"/proc/self/fd/{handle}")
    if not path.startswith("/") or status.st_nlink == 0:
        return Found(None, status)
    found = Found(path, status, is_read_only=bool(os.fstatvfs(handle).f_flag & os.ST_RDONLY))
    if _is_file_at(path, status):
        return found
    with open(f"/proc/self/fdinfo/{handle}") as info:
        mount = _mounts(thread).get(info.read().partition("mnt_id:")[2].split()[0])
    if mount is None:
        return found._replace(is_foreign=True)
    inner = os.path.normpath(os.path.join(mount.root, os.path.relpath(path, mount.point)))
    ours = [other for other in _mounts("self").values() if other.device == mount.device]
    for other in ours:
        candidate = os.path.normpath(os.path.join(other.point, os.path.relpath(inner, other.root)))
        if _is_file_at(candidate, status):
            return found._replace(path=candidate)
    if mount.kind in _KERNEL_FOLDERS:
        return found._replace(path=_KERNEL_FOLDERS[mount.kind] + inner.rstrip("/"))
    if mount.kind in _MEMORY_FILE_SYSTEMS and not ours:
        return found._replace(path=None)
    return found._replace(is_foreign=True)


def _is_file_at(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.lstat(path), status)
    except OSError:
        return False


def _mounts(process: int | str) -> dict[str, _Mount]:
    """Return the mounts that a process sees, by their ids."""

    def unescape(text: str) -> str:
        return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)

    with open(f"/proc/{process}/mountinfo", "rb") as table:
        rows = [os.fsdecode(line).split(" ") for line in table]
    return {
        row[0]: _Mount(row[2], unescape(row[3]), unescape(row[4]), row[row.index("-", 6) + 1]) for row in rows
    }
