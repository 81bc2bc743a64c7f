"""Names classes, and finds them again without running anything that a cassette names."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# A tool may import these inside the body that replay skips. Importing them has no side effects.
_IMPORTABLE = frozenset(
    {
        "asyncio.exceptions",
        "concurrent.futures._base",
        "csv",
        "decimal",
        "http",
        "http.client",
        "json.decoder",
        "queue",
        "shutil",
        "smtplib",
        "socket",
        "sqlite3",
        "ssl",
        "subprocess",
        "urllib.error",
        "urllib.parse",
        "zipfile",
    }
)
STAND_IN_MARKER = "_harness_double"
"""Marks a subclass of our making, which bears its base's name."""


class Unstorable(ValueError):
    """A value cannot be written as JSON and built again, or what was written can no longer be built."""


def name_of(function_or_class: Any) -> str:
    """`module:qualified.name` of a function or a class."""
    return f"{function_or_class.__module__}:{function_or_class.__qualname__}"


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def derives_from(cls: type, package: str, *names: str) -> bool:
    """`issubclass` for a library that we must not import."""
    return any(base.__name__ in names and package_of(base) == package for base in cls.__mro__)


def is_from_library(cls: type) -> bool:
    path = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return package_of(cls) in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path


def find_class(name: str, known: Sequence[type] = ()) -> type:
    for cls in known:
        if name_of(cls) == name:
            return cls
    module, _, qualname = name.partition(":")
    if module in _IMPORTABLE:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    if issubclass(type(found), type):
        return found  # type: ignore[no-any-return]
    if (local := _find_local_class(module, qualname)) is not None:
        return local
    if found is not None:
        raise Unstorable(f"{name} is not a class, and nothing that a cassette names is ever called")
    if module not in sys.modules:
        raise Unstorable(
            f"the module of {name} is not imported, and a cassette may not import anything "
            f"(if it still exists, import {module} in the test)"
        )
    raise Unstorable(f"the class {name} does not exist (it was renamed, or only the tool's body defines it)")


def _find_local_class(module: str, qualname: str) -> type | None:
    """A class that was defined inside a function. Earlier calls may have left namesakes behind."""
    found: type | None = None
    seen: set[int] = set()
    pending: list[type] = [object]
    cls: type
    while pending:
        for cls in type.__subclasses__(pending.pop()):
            if id(cls) in seen:
                continue
            seen.add(id(cls))
            pending.append(cls)
            if cls.__qualname__ == qualname and cls.__module__ == module and STAND_IN_MARKER not in vars(cls):
                found = cls
    return found
