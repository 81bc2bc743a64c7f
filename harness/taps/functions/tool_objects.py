"""Recognises the tool objects of any framework by their shape, and finds the functions behind them.

A tool object has a name, on itself or on its metadata. Its code is in an attribute such as `func`, or in a
method such as `run`. Attribute names are compared without their leading underscores.
"""

import functools
import gc
import re
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from harness.core.tool_search import WantedTool
from harness.taps.inside.swap import Parameters, shape_of

from . import heap
from .redirect import original_code
from .signatures import Signature


def _with_private_forms(*names: str) -> tuple[str, ...]:
    return (*names, *(f"_{name}" for name in names))


NAME_ATTRIBUTES = _with_private_forms("name", "tool_name")
METADATA_ATTRIBUTES = _with_private_forms(
    "metadata", "definition", "tool_def", "spec", "tool_spec", "schema", "info", "declaration", "tool"
)
# Many child processes hold no tool object, so `re` compiles this on first use.
_FUNCTION_ATTRIBUTE = (
    r"_*((a?sync|real|tool|raw|original|wrapped|invoke_tool)_)?"
    r"(func|fn|function|coroutine|coro|callable|handler|impl|implementation|entrypoint|wrapped)_*"
    r"|_*(on_invoke_tool|execute|run|call|invoke|method|action)"
)
# A subclass implements one group, and the groups after it are the wrappers that call it.
_METHOD_GROUPS = (
    ("forward", "aforward", "_run", "_arun", "_execute", "_call", "_invoke"),
    ("execute", "aexecute", "run", "arun", "run_async", "call", "acall", "invoke", "ainvoke", "handle"),
    ("__call__",),
)
_MAX_DEPTH = 8
_MAX_OBJECTS = 300


class Body:
    """A function that implements a tool."""

    def __init__(self, function: FunctionType, bound: Mapping[str, Any]) -> None:
        self.function = function
        self.bound = bound
        """The arguments that a bound method or a partial supplies."""

    @property
    def signature(self) -> Signature:
        """The parameters that are left for the tool's caller."""
        return Signature(self.function, self.bound)

    @property
    def is_users(self) -> bool:
        """Whether the function is part of the user's own code."""
        return heap.origin_of(self.function) == "user"


def tool_name(value: object) -> str | None:
    """Return the name that an object or its metadata has, or None."""
    if type(value) is str:
        return None
    attributes = heap.attributes_of(value)
    if (name := _own_name(value, attributes)) is not None:
        return name
    for key in METADATA_ATTRIBUTES:
        metadata = attributes.get(key)
        if metadata is not None and (name := _own_name(metadata, heap.attributes_of(metadata))) is not None:
            return name
    return None


def name_in_class(cls: type) -> str | None:
    """Return the name that a class gives all its instances, as a constant or as a property's constant."""
    for key in NAME_ATTRIBUTES:
        value = heap.class_attribute(cls, key)
        if type(value) is property and type(getter := value.fget) is FunctionType:
            code = getter.__code__
            constants = [item for item in code.co_consts if type(item) is str and item != getter.__doc__]
            value = constants[0] if len(constants) == 1 and not code.co_names else None
        if type(value) is str:
            return value
    return None


def innermost(value: object) -> FunctionType | None:
    """Return the function behind a method, a partial or a decorated function."""
    body = unwrap(value)
    return body.function if body else None


def unwrap(value: Any) -> Body | None:
    """Look through decorators, methods and partials. Return the innermost function, if there is one."""
    found: Body | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    for _ in range(4 * _MAX_DEPTH):
        cls = type(value)
        if cls is MethodType:
            value, args = value.__func__, (value.__self__, *args)
        elif cls in (staticmethod, classmethod):
            value = value.__func__
        elif issubclass(cls, functools.partial):
            value, args, kwargs = value.func, (*value.args, *args), {**value.keywords, **kwargs}
        elif cls is FunctionType:
            body = Body(
                value, {**dict(zip(Parameters.of(value.__code__).positional, args, strict=False)), **kwargs}
            )
            # The user's wrapper around a library's function is the tool. The function has other callers.
            if found is None or body.is_users or not found.is_users:
                found = body
            value = _wrapped_by_function(value)
        elif value is None or heap.is_class(value):
            break
        else:
            value = _wrapped_by_object(value)
    return found


def bodies_of(holder: object, name: str, tool: WantedTool | None) -> list[Body]:
    """Return the functions that implement a tool object, which are usually one, or a sync and an async one.

    The user's functions are preferred, so that the framework's validation and error handling still run.
    `tool` is the schema that the model was given, if it is known.
    """
    attributes = heap.attributes_of(holder)
    slots, held = _function_slots(attributes), _held_bodies(attributes)
    method_groups = list(_method_groups(type(holder), holder))
    reachable = functools.cache(lambda: list(_reachable(holder, name)))

    def is_the_tool(body: Body) -> bool:
        return body.function.__name__ == name or (
            tool is not None and body.signature.names_parameters_of(tool)
        )

    def choices() -> Iterator[list[Body]]:
        for group in (held, *method_groups):
            yield [body for body in group if body.is_users]
        for inner in (body.bound.get("self") for body in held):  # It may wrap another tool object's method.
            if inner is not holder and tool_name(inner) is not None:
                yield [body for body in _held_bodies(heap.attributes_of(inner)) if body.is_users]
        yield [body for body in reachable() if body.is_users and body.function.__name__ == name]
        if tool is not None and tool.parameters:
            yield [body for body in reachable() if body.is_users and is_the_tool(body)]
        yield [body for value in slots for body in _reachable(value, name, depth=1) if body.is_users][:1]
        if not _has_description(holder, attributes):
            return  # Many objects of libraries have a name and a `run` method.
        yield [body for body in held if is_the_tool(body)]
        if tool is not None and tool.parameters:
            for group in method_groups:
                yield [body for body in group if is_the_tool(body)]
            yield [
                body for body in reachable() if body.signature.equals(tool) or body.function.__name__ == name
            ]
        yield held
        if not slots:
            yield method_groups[0]

    usable = ([body for body in choice if heap.origin_of(body.function) != "python"] for choice in choices())
    return _distinct(next(filter(None, usable), []))


def methods_of_class(cls: type) -> list[Body]:
    """Return the user's methods with which a class implements a tool."""
    groups = ([body for body in group if body.is_users] for group in list(_method_groups(cls, None))[:-1])
    return _distinct(next(filter(None, groups), []))


def _function_slots(attributes: Mapping[str, Any]) -> list[object]:
    return [
        value
        for key, value in attributes.items()
        if type(key) is str and re.fullmatch(_FUNCTION_ATTRIBUTE, key)
    ]


def _held_bodies(attributes: Mapping[str, Any]) -> list[Body]:
    return [body for value in _function_slots(attributes) for body in _callable_bodies(value)]


def _own_name(value: object, attributes: Mapping[str, Any]) -> str | None:
    for key in NAME_ATTRIBUTES:
        if type(name := attributes.get(key)) is str:
            return name
    return name_in_class(value if heap.is_class(value) else type(value))  # type: ignore[arg-type]


def _has_description(holder: object, attributes: Mapping[str, Any]) -> bool:
    parts = [holder, *(attributes[key] for key in METADATA_ATTRIBUTES if key in attributes)]
    return any(
        key in heap.attributes_of(part) or heap.class_attribute(type(part), key) is not None
        for part in parts
        for key in ("description", "desc")
    )


def _wrapped_by_function(function: FunctionType) -> object:
    attributes = vars(function)
    if {"dispatch", "registry"} <= attributes.keys():
        return None  # A `singledispatch` function wraps only one of its implementations.
    if "__wrapped__" in attributes:
        return attributes["__wrapped__"]
    code = original_code(function)
    inner = list(heap.closure_of(function).values())
    if code.co_name == "<lambda>":
        # The body of a coroutine runs after the lambda that made it has returned.
        inner += [function.__globals__.get(name) for name in code.co_names]
        functions = [value for value in inner if type(value) is FunctionType]
        return functions[0] if len(functions) == 1 and shape_of(functions[0]) != "function" else None
    parameters = Parameters.of(code)
    if parameters.star and parameters.double_star:  # It is a decorator that does not use functools.wraps.
        functions = [value for value in inner if type(value) in (FunctionType, MethodType, functools.partial)]
        return functions[0] if len(functions) == 1 else None
    return None


def _wrapped_by_object(value: object) -> object:
    if type(value) is dict or not callable(value):
        return None
    if heap.class_attribute(type(value), "__wrapped__") is not None and not heap.dict_descriptor(type(value)):
        # A proxy that is written in C, such as wrapt's, holds the wrapped function before its wrapper.
        return next((item for item in gc.get_referents(value) if type(item) is FunctionType), None)
    return heap.attributes_of(value).get("__wrapped__")


def _callable_bodies(value: object, depth: int = 0) -> list[Body]:
    """Return the function behind a callable, which may be an object that holds another callable."""
    if (body := unwrap(value)) is not None:
        return [body]
    if depth > 2 or heap.is_class(value) or not callable(value):
        return []
    slots = _function_slots(heap.attributes_of(value))
    own = list(_method_groups(type(value), value))[-1]
    if any(body.is_users for body in own):
        return own
    return [body for item in slots for body in _callable_bodies(item, depth + 1)] or own


def bodies_of_callable(value: object) -> list[Body]:
    """Return the functions behind any callable."""
    return [body for body in _callable_bodies(value) if heap.origin_of(body.function) != "python"]


def _method_groups(cls: type, instance: object) -> Iterator[list[Body]]:
    for names in _METHOD_GROUPS:
        methods = [heap.class_attribute(cls, name) for name in names]
        if instance is not None:
            methods = [MethodType(item, instance) if type(item) is FunctionType else item for item in methods]
        yield [body for body in map(unwrap, methods) if body is not None]


def _reachable(start: object, name: str, depth: int = _MAX_DEPTH // 2) -> Iterator[Body]:
    """Yield the functions near an object, through attributes and libraries' closures, nearest first."""
    seen = {id(start)}
    level = [start]
    for _ in range(depth + 1):
        following: list[object] = []
        for value in level:
            if (body := unwrap(value)) is not None:
                yield body
                following += () if body.is_users else heap.closure_of(body.function).values()
            elif value is start or (type(value) is not dict and tool_name(value) in (None, name)):
                following += heap.attributes_of(value).values()
        level = []
        for value in following:
            is_data = heap.module_of(type(value)) == "builtins" and not callable(value)
            if not is_data and id(value) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(value))
                level.append(value)


def _distinct(bodies: list[Body]) -> list[Body]:
    return list({id(body.function): body for body in reversed(bodies)}.values())[::-1]
