"""Pickles an agent for a child process, and the agent's result for the way back.

The child imports the agent's modules again. Whatever belongs to a module is therefore sent by name, so that
nothing which an earlier run left in the module comes along. Everything else, such as a closure's variables,
is copied. The pickles are never written to a file.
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
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal, TypeAlias

import cloudpickle

from harness.core.errors import UsageError
from harness.core.exchange import Json, Raised
from harness.core.plain import plain
from harness.core.text import clip
from harness.runner.crash import compat, mutation_tracking
from harness.runner.crash.user_modules import find_user_modules, module_file
from harness.runner.drivers.base_session import AgentResult
from harness.runner.tools import Tapped
from harness.taps.functions import Unstorable, decode_error, describe, encode_error

EntryPoint: TypeAlias = Literal["agent", "resume"]
Patch: TypeAlias = tuple[object, str]
"""A module or a class, and the name of its attribute that the test has replaced."""
_SourceLocation: TypeAlias = tuple[str, str, int]
"""A function's file, qualified name and first line, which are the same in every process."""
_GlobalReference: TypeAlias = tuple[str, str, str]
"""A module variable's module and name, and the name of its value's type."""

_IMMUTABLE_TYPES = (str, bytes, int, float, tuple, frozenset, type(None), type, ModuleType, PurePath)
"""Values of these types are pickled in the usual way, even if a module variable holds them."""
_LOCK_FACTORIES = {type(threading.Lock()): "Lock", type(threading.RLock()): "RLock"}
_FUNCTION_ATTRIBUTES = ("__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__")

_imported_functions: dict[_SourceLocation, list[FunctionType]] = {}
"""In a fork server or a child, every function that the imports have created."""


@dataclass(frozen=True)
class AgentBundle:
    """The user's code that a child needs. It is pickled as a whole, so that shared objects stay shared."""

    entry_points: dict[EntryPoint, Callable[[], Any]]
    functions: dict[FunctionType, Tapped]
    """The declared function tools."""
    stop: Callable[[], Any] | None


@dataclass(frozen=True)
class PickledAgent:
    """A pickled `AgentBundle`."""

    data: bytes
    modules: tuple[str, ...]
    """The modules to import before unpickling it."""


@dataclass(frozen=True)
class PickledResult:
    """A pickled `AgentResult`, with a description to fall back on if it cannot be unpickled."""

    data: bytes | None
    """None if the output or the error cannot be pickled."""
    output: Json
    error: Raised | None
    traceback: str


@dataclass(frozen=True)
class ReplayPaths:
    """What a child gets in place of a `Replay` that the callable holds."""

    scratch: Path
    cassette: Path


def dump_agent(bundle: AgentBundle, patches: Sequence[Patch], replay: Any) -> PickledAgent:
    """Pickle the agent together with the test's patches. Raise `UsageError` if that cannot be done safely."""
    file = io.BytesIO()
    pickler = _AgentPickler(file, bundle.functions, patches, replay)
    patched_values = [
        (target, name, vars(target)[name])
        for target, name in patches
        if name in vars(target) and not _is_mock(vars(target)[name])
    ]
    try:
        pickler.dump((bundle, patched_values, pickler.mocks))
    except UsageError:
        raise
    except Exception as error:
        raise cannot_send(f"it holds an object that cannot be pickled ({clip(str(error), 200)})") from None
    return PickledAgent(file.getvalue(), tuple(pickler.modules))


def load_agent(pickled: PickledAgent) -> AgentBundle:
    """Import the agent's modules, unpickle it, and apply the test's patches."""
    for name in pickled.modules:
        importlib.import_module(name)
    index_new_functions()
    bundle, patched_values, mocks = _AgentUnpickler(io.BytesIO(pickled.data)).load()
    assert isinstance(bundle, AgentBundle)
    for target, name, value in patched_values:
        setattr(target, name, value)
    for module, name in mocks:
        if module in sys.modules and not _is_mock(getattr(sys.modules[module], name, None)):
            raise UsageError(
                f"{module}.{name} is a mock. A crash scenario runs the agent in a separate process, where "
                "the real one would run instead. Declare it in `reads` or `effects`, or use `monkeypatch` to "
                "replace it with a plain function."
            )
    return bundle


def index_new_functions() -> None:
    """Index the functions created since the last call, by their source location.

    A decorator may have stored a tool where no name leads to it. Only the index can find such a tool.
    """
    for value in gc.get_objects():
        if type(value) is FunctionType:
            _imported_functions.setdefault(_source_location(value.__code__), []).append(value)
    gc.freeze()  # Frozen objects are left out of the next `gc.get_objects()`.


def cannot_send(cause: str) -> UsageError:
    """Return the error for an agent that cannot be sent to a child process."""
    return UsageError(
        f"A crash scenario runs the agent in a separate process, but it cannot be sent there: {cause}. "
        "Build it inside the callable or at the top of a module, and let the callable hold only plain data, "
        "such as paths and URLs. Or run the agent as a command."
    )


def dump_result(result: AgentResult) -> PickledResult:
    """Pickle what an agent returned or raised."""
    data = None
    with suppress(Exception):
        data = cloudpickle.dumps(result)
    error = result.error
    if error is None:
        return PickledResult(data, describe(result.output), None, "")
    return PickledResult(data, None, encode_error(error), "".join(traceback.format_tb(error.__traceback__)))


def load_result(pickled: PickledResult) -> AgentResult:
    """Unpickle a result, or rebuild an approximation of it from its description."""
    copy = None
    with suppress(Exception):  # Many exceptions cannot be rebuilt from their arguments.
        copy = pickle.loads(pickled.data or b"")
    if pickled.error is None:
        output = copy.output if copy else plain(pickled.output)
        return AgentResult(output, described=pickled.output)
    error = copy.error if copy else None
    if error is None or str(error) != pickled.error.message:
        error = _rebuild_error(pickled.error)
    error.add_note(f"In the agent's own process:\n{pickled.traceback.rstrip()}")
    return AgentResult(error=error)


def _rebuild_error(raised: Raised) -> BaseException:
    try:
        return decode_error(raised)
    except Unstorable:
        return RuntimeError(f"{raised.type}: {raised.message}")


class _AgentPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the user's module variables by name, and collects the modules that the child must import."""

    def __init__(
        self, file: io.BytesIO, tools: Iterable[FunctionType], patches: Sequence[Patch], replay: Any
    ) -> None:
        super().__init__(file)
        self.modules: dict[str, None] = {}
        """Used as an ordered set."""
        self.mocks: list[tuple[str, str]] = []
        """The module and name of each of the user's module variables that is a mock."""
        self._tools = set(tools)
        self._replay = replay
        self._globals: dict[int, tuple[str, str]] = {}
        """The module and name under which to send an object, by its id."""
        patched_ids = {id(vars(target).get(name)) for target, name in patches}
        for module_name, module in find_user_modules().items():
            is_importable = bool(module_file(module))
            for name, value in vars(module).copy().items():
                if _is_mock(value):
                    self.mocks.append((module_name, name))
                if (
                    is_importable
                    and not issubclass(type(value), _IMMUTABLE_TYPES)
                    and not name.startswith("__")
                    and id(value) not in patched_ids
                ):
                    self._globals[id(value)] = module_name, name

    def persistent_id(self, value: object) -> _GlobalReference | None:
        """Return a reference if the value is a module variable, or None to pickle the value itself."""
        variable = self._globals.get(id(value))
        if variable is not None and value is not self._replay and not _is_importable_function(value):
            module, name = variable
            self.modules[module] = None
            return module, name, type(value).__name__
        if mutation_tracking.was_mutated(value):
            noun = "variable" if type(value) is CellType else type(value).__name__
            raise cannot_send(
                f"it holds a {noun} that an earlier run has changed, and that change would survive the crash"
            )
        return None

    def reducer_override(self, value: Any) -> Any:
        """Reduce the objects that cloudpickle refuses, or copies in a way that does not suit a child."""
        value_type = type(value)
        if value is self._replay:
            return ReplayPaths, (value.scratch, value.cassette)
        if value_type is CodeType:  # cloudpickle would drop its file name.
            return marshal.loads, (marshal.dumps(value),)
        if value_type in _LOCK_FACTORIES:
            return _make_lock, (_LOCK_FACTORIES[value_type],)
        if value_type is itertools.count:  # Python 3.12 warns about pickling a counter, and 3.14 refuses.
            arguments = repr(value).removeprefix("count(").removesuffix(")")
            return value_type, ast.literal_eval(f"({arguments},)")
        if value_type is CellType:  # It is filled afterwards, so that closures still share their variables.
            return _make_cell, (), _cell_contents(value), None, None, _fill_cell
        if value_type is FunctionType and not _is_importable_function(value):
            if module := _globals_module(value):
                return self._reduce_function(value, module)
            value = _with_readable_annotations(value)
        if value_type is ModuleType:
            self._require_module(value.__name__)
        elif value_type is FunctionType or isinstance(value, type):
            self._require_module(value.__module__)
        return super().reducer_override(value)

    def _require_module(self, name: str) -> None:
        if name != "__main__" and module_file(sys.modules.get(name)):
            self.modules[name] = None

    def _reduce_function(self, function: FunctionType, module: str) -> Any:
        """Reduce a function so that it uses the globals of the child's module, rather than a copy of ours."""
        self.modules[module] = None
        code = function.__code__
        is_tool = function in self._tools
        if is_tool and "<" not in code.co_qualname:  # It is neither nested nor a lambda.
            return _find_imported_tool, (_source_location(code),)
        arguments = code, module, function.__name__, function.__closure__, is_tool
        return _make_function, arguments, _function_attributes(function), None, None, _set_attributes


class _AgentUnpickler(pickle.Unpickler):
    """Resolves the references to module variables that `_AgentPickler` writes."""

    def persistent_load(self, reference: _GlobalReference) -> object:
        module, name, type_name = reference
        value = getattr(sys.modules[module], name, None)
        if type(value).__name__ != type_name:
            raise cannot_send(f"it holds {module}.{name}, which was set after that module had been imported")
        return value


def _is_mock(value: object) -> bool:
    if type(value) is FunctionType:
        value = vars(value).get("mock")  # `autospec` makes a real function that wraps the mock.
    return any(base.__module__ == "unittest.mock" and "Mock" in base.__name__ for base in type(value).__mro__)


def _is_importable_function(value: Any) -> bool:
    """Return whether this is a function that its module and qualified name lead to."""
    if type(value) is not FunctionType or value.__module__ == "__main__":
        return False
    found: Any = sys.modules.get(value.__module__)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is value


def _globals_module(function: FunctionType) -> str | None:
    """Return the name of the module whose globals the function uses, if another process can import it."""
    name: str = function.__globals__.get("__name__", "")
    module = sys.modules.get(name)
    if name != "__main__" and module_file(module) and vars(module) is function.__globals__:
        return name
    return None


def _source_location(code: CodeType) -> _SourceLocation:
    return code.co_filename, code.co_qualname, code.co_firstlineno


def _function_attributes(function: FunctionType) -> dict[str, Any]:
    attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
    attributes["__annotations__"] = compat.annotations_as_text(function) or function.__annotations__
    return attributes


def _with_readable_annotations(function: FunctionType) -> FunctionType:
    """Return the function, or an equivalent copy if cloudpickle would fail to read its annotations."""
    if compat.annotations_as_text(function) is None:
        return function
    copy = FunctionType(
        function.__code__, function.__globals__, function.__name__, None, function.__closure__
    )
    _set_attributes(copy, _function_attributes(function))
    return copy


def _cell_contents(cell: CellType) -> list[object]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable has no value yet.
        return []


# The pickle refers to the functions below, and the child calls them as it unpickles.


def _find_imported_tool(location: _SourceLocation) -> FunctionType:
    matches = _imported_functions.get(location, [])
    if len(matches) != 1:
        raise cannot_send(
            f"importing its modules creates {len(matches)} tools called {location[1]} instead of exactly one"
        )
    return matches[0]


def _make_function(code: CodeType, module: str, name: str, closure: Any, is_tool: bool) -> FunctionType:
    # If the child tapped a copy of a tool, the module's own function would still run for real.
    if is_tool and _source_location(code) in _imported_functions:
        return _find_imported_tool(_source_location(code))
    return FunctionType(code, vars(sys.modules[module]), name, None, closure)


def _set_attributes(function: FunctionType, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(function, name, value)


def _make_lock(factory_name: str) -> object:
    factory: Callable[[], object] = getattr(threading, factory_name)
    return factory()


def _make_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: list[object]) -> None:
    if contents:
        cell.cell_contents = contents[0]
