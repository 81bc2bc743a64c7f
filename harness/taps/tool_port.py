"""Defines `ToolPort`, through which the code that discovers tools talks to its run.

A model request names its tools. Before the agent gets the reply, the run passes those names to every
`Finder`, which looks for the functions behind them in its own process and intercepts them. Each time that
such a function is called, its tap asks the run for the `Handling` of that call.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from harness.core.exchange import Json
from harness.core.tool_search import FoundTool, WantedTool
from harness.core.tools import Handling

Finder: TypeAlias = Callable[[Sequence[WantedTool]], Sequence[FoundTool]]
"""Intercepts the functions behind these tools, and returns them.

It may return other tools too. A code-writing agent names no tools in its requests, so the list is then empty,
and the finder returns the tool objects of the frameworks that it knows.

It is called on whichever thread opened the model call, which may be the thread of the proxy's event loop.
"""


class ToolPort(Protocol):
    """The part of a run that keeps track of discovered tools."""

    def add_finder(self, finder: Finder, *, at_every_call: bool = False) -> None:
        """Register a process's finder. If any tools are wanted already, it is called with them at once.

        With `at_every_call`, it is called at each model call, even if no new tool is wanted. That suits a
        finder for processes that come and go.
        """

    def known_functions(self) -> dict[str, list[str]]:
        """Return the functions that have been found or recorded so far, by the name that the model sees."""

    def remove_finder(self, finder: Finder) -> None:
        """Unregister the finder of a process that has ended."""

    def add_found(self, tools: Sequence[FoundTool]) -> None:
        """Report tools that were intercepted without being asked for, such as when they were created."""

    def handling(self, function: str, arguments: dict[str, Json]) -> Handling:
        """Return what to do with one call of `FoundTool.function`, given its arguments as they are stored."""

    def touched(self, function: str, what: str) -> None:
        """Report that an observed call reached outside its process. `what` is like "wrote a file"."""

    def reached(self, step: int, report: dict[str, Json]) -> None:
        """Report the files and hosts that a call's own code has reached, as `Observation` has logged them."""

    def used_clock_or_random(self, function: str) -> None:
        """Report that an observed call read the clock or a random number, so its result may not repeat."""

    def unresolved_request(self) -> str | None:
        """Return a tool that the model has just asked for and that nothing intercepts, if this is a replay.

        While there is one, the agent's own code may be running that tool, so it must not write files or start
        processes.
        """
