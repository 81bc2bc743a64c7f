"""Tells the user's modules from libraries, and lets another interpreter import them as this one did."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple


class Place(NamedTuple):
    file: str | None
    folders: list[str] | None
    """Set for a package."""


@cache
def is_library(file: str) -> bool:
    ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    is_installed = bool({"site-packages", "dist-packages"} & {*file.split(os.sep)})
    return is_installed or file.startswith((sysconfig.get_path("stdlib") + os.sep, ours + os.sep))


def file_of(module: object) -> str | None:
    """Not by `getattr`, which would load a lazy module."""
    file = (
        object.__getattribute__(module, "__dict__").get("__file__")
        if issubclass(type(module), ModuleType)  # cffi's libraries only claim to be modules.
        else None
    )
    return file if isinstance(file, str) else None


def users_modules() -> dict[str, ModuleType]:
    return _users_among(
        tuple((name, one) for name, one in sys.modules.copy().items() if type(one) is ModuleType)
    )


@lru_cache(1)
def _users_among(modules: tuple[tuple[str, ModuleType], ...]) -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in modules
        if vars(module).get("__name__") == name != "__main__"
        and not ((file := file_of(module)) and is_library(file))
    }


def places(modules: dict[str, ModuleType]) -> dict[str, Place]:
    found = {}
    parents = {name[:at] for name, one in modules.items() if file_of(one) for at in _dots(name)}
    for name, module in modules.items():
        file, folders = file_of(module), vars(module).get("__path__")
        # pytest makes up empty parents for a test module that is not in a package.
        if file or name in parents:
            is_package = folders is not None or file is None
            found[name] = Place(file, _listed(folders) if is_package else None)
    return found


class Finder:
    """A test module may have a name under which no ordinary import would find it."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (place := self.places.get(name)) is None:
            return None
        if place.file is not None:
            return importlib.util.spec_from_file_location(
                name, place.file, submodule_search_locations=place.folders
            )
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = place.folders
        return spec


def _dots(name: str) -> list[int]:
    return [at for at, letter in enumerate(name) if letter == "."]


def _listed(folders: Sequence[str] | None) -> list[str]:
    try:
        return list(folders or ())
    except KeyError:  # A namespace package whose parent has been unloaded.
        return []
