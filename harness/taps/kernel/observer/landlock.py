"""Follows the Landlock rules that a process gives itself, which the kernel does not show."""

import os
import stat
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.taps.kernel.caller import Caller
from harness.taps.kernel.observer import paths

_RIGHTS = {"run": 1 << 0, "write": 1 << 1, "read": 1 << 2, "open folder": 1 << 3, "remove": 1 << 5}
_REMOVE_FOLDER, _TRUNCATE = 1 << 4, 1 << 14
_CREATION_RIGHTS = {"open": 1 << 8 | 1 << 1, "creat": 1 << 8 | 1 << 1, "mkdir": 1 << 7, "symlink": 1 << 12}
_CONNECT_TCP = 1 << 1
_PATH_RULE, _PORT_RULE = 1, 2
_ALL_THREADS = 1 << 3


@dataclass
class _Ruleset:
    file_rights: int
    network_rights: int
    paths: list[tuple[str, int]] = field(default_factory=list)
    ports: set[int] = field(default_factory=set)
    descriptors: set[int] = field(default_factory=set)

    def refuses(self, path: str, rights: int) -> bool:
        missing = rights & self.file_rights
        for folder, granted in self.paths:
            if (path + "/").startswith(folder.rstrip("/") + "/"):
                missing &= ~granted
        return bool(missing)


class Domain(NamedTuple):
    """All the rules that a process is under."""

    rulesets: tuple[_Ruleset, ...] = ()
    is_partly_unknown: bool = False
    free_threads: frozenset[int] = frozenset()
    """The threads that were running beside the one that restricted itself."""

    def refuses(self, thread: int, path: str, rights: int) -> bool:
        """Return whether the known rules withhold any of these rights to a path."""
        return thread not in self.free_threads and any(rules.refuses(path, rights) for rules in self.rulesets)

    def refuses_port(self, thread: int, port: int) -> bool:
        """Return whether the known rules forbid a TCP connection to a port."""
        return thread not in self.free_threads and any(
            rules.network_rights & _CONNECT_TCP and port not in rules.ports for rules in self.rulesets
        )


class Landlock:
    """The Landlock domains of one run's processes."""

    def __init__(self) -> None:
        self.domains = [Domain()]
        self._drafts: dict[int, _Ruleset] = {}
        """The ruleset that each thread is building."""

    def follow(self, caller: Caller, domain: int) -> int:
        """Note one of Landlock's calls by a thread in this domain. Return the domain that it is in next."""
        thread, (first, second, third, *_) = caller.call.thread, caller.call.arguments
        draft = self._drafts.get(thread)
        if caller.call.name == "landlock_create_ruleset":
            if first:  # Otherwise it asks for the version.
                rights = caller.read(first, min(second, 16)).ljust(16, b"\0")
                self._drafts[thread] = _Ruleset(*struct.unpack("=QQ", rights))
        elif caller.call.name == "landlock_add_rule":
            if draft is not None:
                draft.descriptors.add(caller.descriptor)
                _add_rule(draft, caller, second & 0xFFFFFFFF, third)
        elif _is_ruleset(caller):
            self._drafts.pop(thread, None)
            outer = self.domains[domain]
            if draft is None or draft.descriptors - {caller.descriptor}:
                self.domains.append(outer._replace(is_partly_unknown=True))
            else:
                others = set(map(int, os.listdir(f"{caller.folder}/task"))) - {thread}
                free = frozenset(() if second & _ALL_THREADS else others)
                self.domains.append(outer._replace(rulesets=(*outer.rulesets, draft), free_threads=free))
            return len(self.domains) - 1
        return domain


def rights_for(call: str, operation: str, found: paths.Found) -> int:
    """Return rights that an operation is certain to need. A listing needs none once it is open."""
    if operation == "create":
        return next((rights for name, rights in _CREATION_RIGHTS.items() if call.startswith(name)), 0)
    if operation == "remove" and found.status and stat.S_ISDIR(found.status.st_mode):
        return _REMOVE_FOLDER
    return _TRUNCATE if call == "truncate" else _RIGHTS.get(operation, 0)


def _add_rule(ruleset: _Ruleset, caller: Caller, kind: int, pointer: int) -> None:
    if kind == _PATH_RULE:
        rights, descriptor = struct.unpack("=Qi", caller.read(pointer, 12))
        # A folder with no name outside the sandbox may have others mounted below it.
        ruleset.paths.append(
            (paths.find(caller.call.thread, descriptor, "", follow=True).path or "/", rights)
        )
    elif kind == _PORT_RULE:
        rights, port = struct.unpack("=QQ", caller.read(pointer, 16))
        if rights & _CONNECT_TCP:
            ruleset.ports.add(port)


def _is_ruleset(caller: Caller) -> bool:
    try:
        return "landlock" in os.readlink(f"{caller.folder}/fd/{caller.descriptor}")
    except OSError:
        return False
