"""`harness.intent`. Production code imports this, so it loads almost nothing."""

import sys
from contextlib import suppress
from typing import Any, Self

# A child process imports the hooks under a different package name. A run in this process comes first.
_HOOKS = ("harness.taps.inside", "_harness_inside")


class intent:
    """Say why the agent is about to change watched state. Outside a run it does nothing.

    It lasts until the next intent or the end of the tool call. Used in a `with`, it lasts for the block.
    """

    def __init__(self, text: str) -> None:
        self._owner: Any = None
        for package in _HOOKS:
            write_hooks = sys.modules.get(f"{package}.write_hooks")
            if write_hooks and (scope := write_hooks.watching()):
                self._owner, self._current = scope.owner, write_hooks.intent
                self._outer = self._current.get()
                self._number = self._send(text=str(text), step=scope.parent, outer=self._outer)
                self._current.set(self._number)
                break

    def __enter__(self) -> Self:
        if self._owner is not None:
            self._send(enter=self._number)
        return self

    def __exit__(self, *_: object) -> None:
        if self._owner is not None:
            self._send(leave=self._number)
            self._current.set(self._outer)

    def _send(self, **message: object) -> int | None:
        with suppress(OSError):  # The run is over.
            number: int | None = self._owner.intend({"op": "intent", **message}).get("number")
            return number
        return None
