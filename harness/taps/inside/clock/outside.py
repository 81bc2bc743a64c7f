"""What the clock asks of the run, and tells it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Quiet(NamedTuple):
    quiet: bool
    """Whether the run has nothing to do: no unread request, no unsent reply, no real call, no stop."""
    next: float | None
    """Seconds until the earliest delayed delivery is due."""
    holding: bool
    """Whether some call is being kept waiting for a reply that will never come."""


class Outside(Protocol):
    """Called on the clock's own thread, one call at a time, and never once the clock has ended."""

    def poll(self) -> Quiet: ...

    def skip(self, seconds: float) -> None:
        """Move the journal's time ahead and wake the deliveries that are due. The agent waits meanwhile."""

    def hang(self) -> None:
        """The agent waits for ever."""


class RemoteOutside:
    """The run, as a child process reaches it."""

    def __init__(self, ask: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self._ask = ask

    def poll(self) -> Quiet:
        answer = self._ask({"op": "poll"})
        return Quiet(answer["quiet"], answer["next"], answer["holding"])

    def skip(self, seconds: float) -> None:
        self._ask({"op": "skip", "seconds": seconds})

    def hang(self) -> None:
        self._ask({"op": "hang"})
