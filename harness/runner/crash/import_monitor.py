"""Watches a fork server's imports for state that its children would share, but new processes would not.

For example, a module that draws a random key at import gets a new key after a real crash. Children of a
server that had imported that module would all have the same key, which would hide the bug.
"""

import functools
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType, FrameType
from typing import Any

import psutil

from harness.runner.crash import compat
from harness.runner.crash.user_modules import is_library
from harness.taps.inside.patches import Patches

_BULK_ENVIRON_READERS = ("__iter__", "copy")
"""These read every environment variable, so they do not show which ones an import depends on."""
_FILE_HELPER_MODULES = ("pathlib", "shelve", "dbm", "configparser")
"""These open files on behalf of their caller."""
_VOLATILE_FUNCTIONS = ("time", "time_ns", "monotonic", "utcnow", "getpid", "uuid1")
"""These cannot be wrapped, because the run's clock looks for the originals. Bytecode is searched instead."""


class ImportMonitor:
    """Imports modules, and records what they depended on and whether they left state behind."""

    def __init__(self) -> None:
        self.variables: dict[str, str | None] = {}
        """The environment variables that the imports read, with the values that they had."""
        self.is_tainted = False
        """Whether every child would inherit a thread, an open file, a random number or a file's contents."""
        self._is_watching = False
        sys.addaudithook(self._audit)

    def import_modules(self, required: Iterable[str], optional: Iterable[str]) -> None:
        """Import the modules. A failure to import an optional module is ignored."""
        process = psutil.Process()
        open_files = process.num_fds()
        with self._watching():
            for name in required:
                importlib.import_module(name)
            for name in optional:
                with suppress(Exception):
                    importlib.import_module(name)
        has_other_threads = len(sys._current_frames()) > 1
        if has_other_threads or process.num_fds() > open_files or process.children():
            self.is_tainted = True

    @contextmanager
    def _watching(self) -> Iterator[None]:
        initial_environment = dict(os.environ)
        original_getitem = type(os.environ).__getitem__

        def getitem(environment: Any, name: Any) -> Any:
            if isinstance(name, str) and sys._getframe(1).f_code.co_name not in _BULK_ENVIRON_READERS:
                self.variables.setdefault(name, initial_environment.get(name))
            return original_getitem(environment, name)

        patches = Patches()
        patches.set(type(os.environ), "__getitem__", getitem)
        patches.set(os, "urandom", self._wrap_random(os.urandom))
        compat.wrap_system_random(patches, self._wrap_random)
        for name in filter(str.islower, random.__all__):  # The functions, and not the classes.
            patches.set(random, name, self._wrap_random(getattr(random, name)))
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
            patches.undo()

    def _wrap_random(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._taint_if_user_import(sys._getframe())
            return original(*args, **kwargs)

        # Unlike a plain function, a partial does not become a method if a class stores it.
        return functools.partial(wrapper)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        if event == "exec" and isinstance(code := arguments[0], CodeType):
            if _is_user_code(code) and _reads_volatile_value(code):
                self.is_tainted = True
        elif event == "sqlite3.connect":
            self._taint_if_user_import(sys._getframe())
        elif event == "open":
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(_FILE_HELPER_MODULES):
                frame = frame.f_back
            # A library only reads its own data, but a file that the agent reads may be a checkpoint.
            if _is_user_code(frame.f_code):
                self._taint_if_user_import(frame)

    def _taint_if_user_import(self, frame: FrameType | None) -> None:
        """Set `is_tainted` if the innermost module that is being imported is one of the user's."""
        while self._is_watching and frame is not None:
            if frame.f_code.co_name == "<module>":
                if _is_user_code(frame.f_code):
                    self.is_tainted = True
                return
            frame = frame.f_back


def _is_user_code(code: CodeType) -> bool:
    return not code.co_filename.startswith("<") and not is_library(code.co_filename)


def _reads_volatile_value(module_code: CodeType) -> bool:
    """Return whether a module's top level reads a value that differs between processes, like the time."""
    # `now` and `os.path.exists` take arguments, which hides the call, so any use of those names counts.
    return any(
        name in ("now", "exists") or (is_called and name in _VOLATILE_FUNCTIONS)
        for name, is_called in compat.loaded_names(module_code)
    )
