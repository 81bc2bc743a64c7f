"""Puts off work that would otherwise be done at import, since every command and test run pays for that."""

import copy
import dataclasses
import re
from collections.abc import Callable
from functools import partial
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
    if has_dataclass_base or not options.keys() <= {"frozen", "slots", "kw_only", "eq"}:
        return dataclasses.dataclass(**options)(cls)
    cls.__doc__ = cls.__doc__ or cls.__name__  # `dataclasses` would build one from the signature, slowly.
    cls = dataclasses.dataclass(**options | dict.fromkeys(("init", "repr", "eq", "frozen"), False))(cls)
    is_frozen, has_eq = options.get("frozen", False), options.get("eq", True)
    parameters = getattr(cls, _PARAMETERS)  # Subclasses, pytest and pydantic read these.
    parameters.init, parameters.repr, parameters.eq, parameters.frozen = True, True, has_eq, is_frozen
    members: dict[str, object] = {}
    names = ["__init__", "__repr__"]
    if is_frozen:
        members |= {"__setattr__": _refuse, "__delattr__": _refuse}
        names += ["__getstate__", "__setstate__"] if options.get("slots") else []
    if has_eq and is_frozen:
        names += ["__eq__", "__hash__"]
    elif has_eq:
        names.append("__eq__")
        members["__hash__"] = vars(cls).get("__hash__")
    members |= {name: _LazyMethod(cls, name, options) for name in names if vars(cls).get(name) is None}
    for name, value in members.items():
        setattr(cls, name, value)
    return cls


class _LazyMethod:
    """Replaces itself with the method that an ordinary dataclass with the same fields would have."""

    def __init__(self, cls: Any, name: str, options: dict[str, bool]) -> None:
        self._cls = cls
        self._options = options
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self._build_init() if self._name == "__init__" else self._borrow()
        setattr(self._cls, self._name, method)
        return method.__get__(instance, owner)

    def _borrow(self) -> Any:
        cls, name = self._cls, self._name
        twin = dataclasses.make_dataclass(
            cls.__name__,
            [(field.name, field.type, copy.copy(field)) for field in dataclasses.fields(cls)],
            namespace={"__doc__": cls.__name__},
            init=False,
            repr=name == "__repr__",
            eq=name in ("__eq__", "__hash__"),
            frozen=self._options.get("frozen", False),
            slots=self._options.get("slots", False),
        )
        return vars(twin)[name]

    def _build_init(self) -> Any:
        """Every class that is used needs this method, and borrowing it would take four times as long."""
        fields = dataclasses.fields(self._cls)
        assignment = "_set(self, {!r}, {})" if self._options.get("frozen") else "self.{} = {}"
        namespace: dict[str, Any] = {"_set": object.__setattr__, "_MISSING": dataclasses.MISSING}
        namespace["__name__"] = self._cls.__module__
        positional, body = ["self"], []
        keyword_only: list[str] = []
        for field in fields:
            name = parameter = value = field.name
            if field.default_factory is not dataclasses.MISSING:
                namespace[f"_new_{name}"], parameter = field.default_factory, f"{name}=_MISSING"
                value = f"_new_{name}() if {name} is _MISSING else {name}" if field.init else f"_new_{name}()"
            elif field.default is not dataclasses.MISSING:
                namespace[f"_default_{name}"], parameter = field.default, f"{name}=_default_{name}"
                value = name if field.init else f"_default_{name}"
            elif not field.init:
                continue
            if field.init:
                (keyword_only if field.kw_only else positional).append(parameter)
            body.append(assignment.format(name, value))
        if hasattr(self._cls, "__post_init__"):
            body.append("self.__post_init__()")
        parameters = [*positional, "*", *keyword_only] if keyword_only else positional
        exec(f"def __init__({', '.join(parameters)}): {'; '.join(body) or 'pass'}", namespace)
        init = namespace["__init__"]
        init.__qualname__ = f"{self._cls.__qualname__}.__init__"
        init.__annotations__ = {field.name: field.type for field in fields if field.init} | {"return": None}
        return init


def _refuse(instance: object, name: str, value: object = None) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
