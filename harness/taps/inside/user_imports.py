"""Reports each module of the user's as soon as it has been imported, so that its tools can be intercepted."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .patches import Patches, _Loader

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_HARNESS = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep


def is_users_file(path: str) -> bool:
    """Return whether a source file belongs neither to Python, nor to a library, nor to the harness."""
    is_installed = "site-packages" in path or "dist-packages" in path
    return not is_installed and not path.startswith((_STANDARD_LIBRARY, _HARNESS, "<frozen"))


def source_of(module: ModuleType) -> str | None:
    """Return a module's source, or None if it has no file."""
    return _read(vars(module).get("__file__") or "")


def will_define(module: str, function: str) -> bool:
    """Return whether a module has yet to be imported, and defines this function. This imports nothing."""
    if module in sys.modules:
        return False
    folders = [*sys.path, ""]  # Workers usually add the current folder to their path.
    stems = [os.path.join(folder, *module.split(".")) for folder in folders]
    paths = (path for stem in stems for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"))
    source = next((text for text in map(_read, paths) if text is not None), "")
    return any(
        line.startswith((f"def {function}(", f"async def {function}(")) for line in source.splitlines()
    )


def _read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return None


def install(
    is_wanted: Callable[[str], bool], on_import: Callable[[ModuleType], None], patches: Patches
) -> None:
    """Call `on_import` for each module of the user's, and for each other one whose name `is_wanted`."""
    watcher = _Watcher(is_wanted, on_import)
    sys.meta_path.insert(0, watcher)

    def watch_main(spawn: ModuleType) -> None:
        """A `multiprocessing` worker runs its parent's script again, without importing it."""
        real_prepare = spawn.prepare

        @functools.wraps(real_prepare)
        def prepare(data: object) -> None:
            real_prepare(data)
            if "__mp_main__" in sys.modules:
                on_import(sys.modules["__mp_main__"])

        patches.set(spawn, "prepare", prepare)

    def remove() -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not watcher]

    patches.on_undo(remove)
    patches.when_imported("multiprocessing.spawn", watch_main)


class _Watcher:
    """An import finder that lets the finders after it do the work."""

    def __init__(self, is_wanted: Callable[[str], bool], on_import: Callable[[ModuleType], None]) -> None:
        self._is_wanted = is_wanted
        self._on_import = on_import

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = list(sys.meta_path)
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            if not hasattr(finder, "find_spec"):
                return None  # Only the import system knows how to ask a finder from before Python 3.4.
            spec = finder.find_spec(fullname, path, target)
            if spec is None:
                continue
            is_source = spec.has_location and hasattr(spec.loader, "exec_module")
            if is_source and (is_users_file(spec.origin or "") or self._is_wanted(fullname)):
                spec.loader = _Loader(spec.loader, self._on_import)  # type: ignore[assignment]
            return spec
        return None
