"""Turns the tools that a user names in the options into what the pipeline and the function tap need."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, replace
from types import FunctionType
from urllib.parse import urlsplit

from harness.core.cassette import Cassette
from harness.core.errors import Mismatch, UsageError
from harness.core.exchange import FunctionRequest
from harness.core.lazy import dataclass, lazy_regex
from harness.core.mcp import PREFIX, Catalogue
from harness.core.text import clip, listed
from harness.core.tool_decorator import decorated_tools
from harness.core.tools import DiscoveredTool, Effect, Read, Role, Tool, is_route, short_name
from harness.engine.recorded_tools import stored_tools
from harness.engine.renames import with_names
from harness.engine.tool_registry import ToolRegistry, address
from harness.runner.change_advice import rename_advice
from harness.runner.frontend import FrontendName
from harness.runner.options import Options
from harness.taps.functions import name_of, resolve
from harness.taps.inside.hosts import host_matches

_FUNCTION_NAME = lazy_regex(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_BARE_NAME = lazy_regex(r"[\w.-]+")
_HOST = lazy_regex(r"(\*\.)?[\w.-]+(:\d+)?|\[[0-9a-fA-F:.]+\](:\d+)?|::1|(\.{0,2}/|@).+")
_MCP_PROTOCOL_NAMES = ("initialize", "unprompted")
_WAYS_TO_NAME_A_TOOL = (
    'Give the name that the model sees, the function itself, "module:function", '
    'or a route such as "POST */refunds".'
)


@dataclass
class Tapped:
    """How one declared function is intercepted."""

    skip: tuple[str, ...] = ()
    """The arguments that are neither stored nor matched."""
    types: tuple[type, ...] = ()
    """The exceptions that it is declared to raise."""


@dataclass
class Declarations:
    """The tools and hosts of one run, resolved from its options."""

    tools: list[Tool] = field(default_factory=list)
    functions: dict[FunctionType, Tapped] = field(default_factory=dict)
    live: list[str] = field(default_factory=list)
    live_hosts: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    answers: dict[str, object] = field(default_factory=dict)
    bare_names: dict[str, str] = field(default_factory=dict)
    """Names that must turn out to belong to MCP tools or discovered ones, each with its option."""
    stored: list[DiscoveredTool] = field(default_factory=list)
    """The discovered tools that the cassette has exchanges for."""
    without_role: list[str] = field(default_factory=list)
    """The functions that are intercepted although neither `reads` nor `effects` lists them."""
    new_names: dict[str, str] = field(default_factory=dict)
    """The functions and classes that have been renamed since the recording, by their stored names."""
    likely_names: dict[str, str] = field(default_factory=dict)
    """Those that may have been, which an update has to confirm."""
    _given: dict[FunctionType, object] = field(default_factory=dict)
    """What the user passed for each function in `reads` and `effects`."""

    def without_functions(self) -> "Declarations":
        """Return a copy that holds none of the user's objects, and so can be sent to another process."""
        return replace(self, functions={}, answers={}, _given={})

    def tool_registry(self) -> ToolRegistry:
        """Return the tools in the form that the engine uses."""
        return ToolRegistry(self.tools, self.live, self.is_live_host).with_discovered(self.stored)

    def follow_renames(self, cassette: Cassette, *, is_confirmed: bool) -> Cassette:
        """Return the cassette with the names that its functions and classes have in this process."""
        from harness.taps.renames import find_renames

        renames = find_renames(cassette, self.functions)
        if is_confirmed:
            self.new_names = renames.certain | renames.likely
        else:
            self.new_names, self.likely_names = renames.certain, renames.likely
        return with_names(cassette, self.new_names)

    def add_stored_tools(self, cassettes: Sequence[Cassette]) -> None:
        """Take in the tools that were discovered when these cassettes were recorded."""
        self.stored = stored_tools(cassettes, self.tool_registry())

    def is_live_host(self, host: str, port: int | None) -> bool:
        return bool(self.live_hosts) and any(host_matches(pattern, host, port) for pattern in self.live_hosts)

    def is_ignored(self, url: str) -> bool:
        return bool(self.ignored) and any(host_matches(pattern, *address(url)) for pattern in self.ignored)

    def add(self, given: object, role: Role, option: str) -> None:
        """Declare one entry of `reads` or `effects`."""
        from harness.taps.functions.tool_objects import tool_name

        if not isinstance(given, Effect | Read):
            given = Read(given) if role == "read" else Effect(given)
        target = self.target(given.tool, option)
        raises = f"{given.raises.__module__}:{given.raises.__qualname__}" if given.raises else None
        is_function = not is_route(target) and not target.startswith(PREFIX) and target not in self.bare_names
        if is_function:
            function = resolve(given.tool)
            _check_arguments(function, given)
            if option != "tool":
                self._refuse_second_declaration(function, given.tool)
            self.functions[function] = Tapped(_as_tuple(given.skip), (given.raises,) if given.raises else ())
        alias = tool_name(given.tool)
        tool = Tool(
            target, "read", raises=raises, alias=alias, skip=_as_tuple(given.skip), is_function=is_function
        )
        if isinstance(given, Read):
            self.tools.append(tool)
            return
        if role == "read":
            raise UsageError(f"`reads` holds an Effect, {short_name(target)}. Move it to `effects`.")
        undo = None if given.undo is None else self.target(given.undo, "undo")
        identity = None if given.identity is None else _as_tuple(given.identity)
        self.tools.append(
            replace(tool, role=role, identity=identity, key=given.key, idempotent=given.idempotent, undo=undo)
        )
        if given.requires is not None:
            self.require(target, given.requires)

    def require(self, effect: str, approver: object) -> None:
        """Declare that an effect needs a yes from another tool, which is a read unless it is listed."""
        target = self.target_or_known(approver, "requires")
        if short_name(target) == short_name(effect):
            raise UsageError(
                f"{short_name(effect)} cannot approve itself. In `requires`, name the tool that does."
            )
        known = next((tool for tool in reversed(self.tools) if tool.target == effect), Tool(effect, "effect"))
        self.tools.append(replace(known, requires=target))
        if target in self.bare_names or is_route(target) or target.startswith(PREFIX):
            self.tools.insert(0, Tool(target))

    def add_live(self, given: object) -> None:
        """Declare one entry of `live`, where a bare word may be any tool's name or a host."""
        if isinstance(given, str) and given.startswith(PREFIX):
            self.live.append(given)
        elif not isinstance(given, str) or is_route(given) or _FUNCTION_NAME.fullmatch(given):
            self.live.append(self.target(getattr(given, "tool", given), "live"))
        elif functions := self._functions_called(given):
            self.live += functions
        else:
            if _BARE_NAME.fullmatch(given):
                self.live += [given, PREFIX + given]
            self.live_hosts.append(_host(given, "live"))

    def set_role(self, target: str, role: Role) -> None:
        """Give a tool a role, and keep what `effects` says about its identity and its key."""
        known = next((tool for tool in reversed(self.tools) if tool.target == target), Tool(target))
        self.tools.append(replace(known, role=role))

    def target(self, tool: object, option: str) -> str:
        """Return the tool's name in the journal. A function is also marked to be intercepted."""
        if isinstance(tool, str) and (is_route(tool) or tool.startswith(PREFIX)):
            return tool
        if isinstance(tool, str) and _BARE_NAME.fullmatch(tool):
            self.bare_names.setdefault(tool, option)
            return tool
        if isinstance(tool, str) and not _FUNCTION_NAME.fullmatch(tool):
            raise UsageError(f"`{option}` holds {tool!r}, which names no tool. {_WAYS_TO_NAME_A_TOOL}")
        function = resolve(tool)
        self.functions.setdefault(function, Tapped())
        return name_of(function)

    def target_or_known(self, tool: object, option: str) -> str:
        """Do what `target` does, but also accept the bare name of a function that is already declared."""
        if isinstance(tool, str) and (functions := self._functions_called(tool)):
            return functions[0]
        return self.target(_unwrapped(tool), option)

    def unknown_name(self, catalogue: Catalogue, is_known: Callable[[str], bool]) -> str | None:
        """Return a message if a bare name belongs to no tool. `is_known` covers those that are not MCP's."""
        mcp_names = catalogue.names()
        for name, option in self.bare_names.items():
            if name in mcp_names or self._functions_called(name) or is_known(name):
                continue
            message = f"`{option}` holds {clip(repr(name))}, which names no tool. {_WAYS_TO_NAME_A_TOOL}"
            if mcp_names:
                tools = sorted(
                    tool for tool in mcp_names if "/" not in tool and tool not in _MCP_PROTOCOL_NAMES
                )
                message += (
                    f" The MCP servers have: {listed(tools, 20)}. "
                    f'Write "mcp:{clip(name)}" for one that they do not list.'
                )
            return message
        return None

    def _refuse_second_declaration(self, function: FunctionType, given: object) -> None:
        """Raise if a different tool has the same function behind it. Declaring one tool again is allowed."""
        from harness.taps.functions.tool_objects import tool_name

        if isinstance(given, str):
            return
        earlier = self._given.setdefault(function, given)
        first, second = (tool_name(tool) or getattr(tool, "__name__", None) for tool in (earlier, given))
        is_same_object = getattr(earlier, "__self__", None) is getattr(given, "__self__", None)
        if earlier is given or (first is not None and first == second and is_same_object):
            return
        raise UsageError(
            f"Two declared tools, {clip(first or repr(earlier))} and {clip(second or repr(given))}, are both "
            f"the function {short_name(name_of(function))}, so their calls could not be told apart. Declare "
            "that function once, or give the names that the model sees instead."
        )

    def _functions_called(self, name: str) -> list[str]:
        return [full_name for full_name in map(name_of, self.functions) if short_name(full_name) == name]


def declare(options: Options, *, functions: bool) -> Declarations:
    """Resolve the tools in the options. `functions` says whether the agent runs in this process."""
    declared = Declarations(ignored=[_host(host, "ignore") for host in options.ignore])
    if functions:
        for given in decorated_tools():
            declared.add(given, "read" if isinstance(given, Read) else "effect", "tool")
    for tool in options.reads:
        declared.add(tool, "read", "reads")
    for tool in options.effects:
        declared.add(tool, "effect", "effects")
    for effect, approver in options.requires.items():
        declared.require(declared.target_or_known(effect, "requires"), approver)
    for undo in [tool.undo for tool in declared.tools if tool.undo]:
        declared.set_role(undo, "undo")
    if options.escalation is not None:
        declared.set_role(declared.target_or_known(options.escalation, "escalation"), "escalation")
    for tool, answer in options.answers.items():
        declared.answers[declared.target_or_known(tool, "answers")] = answer
    for tool in options.live:
        declared.add_live(tool)
    known = {tool.target for tool in declared.tools if tool.is_function}
    declared.without_role = [name for name in map(name_of, declared.functions) if name not in known]
    declared.tools[:0] = [Tool(name, is_function=True) for name in declared.without_role]
    if declared.functions and not functions:
        name = next(iter(declared.functions)).__name__
        raise UsageError(
            f"A command runs in a process of its own, so the function {name} cannot be passed to it. "
            f'Give the name that the model sees instead, as in "{name}".'
        )
    return declared


def target_name(tool: object) -> str:
    """Return the name by which a check or a fault refers to this tool."""
    tool = _unwrapped(tool)
    return tool if isinstance(tool, str) else name_of(resolve(tool))


def refuse_undeclared_functions(cassette: Cassette, declared: Declarations, frontend: FrontendName) -> None:
    """Raise if the cassette has calls of a function that was declared then, and would really run now."""
    registry, parents = declared.tool_registry(), {step.parent for step in cassette.trunk}
    names = {
        clip(short_name(step.request.name))
        for step in cassette.trunk
        if step.kind == "function" and isinstance(step.request, FunctionRequest)
        if step.parent is None and step.index not in parents
        if registry.declared(step.kind, step.request) is None
        and not registry.is_live(step.kind, step.request)
    }
    if names and names <= set(map(short_name, declared.likely_names)):
        raise Mismatch(
            f"The cassette holds calls of {listed(sorted(names))}, which is no longer declared.\n"
            f"{rename_advice(declared.likely_names, frontend)}"
        )
    if names:
        raise Mismatch(
            f"The cassette holds calls of {listed(sorted(names))}, which is no longer declared and would "
            "really run. Declare it in `reads` or `effects`. If it is gone, record again."
        )


def _unwrapped(tool: object) -> object:
    return tool.tool if isinstance(tool, Effect | Read) else tool


def _host(text: str, option: str) -> str:
    host = urlsplit(text).netloc if "://" in text else text
    if not _HOST.fullmatch(host):
        raise UsageError(
            f"`{option}` holds {text!r}, which is not a host. "
            'Write "example.com", "*.example.com", "localhost:5432" or the path of a Unix socket.'
        )
    return host


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check_arguments(function: FunctionType, given: Effect | Read) -> None:
    """Refuse a `skip`, `identity` or `key` that names an argument which the function does not take."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    named = [name.partition(".")[0] for name in _as_tuple(given.skip)]
    if isinstance(given, Effect):
        named += [*_as_tuple(given.identity or ()), *filter(None, [given.key])]
    for name in named:
        if name not in parameters and not (name in ("self", "cls") and inspect.ismethod(given.tool)):
            raise UsageError(
                f"{function.__name__} has no argument {name!r}. It has: {', '.join(parameters) or 'none'}."
            )
