"""Compares a function's parameters with the schema of a tool."""

from collections.abc import Collection
from types import FunctionType
from typing import Any

from harness.core.tool_search import WantedTool
from harness.taps.inside.swap import Parameters


class Signature:
    """The parameters of a function that are left for its caller to supply."""

    def __init__(self, function: FunctionType, bound: Collection[str] = ()) -> None:
        positional, star, keyword, double_star = Parameters.of(function.__code__)
        optional = {*positional[len(positional) - len(function.__defaults__ or ()) :]}
        optional.update(function.__kwdefaults__ or ())
        supplied = {*bound, *(name for name in positional[:1] if name in ("self", "cls"))}
        self.names = {*positional, *keyword} - supplied
        self.required = self.names - optional
        self.takes_any = bool(star or double_star)

    def names_parameters_of(self, tool: WantedTool) -> bool:
        """Return whether it spells out the tool's parameters. It may also take a context."""
        if not tool.parameters:
            return len(self.required) <= 1
        return self.names.issuperset(tool.required or tool.parameters)

    def accepts(self, tool: WantedTool) -> bool:
        """Return whether it can be called with the tool's arguments by name."""
        takes_the_rest = self.takes_any and len(self.required.difference(tool.parameters)) <= 1
        return takes_the_rest or self.names_parameters_of(tool)

    def could_accept(self, tool: WantedTool) -> bool:
        """Return whether it could take the tool's arguments under other names, or as one object."""
        has_room = bool(self.names) and len(self.required) <= max(len(tool.parameters), 1) + 1
        return has_room or self.accepts(tool)

    def equals(self, tool: WantedTool) -> bool:
        """Return whether the tool has parameters, and they are all that the function needs."""
        parameters = set(tool.parameters)
        return bool(parameters) and self.required <= parameters <= self.names


def defaults_of(function: FunctionType) -> dict[str, Any]:
    """Return the default value of each parameter that has one."""
    positional = Parameters.of(function.__code__).positional
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    return defaults | (function.__kwdefaults__ or {})
