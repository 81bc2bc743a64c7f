"""Tells the folders that Python's import system lists from those that a tool's Python code lists.

The system calls are the same. A process with the harness's hooks announces the listings of other code. In
one without them, a listing is the import system's only if that must have made one, and there was no other:

- At its start, Python searches the folders in PYTHONPATH and in .pth files.
- Later it lists a folder when it first looks there for a module, and again only if the folder has changed.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.core.lazy import lazy_regex
from harness.taps.inside import process_marks
from harness.taps.inside.processes import BOOT, RUN_VARIABLE
from harness.taps.inside.touch_detection import system_files
from harness.taps.kernel.caller import Caller
from harness.taps.kernel.observer.programs import executable_name, source_of, words_of

_OPTION = lazy_regex(r"-([^-cmWX]*)([cmWX]?)(.*)")
"""The letters that stand alone, a letter that takes a value, and the value."""


@dataclass
class _Program:
    """What a process has done since it started its program."""

    due: dict[str, str | None] | None = None
    """The folders that its start will list, each with the name under which it does so last, if known."""
    is_started: bool = False
    listed: set[tuple[str, int]] = field(default_factory=set)
    """Each folder that it has listed, with the time of the folder's last change."""
    unproven: dict[str, tuple[int, str]] = field(default_factory=dict)
    """The step and the program of each listing that an import may yet account for."""
    sources: set[str] = field(default_factory=set)


class PythonListings:
    """Follows one run's Python processes. `search_path` is the agent's `sys.path`."""

    def __init__(self, search_path: Sequence[str]) -> None:
        self._search_path = set(search_path)
        self._programs: dict[int, _Program] = {}
        """By process. One that is not here has only been forked."""
        self._unsettled: list[_Program] = []
        self._opened: dict[int, tuple[str, str | None]] = {}
        """The path that each thread opened last, and the folder that it has been excused for since."""

    def note_start(self, thread: int) -> None:
        """Note that a process is about to run a program."""
        self._programs[thread] = _Program()

    def note_open(self, caller: Caller, given: str) -> None:
        """Note the path of any `open`, whether or not the file exists."""
        self._opened[caller.call.thread] = given, None
        if (program := self._programs.get(caller.call.thread)) is None:
            return
        folder, name = os.path.split(given)
        if name.startswith("sitecustomize.") and not given.startswith(BOOT):  # That one searches again.
            program.is_started = True
        elif name.endswith(".pth") and folder.endswith("-packages") and "S" not in _flags(caller):
            with suppress(OSError):
                text = Path(given).read_bytes() if os.path.isfile(given) else b""
                for line in filter(None, os.fsdecode(text).splitlines()):
                    _due(program, caller)[os.path.realpath(os.path.join(folder, line.rstrip()))] = None
        if source := source_of(given):
            program.sources.add(source)
            for listed in list(program.unproven):
                if _needs_listing(source, listed, program, caller):
                    del program.unproven[listed]

    def may_be_importing(self, caller: Caller, folder: str) -> bool:
        """Return whether Python's import system may be what lists a folder."""
        if not executable_name(caller).startswith("python"):
            return False
        if folder in self._search_path or os.path.exists(os.path.join(folder, "__init__.py")):
            return True
        scripts = [os.path.dirname(word) for word in words_of(caller)[1:] if word.endswith(".py")][:1]
        return folder in (_resolved(caller, entry) for entry in [*_python_path(caller), *(scripts or [""])])

    def excuses(self, caller: Caller, folder: str, step: int, name: str) -> bool:
        """Return whether a listing that `may_be_importing` is the import system's, or will be `unproven`."""
        thread = caller.call.thread
        given, excused = self._opened.get(thread, ("", None))
        if excused == folder or self._has_hooks(caller):  # One listing takes several calls.
            return True
        if (program := self._programs.get(thread)) is None:
            return False
        state, due = (folder, os.stat(folder).st_mtime_ns), _due(program, caller)
        if folder in due and not program.is_started:
            if due[folder] in (None, given):
                del due[folder]
        elif state in program.listed or folder in program.unproven:
            return False
        else:
            program.unproven[folder] = step, name
            self._unsettled.append(program)
        program.listed.add(state)
        self._opened[thread] = given, folder
        return True

    def unproven(self, step: int) -> list[tuple[str, str]]:
        """Return the folder and the program of each of a step's listings that no import accounts for."""
        self._unsettled = [program for program in self._unsettled if program.unproven]
        listings = (item for program in self._unsettled for item in program.unproven.items())
        return [(folder, name) for folder, (listed_in, name) in listings if listed_in == step]

    def _has_hooks(self, caller: Caller) -> bool:
        if self._is_copy_of_agent(caller):
            return True
        has_run = any(line.startswith(f"{RUN_VARIABLE}=") for line in _variables(caller))
        return has_run and BOOT in _python_path(caller) and "S" not in _flags(caller)

    def _is_copy_of_agent(self, caller: Caller) -> bool:
        """Return whether the process comes from the agent's by forks alone."""
        pid = _status(caller.call.thread, "Tgid")
        while pid not in self._programs:
            if process_marks.read(pid).step is None:  # This is the agent, or whoever has adopted an orphan.
                return words_of(Caller(caller.call._replace(thread=pid))) == words_of(caller)
            pid = _status(pid, "PPid")
        return False


def _due(program: _Program, caller: Caller) -> dict[str, str | None]:
    """`site` makes the entries of PYTHONPATH absolute, and they are then listed under their new names too."""
    if program.due is None:
        program.due = {}
        for entry in _python_path(caller):
            name = os.path.normpath(os.path.join(os.readlink(f"{caller.folder}/cwd"), entry))
            program.due[_resolved(caller, entry)] = None if "S" in _flags(caller) else name
    return program.due


def _needs_listing(source: str, folder: str, program: _Program, caller: Caller) -> bool:
    """Return whether the import system must have a fresh listing of a folder in order to find a module."""
    parent = os.path.dirname(source.removesuffix("/__init__.py"))
    if os.path.join(parent, "__init__.py") in program.sources:
        return os.path.realpath(parent) == folder
    is_found_later = system_files.is_installed(parent) or os.path.realpath(parent) == folder
    return is_found_later and folder in (_resolved(caller, entry) for entry in _python_path(caller))


def _variables(caller: Caller) -> list[str]:
    return os.fsdecode(Path(caller.folder, "environ").read_bytes()).split("\0")


def _python_path(caller: Caller) -> list[str]:
    """Return the entries of PYTHONPATH, unless the interpreter ignores it."""
    if not set("EI").isdisjoint(_flags(caller)):
        return []
    values = (line.partition("=")[2] for line in _variables(caller) if line.startswith("PYTHONPATH="))
    return [entry for value in values if value for entry in value.split(":")]


def _flags(caller: Caller) -> str:
    """Return the letters of the options, without values, that the interpreter itself was given."""
    flags, words = "", iter(words_of(caller)[1:])
    for word in words:
        if word == "--check-hash-based-pycs":
            next(words, None)
            continue
        if word in ("-", "--") or not (option := _OPTION.match(word)):
            break
        flags += option[1]
        if option[2] in ("c", "m"):
            break
        if option[2] and not option[3]:
            next(words, None)
    return flags


def _resolved(caller: Caller, folder: str) -> str:
    return os.path.realpath(os.path.join(caller.folder, "cwd", folder))


def _status(pid: int, name: str) -> int:
    return int(Path(f"/proc/{pid}/status").read_text("latin-1").partition(f"\n{name}:")[2].split()[0])
