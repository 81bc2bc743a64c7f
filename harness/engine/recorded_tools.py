"""Says what a cassette shows about the tools that its model asked for. `discovery` decides what follows."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionRequest
from harness.core.tools import DiscoveredTool, short_name
from harness.engine.model_calls import calls_in
from harness.engine.tool_registry import ToolRegistry
from harness.engine.unseen_tools import each_unseen_call

_RECORDED_EARLIER = "was answered from an earlier recording"


class RecordedTools:
    """The tools in one trunk, by the names that the model sees. Each fact is worked out on first use."""

    def __init__(self, trunk: Sequence[Exchange]) -> None:
        self._trunk = trunk
        self._unseen: set[str] = set()
        self._knows_all_unseen = False

    @cached_property
    def requested(self) -> set[str]:
        """The tools that the model asked for."""
        return {call.name for step in self._trunk for call in calls_in(step)}

    @cached_property
    def called(self) -> set[str]:
        """The functions whose calls were recorded."""
        requests = (step.request for step in self._trunk)
        names = {request.name for request in requests if isinstance(request, FunctionRequest)}
        return {short_name(name).rpartition(".")[2] for name in names}

    def ran_unseen(self, name: str) -> bool:
        """Return whether a result of this tool reached the model with no recorded call behind it."""
        if name in self.called:
            return False
        if name not in self._unseen and not self._knows_all_unseen:
            for unseen in each_unseen_call(self._trunk):
                self._unseen.add(unseen)
                if unseen == name:
                    return True
            self._knows_all_unseen = True
        return name in self._unseen


def recorded_tools(cassette: Cassette | None) -> RecordedTools:
    """Return the tools of a cassette's trunk. All the runs that replay one cassette share the result."""
    if cassette is None:
        return RecordedTools(())
    tools: RecordedTools = cassette.derived.setdefault("tools", RecordedTools(cassette.trunk))
    return tools


def stored_tools(cassettes: Iterable[Cassette], registry: ToolRegistry) -> list[DiscoveredTool]:
    """Return the discovered tools that these cassettes have exchanges for. Earlier cassettes take precedence.

    That includes a tool which was declared when it was recorded and is not now, and those of an interrupted
    draft.
    """
    tools: dict[str, DiscoveredTool] = {}
    for cassette in cassettes:
        for tool in cassette.header.tools or ():
            tools.setdefault(short_name(tool.function), tool)
        exchanges = [*cassette.trunk, *(step for branch in cassette.branches for step in branch.exchanges)]
        undeclared = {
            short_name(step.request.name): step.request.name
            for step in exchanges
            if step.kind == "function" and isinstance(step.request, FunctionRequest)
        }
        undeclared = {
            name: function
            for name, function in undeclared.items()
            if name not in tools and not registry.has_declared_function(name)
        }
        requested = {call.name for step in exchanges for call in calls_in(step)} if undeclared else set()
        for name in undeclared.keys() & requested:
            tools[name] = DiscoveredTool(name, undeclared[name], _RECORDED_EARLIER)
    return [tool for name, tool in tools.items() if not registry.has_declared_function(name)]
