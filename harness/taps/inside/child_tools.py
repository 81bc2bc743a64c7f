"""Decides when a child process looks for tools, and loads the function tap once it has to.

A process searches at three moments: when the run asks, which is before any process gets a model's reply;
when it has loaded code that may hold a tool; and when it has been forked from a process that had not
yet been asked. So a worker intercepts a tool whether it starts before or after the model asks for it.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Protocol

from . import user_imports
from .control import Control
from .guard import Refused
from .listener import Listener, Message
from .patches import without_garbage_collection
from .scope import OUTSIDE, Owner, current, entered
from .script_watch import ScriptWatch

_FORK_TIMEOUT = 5.0
"""The most real seconds for which a fork waits for a search to end."""


class Tap(Protocol):
    """The function tap of this process."""

    def find(self, wanted: list[Message]) -> list[Message]:
        """Intercept the functions behind these tools, and return them."""

    def declare(self, function: FunctionType, settings: Message) -> None:
        """Intercept a function that the user has declared."""

    def end(self) -> None:
        """Wake the calls that are waiting, because the run has ended."""


class ChildTools:
    """Keeps this process's tools intercepted. `load_tap` returns None if this Python is too old for it."""

    def __init__(
        self,
        owner: Owner,
        control: Control,
        load_tap: Callable[[], Tap | None],
        declared: Mapping[str, Message],
        *,
        has_clock: bool,
    ) -> None:
        self._owner = owner
        self._control = control
        self._load_tap = load_tap
        self._tap: Tap | None = None
        self._declared = declared
        self._tapped: set[FunctionType] = set()
        self._has_clock = has_clock
        self._lock = threading.RLock()
        self._is_locked_for_fork = False
        self._listener = Listener(control, self._answer, self._end)
        self._wanted: dict[str, Message] = {}
        self._known: dict[str, list[str]] = {}
        """The functions that any process has found or the cassette has, by the model's name for them."""
        self._searched: set[str] = set()
        """The names that this process has looked for at a model call, when its agent is sure to be built."""
        self._found: set[str] = set()
        self._module_count = 0
        self._script = ScriptWatch(lambda: self._wanted, self._search_or_raise)

    def start(self, inherited: Collection[str] | None = None) -> None:
        """Join the run's searches. A forked process gives the names that its parent had looked for."""
        watch = functools.partial(user_imports.install, self._holds_tools, self._on_import)
        self._owner.install(watch)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_fork
            )
        self._listen(inherited)

    def _listen(self, inherited: Collection[str] | None) -> None:
        try:
            self._take(self._listener.connect())
        except OSError:
            return  # The run has ended, and the guards refuse whatever this process tries.
        missed = [name for name in self._wanted if inherited is not None and name not in inherited]
        if missed:
            self._search_and_report(missed)
        self._listener.start(has_clock=self._has_clock)

    def _take(self, search: Message) -> None:
        self._known = search["functions"]
        self._wanted = {tool["name"]: tool for tool in search["find"] or ()}

    def _answer(self, search: Message) -> Message:
        """Return the reply to one of the run's searches."""
        self._take(search)
        self._script.wait()
        with self._lock, without_garbage_collection():
            has_imported = len(sys.modules) != self._module_count
            names = [
                name
                for name in self._wanted
                if name not in self._searched
                or (name not in self._found and (has_imported or self._known.get(name)))
            ]
            reply = self._search(names)
            self._searched.update(names)
            self._module_count = len(sys.modules)
            return reply

    def _search(self, names: list[str]) -> Message:
        try:
            with self._lock, entered(OUTSIDE):
                tap = self._loaded_tap()
                if tap is None:
                    return {"found": [], "problem": self._problem_without_tap(names)}
                found = tap.find([self._wanted[name] for name in names])
                self._found.update(tool["name"] for tool in found)
                return {"found": found}
        except Exception as error:
            return {"found": [], "problem": _describe_failure(error)}

    def _search_and_report(self, names: list[str]) -> str | None:
        """Search without being asked. Return the problem that has ended the run, if there is one."""
        reply = self._search(names)
        with suppress(OSError):  # The run has ended.
            self._control.ask({"op": "found", "tools": reply["found"], "problem": reply.get("problem")})
        return reply.get("problem")

    def _search_or_raise(self, names: list[str]) -> None:
        """Search on one of the agent's threads, which must not go on if that fails."""
        if (problem := self._search_and_report(names)) is not None:
            raise Refused(problem)

    def _loaded_tap(self) -> Tap | None:
        if self._tap is None:
            self._tap = self._load_tap()
        return self._tap

    def _end(self) -> None:
        if self._tap is not None:
            self._tap.end()

    # Imports

    def _holds_tools(self, module: str) -> bool:
        """Return whether a declared tool, or one that any process has found, is in this module."""
        prefix = f"{module}:"
        known = (function for functions in self._known.values() for function in functions)
        return any(name.startswith(prefix) for name in (*self._declared, *known))

    def _on_import(self, module: ModuleType) -> None:
        if not self._declared and not self._wanted:
            return
        with entered(OUTSIDE):
            self._tap_declared(module)
            names = self._names_in(module)
        if names:
            self._search_or_raise(names)

    def _names_in(self, module: ModuleType) -> list[str]:
        """Return the wanted tools that may be in a module. A search is too slow to follow every import."""
        wanted, prefix = self._wanted, f"{_name_of_module(module)}:"
        if not wanted:
            return []
        source = user_imports.source_of(module)
        if source is None:
            return list(wanted)
        return [
            name
            for name, tool in wanted.items()
            if name in source
            or (tool["parameters"] and all(parameter in source for parameter in tool["parameters"]))
            or any(function.startswith(prefix) for function in self._known.get(name, ()))
        ]

    def _tap_declared(self, module: ModuleType) -> None:
        prefix = f"{_name_of_module(module)}:"
        # All the lambdas of a module have the same name, so they cannot be told apart.
        names = {name for name in self._declared if name.startswith(prefix) and not name.endswith("<lambda>")}
        if not names:
            return
        with self._lock:
            # Search all objects, since a decorator may have replaced the function with a framework's object.
            for function in _all_functions():
                name = prefix + function.__qualname__
                is_declared = function.__module__ == module.__name__ and name in names
                if not is_declared or "__wrapped__" in vars(function) or function in self._tapped:
                    continue
                self._tapped.add(function)
                tap = self._loaded_tap()
                if tap is not None:
                    tap.declare(function, self._declared[name])
                elif not self._declared[name]["live"]:
                    self._owner.refuse(_too_old(name))
                    raise Refused(_too_old(name))

    def _problem_without_tap(self, names: list[str]) -> str | None:
        """Return why the run must end, if this process has a function that is named like one of the tools."""
        names = [name for name in names if not self._owner.is_live(name, None)]
        for function in _all_functions() if names else ():
            if function.__name__ in names and user_imports.is_users_file(function.__code__.co_filename):
                return _too_old(function.__name__)
        return None

    # Forks

    def _before_fork(self) -> None:
        """Let a search end, so that the copy does not inherit half of it."""
        with entered(OUTSIDE):
            self._is_locked_for_fork = self._lock.acquire(timeout=_FORK_TIMEOUT)

    def _after_fork(self) -> None:
        if self._is_locked_for_fork:
            self._is_locked_for_fork = False
            self._lock.release()

    def _in_fork(self) -> None:
        self._lock, self._is_locked_for_fork = threading.RLock(), False
        self._listener.close()
        self._listener = Listener(self._control, self._answer, self._end)
        if current().owner is self._owner:  # Otherwise `subprocess` has forked, and is about to exec.
            inherited, self._searched = set(self._wanted), set()
            self._listen(inherited)


def _all_functions() -> list[FunctionType]:
    return [item for item in gc.get_objects() if type(item) is FunctionType]


def _name_of_module(module: ModuleType) -> str:
    return "__main__" if module.__name__ == "__mp_main__" else module.__name__


def _too_old(tool: str) -> str:
    version = ".".join(map(str, sys.version_info[:2]))
    return (
        f"The tool {tool} is in a process of Python {version} ({sys.executable}), where it can be neither "
        "recorded nor replayed. Run that process with Python 3.11 or later. If the tool is harmless, list it "
        "under `live`."
    )


def _describe_failure(error: Exception) -> str:
    return (
        f"The search for tools failed in a child process ({sys.executable}) with {type(error).__name__}: "
        f"{error}. They could run there unseen, so the run was ended. If the message gives no next step, "
        "this is a bug in replay-harness; please report it."
    )
