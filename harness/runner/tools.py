"""Turns the tools that a user names into what the pipeline and the function tap need."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from types import FunctionType
from urllib.parse import urlsplit

from harness.core.errors import UsageError
from harness.core.mcp import PREFIX
from harness.core.tool_decorator import declared_in_place
from harness.core.tools import Effect, Read, Role, Tool, is_route, short_name
from harness.engine.toolbox import Toolbox, address
from harness.runner.options import Options
from harness.taps.functions import name_of, resolve
from harness.taps.inside.hosts import host_matches

_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_MCP_NAME = re.compile(r"[\w.-]+")
_HOST = re.compile(r"(\*\.)?[\w.-]+(:\d+)?|\[[0-9a-fA-F:.]+\](:\d+)?|::1")


@dataclass
class Tapped:
    skip: tuple[str, ...] = ()
    types: tuple[type, ...] = ()


@dataclass
class Declarations:
    tools: list[Tool] = field(default_factory=list)
    functions: dict[FunctionType, Tapped] = field(default_factory=dict)
    live: list[str] = field(default_factory=list)
    live_hosts: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    answers: dict[str, object] = field(default_factory=dict)
    bare_names: dict[str, str] = field(default_factory=dict)
    """Each must turn out to be an MCP tool's. The value is the option that holds it."""
    reaches_functions: bool = True

    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, self.live, self.is_live_host)

    def is_live_host(self, host: str, port: int | None) -> bool:
        return bool(self.live_hosts) and any(host_matches(pattern, host, port) for pattern in self.live_hosts)

    def is_ignored(self, url: str) -> bool:
        return bool(self.ignored) and any(host_matches(pattern, *address(url)) for pattern in self.ignored)

    def add(self, given: object, role: Role, option: str) -> None:
        if not isinstance(given, Effect | Read):
            given = Read(given) if role == "read" else Effect(given)
        target = self.target(given.tool, option)
        raises = f"{given.raises.__module__}:{given.raises.__qualname__}" if given.raises else None
        if not is_route(target) and not target.startswith(PREFIX):
            function = resolve(given.tool)
            _check_arguments(function, given)
            self.functions[function] = Tapped(_names(given.skip), (given.raises,) if given.raises else ())
        alias = name if isinstance(name := getattr(given.tool, "name", None), str) else None
        if isinstance(given, Read):
            self.tools.append(Tool(target, "read", raises=raises, alias=alias))
            return
        if role == "read":
            raise UsageError(f"`reads` holds an Effect, {short_name(target)}. Move it to `effects`.")
        undo = None if given.undo is None else self.target(given.undo, "undo")
        identity = None if given.identity is None else _names(given.identity)
        self.tools.append(Tool(target, role, identity, given.key, given.idempotent, undo, raises, alias))

    def give_role(self, target: str, role: Role) -> None:
        """What `effects` says of its identity and its key still holds."""
        known = next((tool for tool in reversed(self.tools) if tool.target == target), Tool(target))
        self.tools.append(replace(known, role=role))

    def target(self, tool: object, option: str) -> str:
        if isinstance(tool, str) and (is_route(tool) or tool.startswith(PREFIX)):
            return tool
        if isinstance(tool, str) and _MCP_NAME.fullmatch(tool):
            self.bare_names.setdefault(tool, option)
            return PREFIX + tool
        if isinstance(tool, str) and not _FUNCTION_NAME.fullmatch(tool):
            raise UsageError(
                f"`{option}` holds {tool!r}, which names no tool. Pass the function itself, "
                '"module:function", a route such as "POST */refunds", or the name of an MCP tool.'
            )
        function = resolve(tool)
        self.functions.setdefault(function, Tapped())
        return name_of(function)

    def named(self, tool: object, option: str) -> str:
        """A function that is declared already may go by its bare name."""
        known = (name for name in map(name_of, self.functions) if short_name(name) == tool)
        return next(known, None) or self.target(
            tool.tool if isinstance(tool, Effect | Read) else tool, option
        )


def declare(options: Options, *, functions: bool) -> Declarations:
    """`functions` says whether the agent runs in this process, where `@tool` functions can be tapped."""
    declared = Declarations(
        ignored=[_host(host, "ignore") for host in options.ignore], reaches_functions=functions
    )
    if functions:
        for given in declared_in_place():
            declared.add(given, "read" if isinstance(given, Read) else "effect", "tool")
    for tool in options.reads:
        declared.add(tool, "read", "reads")
    for tool in options.effects:
        declared.add(tool, "effect", "effects")
    for undo in [tool.undo for tool in declared.tools if tool.undo]:
        declared.give_role(undo, "undo")
    if options.escalation is not None:
        declared.give_role(declared.named(options.escalation, "escalation"), "escalation")
    declared.answers = {declared.named(tool, "answers"): answer for tool, answer in options.answers.items()}
    for tool in options.live:
        if isinstance(tool, str) and tool.startswith(PREFIX):
            declared.live.append(tool)
        elif isinstance(tool, str) and not is_route(tool) and not _FUNCTION_NAME.fullmatch(tool):
            named = [name_of(one) for one in declared.functions if short_name(name_of(one)) == tool]
            declared.live += named or [PREFIX + tool] * bool(_MCP_NAME.fullmatch(tool))
            declared.live_hosts += [] if named else [_host(tool, "live")]
        else:
            declared.live.append(declared.target(getattr(tool, "tool", tool), "live"))
    known = {tool.target for tool in declared.tools}
    declared.tools[:0] = [Tool(name) for name in map(name_of, declared.functions) if name not in known]
    if declared.functions and not functions:
        names = ", ".join(short_name(name_of(function)) for function in declared.functions)
        raise UsageError(
            f"A command's functions are out of reach, so {names} would really run. "
            'Run the agent as a callable, or declare its HTTP calls instead, as in "POST */refunds".'
        )
    return declared


def target_text(tool: object) -> str:
    """What a check or a fault calls this tool."""
    tool = tool.tool if isinstance(tool, Effect | Read) else tool
    return tool if isinstance(tool, str) else name_of(resolve(tool))


def _host(text: str, option: str) -> str:
    host = urlsplit(text).netloc if "://" in text else text
    if not _HOST.fullmatch(host):
        raise UsageError(
            f"`{option}` holds {text!r}, which is not a host. "
            'Write "example.com", "*.example.com" or "localhost:5432".'
        )
    return host


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _check_arguments(function: FunctionType, given: Effect | Read) -> None:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    named = list(_names(given.skip))
    if isinstance(given, Effect):
        named += [*_names(given.identity or ()), *filter(None, [given.key])]
    for name in named:
        if name not in parameters:
            raise UsageError(
                f"{function.__name__} has no argument {name!r}. It has: {', '.join(parameters) or 'none'}."
            )
