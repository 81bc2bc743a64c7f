"""Starts to intercept functions: those that the user has declared, and those that a search has found.

This imports nearly all of the package, so a child process loads it only once it has a tool.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from harness.core.errors import UsageError
from harness.core.tool_search import FoundTool, WantedTool
from harness.taps.inside import scope
from harness.taps.inside.scope import Owner
from harness.taps.inside.swap import Parameters, shape_of
from harness.taps.port import Port

from . import heap
from .calls import drive
from .classes import name_of
from .discovered import DiscoveredFunction, Findings
from .generators import AsyncStepper
from .redirect import original_code, runnable
from .routing import Route, Router
from .search import Match, Search
from .tool import Tool
from .tool_objects import Body, tool_name

# A declared function and its overrides come first.
_NAMED_RANK = 10
_LOOKALIKE_RANK = 20

_Modules = dict[int, list[FunctionType]]
"""The functions of some modules, by the id of their globals."""


def tap(
    owner: Owner,
    port: Port,
    function: FunctionType,
    *,
    skip: Sequence[str] = (),
    types: Sequence[type] = (),
    live: bool = False,
) -> None:
    """Send this run's calls of a declared function to `port`, until the run's hooks are released.

    That includes the methods that override it and the other closures from its factory. A `live` tool is never
    replayed, so it may return what cannot be stored and change its arguments.
    """
    tool = Tool(owner, port, function, name_of(function), skip, types, live)
    positional, star, keyword, double_star = Parameters.of(function.__code__)
    names = [name for name in (*positional, star, *keyword) if name]
    unknown = [name for name in skip if name.partition(".")[0] not in names]
    if unknown and not double_star:
        raise UsageError(
            f"{tool.name} has no parameter {unknown[0]!r} to skip. "
            f"Its parameters are: {', '.join(names) or 'none'}."
        )
    router = Router.of(owner)
    if any(other.name == tool.name and other.function is not function for other in router.declared):
        raise UsageError(
            f"Two different tools are both named {tool.name}, so a cassette could not tell them apart. "
            "Use functools.wraps in their decorator, or give each its own __qualname__."
        )
    router.declared.append(tool)
    router.add(Route(tool, _dispatch))


def _dispatch(original: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Handle a call of redirected code. A call from outside the runs that know it runs as usual."""
    __tracebackhide__ = True
    current = scope.current()
    router = Router.find(current.owner)
    tool_call = router.begin(original, args, kwargs, current) if router else None
    original = runnable(original)
    result = original(*args, **kwargs) if tool_call is None else drive(tool_call, original, args, kwargs)
    return AsyncStepper(result) if shape_of(original) == "async generator" else result


class Interceptor:
    """Intercepts what one run's searches find. `search_again` looks for new functions behind named tools."""

    def __init__(self, owner: Owner, port: Port, search_again: Callable[[set[str]], None]) -> None:
        self._owner = owner
        self._port = port
        self._router = Router.of(owner)
        self._router.search_again = lambda tools: search_again(
            {tool.wanted.name for tool in tools if isinstance(tool, DiscoveredFunction)}
        )
        self._findings: dict[str, Findings] = {}
        """By the name that the model sees, or for a lookalike by the function's own."""

    def knows(self, name: str | None) -> bool:
        """Return whether a tool of this name is intercepted already."""
        return name in self._findings

    def intercept(self, matches: Sequence[Match], search: Search | None) -> list[FoundTool]:
        """Add routes for what a search has found, and return the tools to report."""
        sharers = Counter(
            code for match in matches for code in {id(original_code(body.function)) for body in match.bodies}
        )
        modules = _modules_with_closures(matches, search)
        found: list[FoundTool] = []
        for match in matches:
            name = match.tool.name
            declared = {
                tool.name
                for body in match.bodies
                if (tool := self._declared_tool(body, sharers[id(original_code(body.function))] > 1))
            }
            found += [FoundTool(name, function, "declared") for function in sorted(declared)]
            if match.bodies and not declared:
                found += self._intercept_named(modules, match)
            if match.is_description:
                found.append(FoundTool(name, name, "schema"))
        for match in matches:
            found += filter(
                None, (self._intercept_lookalike(modules, match, body) for body in match.lookalikes)
            )
            found += [self._intercept_dispatcher(modules, match, body) for body in match.dispatchers]
        return found

    def _declared_tool(self, body: Body, is_shared: bool) -> Tool | None:
        """Return the declared tool that covers a function. `is_shared` means several tools have its code."""
        for route in self._router.routes_for(body.function):
            fits = route.resembles(body.function, {}) if is_shared else route.covers(body.function)
            if fits and not isinstance(route.tool, DiscoveredFunction):
                return route.tool
        return None

    def _intercept_named(self, modules: _Modules, match: Match) -> list[FoundTool]:
        name = match.tool.name
        if name not in self._findings:
            module = min(
                (not body.is_users, body.function.__module__ or "__main__") for body in match.bodies
            )[1]
            self._findings[name] = Findings(FoundTool(name, f"{module}:{name}"))
        findings = self._findings[name]
        for body in match.bodies:
            self._add_route(modules, body, match.tool, findings, _NAMED_RANK)
        findings.is_reported |= not match.is_reported_late
        return [findings.found] if findings.is_reported else []

    def _intercept_lookalike(self, modules: _Modules, match: Match, body: Body) -> FoundTool | None:
        if any(route.rank < _LOOKALIKE_RANK for route in self._router.routes_for(body.function)):
            return None
        found = FoundTool(match.tool.name, name_of(body.function), "signature")
        findings = self._findings.setdefault(found.function, Findings(found, is_reported=True))
        self._add_route(modules, body, match.tool, findings, _LOOKALIKE_RANK)
        return found

    def _intercept_dispatcher(self, modules: _Modules, match: Match, body: Body) -> FoundTool:
        """Intercept a function that runs any tool, so that it can be kept from reaching outside."""
        found = FoundTool(match.tool.name, name_of(body.function), "dispatcher")
        own = FoundTool(body.function.__name__, found.function, "dispatcher")
        findings = self._findings.setdefault(found.function, Findings(own, is_reported=True))
        self._add_route(modules, body, WantedTool(own.name), findings, _LOOKALIKE_RANK)
        return found

    def _add_route(
        self, modules: _Modules, body: Body, wanted: WantedTool, findings: Findings, rank: int
    ) -> None:
        function = body.function
        is_general = rank == _LOOKALIKE_RANK or _is_general(body, wanted.name)
        for route in self._router.routes_for(function):
            is_same_function = route.tool.function is function and len(route.bound) == len(body.bound)
            is_same_tool = route.tool.name == findings.found.function
            if is_same_tool and is_same_function and route.is_exact(function, body.bound):
                return
        tool = DiscoveredFunction(self._owner, self._port, function, wanted, findings)
        self._router.add(
            Route(tool, _dispatch, body.bound, is_general, rank), modules.get(id(function.__globals__))
        )


def _modules_with_closures(matches: Sequence[Match], search: Search | None) -> _Modules:
    """List the functions of every module that makes one of these as a closure, in one walk of the heap."""
    functions = [body.function for match in matches for body in (*match.bodies, *match.lookalikes)]
    namespaces = {
        id(function.__globals__): function.__globals__
        for function in functions
        if "<locals>" in function.__code__.co_qualname
    }
    if not namespaces:
        return {}
    candidates = search.functions if search else heap.functions_of_modules(*namespaces.values())
    return {
        key: [function for function in candidates if function.__globals__ is namespace]
        for key, namespace in namespaces.items()
    }


def _is_general(body: Body, name: str) -> bool:
    """Return whether every closure and instance with this function's code is the same tool."""
    if body.function.__code__.co_name == name:
        return True
    is_method = len(body.bound) == 1 and "self" in body.bound
    return is_method and body.is_users and tool_name(body.bound["self"]) is None
