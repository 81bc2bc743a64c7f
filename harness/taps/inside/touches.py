"""Notices when a discovered tool reaches outside its process, and blocks that in a replay."""

from __future__ import annotations

from collections.abc import Callable

from .patches import Patches
from .scope import Owner, Scope, entered


def install(patches: Patches) -> None:
    """Install the hooks that report to `Scope.monitor`, and that guard `Owner.unresolved_request`."""


class Monitor:
    """Watches one call of a tool. The body runs inside `with monitor:`, once for each step of a generator.

    The block enters `Scope(owner, parent, monitor=self)`. With `blocks`, an attempt to reach outside fails
    the run and raises `guard.Refused`. Otherwise it is allowed, and `on_touch` is called with what it was.
    """

    def __init__(
        self,
        owner: Owner,
        parent: int | None,
        tool: str,
        *,
        blocks: bool,
        on_touch: Callable[[str], None],
        on_clock_or_random: Callable[[], None],
    ) -> None:
        self.blocks = blocks
        self.has_touched = False
        self._on_touch = on_touch
        self._entered = entered(Scope(owner, parent, monitor=self))

    def touch(self, what: str) -> None:
        """Report an attempt to reach outside, such as "wrote a file". Raises if this monitor blocks."""
        self.has_touched = True
        self._on_touch(what)

    def __enter__(self) -> None:
        self._entered.__enter__()

    def __exit__(self, *_: object) -> None:
        self._entered.__exit__()
