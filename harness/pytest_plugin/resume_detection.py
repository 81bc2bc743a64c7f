"""Finds out at collection whether a test gives `resume` to its `replay` fixture's `run` or `arun`.

pytest needs a sweep's items before any test runs, so this reads the test's source. It follows the fixture,
so a `resume` that goes to the agent or to any other function does not count. If a real one is passed in a
way that cannot be followed, the sweep's `clean` scenario notices at run time, and fails with the remedy.
"""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from types import FunctionType
from typing import Any

_RUN_METHODS = ("run", "arun")


def passes_resume(test: object, cls: type | None = None) -> bool:
    """Return whether the test, or a helper to which it hands the fixture, calls `run(..., resume=...)`."""
    return _Function(test, cls, fixture="replay", extra_keywords=set(), callers=()).passes_resume()


class _Function:
    """A function that has the fixture. `extra_keywords` are the names that its `**kwargs` receive."""

    def __init__(
        self,
        function: Any,
        cls: type | None,
        fixture: str,
        extra_keywords: set[str],
        callers: tuple[Any, ...],
    ) -> None:
        self._function = inspect.unwrap(function)
        self._cls, self._extra_keywords, self._callers = cls, extra_keywords, callers
        self._nodes = list(_nodes(self._function))
        self._assigned: dict[str, list[ast.expr]] = {}
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._assigned.setdefault(ast.unparse(target), []).append(node.value)
        self._fixtures = {fixture} | {
            name for name, values in self._assigned.items() if fixture in map(ast.unparse, values)
        }

    def passes_resume(self) -> bool:
        calls = (node for node in self._nodes if isinstance(node, ast.Call))
        return any(self._is_run_with_resume(call) or self._helper_passes_resume(call) for call in calls)

    def _is_run_with_resume(self, call: ast.Call) -> bool:
        function = call.args[0] if call.args and self._resolve(call.func) is partial else call.func
        return (
            isinstance(function, ast.Attribute)
            and function.attr in _RUN_METHODS
            and self._is_fixture(function.value)
            and "resume" in self._keywords(call)
        )

    def _helper_passes_resume(self, call: ast.Call) -> bool:
        positions = [position for position, argument in enumerate(call.args) if self._is_fixture(argument)]
        names = [keyword.arg for keyword in call.keywords if keyword.arg and self._is_fixture(keyword.value)]
        helper = self._resolve(call.func) if positions or names else None
        if not isinstance(helper, FunctionType) or helper in self._callers:
            return False
        parameters = list(inspect.signature(helper).parameters)
        if parameters[:1] == ["self"]:
            del parameters[0]
        names += [parameters[position] for position in positions if position < len(parameters)]
        extra, callers = self._keywords(call) - set(parameters), (*self._callers, helper)
        return any(_Function(helper, self._cls, name, extra, callers).passes_resume() for name in names)

    def _is_fixture(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id in self._fixtures

    def _keywords(self, call: ast.Call) -> set[str]:
        """Return the names of a call's keyword arguments, with those that a `**` is known to supply."""
        names: set[str] = set()
        for keyword in call.keywords:
            names |= {keyword.arg} if keyword.arg else self._keys(keyword.value)
        return names

    def _keys(self, node: ast.expr) -> set[str]:
        """Return the keys that a mapping is known to have."""
        if isinstance(node, ast.Dict):
            return {str(key.value) for key in node.keys if isinstance(key, ast.Constant)}
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
            return {keyword.arg for keyword in node.keywords if keyword.arg}
        name = ast.unparse(node)
        if name == inspect.getfullargspec(self._function).varkw:
            return self._extra_keywords
        if name in self._assigned:
            literals = (value for value in self._assigned[name] if isinstance(value, ast.Dict | ast.Call))
            return {key for literal in literals for key in self._keys(literal)}
        value = self._resolve(node)
        return set(value) if isinstance(value, Mapping) else set()

    def _resolve(self, node: ast.expr) -> object:
        """Return the object that a global name, or an attribute of one or of `self`, refers to."""
        if isinstance(node, ast.Name):
            return self._cls if node.id == "self" else self._function.__globals__.get(node.id)
        if isinstance(node, ast.Attribute) and (holder := self._resolve(node.value)) is not None:
            return inspect.getattr_static(holder, node.attr, None)
        return None


def _nodes(function: Any) -> Iterator[ast.AST]:
    try:
        source = inspect.getsource(function)
        # An indented method may hold a string whose lines are not indented, so it cannot be dedented.
        return ast.walk(ast.parse(f"if True:\n{source}" if source[:1].isspace() else source))
    except (OSError, TypeError, SyntaxError):
        return iter(())
