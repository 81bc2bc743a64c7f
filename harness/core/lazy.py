"""Puts off work that would otherwise be done at import, since every command and test run pays for that."""

import copy
import dataclasses
import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any, AnyStr, NoReturn, TypeVar, cast, dataclass_transform, overload

T = TypeVar("T")

_PARAMETERS = "__dataclass_params__"
_METHODS = ("findall", "finditer", "fullmatch", "match", "search", "split", "sub", "subn")


class _LazyRegex:
    def __init__(self, pattern: str | bytes, flags: int) -> None:
        self.pattern = pattern
        self._flags = flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _METHODS:
            return getattr(re.compile(self.pattern, self._flags), name)

        def first_call(*args: Any, **kwargs: Any) -> Any:
            compiled = getattr(re.compile(self.pattern, self._flags), name)
            setattr(self, name, compiled)
            # A module may have kept `method` as a constant. From now on it runs no Python code either.
            method.__setstate__((compiled, (), None, None))
            return compiled(*args, **kwargs)

        method: Any = partial(first_call)
        return method


def lazy_regex(pattern: AnyStr, flags: int = 0) -> re.Pattern[AnyStr]:
    """Return a stand-in for `re.compile(pattern, flags)` that compiles it when it is first used.

    Use it for a module's constants. Call its methods, since the functions of `re` do not accept it.
    """
    return cast(re.Pattern[AnyStr], _LazyRegex(pattern, flags))


@overload
def dataclass(cls: type[T], /) -> type[T]: ...
@overload
def dataclass(**options: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(field_specifiers=(dataclasses.field,))
def dataclass(cls: Any = None, /, **options: bool) -> Any:
    """Like `dataclasses.dataclass`, but each method is generated when it is first used.

    Generating a method compiles source code, and a run calls few of the methods that it imports.
    """
    decorate = partial(_make_dataclass, options=options)
    return decorate if cls is None else decorate(cls)


def _make_dataclass(cls: type[T], options: dict[str, bool]) -> type[T]:
    has_dataclass_base = dataclasses.is_dataclass(cls)
    if has_dataclass_base or not options.keys() <= {"frozen", "slots", "kw_only"}:
        return dataclasses.dataclass(**options)(cls)
    cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclasses` would build one from the signature, slowly.
    cls = dataclasses.dataclass(**options | dict.fromkeys(("init", "repr", "eq", "frozen"), False))(cls)
    members: dict[str, object] = {_PARAMETERS: _parameters(**options)}
    names = ["__init__", "__repr__", "__eq__"]
    if options.get("frozen"):
        members |= {"__setattr__": _refuse, "__delattr__": _refuse}
        names += ["__hash__", "__getstate__", "__setstate__"] if options.get("slots") else ["__hash__"]
    else:
        members["__hash__"] = vars(cls).get("__hash__")
    members |= {name: _LazyMethod(cls, name, options) for name in names if vars(cls).get(name) is None}
    for name, value in members.items():
        setattr(cls, name, value)
    return cls


class _LazyMethod:
    """Replaces itself with the method of an ordinary dataclass that has the same fields."""

    def __init__(self, cls: Any, name: str, options: dict[str, bool]) -> None:
        self._cls = cls
        self._options = options
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        cls, name = self._cls, self._name
        twin = dataclasses.make_dataclass(
            cls.__name__,
            [(field.name, field.type, copy.copy(field)) for field in dataclasses.fields(cls)],
            namespace={"__doc__": cls.__name__} | dict.fromkeys({"__post_init__"}.intersection(dir(cls))),
            init=name == "__init__",
            repr=name == "__repr__",
            eq=name in ("__eq__", "__hash__"),
            frozen=self._options.get("frozen", False),
            slots=self._options.get("slots", False),
        )
        method = vars(twin)[name]
        setattr(cls, name, method)
        return method.__get__(instance, owner)


def _refuse(instance: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


@cache
def _parameters(**options: bool) -> object:
    """Return the description of a dataclass that subclasses, pytest and pydantic read."""
    return getattr(dataclasses.dataclass(**options)(type("Empty", (), {"__doc__": "Empty"})), _PARAMETERS)
