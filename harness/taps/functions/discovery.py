"""Finds and intercepts the functions behind the tools that a model request names."""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any

from harness.core.tools import FoundTool, WantedTool
from harness.taps.inside import scope
from harness.taps.inside.patches import Patches, without_garbage_collection
from harness.taps.inside.scope import OUTSIDE, Owner, entered
from harness.taps.port import Port

from . import frameworks, heap
from .classes import name_of
from .discovered import DiscoveredFunction, Findings
from .locks import ForkSafeLock
from .redirect import original_code
from .routing import Route, Router
from .search import Match, Search, match_for, unnamed_tools_fingerprint
from .search_cache import SearchCache
from .tool import Tool
from .tool_objects import Body, tool_name

# A declared function and its overrides come first.
_NAMED_RANK = 10
_LOOKALIKE_RANK = 20

_Modules = dict[int, list[FunctionType]]
"""The functions of some modules, by the id of their globals."""

_finders: dict[int, "_Finder"] = {}
"""By the id of their run's owner."""


def install(owner: Owner, port: Port, series: Hashable = None) -> None:
    """Register this process's `Finder` with the run.

    Runs that give the same `series` have the same agent, as the scenarios of one sweep do. They share what
    the first one finds, because a search of the heap takes longer than a small replay.
    """
    finder = _Finder(owner, port, SearchCache.of(series))

    def register(patches: Patches) -> None:
        _finders[id(owner)] = finder
        patches.on_undo(lambda: _finders.pop(id(owner)))

    owner.install(register, key=finder)
    owner.install(_watch_tool_calls)
    port.tools.add_finder(finder)


class _Finder:
    """The `Finder` of one run in this process."""

    def __init__(self, owner: Owner, port: Port, cache: SearchCache) -> None:
        self._owner = owner
        self._port = port
        self._cache = cache
        self._router = Router.of(owner)
        self._router.search_again = self._search_again
        self._lock = ForkSafeLock()
        self._findings: dict[str, Findings] = {}
        """By the name that the model sees, or for a lookalike by the function's own."""
        self._offered: dict[str, WantedTool] = {}
        self._settled: set[Hashable] = set()
        self._fingerprint: list[int] = []
        self._recorded = port.tools.known_functions()
        self._is_catching_up = False

    def __call__(self, wanted: Sequence[WantedTool]) -> list[FoundTool]:
        with self._lock, entered(OUTSIDE), without_garbage_collection():
            if self._owner.closed:
                return []
            found = self._find_offered(wanted) if wanted else self._find_unnamed()
            must_catch_up = self._router.has_closures and not self._is_catching_up
            self._is_catching_up |= must_catch_up
        if must_catch_up:
            self._port.tools.add_finder(self._catch_up, at_every_call=True)
        return found

    def add_tool_object(self, holder: object) -> None:
        """Intercept a framework's tool that is about to be called, unless it is known already."""
        with self._lock, entered(OUTSIDE):
            name = tool_name(holder)
            if self._owner.closed or name in self._findings or (match := match_for(holder)) is None:
                return
            found = self._intercept_unnamed([match], None)
        self._port.tools.add_found(found)

    def _catch_up(self, _wanted: Sequence[WantedTool]) -> list[FoundTool]:
        with self._lock, entered(OUTSIDE):
            if not self._owner.closed:
                self._router.catch_up()
        return []

    def _find_offered(self, wanted: Sequence[WantedTool]) -> list[FoundTool]:
        self._offered |= {tool.name: tool for tool in wanted}
        # A declared function with the tool's name is the tool, whatever else wraps it or shares the name.
        declared = {tool.function.__name__: tool.name for tool in self._router.declared}
        found = [
            FoundTool(tool.name, declared[tool.name], "declared") for tool in wanted if tool.name in declared
        ]
        undeclared = tuple(tool for tool in wanted if tool.name not in declared)
        # Agents that take turns offer the same tools again and again.
        circumstances = (undeclared, len(sys.modules))
        if not undeclared or circumstances in self._settled:
            return found
        search, matches = None, self._cache.get(undeclared)
        if matches is None:
            search = Search()
            matches = search.find(undeclared, self._recorded)
            self._cache.put(undeclared, matches)
        if all(match.bodies or match.is_description for match in matches):
            self._settled.add(circumstances)
        return found + self._intercept(matches, search)

    def _find_unnamed(self) -> list[FoundTool]:
        if unnamed_tools_fingerprint() == self._fingerprint:
            return []
        is_first = not self._fingerprint
        search, matches = None, self._cache.get(()) if is_first else None
        if matches is None:
            search = Search()
            matches = search.find_unnamed()
            if is_first:
                self._cache.put((), matches)
        found = self._intercept_unnamed(matches, search)
        del search  # It holds references to the classes, which the fingerprint counts.
        self._fingerprint = unnamed_tools_fingerprint()
        return found

    def _intercept_unnamed(self, matches: Sequence[Match], search: Search | None) -> list[FoundTool]:
        known = {*self._offered, *(tool.function.__name__ for tool in self._router.declared)}
        return self._intercept([match for match in matches if match.tool.name not in known], search)

    def _search_again(self, tools: Sequence[Tool]) -> None:
        names = {tool.wanted.name for tool in tools if isinstance(tool, DiscoveredFunction)}
        with self._lock, entered(OUTSIDE):
            search = Search()
            offered = [tool for name, tool in self._offered.items() if name in names]
            found = self._intercept(search.find(offered, self._recorded), search) if offered else []
            if len(offered) < len(names):
                found += self._intercept_unnamed(search.find_unnamed(), search)
        self._port.tools.add_found(found)

    def _intercept(self, matches: Sequence[Match], search: Search | None) -> list[FoundTool]:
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
        self._router.add(Route(tool, body.bound, is_general, rank), modules.get(id(function.__globals__)))


def _modules_with_closures(matches: Sequence[Match], search: Search | None) -> _Modules:
    """List the functions of every module that makes one of these as a closure, in one walk of the heap."""
    functions = [body.function for match in matches for body in (*match.bodies, *match.lookalikes)]
    namespaces = {
        id(function.__globals__): function.__globals__
        for function in functions
        if "<locals>" in function.__code__.co_qualname
    }
    modules: _Modules = {key: [] for key in namespaces}
    if namespaces:
        for function in search.functions if search else heap.functions_of_modules(*namespaces.values()):
            if id(function.__globals__) in modules:
                modules[id(function.__globals__)].append(function)
    return modules


def _is_general(body: Body, name: str) -> bool:
    """Return whether every closure and instance with this function's code is the same tool."""
    if body.function.__code__.co_name == name:
        return True
    is_method = len(body.bound) == 1 and "self" in body.bound
    return is_method and body.is_users and tool_name(body.bound["self"]) is None


def _watch_tool_calls(patches: Patches) -> None:
    """Notice the tools of frameworks that can call one without having sent a request."""

    def watch(entry: frameworks.ToolClass, module: Any) -> None:
        cls = getattr(module, entry.name, None)
        for name in entry.call_methods:
            if isinstance(method := getattr(cls, name, None), FunctionType):
                patches.set(cls, name, _announcing(method))

    for entry in frameworks.TOOL_CLASSES:
        if entry.call_methods:
            patches.when_imported(entry.module, functools.partial(watch, entry))


def _announcing(method: FunctionType) -> Any:
    """Wrap a tool object's method, so that the run's finder sees the object first."""

    def announce(holder: object) -> None:
        if (finder := _finders.get(id(scope.current().owner))) is not None:
            finder.add_tool_object(holder)

    @functools.wraps(method)
    def call(holder: object, /, *args: Any, **kwargs: Any) -> Any:
        announce(holder)
        return method(holder, *args, **kwargs)

    @functools.wraps(method)
    async def acall(holder: object, /, *args: Any, **kwargs: Any) -> Any:
        announce(holder)
        return await method(holder, *args, **kwargs)

    return acall if inspect.iscoroutinefunction(method) else call
