"""Finds and intercepts the functions behind the tools that a model request names."""

import functools
import sys
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from harness.core.tool_search import FoundTool, WantedTool
from harness.taps.inside import scope
from harness.taps.inside.patches import Patches, without_garbage_collection
from harness.taps.inside.scope import OUTSIDE, Owner, entered
from harness.taps.inside.swap import shape_of

from . import frameworks
from .locks import ForkSafeLock
from .routing import Router
from .search import Match, Search, match_for, unnamed_tools_fingerprint
from .search_cache import SearchCache
from .tool_objects import tool_name

if TYPE_CHECKING:
    from harness.taps.port import Port

    from .interception import Interceptor

_finders: dict[int, "_Finder"] = {}
"""By the id of their run's owner."""


def install(owner: Owner, port: "Port", series: Hashable = None) -> None:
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

    def __init__(self, owner: Owner, port: "Port", cache: SearchCache) -> None:
        self._owner = owner
        self._port = port
        self._cache = cache
        self._router = Router.of(owner)
        self._interceptor: Interceptor | None = None
        self._lock = ForkSafeLock()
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
            is_known = self._interceptor is not None and self._interceptor.knows(tool_name(holder))
            if self._owner.closed or is_known or (match := match_for(holder)) is None:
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
            search = Search(undeclared)
            matches = search.find(self._recorded)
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

    def _search_again(self, names: set[str]) -> None:
        with self._lock, entered(OUTSIDE):
            offered = [tool for name, tool in self._offered.items() if name in names]
            search = Search(offered)
            found = self._intercept(search.find(self._recorded), search) if offered else []
            if len(offered) < len(names):
                found += self._intercept_unnamed(search.find_unnamed(), search)
        self._port.tools.add_found(found)

    def _intercept(self, matches: Sequence[Match], search: Search | None) -> list[FoundTool]:
        if self._interceptor is None:
            if not any(
                match.bodies or match.lookalikes or match.dispatchers or match.is_description
                for match in matches
            ):
                return []
            from .interception import Interceptor

            self._interceptor = Interceptor(self._owner, self._port, self._search_again)
        return self._interceptor.intercept(matches, search)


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

    return acall if shape_of(method) == "coroutine" else call
