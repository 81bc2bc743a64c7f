"""Imports the function tap in a child process, from the harness that started the run.

The name `harness` may be missing in the child, or belong to another version or another project. So the
modules are loaded below this package, and each gets an `__import__` that redirects the name. They use only
the standard library of Python 3.11.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

CAN_LOAD = sys.version_info >= (3, 11)

_INSIDE = __name__.rpartition(".")[0]
_ROOT = f"{_INSIDE}.harness"
_ROOT_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def load(name: str) -> Any:
    """Return the private copy of a module, given a name such as "harness.taps.functions"."""
    if _ROOT not in sys.modules:
        sys.meta_path.insert(0, _Finder())
        errors = importlib.import_module(f"{_ROOT}.core.errors")
        # A worker's parent could not unpickle these classes.
        errors.HarnessError.__reduce__ = lambda error: (RuntimeError, error.args)
        errors.CheckFailed.__reduce__ = lambda error: (AssertionError, error.args)
    return importlib.import_module(_private_name(name))


def _private_name(name: str) -> str:
    # The hooks are loaded already, and there must be only one copy of their state.
    for public, private in (("harness.taps.inside", _INSIDE), ("harness", _ROOT)):
        if name == public or name.startswith(f"{public}."):
            return private + name[len(public) :]
    return name


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    return builtins.__import__(name if level else _private_name(name), globals, locals, fromlist, level)


class _Finder:
    def find_spec(self, fullname: str, path: Sequence[str] | None = None, target: Any = None) -> Any:
        if not f"{fullname}.".startswith(f"{_ROOT}."):
            return None
        stem = os.path.join(_ROOT_FOLDER, *fullname[len(_ROOT) :].split(".")[1:])
        is_package = os.path.isdir(stem)
        file = os.path.join(stem, "__init__.py") if is_package else f"{stem}.py"
        if not os.path.exists(file):
            return None
        spec = ModuleSpec(fullname, _Loader(fullname, file), origin=file)
        spec.has_location = True
        spec.submodule_search_locations = [stem] if is_package else None
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == _ROOT:
            return  # Its only job is to offer the public names.
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)
