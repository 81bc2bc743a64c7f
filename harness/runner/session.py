"""A run in progress: the `Port` behind its taps."""

import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.core.cassette import Status
from harness.core.errors import CheckFailed
from harness.core.events import Answered, Event, Returned
from harness.core.exchange import FunctionRequest, Json, WireRequest
from harness.core.journal import Journal
from harness.core.text import listed
from harness.engine.matching.misses import describe_call
from harness.engine.pipeline import Pipeline
from harness.runner.driving.mcp import note_servers, switchboard
from harness.runner.driving.result import Result
from harness.runner.driving.stopping import Stopper
from harness.runner.plan import Plan
from harness.runner.recording import Recorder
from harness.runner.scenarios.answers import Answers
from harness.runner.scenarios.branches import save_branch
from harness.store.journals import JournalFile, state_folder
from harness.taps.inside.processes import forked
from harness.taps.inside.scope import OUTSIDE, Job, RunEnded, entered
from harness.taps.owner import FORKED, LocalOwner
from harness.taps.port import Call

if TYPE_CHECKING:
    from harness.runner.watching import Lookout

real_time = time.monotonic  # Taken now, because a run's clock replaces it.

_LATE = "Make the agent wait for its threads and tasks, or stop them, before it returns."


class Session:
    def __init__(self, plan: Plan, scratch: Path) -> None:
        self.plan = plan
        self.scratch = scratch
        self.owner = LocalOwner(self, scratch, plan.declared.live_hosts, recording=plan.goes_live)
        self.owner.ignored = plan.declared.ignored
        self.owner.wants_clock = plan.may_wait and not plan.recording
        self.cut_short: tuple[Status, str] | None = None
        """Why the harness ended the run, if it had to."""
        self.on_cut_short: Callable[[], None] = lambda: None
        self.over = threading.Event()
        self.skipped = 0.0
        self.result: Result | None = None
        """Set once the agent has ended by itself. Whatever the harness ends after that was left behind."""
        self.returned_at: float | None = None
        self.job = Job("the agent")
        self.left_running: list[Job] = []
        self.is_command = False
        self.grace = 0.0
        """Real seconds on top of the deadline, while the agent is starting again."""
        self.stopper = Stopper(self)
        self.mcp = switchboard(self, plan)
        self.followers: list[Callable[[Event], None]] = []
        """Each hears of an event once it is on disk."""
        scrubber = plan.scrubber(scratch)
        started = plan.started(scrubber)
        journal = Journal(started)
        self.answers = Answers(plan.declared.answers, plan.declared.toolbox(), scrubber)
        parts, self.matcher = plan.parts(scrubber, journal, self.answers)
        self.lookout = _lookout(plan, scratch, started.run_id, self.owner)
        self.file = JournalFile(state_folder(plan.root) / "runs", started)
        try:
            self.recorder = Recorder(plan.path, plan.header(started.task)) if plan.recording else None
        except BaseException:
            self.file.close()
            raise
        self.secrets_at_first = parts.scrubber.redactor.learned
        self.had_late_secrets = False
        self._began = self._active = real_time()
        self.pipeline = Pipeline(journal, parts, self.now, self._write)
        if self.lookout is not None:
            self.lookout.begin(self.pipeline)
            self.followers.append(self.lookout.follow)

    @property
    def journal(self) -> Journal:
        return self.pipeline.journal

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        if forked(self.owner):
            self.owner.refuse(FORKED)
            raise CheckFailed(FORKED)
        if isinstance(request, WireRequest) and self.plan.declared.is_ignored(request.url):
            return self.pipeline.ignore()
        if isinstance(request, WireRequest) and (passage := self.mcp.over_http(request, parent)):
            return passage
        with entered(OUTSIDE), self.pipeline.lock:
            if self.owner.closed:
                late = describe_call(*self.pipeline.parts.intake.request(request))
                self.pipeline.problem("late", f"After the run had ended, the agent called {late}. {_LATE}")
            elif not self.over.is_set():
                call: Call = self.pipeline.open(request, parent)
                if not self.pipeline.must_end:
                    return call
        if not self.owner.closed:
            is_off = self.journal.off_recording is not None
            self.cut("failed", "it left the recording" if is_off else "the harness ended it at a ceiling")
        raise RunEnded

    def returned(self, result: Result, left_running: list[Job]) -> None:
        with self.pipeline.lock:
            if self.cut_short is None:
                self.result, self.returned_at, self.left_running = result, self.now(), left_running
                self.owner.has_returned = True
                self.pipeline.note(Returned(self.returned_at))

    def report(self, kind: Literal["bypass", "unsupported", "upstream"], message: str) -> None:
        self.pipeline.problem("late" if self.journal.ended else kind, message)

    def now(self) -> float:
        return real_time() - self._began + self.skipped

    def skip(self, seconds: float) -> None:
        self.skipped += seconds

    def idle_for(self) -> float:
        return real_time() - self._active

    def is_holding(self) -> bool:
        return bool(self.pipeline.held)

    def hang(self) -> None:
        self.cut("hung", f"it waits for ever on {self.pending()}")

    def is_overdue(self) -> bool:
        """The deadline for waits that no clock can see. A recorded silence gets as long as it took."""
        with self.pipeline.lock:
            answers = [self.journal.entries[call.index].answer for call in self.pipeline.held]
        silence = max((answer.duration for answer in answers if answer), default=0)
        injector = self.pipeline.parts.injector
        is_struck = injector is not None and injector.has_fired and not self.pipeline.is_waiting_on_live
        return (
            bool(answers) or is_struck
        ) and self.idle_for() > silence + self.grace + self.plan.options.deadline

    def overdue_reason(self) -> str:
        remedy = "if it has a longer time limit that the harness cannot see, raise `deadline`"
        if failure := self.owner.clock and self.owner.clock.failure:
            remedy = f"the run's clock broke with {failure!r}, which is a bug in replay-harness"
        return (
            f"it was still waiting on {self.pending()} after {self.idle_for():.0f} s of real time ({remedy})"
        )

    def pending(self) -> str:
        with self.pipeline.lock:
            entries = [
                self.journal.entries[index] for index in sorted(one.index for one in self.pipeline.held)
            ]
        calls = [f"step {one.index}, {describe_call(one.kind, one.request)}" for one in entries]
        return listed(calls, 3) or "something that is not a call"

    def cut(self, status: Status, reason: str) -> None:
        """End the run without the agent's consent."""
        with self.pipeline.lock:
            if self.cut_short is not None or self.over.is_set():
                return
            self.cut_short = status, reason
        if self.owner.clock is not None:
            self.owner.clock.end()
        self.over.set()
        self.on_cut_short()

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

    def note_servers(self) -> None:
        note_servers(self)

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        return self.lookout.intend(message) if self.lookout else {}

    def _write(self, event: Event) -> None:
        self._active = real_time()
        if self.recorder is not None and isinstance(event, Answered):
            self.recorder.draft.add(self.journal.entries[event.index].as_exchange())
        if self.plan.purse is not None and isinstance(event, Answered) and event.evidence == "live":
            self.plan.purse.add(event.cost)
            with entered(OUTSIDE):
                save_branch(self)
        self.file.add(event)
        if self.journal.ended is not None:
            self.file.close()
        for follow in self.followers:
            follow(event)


def _lookout(plan: Plan, scratch: Path, run_id: str, owner: LocalOwner) -> "Lookout | None":
    if not plan.options.watch:
        return None
    from harness.runner.watching import Lookout

    lookout = Lookout(plan, scratch, run_id)
    owner.watch = lookout.settings()
    return lookout
