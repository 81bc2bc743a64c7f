"""Decides which tool, if any, a call of redirected code belongs to.

Several tools can share one code object: closures from one factory, partials of one function, or instances of
one class. A `Route` holds what tells one of them from the others, and a run's `Router` holds its routes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.taps.inside import scope
from harness.taps.inside.patches import Patches
from harness.taps.inside.scope import Owner, Scope
from harness.taps.inside.swap import Hook, Parameters, is_copy

from . import heap, tool_objects
from .locks import ForkSafeLock
from .redirect import Redirect, original_code
from .signatures import defaults_of

if TYPE_CHECKING:
    from .tool import Tool, ToolCall

_PLAIN_TYPES = (str, int, float, bool, bytes, type(None))

_routers: dict[int, "Router"] = {}
"""By the id of their run's owner. Runs may overlap."""


class Route(NamedTuple):
    """Says that calls of a function, with certain arguments, are calls of a tool."""

    tool: "Tool"
    hook: Hook
    """What receives the calls of the redirected code."""
    bound: Mapping[str, Any] = MappingProxyType({})
    """The arguments that a bound method or a partial supplies."""
    is_general: bool = True
    """Whether it also covers other closures and instances, unless they have routes of their own."""
    rank: int = 0
    """Of two routes that fit equally well, the one with the lower rank wins."""

    def is_exact(self, function: FunctionType, arguments: Mapping[str, Any]) -> bool:
        """Return whether a call is of this very closure, with the same bound arguments."""
        return _cell_ids(function) == _cell_ids(self.tool.function) and all(
            _is_same(value, arguments.get(name)) for name, value in self.bound.items()
        )

    def covers(self, function: FunctionType) -> bool:
        """Return whether a general route covers another function with the same code.

        It does not if the two wrap different functions, as the wrappers of one decorator do, or if their
        factory has given them different names.
        """
        own = self.tool.function
        if _cell_ids(function) == _cell_ids(own):
            return self.is_general
        if not self.is_general:
            return False
        if own.__qualname__ != own.__code__.co_qualname:
            return _real_function(function).__qualname__ == own.__qualname__
        parameters = Parameters.of(own.__code__)
        is_wrapper = bool(parameters.star or parameters.double_star)
        return not is_wrapper or _wrapped_code(function) == _wrapped_code(own)

    def resembles(self, function: FunctionType, arguments: Mapping[str, Any]) -> bool:
        """Return whether a call is of a copy of this tool, with equal settings but other objects."""
        ours = {**heap.closure_of(self.tool.function), **self.bound}
        theirs = {**heap.closure_of(function), **arguments}
        return all(_resembles(value, theirs.get(name)) for name, value in ours.items())

    def fit(self, arguments: Mapping[str, Any]) -> tuple[int, int, int]:
        """Return a key that sorts the best route first. Lambdas from a loop differ only in their defaults."""
        defaults = defaults_of(self.tool.function)
        matches = sum(_is_same(value, arguments.get(name)) for name, value in defaults.items())
        return -len(self.bound), -matches, self.rank


class Router:
    """The tools of one run in this process."""

    def __init__(self, owner: Owner) -> None:
        self.declared: list[Tool] = []
        self.search_again: Callable[[Sequence[Tool]], None] | None = None
        """Looks for new functions behind these tools, and adds routes for them."""
        self._owner = owner
        self._routes: dict[int, list[Route]] = {}
        """By the id of the code."""
        self._redirects: list[Redirect] = []
        self._calls: dict[int | None, ToolCall] = {}
        """The calls whose bodies have really run, by their steps."""
        self._searched_for: dict[tuple[object, ...], object] = {}
        """The closures and partials that have been searched for. The values keep the keys' ids valid."""
        self._search_lock = ForkSafeLock()

    @classmethod
    def of(cls, owner: Owner) -> "Router":
        """Return a run's router, which lasts until the run's hooks are released."""

        def register(patches: Patches) -> None:
            _routers[id(owner)] = cls(owner)
            patches.on_undo(lambda: _routers.pop(id(owner)).forget())

        if id(owner) not in _routers:
            owner.install(register, key=("router", id(owner)))
        return _routers[id(owner)]

    @staticmethod
    def find(owner: Owner | None) -> "Router | None":
        """Return a run's router, if it has one."""
        return _routers.get(id(owner))

    def add(self, route: Route, module_functions: list[FunctionType] | None = None) -> None:
        """Intercept a route's function, and if the route is general, the methods that override it."""
        self._add_route(route, module_functions)
        function = route.tool.function
        if route.is_general and (cls := _defining_class(function)) is not None:
            for subclass in heap.subclasses(cls):
                self._add_override(route, subclass)
            key = (_watch_subclasses, id(cls))
            self._owner.install(functools.partial(_watch_subclasses, cls), key=key)

    def add_subclass(self, subclass: type) -> None:
        """Intercept the overrides in a class that has just been defined."""
        for routes in list(self._routes.values()):
            for route in routes:
                function = route.tool.function
                if route.is_general and any(_defines(base, function) for base in heap.bases_of(subclass)[1:]):
                    self._add_override(route, subclass)

    def routes_for(self, function: FunctionType) -> list[Route]:
        """Return the routes of a function's code."""
        return self._routes.get(id(original_code(function)), [])

    @property
    def has_closures(self) -> bool:
        """Whether any tool is a local function, of which its factory can make more."""
        return any("<locals>" in redirect.code.co_qualname for redirect in self._redirects)

    def catch_up(self) -> None:
        """Intercept the closures that have been made without the redirection."""
        for redirect in list(self._redirects):
            redirect.catch_up()

    def begin(
        self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any], current: Scope
    ) -> "ToolCall | None":
        """Return the tool call that this call of redirected code is, or None if it is ordinary code."""
        route = self._select(function, args, kwargs)
        if route is None or self._is_part_of_a_call(route.tool, current):
            return None
        tool_call = route.tool.begin(args, kwargs, current.parent)
        if tool_call is not None:
            tool_call.on_open = self._note_call
        return tool_call

    def forget(self) -> None:
        """Let go of the tools. If the owner outlived its run, they would turn up in later searches."""
        self.declared, self._routes, self._calls, self._searched_for = [], {}, {}, {}

    def _add_route(self, route: Route, module_functions: list[FunctionType] | None = None) -> None:
        from .unwrapping import clear_caches

        function = route.tool.function
        redirect = Redirect.of(function, route.hook)

        def keep_caches_empty(patches: Patches) -> None:
            # A warm cache would hide calls from this run, and carry replayed values out of it.
            clear_caches(function)
            patches.on_undo(lambda: clear_caches(function))

        self._owner.install(keep_caches_empty, key=(clear_caches, function))
        self._routes[id(redirect.code)] = [*self.routes_for(function), route]
        if redirect not in self._redirects:
            self._redirects.append(redirect)
            self._owner.install(redirect.install, key=redirect)
        redirect.apply(function, module_functions)

    def _add_override(self, route: Route, subclass: type) -> None:
        method = heap.class_vars(subclass).get(route.tool.function.__name__)
        function = tool_objects.innermost(method)
        if function is None or heap.origin_of(function) == "python":
            return
        if not any(other.tool.name == route.tool.name for other in self.routes_for(function)):
            tool = route.tool.overridden_by(function)
            self._add_route(route._replace(tool=tool, bound={}, rank=route.rank + 1))

    def _select(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Route | None:
        routes = self.routes_for(function)
        if not routes:
            return None
        if len(routes) == 1 and not routes[0].bound and routes[0].is_exact(function, {}):
            return routes[0]
        arguments = {**kwargs, **dict(zip(Parameters.of(function.__code__).positional, args, strict=False))}
        fitting = [route for route in routes if route.is_exact(function, arguments)]
        if not fitting:
            fitting = [route for route in routes if route.resembles(function, arguments)]
            is_clear = len({route.tool.name for route in fitting}) == 1
            if not is_clear and not all(route.is_general for route in routes):
                routes = self._search_for_new_tool(function, arguments)
                fitting = [route for route in routes if route.is_exact(function, arguments)] or fitting
        fitting = fitting or [route for route in routes if route.covers(function)]
        return min(fitting, key=lambda route: route.fit(arguments), default=None)

    def _search_for_new_tool(self, function: FunctionType, arguments: Mapping[str, Any]) -> list[Route]:
        """Search once more, since the agent may have rebuilt its tools. Return the routes afterwards."""
        routes = self.routes_for(function)
        bound = [arguments.get(name) for route in routes[:1] for name in route.bound]
        identities = (value if type(value) in _PLAIN_TYPES else id(value) for value in bound)
        key = (id(original_code(function)), *_cell_ids(function), *identities)
        with self._search_lock:
            if key not in self._searched_for and self.search_again is not None:
                self._searched_for[key] = function, bound
                self.search_again([route.tool for route in routes])
        return self.routes_for(function)

    def _note_call(self, tool_call: "ToolCall") -> None:
        self._calls[tool_call.index] = tool_call

    def _is_part_of_a_call(self, tool: "Tool", current: Scope) -> bool:
        """Return whether another function of the same tool is calling this one, as a wrapper does.

        Code with no scope of its own counts too while such a call runs. That is a server in the test's
        process, whose handler is named after the tool that sends it requests.
        """
        if current.parent is not None:
            callers = [self._calls[current.parent]] if current.parent in self._calls else []
        elif scope.inherited() is None:
            callers = [call for call in list(self._calls.values()) if call.is_running]
        else:
            return False
        code = original_code(tool.function)
        return any(
            call.tool.name == tool.name and original_code(call.tool.function) is not code for call in callers
        )


def _watch_subclasses(cls: type, patches: Patches) -> None:
    """Tell every router about the subclasses that are defined from now on."""
    own = heap.class_vars(cls).get("__init_subclass__")

    def init_subclass(subclass: type, /, **kwargs: Any) -> None:
        if own is None:
            super(cls, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        else:
            own.__get__(None, subclass)(**kwargs)
        for router in list(_routers.values()):
            router.add_subclass(subclass)

    with suppress(AttributeError, TypeError):  # A metaclass may forbid it.
        patches.set(cls, "__init_subclass__", classmethod(init_subclass))


def _defining_class(function: FunctionType) -> type | None:
    """Return the class in whose body a function is defined, if there is one."""
    *path, _ = function.__code__.co_qualname.split(".")
    if not path or path[-1].startswith("<"):
        return None
    candidates: Iterator[Any]
    if "<locals>" in path:
        candidates = (cls for cls in heap.subclasses(object) if heap.class_name(cls) == path[-1])
    else:
        found = function.__globals__.get(path[0])
        for name in path[1:]:
            found = heap.class_vars(found).get(name) if heap.is_class(found) else None
        candidates = filter(heap.is_class, [found])
    return next((cls for cls in candidates if _defines(cls, function)), None)


def _defines(cls: type, function: FunctionType) -> bool:
    return tool_objects.innermost(heap.class_vars(cls).get(function.__name__)) is function


def _cell_ids(function: FunctionType) -> tuple[int, ...]:
    return tuple(map(id, function.__closure__ or ()))


def _real_function(copy: FunctionType) -> FunctionType:
    """Return the function that a hook has received a copy of."""
    for other in heap.functions_of_modules(copy.__globals__):
        is_same = original_code(other) is original_code(copy) and _cell_ids(other) == _cell_ids(copy)
        if is_same and not is_copy(other):
            return other
    return copy


def _wrapped_code(function: FunctionType) -> list[int]:
    values = heap.closure_of(function).values()
    return [id(original_code(value)) for value in values if type(value) is FunctionType]


def _is_same(first: object, second: object) -> bool:
    is_comparable = type(first) is type(second) and type(first) in _PLAIN_TYPES
    return first is second or (is_comparable and first == second)


def _resembles(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if type(first) in _PLAIN_TYPES:
        return bool(first == second)
    if type(first) is FunctionType:
        return original_code(first) is original_code(second)
    return tool_objects.tool_name(first) == tool_objects.tool_name(second)
