"""The side of a run on which its agent's threads work, wait and are stopped."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from harness.core.cassette import Status
from harness.core.errors import CheckFailed
from harness.core.events import Left
from harness.core.journal import Journal
from harness.core.text import clip
from harness.engine.pipeline import Pipeline
from harness.runner.driving.result import Result
from harness.runner.driving.stopping import Stopper
from harness.runner.tools import Declarations
from harness.taps.inside.processes import forked
from harness.taps.inside.scope import Job, RunEnded
from harness.taps.owner import FORKED, LocalOwner


class Stage(ABC):
    """All that driving a callable needs. A `Session` is one, and a crash's fork has one of its own."""

    pipeline: Pipeline
    has_deadline = False

    def __init__(
        self, owner: LocalOwner, declared: Declarations, stop: Callable[[], Any] | None, *, is_scenario: bool
    ) -> None:
        self.owner = owner
        self.declared = declared
        self.is_scenario = is_scenario
        self.stopper = Stopper(self, stop)
        self.job = Job("the agent")
        self.result: Result | None = None
        """Set once the agent has ended by itself. Whatever the harness ends after that was left behind."""
        self.left_running: list[Job] = []
        """Its threads that were still working then."""
        self.cut_short: tuple[Status, str] | None = None
        """Why the harness ended the run, if it had to."""
        self.on_cut_short: Callable[[], None] = lambda: None
        self.over = threading.Event()

    @property
    @abstractmethod
    def journal(self) -> Journal: ...

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def returned(self, result: Result) -> None: ...

    @abstractmethod
    def cut(self, status: Status, reason: str) -> None:
        """End the run without the agent's consent."""

    @abstractmethod
    def note_servers(self) -> None:
        """Count the MCP servers that are still open as left behind."""

    def overdue(self) -> str | None:
        """Why the run counts as hung, once its deadline has passed."""
        return None

    def note_left(self, words: str, name: str) -> None:
        """`words` has {} in the place of the name."""
        name = clip(self.pipeline.parts.scrubber.text(name), 80)
        self.pipeline.note(Left(self.now(), words.format(name)))

    def wait(self, seconds: float | None) -> None:
        if self.over.wait(seconds):
            raise RunEnded

    async def await_(self, seconds: float | None) -> None:
        if "trio" in sys.modules and "anyio" in sys.modules:
            await sys.modules["anyio"].sleep(float("inf") if seconds is None else seconds)
            return
        import asyncio

        await (asyncio.get_running_loop().create_future() if seconds is None else asyncio.sleep(seconds))

    def has_cancelled(self) -> bool:
        return self.stopper.has_cancelled

    def stop(self) -> None:
        self.stopper.stop()

    async def astop(self) -> None:
        await self.stopper.astop()

    def _refuse_a_copy(self) -> None:
        if forked(self.owner):
            self.owner.refuse(FORKED)
            raise CheckFailed(FORKED)
