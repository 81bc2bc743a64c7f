"""Gives classes the names that cassettes store, and finds them again without running any code."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from harness.taps.compat import FUTURES_ERRORS_MODULE, package_of

from . import heap

# The only modules that a cassette can cause to be imported. A tool may import one inside its body, which a
# replay skips, and importing them has no side effects.
_IMPORTABLE = frozenset(
    {
        "asyncio.exceptions",
        FUTURES_ERRORS_MODULE,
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
GONE = "does not exist (it was renamed, or only the tool's body defines it)"
STAND_IN_MARKER = "__harness_stand_in__"
"""The class attribute that marks a subclass which the harness created under the name of its base."""


class Unstorable(ValueError):
    """A value cannot be stored as JSON, or its stored form can no longer be rebuilt."""


def name_of(function_or_class: Any) -> str:
    """Return the `module:qualified.name` of a function or a class."""
    return f"{function_or_class.__module__}:{function_or_class.__qualname__}"


def is_from_library(cls: type) -> bool:
    """Return whether a class comes from the standard library or from an installed package."""
    path = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return package_of(cls) in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path


def find_class(name: str, known: Sequence[type] = ()) -> type:
    """Return the class with this stored name, looking in `known` first.

    Raises `Unstorable` if the class does not exist or its module has not been imported.
    """
    for cls in known:
        if name_of(cls) == name:
            return cls
    module, _, qualname = name.partition(":")
    if module in _IMPORTABLE:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in qualname.split("."):
        # getattr is avoided because a module's __getattr__ may import something.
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
    raise Unstorable(f"the class {name} {GONE}")


def _find_local_class(module: str, qualname: str) -> type | None:
    """Return a class that was defined inside a function, or None.

    Each call of that function defines another class with the same name, so the newest one is chosen.
    """
    found = None
    for cls in heap.subclasses(object):
        if cls.__qualname__ == qualname and cls.__module__ == module and STAND_IN_MARKER not in vars(cls):
            found = cls
    return found
