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
def dataclass(*, frozen: bool = False, **options: bool) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(field_specifiers=(dataclasses.field,))
def dataclass(cls: Any = None, /, *, frozen: bool = False, **options: bool) -> Any:
    """Like `dataclasses.dataclass`, but each method of a frozen class is generated when it is first used.

    Generating a method compiles source code, and a run calls few of the methods that it imports.
    """
    decorate = partial(_make_dataclass, frozen=frozen, options=options)
    return decorate if cls is None else decorate(cls)


def _make_dataclass(cls: type[T], frozen: bool, options: dict[str, bool]) -> type[T]:
    has_dataclass_base = dataclasses.is_dataclass(cls)
    if not frozen or has_dataclass_base or not options.keys() <= {"slots", "kw_only"}:
        return dataclasses.dataclass(frozen=frozen, **options)(cls)
    cls = dataclasses.dataclass(init=False, repr=False, eq=False, **options)(cls)
    names = ["__init__", "__repr__", "__eq__", "__hash__"]
    if options.get("slots"):
        names += ["__getstate__", "__setstate__"]
    methods = {name: _LazyMethod(cls, name) for name in names if vars(cls).get(name) is None}
    freezing = {"__setattr__": _refuse, "__delattr__": _refuse, _PARAMETERS: _parameters(**options)}
    for name, value in (methods | freezing).items():
        setattr(cls, name, value)
    return cls


class _LazyMethod:
    """Replaces itself with the method of an ordinary dataclass that has the same fields."""

    def __init__(self, cls: Any, name: str) -> None:
        self._cls = cls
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
            frozen=True,
            slots="__slots__" in vars(cls),
        )
        method = vars(twin)[name]
        setattr(cls, name, method)
        return method.__get__(instance, owner)


def _refuse(instance: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")


@cache
def _parameters(**options: bool) -> object:
    """Return the description of a frozen dataclass that subclasses, pytest and pydantic read."""
    return getattr(dataclasses.dataclass(frozen=True, **options)(type("Frozen", (), {})), _PARAMETERS)
