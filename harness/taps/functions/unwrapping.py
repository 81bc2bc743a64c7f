"""Finds the plain function behind whatever the user lists as a tool."""

import functools
import importlib
import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

from harness.core.errors import UsageError
from harness.taps import compat
from harness.taps.compat import derives_from

from . import tool_objects

_WRAPPER_ATTRIBUTES = ("__wrapped__", "func", "coroutine", "function", "fn")
_WHAT_TO_PASS = (
    'Pass a function written in Python, a method, a framework\'s tool object or "module:function". '
    "For a built-in or a class, pass the function of yours that calls it."
)
_MAX_LAYERS = 100


def resolve(tool: object) -> FunctionType:
    """Return the innermost Python function behind a tool. Raises `UsageError` if there is none.

    Tapping the innermost function means that the agent's own decorators, such as retries, still run in a
    replay.
    """
    layer = _import_reference(tool) if isinstance(tool, str) else tool
    innermost = None
    for _ in range(_MAX_LAYERS):
        if type(layer) is FunctionType:  # isinstance would accept a proxy that imitates a function.
            innermost = layer
        layer = _unwrap(layer)
        if layer is None:
            break
    if innermost is None:
        raise UsageError(f"{tool!r} cannot be a tool: no Python function is behind it. {_WHAT_TO_PASS}")
    return innermost


def clear_caches(function: FunctionType) -> None:
    """Empty each `functools.cache` that decorates this function where it is defined."""
    first, *rest = function.__qualname__.split(".")
    layer: Any = function.__globals__.get(first)
    for name in rest:
        layer = getattr(layer, "__dict__", {}).get(name)
    caches = []
    for _ in range(_MAX_LAYERS):
        if layer is None:
            return
        if compat.is_functools_cache(layer):
            caches.append(layer)
        if (layer := getattr(layer, "__wrapped__", None)) is function:
            for cache in caches:
                cache.cache_clear()
            return


def _unwrap(layer: Any) -> Any:
    """Return what a decorator, a method or a tool object wraps, or None if it wraps nothing."""
    if type(layer) is FunctionType:
        if {"dispatch", "registry"} <= vars(layer).keys():
            return None  # A `singledispatch` function wraps only one of its implementations.
        return vars(layer).get("__wrapped__")
    if type(layer) in (MethodType, classmethod, staticmethod):
        return layer.__func__
    if isinstance(layer, functools.partial | functools.partialmethod):
        return layer.func
    if isinstance(layer, type):
        return _only_function(layer, tool_objects.methods_of_class(layer))
    if derives_from(type(layer), "langchain_core", "BaseTool"):
        return _langchain_function(layer)
    if derives_from(type(layer), "agents", "FunctionTool") and not hasattr(layer, "__wrapped__"):
        return _agents_function(layer)
    tool_name = tool_objects.tool_name(layer)
    bodies = [] if tool_name is None else tool_objects.bodies_of(layer, tool_name, None)
    if any(body.is_users for body in bodies) and not hasattr(layer, "__wrapped__"):
        return _only_function(layer, bodies)
    for name in _WRAPPER_ATTRIBUTES:
        if callable(wrapped := getattr(layer, name, None)):
            return wrapped
    if bodies:
        return _only_function(layer, bodies)
    call = inspect.getattr_static(type(layer), "__call__", None)
    return call if isinstance(call, FunctionType) else None


def _only_function(tool: object, bodies: Sequence[tool_objects.Body]) -> FunctionType | None:
    """Return the one function that implements a tool object or a tool class, or None if it has none."""
    functions = list(dict.fromkeys(body.function for body in bodies))
    if len(functions) > 1:
        # If only one of them were tapped, the other would really run in a replay.
        names = " and ".join(function.__qualname__ for function in functions)
        raise UsageError(
            f"The tool {tool_objects.tool_name(tool) or tool!r} has several bodies: {names}. "
            "Give the name that the model sees instead, or pass each of these functions."
        )
    return functions[0] if functions else None


def _agents_function(tool: Any) -> Any:
    """Return the function of an OpenAI Agents tool that was constructed without the decorator.

    The SDK's own invokers are shared among tools, so they cannot be tapped.
    """
    body = tool.on_invoke_tool
    if (getattr(body, "__module__", None) or "").partition(".")[0] == "agents":
        raise UsageError(
            f"The tool {tool.name!r} has no function of yours behind it. Leave it undeclared: a sub-agent's "
            "model calls and an MCP server's tools are recorded anyway."
        )
    return body


def _langchain_function(tool: Any) -> Any:
    """Return the one function that implements a LangChain tool, or None if it has none."""
    bodies = {name: getattr(tool, name, None) for name in ("func", "coroutine")}
    if not any(bodies.values()):
        bodies = compat.langchain_tool_methods(tool)
    names = [name for name, body in bodies.items() if body is not None]
    if len(names) > 1:
        # If only one of them were tapped, the other would really run in a replay.
        raise UsageError(
            f"The tool {tool.name!r} has both a synchronous and an asynchronous body. "
            f"Pass the one that the agent uses, or both: tool.{names[0]} and tool.{names[1]}."
        )
    return bodies[names[0]] if names else None


def _import_reference(reference: str) -> object:
    module, _, qualname = reference.partition(":")
    if not module or not qualname or module.startswith("."):
        raise UsageError(f'{reference!r} does not name a function. Write it as "module:function".')
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"The tool {reference!r} cannot be imported: {error}. Check its spelling and the import path."
        ) from error
    try:
        return functools.reduce(getattr, qualname.split("."), found)
    except AttributeError as error:
        raise UsageError(f"The tool {reference!r} does not exist: {error}. Check its spelling.") from error
