"""Packs a callable for a process that has imported its modules anew. It is never written to a file.

What belongs to a module goes by name, so that nothing which an earlier run has left there comes along.
"""

import ast
import gc
import importlib
import io
import itertools
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

import cloudpickle

from harness.core.errors import UsageError
from harness.core.text import clip
from harness.runner.crashes import memories
from harness.runner.crashes.modules import file_of, users_modules

Patch: TypeAlias = tuple[object, str]
"""A module or a class, and the name of an attribute that the test has replaced."""
_Birthplace: TypeAlias = tuple[str, str, int]

_VALUES = (str, bytes, int, float, tuple, frozenset, type(None), type, ModuleType, PurePath)
_LOCKS = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_KEPT = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__")
_REMEDY = (
    "Build it inside the callable or at the top of a module, and let the callable hold only plain data, "
    "such as paths and URLs. Or run the agent as a command."
)
_made_at_import: dict[_Birthplace, list[FunctionType]] = {}


@dataclass(frozen=True)
class Parcel:
    data: bytes
    modules: tuple[str, ...]
    """What must be imported before it is opened."""


@dataclass(frozen=True)
class Folders:
    """What is left of a `Replay` that a callable holds."""

    scratch: Path
    cassette: Path


def pack(contents: object, tools: Iterable[FunctionType], patches: Sequence[Patch], replay: Any) -> Parcel:
    file = io.BytesIO()
    packer = _Packer(file, tools, patches, replay)
    patched = [(target, name, vars(target)[name]) for target, name in patches if name in vars(target)]
    patched = [one for one in patched if not _is_a_mock(one[2])]
    try:
        packer.dump((contents, patched, packer.mocks))
    except UsageError:
        raise
    except Exception as error:
        raise unreachable(f"it holds what cannot be copied ({clip(str(error), 200)})") from None
    return Parcel(file.getvalue(), tuple(packer.modules))


def unpack(parcel: Parcel) -> Any:
    for name in parcel.modules:
        importlib.import_module(name)
    note_functions()
    contents, patched, mocks = _Unpacker(io.BytesIO(parcel.data)).load()
    for target, name, value in patched:
        setattr(target, name, value)
    for module, name in mocks:
        if module in sys.modules and not _is_a_mock(getattr(sys.modules[module], name, None)):
            raise UsageError(
                f"{module}.{name} is a mock, which cannot follow the agent into the process in which it is "
                "killed, so the real one would run. Declare it in `reads` or `effects`, or replace it with a "
                "plain function through `monkeypatch`."
            )
    return contents


def note_functions() -> None:
    """Those made since the last call: a decorator may have hidden a tool where no name leads."""
    for one in gc.get_objects():
        if type(one) is FunctionType:
            _made_at_import.setdefault(_birthplace(one.__code__), []).append(one)
    gc.freeze()


def unreachable(cause: str) -> UsageError:
    return UsageError(
        f"The agent needs a process of its own to be killed in, but cannot be sent there: {cause}. {_REMEDY}"
    )


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, tools: Iterable[FunctionType], patches: Sequence[Patch], replay: Any
    ) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}
        self._tools = set(tools)
        self._replay = replay
        replaced = {id(vars(target).get(name)) for target, name in patches}
        self._globals = {
            id(value): (module, name)
            for module, held in users_modules().items()
            if file_of(held)
            for name, value in vars(held).copy().items()
            if not issubclass(type(value), _VALUES)
            and not name.startswith("__")
            and id(value) not in replaced
        }
        self.mocks = [
            (module, name)
            for module, held in users_modules().items()
            for name, value in vars(held).copy().items()
            if _is_a_mock(value)
        ]

    def persistent_id(self, value: object) -> tuple[str, str, str] | None:
        if (found := self._globals.get(id(value))) is None or value is self._replay or _has_a_name(value):
            if memories.is_changed(value):
                raise unreachable(
                    f"it holds a {type(value).__name__.replace('cell', 'variable')} that an earlier run has "
                    f"changed, and that memory "
                    "would survive the crash"
                )
            return None
        self.modules[found[0]] = None
        return (*found, type(value).__name__)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is self._replay:
            return Folders, (value.scratch, value.cassette)
        if kind is CodeType:  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if kind in _LOCKS:
            return _lock, (_LOCKS[kind],)
        if kind is itertools.count:  # Python 3.12 warns of pickling one, and 3.14 refuses.
            return kind, ast.literal_eval(f"{repr(value).removeprefix('count')[:-1]},)")
        if kind is CellType:  # Filled afterwards, so that closures which share a variable still do.
            return _cell, (), _contents(value), None, None, _fill
        if kind is FunctionType and not _has_a_name(value) and (module := _home(value)):
            return self._function(value, module)
        if kind is ModuleType or kind is FunctionType or isinstance(value, type):
            name = value.__name__ if kind is ModuleType else value.__module__
            if name != "__main__" and file_of(sys.modules.get(name)):
                self.modules[name] = None
        return super().reducer_override(value)

    def _function(self, function: FunctionType, module: str) -> Any:
        self.modules[module] = None
        code, is_tool = function.__code__, function in self._tools
        if is_tool and "<" not in code.co_qualname:
            return _twin, (_birthplace(code),)
        state = {name: getattr(function, name) for name in _KEPT} | {"__dict__": vars(function)}
        arguments = code, module, function.__name__, function.__closure__, is_tool
        return _function, arguments, state, None, None, _describe


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, reference: tuple[str, str, str]) -> object:
        module, name, kind = reference
        value = getattr(sys.modules[module], name, None)
        if type(value).__name__ != kind:
            raise unreachable(f"it holds {module}.{name}, which was set after that module had been imported")
        return value


def _is_a_mock(value: object) -> bool:
    inner = vars(value).get("mock") if type(value) is FunctionType else value  # As `autospec` makes it.
    return any(kind.__module__ == "unittest.mock" and "Mock" in kind.__name__ for kind in type(inner).__mro__)


def _has_a_name(value: Any) -> bool:
    if type(value) is not FunctionType or value.__module__ == "__main__":
        return False
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _home(function: FunctionType) -> str | None:
    """The module whose globals it uses, if another process can import that."""
    name = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    is_importable = name != "__main__" and file_of(module) and vars(module) is function.__globals__
    return name if is_importable else None


def _birthplace(code: CodeType) -> _Birthplace:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _twin(birthplace: _Birthplace) -> FunctionType:
    twins = _made_at_import.get(birthplace, [])
    if len(twins) != 1:
        raise unreachable(f"importing its modules makes {len(twins)} tools called {birthplace[1]}, not one")
    return twins[0]


def _function(code: CodeType, module: str, name: str, closure: Any, is_tool: bool) -> FunctionType:
    # Tapping a copy would leave the module's own to run for real.
    if is_tool and _birthplace(code) in _made_at_import:
        return _twin(_birthplace(code))
    return FunctionType(code, vars(sys.modules[module]), name, None, closure)


def _describe(function: FunctionType, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(function, name, value)


def _lock(kind: str) -> object:
    make: Callable[[], object] = getattr(threading, kind)
    return make()


def _cell() -> CellType:
    return CellType()


def _contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable has no value yet.
        return []


def _fill(cell: CellType, contents: list[object]) -> None:
    for value in contents:
        cell.cell_contents = value
