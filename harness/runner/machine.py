"""Collects the facts about this machine, user and checkout that an agent may put in its requests."""

import getpass
import os
import platform
import socket
import sys
from contextlib import suppress

from harness.runner.request import RunRequest
from harness.taps.portable_paths import portable

_NOT_DISTINCTIVE = ("", os.sep, "localhost")


def machine_facts(request: RunRequest) -> dict[str, str]:
    """Return today's facts by name. Where two folders were the same one, the first says where it is now."""
    facts = {}
    if request.options.watch:
        from harness.state.watches import WatchPaths, folder_paths

        paths = folder_paths(request.options.watch, WatchPaths(request.frontend.root, request.scratch))
        for number, (given, path) in enumerate(paths):
            if not path.startswith(str(request.scratch)):  # That has a placeholder of its own.
                facts[f"watch {number}"] = path
                facts[f"watch {number}, as given"] = given
                facts[f"watch {number}, short"] = portable(path)
    with suppress(OSError):
        facts["cwd"] = os.getcwd()
    with suppress(OSError, KeyError, ImportError):  # The user's id has no name.
        facts["user"] = getpass.getuser()
    uname = platform.uname()
    facts |= {
        "project": str(request.frontend.root),
        "home": os.path.expanduser("~"),
        "python prefix": sys.prefix,
        "python": platform.python_version(),
        "host": socket.gethostname(),
        "system": uname.system,
        "system, in Python": sys.platform,
        "release": uname.release,
        "version": uname.version,
        "architecture": uname.machine,
        "platform": _platform(uname),
    }
    return {name: value for name, value in facts.items() if value not in _NOT_DISTINCTIVE}


def _platform(uname: platform.uname_result) -> str:
    """Return what `platform.platform()` does, which on Linux would start a process to name the processor."""
    if uname.system != "Linux":
        return platform.platform()
    text = f"Linux-{uname.release}-{uname.machine}"
    with suppress(ValueError, OSError):
        text += f"-with-{(os.confstr('CS_GNU_LIBC_VERSION') or '').replace(' ', '')}"
    return text
