"""Tells the files that any program needs in order to run from those that a tool chose to reach.

Every path given here is absolute, with its links resolved.
"""

from __future__ import annotations

import os
import re
import stat
import sys

from .origins import ROOTS_VARIABLES

_INSTALLED = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "share", "include")
_SYSTEM_FOLDERS = (
    *(f"{prefix}/{name}/" for prefix in ("", "/usr", "/usr/local") for name in _INSTALLED),
    *("/nix/store/", "/etc/ssl/certs/", "/etc/pki/ca-trust/", "/etc/pki/tls/certs/", "/etc/crypto-policies/"),
    *("/etc/terminfo/", "/etc/fonts/", "/etc/perl/", "/etc/python3", "/etc/profile.d/", "/etc/ld.so."),
    *("/sys/devices/system/", "/sys/fs/cgroup/", "/sys/fs/selinux/", "/sys/kernel/mm/", "/proc/sys/"),
)
_SYSTEM_FILES = frozenset(
    {
        *(f"/etc/{name}" for name in ("localtime", "timezone", "locale.alias", "nsswitch.conf", "gai.conf")),
        *(f"/etc/{name}" for name in ("host.conf", "resolv.conf", "mime.types", "os-release", "inputrc")),
        *(f"/etc/{name}" for name in ("profile", "bash.bashrc", "gitconfig", "gitattributes", "magic")),
        *(f"/etc/{name}" for name in ("ssl/openssl.cnf", "ssl/certs", "gnutls/config", "selinux/config")),
        *(f"/proc/{name}" for name in ("cpuinfo", "meminfo", "stat", "filesystems", "cgroups", "version")),
        *(f"/proc/{name}" for name in ("uptime", "loadavg", "version_signature")),
    }
)
_HARMLESS = re.compile(
    r"/dev/(null|zero|full|u?random|tty|ptmx|pts/ptmx|pts/\d+|shm/sem\.[^/]+)"
    r"|/proc/\w+/([ug]id_map|setgroups)|/proc/self(/(?!(.*/)?(environ|mem)$).*)?"
)
_LIBRARY = re.compile(
    r"/(site|dist)-packages(/|$)|/lib(64)?/python3[\d.t]*(/|$|\.zip$)|/pyvenv\.cfg$|\.(dist|egg)-info(/|$)"
)
_VERSION_MANAGER = re.compile(
    r"/\.(pyenv|rbenv|nvm|asdf|rustup|local/share/(mise|uv/python))(/|$)|/\.(python-version|tool-versions)$"
)
_BYTECODE = re.compile(r"/__pycache__(/[^/]+\.pyc(\.\d+)?)?$")
_HARNESS = os.path.realpath(os.path.join(os.path.dirname(__file__), "..", "..", "..")) + os.sep


def as_self(path: str) -> str:
    """Return a path with /proc/self in place of this process's own folder."""
    own = f"/proc/{os.getpid()}/"
    return "/proc/self/" + path[len(own) :] if path.startswith(own) else path


def is_harmless(path: str) -> bool:
    """Return whether even a write to this file leaves nothing behind, as with /dev/null."""
    return _HARMLESS.fullmatch(path) is not None


def is_installed(path: str) -> bool:
    """Return whether this is a program, a library or data that comes with the system or the interpreter."""
    return (
        (path + os.sep).startswith((*_SYSTEM_FOLDERS, _HARNESS, *_PYTHON_FOLDERS))
        or path in _SYSTEM_FILES
        or _LIBRARY.search(path) is not None
        or _VERSION_MANAGER.search(path) is not None
        or any(path == os.environ.get(name) for name in ROOTS_VARIABLES)
    )


def is_bytecode(path: str) -> bool:
    """Return whether this is part of Python's cache of compiled modules."""
    return _BYTECODE.search(path) is not None


def gains_privileges(status: os.stat_result) -> bool:
    """Return whether a program would run as another user or group, which the kernel's observer prevents."""
    as_user = status.st_mode & stat.S_ISUID and status.st_uid != os.geteuid()
    as_group = status.st_mode & stat.S_ISGID and status.st_gid not in (os.getegid(), *os.getgroups())
    return os.geteuid() != 0 and stat.S_ISREG(status.st_mode) and bool(as_user or as_group)


_PYTHON_FOLDERS = tuple(
    os.path.join(os.path.realpath(prefix), name, "")
    for prefix in {sys.prefix, sys.base_prefix}
    for name in (("bin", "ssl") if prefix != sys.base_prefix else (*_INSTALLED, "ssl"))
)
