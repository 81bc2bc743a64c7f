"""Handles a tool whose module is imported only after the model has asked for it, as an RQ job's is.

A recording finds such a tool when its module is imported. A replay has to know sooner that the tool will not
run unseen, so it reads the module's source, and counts the tool as found if that still defines it.
"""

import functools
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from harness.core.tool_search import FoundTool, WantedTool
from harness.taps.inside import user_imports
from harness.taps.inside.scope import OUTSIDE, Owner, entered

if TYPE_CHECKING:
    from harness.taps.tool_port import Finder, ToolPort


def not_found(wanted: Sequence[WantedTool], found: Sequence[FoundTool]) -> list[WantedTool]:
    """Return the tools for which no function has the right name."""
    names = {tool.name for tool in found if tool.kind in ("name", "declared")}
    return [tool for tool in wanted if tool.name not in names]


def expected(missing: Sequence[WantedTool], known: Mapping[str, Sequence[str]]) -> list[FoundTool]:
    """Return the known functions of these tools that are certain to be found when they are imported."""
    return [
        FoundTool(tool.name, function)
        for tool in missing
        for function in dict.fromkeys(known.get(tool.name, ()))
        if function.endswith(f":{tool.name}")
        and user_imports.will_define(function.partition(":")[0], tool.name)
    ]


class LateFinder:
    """Wraps the finder of the agent's own process, and calls it again when a tool may have been imported."""

    def __init__(self, owner: Owner, tools: "ToolPort", finder: "Finder") -> None:
        self._owner = owner
        self._tools = tools
        self._finder = finder
        self._wanted: dict[str, WantedTool] = {}
        self._modules: set[str] = set()

    @property
    def searched(self) -> list[str]:
        """The names that it has been asked for."""
        return list(self._wanted)

    def __call__(self, wanted: Sequence[WantedTool]) -> Sequence[FoundTool]:
        found = self._finder(wanted)
        if not wanted or self._owner.closed:
            return found
        if not self._wanted:
            watch = functools.partial(user_imports.install, self._modules.__contains__, self._on_import)
            self._owner.install(watch)
        self._wanted |= {tool.name: tool for tool in wanted}
        missing = not_found(wanted, found)
        later = expected(missing, self._tools.known_functions()) if missing else []
        self._modules.update(tool.function.partition(":")[0] for tool in later)
        return [*found, *later]

    def _on_import(self, module: ModuleType) -> None:
        with entered(OUTSIDE):
            source = user_imports.source_of(module) or ""
            wanted = [tool for name, tool in self._wanted.copy().items() if name in source]
            if wanted and not self._owner.closed:
                self._tools.add_found(self._finder(wanted))
