"""Looks up the user's tool declarations to tell whether a call is an effect and whether it really runs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from harness.core.events import Change, Required
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, Json, Kind, Request, header
from harness.core.journal import Entry
from harness.core.mcp import PREFIX, TOOL_CALL, McpRequest, is_protocol
from harness.core.tools import TRACED_PREFIX, DiscoveredTool, Tool, selects, short_name, target_of
from harness.dialects.free_requests import is_free_request
from harness.engine.operations import conventional_key, is_idempotent_operation, is_read_operation
from harness.engine.read_commands import ReadCommands, RequestKey

SERVER_SETUP = "$server"
"""The entry in the params of an MCP call that holds the arguments or the headers of its server."""
# Cassettes of format 1 and of vcrpy lack these parts of a call.
_LATER_PARTS = frozenset({"self", "$content", SERVER_SETUP})
_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS"})
_IDEMPOTENT_METHODS = frozenset({"PUT", "DELETE"})


class ToolRegistry:
    """The tools that a run declares in `reads`, `effects` and `live`, and those that it discovers."""

    def __init__(
        self,
        tools: Sequence[Tool] = (),
        live: Sequence[str] = (),
        is_live_host: Callable[[str, int], bool] = lambda host, port: False,
    ) -> None:
        self.refuses_new_effects = False
        """Whether this is a refresh in which no effect may really run."""
        self._tools = tools
        self._live = live
        self._live_names = {
            name for target in live for name in (short_name(target), target.rpartition(".")[2])
        }
        self._is_live_host = is_live_host
        self._ambiguous_names: set[str] = set()
        self._aliases = {tool.alias: tool.target for tool in tools if tool.alias}
        self._function_names = {
            name
            for tool in tools
            if tool.is_function
            for name in (short_name(tool.target), short_name(tool.target).rpartition(".")[2], tool.alias)
        }
        self._discovered: dict[str, DiscoveredTool] = {}
        """By the short name of the function."""
        self._rerun: set[str] = set()
        self._read_commands = ReadCommands()
        self._read_routes: set[tuple[str, str]] = set()
        self._unrecorded_parts: dict[str, frozenset[str]] = {}
        """By the short name of a function or an MCP call."""
        self._recorded_arguments: dict[str, set[str]] = {}
        self._former_names: dict[str, str] = {}
        """The short name in the recording of each discovered function that has been renamed since."""
        self._declarations: dict[tuple[object, ...], Tool | None] = {}
        """What `_listed` has found. Whatever changes the meaning of a name starts a new dict afterwards."""
        self.note_function_names(
            tool.target for tool in tools if ":" in tool.target and " " not in tool.target
        )

    def note_function_names(self, function_names: Iterable[str]) -> None:
        """Remember which of these functions share a short name, so that their full names are matched."""
        counts = Counter(short_name(name) for name in set(function_names) if not name.startswith(PREFIX))
        self._ambiguous_names |= {name for name, times in counts.items() if times > 1}
        self._declarations = {}

    def note_recorded_calls(self, requests: Iterable[FunctionRequest]) -> None:
        """Remember which parts of these calls the recording does not hold, and so cannot be compared."""
        missing: dict[str, frozenset[str]] = {}
        for request in requests:
            name = _call_name(request)
            held = request.params if isinstance(request, McpRequest) else request.arguments
            missing[name] = missing.get(name, _LATER_PARTS).difference(held)
            self._recorded_arguments.setdefault(name, set()).update(held)
        self._unrecorded_parts = missing | self._unrecorded_parts

    def comparable(self, request: FunctionRequest, fields: dict[str, Json]) -> dict[str, Json]:
        """Return a call's arguments or params, without the parts that its recording does not hold."""
        if not request.defaults and _LATER_PARTS.isdisjoint(fields):
            return fields
        called = _call_name(request)
        called = self._former_names.get(called, called)
        left_out = self._unrecorded_parts.get(called, frozenset())
        if called in self._recorded_arguments:  # An optional argument that is new, and that is not used.
            left_out |= set(request.defaults) - self._recorded_arguments[called]
        if self.reruns(request.name):  # It acts on the real object, whatever the recorded one was.
            left_out |= {"self"}
        return {name: value for name, value in fields.items() if name not in left_out}

    def matched_name(self, name: str) -> str:
        """Return the name under which a function's calls are matched.

        This is the short name unless another function shares it, so that a function can move to another
        module without a new recording.
        """
        short = short_name(name)
        if short in self._ambiguous_names or name.startswith(PREFIX):
            return name
        return self._former_names.get(short, short)

    def note_rename(self, old: str, new: str) -> None:
        """Match the calls of a discovered function with those that were recorded under its former name."""
        self._former_names[short_name(new)] = short_name(old)
        self._declarations = {}

    def function_for_alias(self, alias: str) -> str | None:
        """Return the name of the function behind the framework tool object that is called `alias`."""
        function = self._aliases.get(alias)
        return function and self.matched_name(function)

    def add_alias(self, alias: str, function: str) -> None:
        """Note the name by which the model knows a declared function."""
        if self._aliases.get(alias, TRACED_PREFIX).startswith(TRACED_PREFIX):
            self._aliases[alias] = function
        self._function_names.add(alias)
        self._declarations = {}

    def has_declared_function(self, name: str) -> bool:
        """Return whether the user has passed a function that has this name, or that the model calls so."""
        return name in self._function_names

    def skipped_arguments(self, name: str) -> tuple[str, ...]:
        """Return the `skip` of a tool that the user has listed by this name."""
        return next((tool.skip for tool in reversed(self._tools) if tool.target == name), ())

    def add_discovered(self, tool: DiscoveredTool, *, reruns: bool) -> None:
        """Register a discovered tool. `reruns` says that its body runs, instead of being answered."""
        name = short_name(tool.function)
        self._discovered[name] = tool
        self._aliases.setdefault(tool.name, tool.function)
        if reruns:
            self._rerun.add(name)
        self._declarations = {}

    def with_discovered(self, tools: Iterable[DiscoveredTool]) -> "ToolRegistry":
        """Return a registry with the same declarations, and the discovered tools of a cassette."""
        registry = ToolRegistry(self._tools, self._live, self._is_live_host)
        for tool in tools:
            registry.add_discovered(tool, reruns=tool.touches is None)
        return registry

    def is_listed(self, tool: DiscoveredTool) -> bool:
        """Return whether the user has named this discovered tool in `reads`, `effects` or `live`."""
        is_declared = self._listed("function", FunctionRequest(tool.function, {})) is not None
        return is_declared or self.is_listed_live(tool.name)

    def note_calls_inside_reads(self, trunk: Sequence[Exchange]) -> None:
        """Treat a route as a read if it is only called inside discovered tools listed under `reads`."""
        inside: set[int] = set()
        routes: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
        for exchange in trunk if self._rerun else ():
            request = exchange.request
            if isinstance(request, HttpRequest):
                routes[exchange.parent in inside].add(_route(request))
            elif self.reruns(request.name):
                tool = self.declared(exchange.kind, request)
                if tool is not None and tool.role == "read":
                    inside.add(exchange.index)
        self._read_routes = routes[True] - routes[False]

    def note_commands(self, exchanges: Iterable[Exchange], key: RequestKey | None = None) -> None:
        """Treat a shell tool's command as a read if it changed nothing whenever it was recorded."""
        self._read_commands = ReadCommands(exchanges, key)

    def only_read(self, request: Request) -> bool:
        """Return whether a call is such a command, of a tool that is not `live` and has no settings."""
        if request not in self._read_commands or self.is_live("function", request):
            return False
        tool = self.declared("function", request)
        return tool is None or tool == Tool(
            tool.target,
            "effect",
            raises=tool.raises,
            alias=tool.alias,
            skip=tool.skip,
            is_function=tool.is_function,
            requires=tool.requires,
        )

    def reruns(self, function: str) -> bool:
        """Return whether this is a discovered tool whose body runs, because it stayed inside its process."""
        return short_name(function) in self._rerun

    def running_parents(self, trunk: Sequence[Exchange]) -> set[int]:
        """Return the indexes of the discovered tools that run, and that made calls in this recording."""
        parents = (trunk[step.parent] for step in trunk if step.parent is not None)
        return {
            parent.index
            for parent in parents
            if isinstance(parent.request, FunctionRequest) and self.reruns(parent.request.name)
        }

    def runs_and_calls(self, request: Request) -> bool:
        """Return whether this calls a discovered tool whose body runs, and makes calls that are recorded."""
        tool = self._discovered_tool("function", request)
        return tool is not None and tool.makes_calls and self.reruns(tool.function)

    def is_listed_live(self, name: str) -> bool:
        """Return whether `live` lists this function, or the tool that the model knows by this name."""
        return not self._live_names.isdisjoint((short_name(name), short_name(self._aliases.get(name, name))))

    def is_represented_by_its_calls(self, tool: DiscoveredTool) -> bool:
        """Return whether the calls that a discovered tool makes are its effects, instead of the tool itself.

        They show exactly what it changed, and with which idempotency key. The tool is an effect as well only
        if the user has described it further.
        """
        listed = self._listed("function", FunctionRequest(tool.function, {}))
        is_plain = listed is None or listed == Tool(
            listed.target, "effect", raises=listed.raises, skip=listed.skip, requires=listed.requires
        )
        return tool.touches is None and tool.makes_calls and is_plain

    def declared(self, kind: Kind, request: Request) -> Tool | None:
        """Return the declaration that covers a call, or None.

        A discovered tool that the user has not listed counts as an effect.
        """
        tool = self._listed(kind, request)
        if tool is None and (discovered := self._discovered_tool(kind, request)):
            return Tool(discovered.function, "effect")
        return tool

    def _listed(self, kind: Kind, request: Request) -> Tool | None:
        """Return the user's declaration. The last one wins, so a run's own options override the project's."""
        if not self._tools:
            return None
        known, key = self._declarations, _what_is_called(kind, request)
        if key not in known:  # Each call is looked up several times, and a project may have dozens of tools.
            covering = (tool for tool in reversed(self._tools) if self.covers(tool.target, kind, request))
            known[key] = next(covering, None)
        return known[key]

    def _discovered_tool(self, kind: Kind, request: Request) -> DiscoveredTool | None:
        if kind != "function" or not self._discovered or not isinstance(request, FunctionRequest):
            return None
        return self._discovered.get(short_name(request.name))

    def covers(self, target: str, kind: Kind, request: Request) -> bool:
        """Return whether a target, which is a function name or a pattern, selects this call."""
        if isinstance(request, McpRequest) and target == request.tool:
            return True
        if isinstance(request, FunctionRequest) and " " not in target:
            discovered = self._discovered_tool(kind, request)
            if discovered is not None and discovered.name == target:
                return True
            name = self.matched_name(request.name)
            if request.name.startswith(TRACED_PREFIX):  # It has the name that the model knows.
                function = self.matched_name(target)
                if name in (short_name(target), function) or self.function_for_alias(name) == function:
                    return True
            return self.matched_name(target) == name or self.function_for_alias(target) == name
        return selects(target, kind, request)

    def is_live(self, kind: Kind, request: Request) -> bool:
        """Return whether the call really runs, even in a replay."""
        if self._live and any(self.covers(target, kind, request) for target in self._live):
            return True
        if kind == "function" and isinstance(request, FunctionRequest):
            return self.reruns(request.name)
        if isinstance(request, McpRequest):
            is_remote = "://" in request.server
            return request.must_arrive or (is_remote and self._is_live_host(*address(request.server)))
        return isinstance(request, HttpRequest) and self._is_live_host(*address(request.url))

    def is_skipped(self, kind: Kind, request: Request) -> bool:
        """Return whether this calls a function whose body a replay skips, along with the calls inside it."""
        return (
            kind == "function"
            and self.declared(kind, request) is not None
            and not self.is_live(kind, request)
        )

    def idempotency_key(self, kind: Kind, request: Request) -> str | None:
        """Return the call's idempotency key, from where it is declared to be, or else from a usual place."""
        tool = self.declared(kind, request)
        if tool is None or not tool.key:
            return conventional_key(request)
        fields = _arguments_of(request)
        if isinstance(fields, dict) and fields.get(tool.key) not in (None, ""):
            return str(fields[tool.key])
        if isinstance(request, HttpRequest):
            return header(request.headers, tool.key.lower()) or None
        return None

    def arguments_without_key(self, kind: Kind, request: Request) -> Json:
        """Return the call's arguments or body, without the declared idempotency key."""
        tool = self.declared(kind, request)
        fields = _arguments_of(request)
        if kind == "function" and isinstance(request, FunctionRequest):
            fields = self.comparable(request, fields)
        if tool and tool.key and isinstance(fields, dict):
            return {name: value for name, value in fields.items() if name != tool.key}
        return fields

    def change(self, kind: Kind, request: Request) -> Change | None:
        """Return a description of what the call changes, or None if the call is not an effect."""
        return None if self.only_read(request) else self.declared_change(kind, request)

    def declared_change(self, kind: Kind, request: Request) -> Change | None:
        """Do the same as `change`, whatever was observed. This decides whether a call may really run."""
        tool = self.declared(kind, request)
        if tool is None and _is_read_by_default(kind, request):
            return None
        if tool is None and isinstance(request, HttpRequest) and _route(request) in self._read_routes:
            return None
        if tool is not None and tool.role == "read":
            return None
        discovered = self._discovered_tool(kind, request)
        if discovered is not None and self.is_represented_by_its_calls(discovered):
            return None
        arguments = self.arguments_without_key(kind, request)
        target = target_of(kind, request)
        return Change(
            self._former_names.get(target, target),
            tool.role if tool else "effect",
            arguments,
            _identity(tool, arguments),
            self.idempotency_key(kind, request),
            _is_idempotent(tool, request),
            declared=self._listed(kind, request) is not None,
            undoes=self._target_undone_by(tool) if tool else None,
            target=tool.target if tool else None,
        )

    def requirements(self, at: float, entries: Sequence[Entry]) -> list[Required]:
        """Return the calls of each effect that has `requires`, with those of the tool that approves them."""
        keys = {(tool.target, tool.requires): tool.key for tool in self._tools if tool.requires}
        return [
            Required(at, approver, self._steps_of(effect, entries), self._steps_of(approver, entries), key)
            for (effect, approver), key in keys.items()
        ]

    def _steps_of(self, target: str, entries: Sequence[Entry]) -> tuple[int, ...]:
        """Return the steps that call a tool. A function that wraps an MCP tool of its name is one call."""
        calls = [entry for entry in entries if self.covers(target, entry.kind, entry.request)]
        steps = {call.index for call in calls}
        return tuple(call.index for call in calls if call.parent not in steps)

    def _target_undone_by(self, undo: Tool) -> str | None:
        return next((tool.target for tool in self._tools if tool.undo == undo.target), None)


@lru_cache(maxsize=64)
def address(url: str) -> tuple[str, int]:
    """Return a URL's host and port."""
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    return parts.hostname or "", parts.port or default_port


def _what_is_called(kind: Kind, request: Request) -> tuple[object, ...]:
    """Return all that `ToolRegistry.covers` reads of a call."""
    if isinstance(request, HttpRequest):
        return kind, request.method, request.url
    return kind, type(request), request.name, is_protocol(request)


def _call_name(request: FunctionRequest) -> str:
    return request.name if isinstance(request, McpRequest) else short_name(request.name)


def _route(request: HttpRequest) -> tuple[str, str]:
    return request.method, urlsplit(request.url).path


def _arguments_of(request: Request) -> Json:
    return request.arguments if isinstance(request, FunctionRequest) else request.body


def _identity(tool: Tool | None, arguments: Json) -> Json:
    """Return the arguments that decide whether two calls are the same effect."""
    if tool is None or tool.identity is None or not isinstance(arguments, dict):
        return arguments
    # A declared name that the call lacks must not make all calls look alike.
    if not all(name in arguments for name in tool.identity):
        return arguments
    return {name: arguments[name] for name in tool.identity}


def _is_idempotent(tool: Tool | None, request: Request) -> bool:
    if tool and tool.idempotent:
        return True
    if isinstance(request, HttpRequest):
        return request.method in _IDEMPOTENT_METHODS or is_idempotent_operation(request)
    return _has_mcp_hint(request, "idempotentHint")


def _is_read_by_default(kind: Kind, request: Request) -> bool:
    """Return whether a call counts as a read when no declaration covers it."""
    if isinstance(request, McpRequest):
        return request.method != TOOL_CALL or _has_mcp_hint(request, "readOnlyHint")
    if kind != "http" or not isinstance(request, HttpRequest):
        return True
    if request.method == "POST":
        return is_free_request(request) or is_read_operation(request)
    return request.method in _SAFE_METHODS


def _has_mcp_hint(request: Request, hint: str) -> bool:
    return isinstance(request, McpRequest) and request.hints.get(hint) is True
