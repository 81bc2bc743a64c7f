"""Turns what a trace holds of a tool's run into what the tool's function would return or raise.

A trace has the text that the model was given, and at best an error's message. The function's annotations and
source, and the `except` clauses around the call, say which value or exception lay behind that.
"""

import ast
import builtins
import inspect
import json
import linecache
import sys
import traceback
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from harness.core.exchange import Json, Raised
from harness.core.tools import TRACED_VALUE

from . import heap
from .classes import name_of
from .decoding import decode_error
from .redirect import original_code

_TEXT_MAKERS = frozenset(
    {"dumps", "str", "repr", "format", "join", "strip", "decode", "read_text", "text"}
    | {"model_dump_json", "to_json"}
)
_JSON_TYPES = (int, float, bool, list, dict, Any)


def is_traced_value(stored: Json) -> bool:
    """Return whether a stored result comes from a trace."""
    return isinstance(stored, dict) and stored.get("$type") == TRACED_VALUE


def result_of(function: FunctionType, stored: Json) -> Any:
    """Return the result as text if the function returns text, and otherwise as a value of its type."""
    hint, value = _return_hint(function), json.loads(json.dumps(stored.get("value")))
    if hint is str or (hint is None and _returns_text(original_code(function))):
        return stored.get("text", value if isinstance(value, str) else json.dumps(value))
    if hint is None or hint in _JSON_TYPES:
        return value
    from pydantic import TypeAdapter

    for candidate in (value, stored.get("text", value)):
        with suppress(Exception):  # The user's validators may raise anything.
            return TypeAdapter(hint).validate_python(candidate)
    return value


def raise_or_report(function: FunctionType, raised: Raised, declared: Sequence[type]) -> Any:
    """Raise the exception that the function most likely raised.

    If no code suggests one, return the report of the failure that the model was given.
    """
    __tracebackhide__ = True
    classes = [*declared, *_raised_by(function), *_caught_by_callers()]
    if not classes and isinstance(raised.state, dict) and is_traced_value(raised.state.get("result")):
        return result_of(function, raised.state["result"])
    named = [cls for cls in classes if raised.message.startswith(f"{cls.__name__}: ")]
    cls = [*named, *classes, RuntimeError][0]
    message = raised.message.removeprefix(f"{cls.__name__}: ")
    raise decode_error(Raised(name_of(cls), message), [cls])


def _return_hint(function: FunctionType) -> Any:
    with suppress(Exception):  # An annotation may name what is imported only for type checkers.
        return typing.get_type_hints(function).get("return")
    with suppress(Exception):
        return str if function.__annotations__.get("return") in (str, "str") else None
    return None


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST:
    with suppress(SyntaxError, ValueError):
        return ast.parse(source)
    return ast.Pass()


def _nodes_in(code: CodeType) -> list[ast.AST]:
    """Return the statements and expressions on the lines of a function."""
    lines = {line for _, _, line in code.co_lines()}
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    return [node for node in ast.walk(tree) if getattr(node, "lineno", -1) in lines]


@lru_cache(maxsize=256)
def _returns_text(code: CodeType) -> bool:
    """Return whether one of the function's `return` statements turns a value into text."""
    nodes = _nodes_in(code)
    values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    names = {value.id for value in values if isinstance(value, ast.Name)}
    values += [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in names
    ]
    if code.co_name == "<lambda>":
        values += [node.body for node in nodes if isinstance(node, ast.Lambda)]
    return any(map(_makes_text, values))


def _makes_text(value: ast.expr) -> bool:
    # An f-string does not count. It is seldom JSON, and often a message beside a result of another type.
    maker = value.func if isinstance(value, ast.Call) else value
    return getattr(maker, "attr", None) in _TEXT_MAKERS or (
        maker is not value and getattr(maker, "id", None) in _TEXT_MAKERS
    )


def _raised_by(function: FunctionType) -> Iterator[type]:
    names = function.__globals__ | heap.closure_of(function)
    for node in _nodes_in(original_code(function)):
        if isinstance(node, ast.Raise) and node.exc is not None:
            yield from _classes(getattr(node.exc, "func", node.exc), names)


def _caught_by_callers() -> Iterator[type]:
    """Yield the classes of the `except` clauses around the call in the agent's own code, nearest first."""
    is_in_agent = False
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("harness.runner") and is_in_agent:
            return
        if heap.origin_of_path(frame.f_code.co_filename) != "user":
            continue
        is_in_agent = True
        blocks = [node for node in _nodes_in(frame.f_code) if isinstance(node, ast.Try)]
        for block in sorted(blocks, key=lambda block: -block.lineno):
            if block.lineno <= line <= (block.body[-1].end_lineno or 0):
                for handler in block.handlers:
                    yield from _classes(handler.type or ast.Name("Exception"), frame.f_globals)


def _classes(node: ast.expr, names: Mapping[str, Any]) -> Iterator[type]:
    for part in node.elts if isinstance(node, ast.Tuple) else [node]:
        first, *attributes = ast.unparse(part).split(".")
        found = names.get(first, getattr(builtins, first, None))
        for attribute in attributes:
            found = inspect.getattr_static(found, attribute, None)
        if isinstance(found, type) and issubclass(found, Exception):
            yield found
