"""Watches the template's imports for whatever a fork would inherit and a new process would not."""

import dis
import functools
import importlib
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import psutil

from harness.runner.crashes.modules import is_library
from harness.taps.inside.patches import Patches

# These go through every variable, whatever they are looking for.
_WHOLESALE = ("__iter__", "copy")
_OPENS_FOR_OTHERS = ("pathlib", "shelve", "dbm", "configparser")
# These cannot be wrapped, since the run's clock looks for the real ones. A module's code shows them.
_NEVER_THE_SAME = ("time", "time_ns", "monotonic", "now", "utcnow", "getpid", "uuid1", "exists")


class Imports:
    def __init__(self) -> None:
        self.variables: dict[str, str | None] = {}
        """Those that were read, with the values that they had."""
        self.is_unfit = False
        """Whether a thread, an open file, a random number or a file's contents would be in every fork."""
        self._is_watching = False
        sys.addaudithook(self._audit)

    def load(self, needed: Iterable[str], optional: Iterable[str]) -> None:
        files = psutil.Process().num_fds()
        with self._watched():
            for name in needed:
                importlib.import_module(name)
            for name in optional:
                with suppress(Exception):
                    importlib.import_module(name)
        me = psutil.Process()
        self.is_unfit |= len(sys._current_frames()) > 1 or me.num_fds() > files or bool(me.children())

    @contextmanager
    def _watched(self) -> Iterator[None]:
        before, real_get, patches = dict(os.environ), type(os.environ).__getitem__, Patches()

        def get(environment: Any, name: Any) -> Any:
            if isinstance(name, str) and sys._getframe(1).f_code.co_name not in _WHOLESALE:
                self.variables.setdefault(name, before.get(name))
            return real_get(environment, name)

        patches.set(type(os.environ), "__getitem__", get)
        patches.set(os, "urandom", self._suspicious(os.urandom))
        for name in ("_urandom", *filter(str.islower, random.__all__)):
            patches.set(random, name, self._suspicious(getattr(random, name)))
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
            patches.undo()

    def _suspicious(self, real: Callable[..., Any]) -> Callable[..., Any]:
        # A partial, because a class that keeps it must not turn it into a method.
        def call(*args: Any, **kwargs: Any) -> Any:
            self._suspect(sys._getframe())
            return real(*args, **kwargs)

        return functools.partial(call)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        if event == "exec" and isinstance(code := arguments[0], CodeType):
            self.is_unfit |= _is_the_users(code) and _asks_what_changes(code)
        elif event == "sqlite3.connect":
            self._suspect(sys._getframe())
        elif event == "open":
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OPENS_FOR_OTHERS):
                frame = frame.f_back
            # A library reads its own data. What the agent reads may be a checkpoint.
            if _is_the_users(frame.f_code):
                self._suspect(frame)

    def _suspect(self, frame: FrameType | None) -> None:
        while self._is_watching and frame is not None:
            if frame.f_code.co_name == "<module>":
                self.is_unfit |= _is_the_users(frame.f_code)
                return
            frame = frame.f_back


def _is_the_users(code: CodeType) -> bool:
    return not code.co_filename.startswith("<") and not is_library(code.co_filename)


def _asks_what_changes(module: CodeType) -> bool:
    return any(
        one.opname.startswith("LOAD_")
        and one.opname != "LOAD_CONST"
        and one.argval in _NEVER_THE_SAME
        and (one.argval == "now" or following.opname in ("PRECALL", "CALL", "PUSH_NULL"))
        for one, following in pairwise(dis.get_instructions(module))
    )
