"""Tells the user's modules from libraries, and lets another interpreter import them from the same files."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple

_STANDARD_FOLDER = sysconfig.get_path("stdlib")
"""Read at import, because an audit hook that asked later could interrupt the set-up of `sysconfig`."""
_HARNESS_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


class ModuleLocation(NamedTuple):
    """Where a module was imported from."""

    file: str | None
    package_path: list[str] | None
    """The folders of its submodules, or None if it is not a package."""


class LocationFinder:
    """An import finder for modules at known locations.

    pytest may import a test module under a name by which an ordinary import would not find it.
    """

    def __init__(self) -> None:
        self.locations: dict[str, ModuleLocation] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Return the spec of a known module, or None to leave the module to the other finders."""
        location = self.locations.get(name)
        if location is None:
            return None
        if location.file is not None:
            return importlib.util.spec_from_file_location(
                name, location.file, submodule_search_locations=location.package_path
            )
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = location.package_path
        return spec


@cache
def is_library(file: str) -> bool:
    """Return whether a file belongs to an installed package, the standard library or the harness."""
    if {"site-packages", "dist-packages"}.intersection(file.split(os.sep)):
        return True
    return file.startswith((_STANDARD_FOLDER + os.sep, _HARNESS_FOLDER + os.sep))


def module_file(module: object) -> str | None:
    """Return a module's `__file__`, if it has one. This avoids `getattr`, which would load a lazy module."""
    if not issubclass(type(module), ModuleType):  # cffi's libraries pass `isinstance`, but are not modules.
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def find_user_modules() -> dict[str, ModuleType]:
    """Return the imported modules that are not libraries, by name. `__main__` and aliases are left out."""
    return _select_user_modules(
        tuple((name, module) for name, module in sys.modules.copy().items() if type(module) is ModuleType)
    )


def locate_modules(modules: dict[str, ModuleType]) -> dict[str, ModuleLocation]:
    """Return the location of each module that has a file, and of its parent packages."""
    parents = {parent for name in modules if module_file(modules[name]) for parent in _parent_names(name)}
    locations = {}
    for name, module in modules.items():
        file = module_file(module)
        # pytest makes up empty parent packages for a test module that is not in a package.
        if file or name in parents:
            is_package = vars(module).get("__path__") is not None or file is None
            locations[name] = ModuleLocation(file, _package_path(module) if is_package else None)
    return locations


@lru_cache(1)
def _select_user_modules(modules: tuple[tuple[str, ModuleType], ...]) -> dict[str, ModuleType]:
    selected = {}
    for name, module in modules:
        if name == "__main__" or vars(module).get("__name__") != name:
            continue
        file = module_file(module)
        if not (file and is_library(file)):
            selected[name] = module
    return selected


def _parent_names(name: str) -> list[str]:
    return [name[:position] for position, character in enumerate(name) if character == "."]


def _package_path(package: ModuleType) -> list[str]:
    try:
        return list(vars(package).get("__path__") or ())
    except KeyError:  # This is a namespace package whose parent has been unloaded.
        return []
