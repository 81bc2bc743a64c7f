"""The system calls that are paused, besides the network's, in a process whose tools are observed."""

from typing import Literal, NamedTuple


class PathArgument(NamedTuple):
    """Where a system call has one of its paths, and what it does to the file."""

    operation: Literal["open", "run", "list", "create", "remove", "replace", "change", "link"]
    path: int | None
    """The position of the path, or None if the call takes only a descriptor."""
    folder: int | None = None
    """The position of the descriptor to which the path is relative."""
    follows: bool = False
    """Whether a link at the end of the path is followed, unless a flag says otherwise."""
    flags: int | None = None
    """The position of the flags."""


class Syscall(NamedTuple):
    """A system call's number on each architecture that has it, and its paths."""

    x86_64: int
    aarch64: int | None
    paths: tuple[PathArgument, ...] = ()


def _call(x86_64: int, aarch64: int | None, *paths: PathArgument) -> Syscall:
    return Syscall(x86_64, aarch64, paths)


_CHANGE = PathArgument("change", 0, follows=True)
_CHANGE_LINK = PathArgument("change", 0)
_CHANGE_DESCRIPTOR = PathArgument("change", None, 0)
_RENAME_AT = PathArgument("remove", 1, 0), PathArgument("replace", 3, 2)

FILE_CALLS = {
    "open": _call(2, None, PathArgument("open", 0, None, True, 1)),
    "creat": _call(85, None, PathArgument("open", 0, None, True)),
    "openat": _call(257, 56, PathArgument("open", 1, 0, True, 2)),
    "openat2": _call(437, 437, PathArgument("open", 1, 0, True, 2)),
    "execve": _call(59, 221, PathArgument("run", 0, None, True)),
    "execveat": _call(322, 281, PathArgument("run", 1, 0, True, 4)),
    "getdents": _call(78, None, PathArgument("list", None, 0)),
    "getdents64": _call(217, 61, PathArgument("list", None, 0)),
    "mkdir": _call(83, None, PathArgument("create", 0)),
    "mkdirat": _call(258, 34, PathArgument("create", 1, 0)),
    "mknod": _call(133, None, PathArgument("create", 0)),
    "mknodat": _call(259, 33, PathArgument("create", 1, 0)),
    "symlink": _call(88, None, PathArgument("create", 1)),
    "symlinkat": _call(266, 36, PathArgument("create", 2, 1)),
    "link": _call(86, None, PathArgument("link", 0), PathArgument("create", 1)),
    "linkat": _call(265, 37, PathArgument("link", 1, 0, False, 4), PathArgument("create", 3, 2)),
    "rmdir": _call(84, None, PathArgument("remove", 0)),
    "unlink": _call(87, None, PathArgument("remove", 0)),
    "unlinkat": _call(263, 35, PathArgument("remove", 1, 0)),
    "rename": _call(82, None, PathArgument("remove", 0), PathArgument("replace", 1)),
    "renameat": _call(264, 38, *_RENAME_AT),
    "renameat2": _call(316, 276, *_RENAME_AT),
    "truncate": _call(76, 45, _CHANGE),
    "chmod": _call(90, None, _CHANGE),
    "fchmod": _call(91, 52, _CHANGE_DESCRIPTOR),
    "fchmodat": _call(268, 53, PathArgument("change", 1, 0, True)),
    "fchmodat2": _call(452, 452, PathArgument("change", 1, 0, True, 3)),
    "chown": _call(92, None, _CHANGE),
    "lchown": _call(94, None, _CHANGE_LINK),
    "fchown": _call(93, 55, _CHANGE_DESCRIPTOR),
    "fchownat": _call(260, 54, PathArgument("change", 1, 0, True, 4)),
    "utime": _call(132, None, _CHANGE),
    "utimes": _call(235, None, _CHANGE),
    "futimesat": _call(261, None, PathArgument("change", 1, 0, True)),
    "utimensat": _call(280, 88, PathArgument("change", 1, 0, True, 3)),
    "setxattr": _call(188, 5, _CHANGE),
    "lsetxattr": _call(189, 6, _CHANGE_LINK),
    "fsetxattr": _call(190, 7, _CHANGE_DESCRIPTOR),
    "setxattrat": _call(463, 463, PathArgument("change", 1, 0, True, 2)),
    "removexattr": _call(197, 14, _CHANGE),
    "lremovexattr": _call(198, 15, _CHANGE_LINK),
    "fremovexattr": _call(199, 16, _CHANGE_DESCRIPTOR),
    "removexattrat": _call(466, 466, PathArgument("change", 1, 0, True, 2)),
}
LANDLOCK_CALLS = {
    "landlock_create_ruleset": _call(444, 444),
    "landlock_add_rule": _call(445, 445),
    "landlock_restrict_self": _call(446, 446),
}
SIGNAL_CALLS = {"kill": _call(62, 129), "tkill": _call(200, 130), "rt_sigqueueinfo": _call(129, 138)}
PROCESS_CHANGES = {
    "tgkill": _call(234, 131),
    "rt_tgsigqueueinfo": _call(297, 240),
    "prlimit64": _call(302, 261),
    "sched_setaffinity": _call(203, 122),
    "sched_setscheduler": _call(144, 119),
    "sched_setparam": _call(142, 118),
    "sched_setattr": _call(314, 274),
}
"""They may change the process that their first argument names, or the caller if that is 0."""
MOUNT_CALLS = {"mount": _call(165, 40), "umount2": _call(166, 39), "move_mount": _call(429, 429)}
OPAQUE_CALLS = {"open_by_handle_at": _call(304, 265), "pidfd_getfd": _call(438, 438)}
"""They open a file that no path names."""
SYSTEM_CHANGES = {
    "pidfd_send_signal": _call(424, 424),
    "ptrace": _call(101, 117),
    "process_vm_writev": _call(311, 271),
    "setpriority": _call(141, 140),
    "ioprio_set": _call(251, 30),
    "shmat": _call(30, 196),
    "semop": _call(65, 193),
    "semtimedop": _call(220, 192),
    "msgsnd": _call(69, 189),
    "msgrcv": _call(70, 188),
    "shmget": _call(29, 194),
    "shmctl": _call(31, 195),
    "semget": _call(64, 190),
    "semctl": _call(66, 191),
    "msgget": _call(68, 186),
    "msgctl": _call(71, 187),
    "mq_open": _call(240, 180),
    "mq_unlink": _call(241, 181),
    "add_key": _call(248, 217),
    "sethostname": _call(170, 161),
    "settimeofday": _call(164, 170),
    "clock_settime": _call(227, 112),
    "init_module": _call(175, 105),
    "finit_module": _call(313, 273),
    "delete_module": _call(176, 106),
    "swapon": _call(167, 224),
    "swapoff": _call(168, 225),
    "reboot": _call(169, 142),
    "bpf": _call(321, 280),
}
"""They may change something that is neither a file nor a host."""

_ALL = FILE_CALLS | LANDLOCK_CALLS | MOUNT_CALLS | OPAQUE_CALLS
_ALL |= SIGNAL_CALLS | PROCESS_CHANGES | SYSTEM_CHANGES


def names_by_number(machine: str) -> dict[int, str]:
    """Return the names of all these calls, by their numbers on "x86_64" or "aarch64"."""
    numbers = ((getattr(call, machine), name) for name, call in _ALL.items())
    return {number: name for number, name in numbers if number is not None}
