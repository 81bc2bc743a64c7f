"""Patches other modules. Overlapping runs share a patch, and it is undone when the last one ends."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()
_lock = threading.RLock()
_installed: dict[Hashable, Patches] = {}


class PatchError(RuntimeError):
    """A patch that the run needs cannot be applied to this version of Python or of a library."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker process loads this package under another name, so its parent could not unpickle this class.
        return RuntimeError, self.args


class Patches:
    """The changes that one installer made, and how to undo them."""

    def __init__(self) -> None:
        self.users = 0
        self.module_in_progress: str | None = None
        """The module that `when_imported` is patching. It stays set if the patch raises."""
        self._undo: list[Callable[[], object]] = []
        self._watcher: _ImportWatcher | None = None

    def set(self, target: Any, name: str, value: Any) -> None:
        """Set an attribute of a module or class until `undo`."""
        before = vars(target).get(name, _ABSENT)
        setattr(target, name, value)

        def restore() -> None:
            # If someone has patched over our hook, leave both. Ours does nothing outside a run.
            if vars(target).get(name) is not value:
                return
            if before is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, before)

        self.on_undo(restore)

    def on_undo(self, action: Callable[[], object]) -> None:
        """Register an action for `undo` to run."""
        self._undo.append(action)

    def when_imported(self, name: str, patch: Callable[[Any], None]) -> None:
        """Call `patch(module)` now, or as soon as the agent imports the module. This never imports it."""
        if sys.modules.get(name) is not None:
            self.module_in_progress = name
            patch(sys.modules[name])
            self.module_in_progress = None
            return
        if self._watcher is None:
            self._watcher = _ImportWatcher()
            sys.meta_path.insert(0, self._watcher)
            self.on_undo(self._stop_watching)
        self._watcher.wanted.setdefault(name, []).append(patch)

    def undo(self) -> None:
        """Undo every change, latest first."""
        while self._undo:
            self._undo.pop()()

    def _stop_watching(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher is not None:
            watcher.wanted.clear()
            # Make a new list, because another thread may be iterating over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Switch the collector off, as a search of the heap must.

    The search would set it off for nothing, and a finalizer might need a lock that the model's caller holds.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def acquire(install: Callable[[Patches], None], key: Hashable = None) -> Callable[[], None]:
    """Run `install` unless its patches are already in place. Return a function that releases them."""
    key = install if key is None else key
    patches = Patches()
    try:
        _add_user(install, key, patches)
    except (AttributeError, PatchError):
        if patches.module_in_progress is None:
            raise
        # Another thread may have been half-way through importing that module. Importing it waits for that
        # thread, which may need our lock, so this cannot be done any earlier.
        importlib.import_module(patches.module_in_progress)
        _add_user(install, key, Patches())

    def release() -> None:
        with _lock:
            _installed[key].users -= 1
            if not _installed[key].users:
                _installed.pop(key).undo()

    return release


def _add_user(install: Callable[[Patches], None], key: Hashable, patches: Patches) -> None:
    with _lock:
        if key not in _installed:
            try:
                install(patches)
            except BaseException:
                patches.undo()
                raise
            _installed[key] = patches
        _installed[key].users += 1


def _renew_lock() -> None:
    """Replace the lock after a fork, since the thread that held it does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class _ImportWatcher:
    """An import finder that patches the wanted modules as soon as they have been executed."""

    def __init__(self) -> None:
        self.wanted: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.wanted or fullname in self._searching:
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
            for patch in list(self.wanted.get(fullname, ())):
                patch(module)
            # If a patch raises, the import fails and the module stays wanted, so a retry is patched too.
            self.wanted.pop(fullname, None)


class _Loader:
    """Wraps a module's real loader, and calls `on_loaded` after the module has been executed."""

    def __init__(self, loader: Any, on_loaded: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._on_loaded = on_loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if module.__spec__ is not None and module.__spec__.loader is self:  # type: ignore[comparison-overlap]
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._on_loaded(module)
