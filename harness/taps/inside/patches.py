"""Changes to other modules that are shared by overlapping runs and undone after the last one."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()
_lock = threading.RLock()
_installed: dict[Hashable, Patches] = {}


class Patches:
    """What one installer changed."""

    def __init__(self) -> None:
        self.users = 0
        self._undo: list[Callable[[], object]] = []
        self._watcher: _ImportWatcher | None = None

    def set(self, target: Any, name: str, value: Any) -> None:
        before = vars(target).get(name, _ABSENT)
        setattr(target, name, value)

        def restore() -> None:
            # Someone who patched on top still calls our hook, which passes through outside a run.
            if vars(target).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, before)

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Call `patch(module)` now, or as soon as the agent imports it. We never import it ourselves."""
        if sys.modules.get(name) is not None:
            patch(sys.modules[name])
            return
        if self._watcher is None:
            self._watcher = _ImportWatcher()
            sys.meta_path.insert(0, self._watcher)
            self.on_undo(self._stop_watching)
        self._watcher.wanted.append((name, patch))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.wanted.clear()
            # A new list, because another thread may be half-way through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]


def acquire(install: Callable[[Patches], None], key: Hashable = None) -> Callable[[], None]:
    """Run `install` unless it is in force already. Returns what gives this claim on it up."""
    key = install if key is None else key
    with _lock:
        patches = _installed.get(key)
        if patches is None:
            patches = Patches()
            try:
                install(patches)
            except BaseException:
                patches.undo()
                raise
            _installed[key] = patches
        patches.users += 1

    def release() -> None:
        with _lock:
            _installed[key].users -= 1
            if not _installed[key].users:
                _installed.pop(key).undo()

    return release


def _renew_lock() -> None:
    """A thread that held the lock at the moment of a fork is not there to release it in the copy."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class _ImportWatcher:
    def __init__(self) -> None:
        self.wanted: list[tuple[str, Callable[[Any], None]]] = []
        self._searching: set[str] = set()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self._searching or all(name != fullname for name, _ in self.wanted):
            return None
        self._searching.add(fullname)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in finders)), None)
        finally:
            self._searching.discard(fullname)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, partial(self._loaded, fullname))  # type: ignore[assignment]
        return spec

    def _loaded(self, fullname: str, module: ModuleType) -> None:
        with _lock:
            due = [patch for name, patch in self.wanted if name == fullname]
            self.wanted = [one for one in self.wanted if one[0] != fullname]
            for patch in due:
                patch(module)


class _Loader:
    def __init__(self, loader: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._loaded(module)
