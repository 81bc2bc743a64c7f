"""Watches the template's imports for whatever a fork would inherit and a new process would not."""

import importlib
import os
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import psutil

from harness.runner.crashes.modules import is_library
from harness.taps.inside.patches import Patches

# These go through every variable, whatever they are looking for.
_WHOLESALE = ("__iter__", "copy")


class Imports:
    def __init__(self) -> None:
        self.variables: dict[str, str | None] = {}
        """Those that were read, with the values that they had."""
        self.is_unfit = False
        """Whether a thread, an open file, a random number or a file's contents would be in every fork."""
        self._is_watching = False
        sys.addaudithook(self._audit)

    def load(self, needed: Iterable[str], optional: Iterable[str]) -> None:
        with self._watched():
            for name in needed:
                importlib.import_module(name)
            for name in optional:
                with suppress(Exception):
                    importlib.import_module(name)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        files, chance, patches = psutil.Process().num_fds(), random.getstate(), Patches()
        real_get, real_urandom = type(os.environ).__getitem__, os.urandom

        def get(environment: Any, name: Any) -> Any:
            if isinstance(name, str) and sys._getframe(1).f_code.co_name not in _WHOLESALE:
                self.variables.setdefault(name, before.get(name))
            return real_get(environment, name)

        def urandom(size: int) -> bytes:
            self._suspect(sys._getframe())
            return real_urandom(size)

        before = dict(os.environ)
        patches.set(type(os.environ), "__getitem__", get)
        patches.set(os, "urandom", urandom)
        patches.set(random, "_urandom", urandom)
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
            patches.undo()
        has_more = len(sys._current_frames()) > 1 or psutil.Process().num_fds() > files
        self.is_unfit |= has_more or chance != random.getstate() or bool(psutil.Process().children())

    def _audit(self, event: str, _: object) -> None:
        if not self._is_watching or event not in ("open", "sqlite3.connect"):
            return
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in (
            "pathlib",
            "shelve",
            "dbm",
        ):
            frame = frame.f_back
        # A library reads its own data. What the agent reads may be a checkpoint.
        if event != "open" or _is_the_users(frame):
            self._suspect(frame)

    def _suspect(self, frame: FrameType | None) -> None:
        while frame is not None and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if self._is_watching and frame is not None and _is_the_users(frame):
            self.is_unfit = True


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not file.startswith("<") and not is_library(frame.f_globals.get("__name__", ""), file)
