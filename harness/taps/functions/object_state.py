"""Reads and writes an object's attributes directly, so that none of its class's code runs."""

import dis
import functools
import itertools
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import (
    AsyncGeneratorType,
    BuiltinFunctionType,
    CodeType,
    GeneratorType,
    MemberDescriptorType,
    SimpleNamespace,
)
from typing import Any

from harness.taps import compat
from harness.taps.compat import derives_from

from .classes import Unstorable, is_from_library, name_of

_CLOSING_METHODS = ("close", "aclose", "__exit__", "__aexit__")
_INTERPRETER_ATTRIBUTES = frozenset({"__dict__", "__weakref__", "__orig_class__", "__suppress_context__"})
_IMMUTABLE_TYPE = 1 << 8  # The flag of a class that is written in C.
_MACHINERY_MODULES = frozenset({"contextvars", "queue", "random", "ssl", "thread", "weakref"})
_RESOURCE_CLASSES = {
    "asyncio": ("AbstractEventLoop", "Event", "Queue"),
    "builtins": ("module",),
    "concurrent": ("Future",),
    "logging": ("Logger", "LoggerAdapter"),
    "queue": ("Queue",),
    "sqlalchemy": ("Engine", "InstanceState"),
    "threading": ("Thread", "Event", "Barrier"),
    "unittest": ("NonCallableMock",),
}


def native_base(cls: type) -> Any:
    """Return the built-in type that allocates this class's instances."""
    return next(base for base in cls.__mro__ if isinstance(vars(base).get("__new__"), BuiltinFunctionType))


def defines(cls: type, *names: str) -> bool:
    """Return whether a class or a base defines any of these names. The metaclass is not searched."""
    return any(name in vars(base) for base in cls.__mro__ for name in names)


def is_closable(cls: type) -> bool:
    """Return whether a class has a `close` method or is a context manager."""
    return defines(cls, *_CLOSING_METHODS)


def is_resource(cls: type) -> bool:
    """Return whether a class is a client, a connection, a lock, an iterator or the like, and not data.

    A `close` method counts only if a library defines it, because the user's `Ticket.close` says nothing about
    resources.
    """
    return (
        defines(cls, "__next__", "__anext__", "__await__")
        or compat.is_environ(cls)
        or any(derives_from(cls, package, *names) for package, names in _RESOURCE_CLASSES.items())
        or any(
            name in vars(base) and is_from_library(base) for base in cls.__mro__ for name in _CLOSING_METHODS
        )
    )


def is_iterator(cls: type) -> bool:
    """Return whether a class yields items once. A file or a cursor does too, but it is a connection."""
    is_generator = cls in (GeneratorType, AsyncGeneratorType)
    return is_generator or (defines(cls, "__next__", "__anext__") and not (is_closable(cls) or _is_mock(cls)))


def _is_mock(cls: type) -> bool:
    return derives_from(cls, "unittest", "NonCallableMock")


def hides_data(cls: type) -> bool:
    """Return whether a class is written in C and holds data, such as a hash or the match of a regex."""
    is_native = cls is not object and bool(cls.__flags__ & _IMMUTABLE_TYPE)
    is_machinery = compat.package_of(cls).lstrip("_") in _MACHINERY_MODULES or defines(cls, "__call__")
    return is_native and cls is not SimpleNamespace and not is_machinery and not is_resource(cls)


def reject_executable(cls: type) -> None:
    """Raise `Unstorable` for a class whose instances can be called or have a finalizer.

    Building such an object would let a cassette's data run as code.
    """
    if defines(cls, "__del__"):
        raise Unstorable(f"a {name_of(cls)} is not data: it has a __del__ method")
    if defines(cls, "__call__"):
        raise Unstorable(f"a {name_of(cls)} is not data: it can be called")


def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name not in _INTERPRETER_ATTRIBUTES
    }


def _instance_dict(value: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def get_state(value: object) -> dict[str, Any]:
    """Return an object's attributes, from both its slots and its `__dict__`."""
    state = {}
    for name, slot in _slots(type(value)).items():
        with suppress(AttributeError):
            state[name] = slot.__get__(value)
    state.update(_instance_dict(value) or {})
    return {name: item for name, item in state.items() if name not in _INTERPRETER_ATTRIBUTES}


def set_state(value: object, state: Mapping[str, Any]) -> None:
    """Set an object's attributes, bypassing `__setattr__` and properties."""
    slots, instance_dict = _slots(type(value)), _instance_dict(value)
    for name, item in state.items():
        if name in slots:
            slots[name].__set__(value, item)
        elif instance_dict is not None:
            instance_dict[name] = item
        else:
            raise _fields_changed(type(value), gone=[name])


def declared_fields(cls: Any) -> list[str] | None:
    """Return the fields of a dataclass, an attrs class or a named tuple, or None for any other class."""
    if defines(cls, "__dataclass_fields__"):
        import dataclasses

        return [field.name for field in dataclasses.fields(cls)]
    if (names := compat.attrs_fields(cls)) is not None:
        return names
    if issubclass(cls, tuple) and defines(cls, "_fields"):
        return list(cls._fields)
    return None


def assigned_fields(cls: type) -> list[str]:
    """Return the attributes that `__init__` assigns to `self`, which serve as a plain class's fields."""
    slots = _slots(cls)
    codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__)
    names = dict.fromkeys(
        name for code in codes if code is not None for name in _attributes_assigned_by(code)
    )
    return [name for name in names if name in slots or not defines(cls, name)]


@functools.lru_cache(maxsize=512)
def _attributes_assigned_by(code: CodeType) -> tuple[str, ...]:
    def loads_self(instruction: dis.Instruction) -> bool:
        # From Python 3.13 one instruction may load two variables.
        last = instruction.argval[-1:] if isinstance(instruction.argval, tuple) else (instruction.argval,)
        return (
            "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
        ) and last == code.co_varnames[:1]

    pairs = itertools.pairwise(dis.get_instructions(code))
    return tuple(
        instruction.argval
        for before, instruction in pairs
        if instruction.opname == "STORE_ATTR" and loads_self(before)
    )


def check_fields(cls: type, expected: Collection[str], recorded: Collection[str], *, exact: bool) -> None:
    """Raise `Unstorable` if a class has gained fields since the recording, or if `exact`, has lost some."""
    new = [name for name in expected if name not in recorded]
    gone = [name for name in recorded if name not in expected] if exact else []
    if new or gone:
        raise _fields_changed(cls, new, gone)


def _fields_changed(cls: type, new: Collection[str] = (), gone: Collection[str] = ()) -> Unstorable:
    changes = [f"{word}: {', '.join(names)}" for word, names in (("new", new), ("gone", gone)) if names]
    return Unstorable(f"the fields of {name_of(cls)} have changed since the recording ({'; '.join(changes)})")
