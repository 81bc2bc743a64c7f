"""Finds and intercepts the functions behind the tools that a model request names."""

from collections import Counter
from collections.abc import Sequence

from harness.core.tools import FoundTool, WantedTool
from harness.taps.inside.scope import OUTSIDE, Owner, entered
from harness.taps.port import Port

from .classes import name_of
from .discovered import DiscoveredFunction, Findings
from .locks import ForkSafeLock
from .redirect import original_code
from .routing import Route, Router
from .search import Match, Search, unnamed_tools_fingerprint
from .tool import Tool
from .tool_objects import Body, tool_name

# A declared function and its overrides come first.
_NAMED_RANK = 10
_LOOKALIKE_RANK = 20


def install(owner: Owner, port: Port) -> None:
    """Register this process's `Finder` with the run."""
    port.tools.add_finder(_Finder(owner, port))


class _Finder:
    """The `Finder` of one run in this process."""

    def __init__(self, owner: Owner, port: Port) -> None:
        self._owner = owner
        self._port = port
        self._router = Router.of(owner)
        self._router.search_again = self._search_again
        self._lock = ForkSafeLock()
        self._findings: dict[str, Findings] = {}
        """By the name that the model sees, or for a lookalike by the function's own."""
        self._offered: dict[str, WantedTool] = {}
        self._fingerprint: list[int] = []
        self._recorded = port.tools.known_functions()

    def __call__(self, wanted: Sequence[WantedTool]) -> list[FoundTool]:
        with self._lock, entered(OUTSIDE):
            if self._owner.closed:
                return []
            self._router.catch_up()
            if not wanted:
                return self._find_unnamed()
            self._offered |= {tool.name: tool for tool in wanted}
            # A declared function with the tool's name is the tool, whatever else wraps it or shares the name.
            declared = {tool.function.__name__: tool.name for tool in self._router.declared}
            found = [
                FoundTool(tool.name, declared[tool.name], "declared")
                for tool in wanted
                if tool.name in declared
            ]
            if undeclared := [tool for tool in wanted if tool.name not in declared]:
                search = Search()
                found += self._intercept(search, search.find(undeclared, self._recorded))
            return found

    def _find_unnamed(self) -> list[FoundTool]:
        if unnamed_tools_fingerprint() == self._fingerprint:
            return []
        found = self._intercept_unnamed(Search())
        self._fingerprint = unnamed_tools_fingerprint()
        return found

    def _intercept_unnamed(self, search: Search) -> list[FoundTool]:
        known = {*self._offered, *(tool.function.__name__ for tool in self._router.declared)}
        return self._intercept(
            search, [match for match in search.find_unnamed() if match.tool.name not in known]
        )

    def _search_again(self, tools: Sequence[Tool]) -> None:
        names = {tool.wanted.name for tool in tools if isinstance(tool, DiscoveredFunction)}
        with self._lock, entered(OUTSIDE):
            search = Search()
            offered = [tool for name, tool in self._offered.items() if name in names]
            found = self._intercept(search, search.find(offered, self._recorded)) if offered else []
            if len(offered) < len(names):
                found += self._intercept_unnamed(search)
        self._port.tools.add_found(found)

    def _intercept(self, search: Search, matches: Sequence[Match]) -> list[FoundTool]:
        """Add routes for what a search has found, and return the tools to report."""
        sharers = Counter(
            code for match in matches for code in {id(original_code(body.function)) for body in match.bodies}
        )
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
                found += self._intercept_named(search, match)
            if match.is_description:
                found.append(FoundTool(name, name, "schema"))
        for match in matches:
            found += [
                tool for body in match.lookalikes if (tool := self._intercept_lookalike(search, match, body))
            ]
        return found

    def _declared_tool(self, body: Body, is_shared: bool) -> Tool | None:
        """Return the declared tool that covers a function. `is_shared` means several tools have its code."""
        for route in self._router.routes_for(body.function):
            fits = route.resembles(body.function, {}) if is_shared else route.covers(body.function)
            if fits and not isinstance(route.tool, DiscoveredFunction):
                return route.tool
        return None

    def _intercept_named(self, search: Search, match: Match) -> list[FoundTool]:
        name = match.tool.name
        if name not in self._findings:
            module = min(
                (not body.is_users, body.function.__module__ or "__main__") for body in match.bodies
            )[1]
            self._findings[name] = Findings(FoundTool(name, f"{module}:{name}"))
        findings = self._findings[name]
        for body in match.bodies:
            self._add_route(search, body, match.tool, findings, _NAMED_RANK)
        findings.is_reported |= not match.is_reported_late
        return [findings.found] if findings.is_reported else []

    def _intercept_lookalike(self, search: Search, match: Match, body: Body) -> FoundTool | None:
        if any(route.rank < _LOOKALIKE_RANK for route in self._router.routes_for(body.function)):
            return None
        found = FoundTool(match.tool.name, name_of(body.function), "signature")
        findings = self._findings.setdefault(found.function, Findings(found, is_reported=True))
        self._add_route(search, body, match.tool, findings, _LOOKALIKE_RANK)
        return found

    def _add_route(
        self, search: Search, body: Body, wanted: WantedTool, findings: Findings, rank: int
    ) -> None:
        function = body.function
        is_general = rank == _LOOKALIKE_RANK or _is_general(body, wanted.name)
        for route in self._router.routes_for(function):
            is_same_function = route.tool.function is function and len(route.bound) == len(body.bound)
            is_same_tool = route.tool.name == findings.found.function
            if is_same_tool and is_same_function and route.is_exact(function, body.bound):
                return
        tool = DiscoveredFunction(self._owner, self._port, function, wanted, findings)
        is_local = "<locals>" in function.__code__.co_qualname
        neighbours = search.functions_beside(function) if is_local else None
        self._router.add(Route(tool, body.bound, is_general, rank), neighbours)


def _is_general(body: Body, name: str) -> bool:
    """Return whether every closure and instance with this function's code is the same tool."""
    if body.function.__code__.co_name == name:
        return True
    is_method = len(body.bound) == 1 and "self" in body.bound
    return is_method and body.is_users and tool_name(body.bound["self"]) is None
