"""Turns the tools that a user names in the options into what the pipeline and the function tap need."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from urllib.parse import urlsplit

from harness.core.cassette import Cassette
from harness.core.errors import UsageError
from harness.core.mcp import PREFIX, Catalogue
from harness.core.text import clip, listed
from harness.core.tool_decorator import decorated_tools
from harness.core.tools import Effect, Read, Role, Tool, is_route, short_name
from harness.engine.tool_registry import ToolRegistry, address
from harness.engine.unseen_tools import unseen_tools
from harness.runner.options import Options
from harness.taps.functions import name_of, resolve
from harness.taps.inside.hosts import host_matches

_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_MCP_NAME = re.compile(r"[\w.-]+")
_HOST = re.compile(r"(\*\.)?[\w.-]+(:\d+)?|\[[0-9a-fA-F:.]+\](:\d+)?|::1")
_MCP_PROTOCOL_NAMES = ("initialize", "unprompted")
_WAYS_TO_NAME_A_TOOL = (
    'Pass the function itself, "module:function", a route such as "POST */refunds", '
    "or the name of an MCP tool."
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
    """Names that must turn out to belong to MCP tools, each with the option that holds it."""
    reaches_functions: bool = True
    """Whether the agent runs in this process, where its functions can be intercepted."""

    def tool_registry(self) -> ToolRegistry:
        """Return the tools in the form that the engine uses."""
        return ToolRegistry(self.tools, self.live, self.is_live_host)

    def is_live_host(self, host: str, port: int | None) -> bool:
        return bool(self.live_hosts) and any(host_matches(pattern, host, port) for pattern in self.live_hosts)

    def is_ignored(self, url: str) -> bool:
        return bool(self.ignored) and any(host_matches(pattern, *address(url)) for pattern in self.ignored)

    def add(self, given: object, role: Role, option: str) -> None:
        """Declare one entry of `reads` or `effects`."""
        if not isinstance(given, Effect | Read):
            given = Read(given) if role == "read" else Effect(given)
        target = self.target(given.tool, option)
        raises = f"{given.raises.__module__}:{given.raises.__qualname__}" if given.raises else None
        if not is_route(target) and not target.startswith(PREFIX):
            function = resolve(given.tool)
            _check_arguments(function, given)
            self.functions[function] = Tapped(_as_tuple(given.skip), (given.raises,) if given.raises else ())
        alias = getattr(given.tool, "name", None)
        if not isinstance(alias, str):
            alias = None
        if isinstance(given, Read):
            self.tools.append(Tool(target, "read", raises=raises, alias=alias))
            return
        if role == "read":
            raise UsageError(f"`reads` holds an Effect, {short_name(target)}. Move it to `effects`.")
        undo = None if given.undo is None else self.target(given.undo, "undo")
        identity = None if given.identity is None else _as_tuple(given.identity)
        self.tools.append(Tool(target, role, identity, given.key, given.idempotent, undo, raises, alias))

    def add_live(self, given: object) -> None:
        """Declare one entry of `live`, where a bare word may be a function, an MCP tool or a host."""
        if isinstance(given, str) and given.startswith(PREFIX):
            self.live.append(given)
        elif not isinstance(given, str) or is_route(given) or _FUNCTION_NAME.fullmatch(given):
            self.live.append(self.target(getattr(given, "tool", given), "live"))
        elif functions := self._functions_called(given):
            self.live += functions
        else:
            if _MCP_NAME.fullmatch(given):
                self.live.append(PREFIX + given)
            self.live_hosts.append(_host(given, "live"))

    def set_role(self, target: str, role: Role) -> None:
        """Give a tool a role, and keep what `effects` says about its identity and its key."""
        known = next((tool for tool in reversed(self.tools) if tool.target == target), Tool(target))
        self.tools.append(replace(known, role=role))

    def target(self, tool: object, option: str) -> str:
        """Return the tool's name in the journal. A function is also marked to be intercepted."""
        if isinstance(tool, str) and (is_route(tool) or tool.startswith(PREFIX)):
            return tool
        if isinstance(tool, str) and _MCP_NAME.fullmatch(tool):
            self.bare_names.setdefault(tool, option)
            return PREFIX + tool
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

    def unknown_mcp_name(self, catalogue: Catalogue) -> str | None:
        """Return a message if a bare name belongs to no MCP tool.

        Otherwise a Python function that is given by its bare name would go undeclared, and really run.
        """
        known = catalogue.names()
        for name, option in self.bare_names.items():
            if name in known:
                continue
            message = f"`{option}` holds {clip(repr(name))}, which names no tool. {_WAYS_TO_NAME_A_TOOL}"
            if known:
                tools = sorted(tool for tool in known if "/" not in tool and tool not in _MCP_PROTOCOL_NAMES)
                message += (
                    f" The MCP servers have: {listed(tools, 20)}. "
                    f'Write "mcp:{clip(name)}" for one that they do not list.'
                )
            return message
        return None

    def _functions_called(self, name: str) -> list[str]:
        return [full_name for full_name in map(name_of, self.functions) if short_name(full_name) == name]


def declare(options: Options, *, functions: bool) -> Declarations:
    """Resolve the tools in the options. `functions` says whether the agent runs in this process."""
    declared = Declarations(
        ignored=[_host(host, "ignore") for host in options.ignore], reaches_functions=functions
    )
    if functions:
        for given in decorated_tools():
            declared.add(given, "read" if isinstance(given, Read) else "effect", "tool")
    for tool in options.reads:
        declared.add(tool, "read", "reads")
    for tool in options.effects:
        declared.add(tool, "effect", "effects")
    for undo in [tool.undo for tool in declared.tools if tool.undo]:
        declared.set_role(undo, "undo")
    if options.escalation is not None:
        declared.set_role(declared.target_or_known(options.escalation, "escalation"), "escalation")
    for tool, answer in options.answers.items():
        declared.answers[declared.target_or_known(tool, "answers")] = answer
    for tool in options.live:
        declared.add_live(tool)
    known = {tool.target for tool in declared.tools}
    declared.tools[:0] = [Tool(name) for name in map(name_of, declared.functions) if name not in known]
    if declared.functions and not functions:
        names = ", ".join(short_name(name_of(function)) for function in declared.functions)
        raise UsageError(
            f"A command's functions are out of reach, so {names} would really run. "
            'Run the agent as a callable, or declare its HTTP calls instead, as in "POST */refunds".'
        )
    return declared


def target_name(tool: object) -> str:
    """Return the name by which a check or a fault refers to this tool."""
    tool = _unwrapped(tool)
    return tool if isinstance(tool, str) else name_of(resolve(tool))


def unseen_tool_names(cassette: Cassette, declared: Declarations) -> list[str]:
    """Return the undeclared tools whose results reached the model with no recorded call behind them."""
    known = {short_name(tool.target).rpartition(".")[2] for tool in declared.tools} | {*declared.live_hosts}
    if "unseen" not in cassette.derived:
        cassette.derived["unseen"] = unseen_tools(cassette.trunk)
    return [name for name in cassette.derived["unseen"] if name not in known]


def refuse_unseen_tools(cassette: Cassette, declared: Declarations, activity: str) -> None:
    """Raise if a sweep or trials would run such a tool for real, again and again."""
    unseen = [clip(name) for name in unseen_tool_names(cassette, declared)]
    if not unseen:
        return
    if declared.reaches_functions:
        remedy = (
            "Declare it in `reads` or `effects` and record again; or, if it is harmless, list it under "
            f'`live`: live=["{unseen[0]}"].'
        )
    else:
        remedy = (
            f'If it is harmless, list it under `live`: --live {unseen[0]}, or live=["{unseen[0]}"]. If not, '
            "run the agent as a callable and declare it, since a command's functions are out of reach."
        )
    raise UsageError(
        f"The {activity} cannot start: the model gets results from {listed(unseen)}, but the cassette has no "
        f"such call, so that code would really run every time, unseen. {remedy}"
    )


def _unwrapped(tool: object) -> object:
    return tool.tool if isinstance(tool, Effect | Read) else tool


def _host(text: str, option: str) -> str:
    host = urlsplit(text).netloc if "://" in text else text
    if not _HOST.fullmatch(host):
        raise UsageError(
            f"`{option}` holds {text!r}, which is not a host. "
            'Write "example.com", "*.example.com" or "localhost:5432".'
        )
    return host


def _as_tuple(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check_arguments(function: FunctionType, given: Effect | Read) -> None:
    """Refuse a `skip`, `identity` or `key` that names an argument which the function does not take."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    named = list(_as_tuple(given.skip))
    if isinstance(given, Effect):
        named += [*_as_tuple(given.identity or ()), *filter(None, [given.key])]
    for name in named:
        if name not in parameters:
            raise UsageError(
                f"{function.__name__} has no argument {name!r}. It has: {', '.join(parameters) or 'none'}."
            )
