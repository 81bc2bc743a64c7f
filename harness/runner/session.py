"""A run in progress: the `Port` behind its taps."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.core.cassette import Status
from harness.core.errors import FileError
from harness.core.events import Answered, Event, Returned
from harness.core.exchange import FunctionRequest, Json, WireRequest
from harness.core.journal import Journal
from harness.core.text import listed
from harness.engine.matching.misses import describe_call
from harness.engine.pipeline import Pipeline
from harness.engine.secrets.late import without_late_secrets
from harness.runner.driving.mcp import note_servers, switchboard
from harness.runner.driving.result import Result
from harness.runner.driving.stage import Stage
from harness.runner.plan import Plan
from harness.runner.recording import Recorder
from harness.runner.scenarios.answers import Answers
from harness.runner.scenarios.branches import save_branch
from harness.store.journals import JournalFile, runs_folder
from harness.taps.inside.clock import real
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered
from harness.taps.owner import LocalOwner
from harness.taps.port import Call

if TYPE_CHECKING:
    from harness.runner.watching import Lookout


_LATE = "Make the agent wait for its threads and tasks, or stop them, before it returns."


class Session(Stage):
    def __init__(self, plan: Plan, scratch: Path) -> None:
        owner = LocalOwner(self, scratch, plan.declared.live_hosts, recording=plan.goes_live)
        super().__init__(owner, plan.declared, plan.options.stop, is_scenario=plan.is_scenario)
        self.plan = plan
        self.scratch = scratch
        self.has_deadline = plan.may_wait
        owner.ignored = plan.declared.ignored
        owner.wants_clock = self.has_deadline and not plan.recording
        self.skipped = 0.0
        self.grace = 0.0
        """Real seconds on top of the deadline, while the agent is starting again."""
        self.mcp = switchboard(self, plan)
        self.followers: list[Callable[[Event], None]] = []
        """Each hears of an event once it is on disk."""
        scrubber = plan.scrubber(scratch)
        started = plan.started(scrubber)
        journal = Journal(started)
        self.answers = Answers(plan.declared.answers, plan.declared.toolbox(), scrubber)
        parts, self.matcher = plan.parts(scrubber, journal, self.answers)
        self.lookout = _lookout(plan, scratch, started.run_id, self.owner)
        self.file = JournalFile(runs_folder(plan.root), started)
        try:
            self.recorder = Recorder(plan.path, plan.header(started.task)) if plan.recording else None
        except BaseException:
            self.file.close()
            raise
        self._learned, self._events_before_a_secret = scrubber.redactor.learned, 0
        self._events_stored = 0
        self._began = self._active = real.monotonic()
        self.pipeline = Pipeline(journal, parts, self.now, self._write)
        if self.lookout is not None:
            self.lookout.begin(self.pipeline)
            self.followers.append(self.lookout.follow)

    @property
    def journal(self) -> Journal:
        return self.pipeline.journal

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        self._refuse_a_copy()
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

    def returned(self, result: Result) -> None:
        with self.pipeline.lock:
            if self.cut_short is None:
                self.result, self.owner.returned_at = result, self.now()
                self.pipeline.note(Returned(self.owner.returned_at))

    def report(self, kind: Literal["bypass", "unsupported", "upstream"], message: str) -> None:
        self.pipeline.problem("late" if self.journal.ended else kind, message)

    def now(self) -> float:
        return real.monotonic() - self._began + self.skipped

    def skip(self, seconds: float) -> None:
        self.skipped += seconds

    def idle_for(self) -> float:
        return real.monotonic() - self._active

    def is_holding(self) -> bool:
        return bool(self.pipeline.held)

    def hang(self) -> None:
        self.cut("hung", f"it waits for ever on {self._pending()}")

    def overdue(self) -> str | None:
        """The deadline is for waits that no clock can see. A recorded silence gets as long as it took."""
        with self.pipeline.lock:
            answers = [self.journal.entries[call.index].answer for call in self.pipeline.held]
        silence = max((answer.duration for answer in answers if answer), default=0)
        injector = self.pipeline.parts.injector
        is_struck = injector is not None and injector.has_fired and not self.pipeline.is_waiting_on_live
        if not (answers or is_struck) or self.idle_for() <= silence + self.grace + self.plan.options.deadline:
            return None
        remedy = "if it has a longer time limit that the harness cannot see, raise `deadline`"
        if failure := self.owner.clock and self.owner.clock.failure:
            remedy = f"the run's clock broke with {failure!r}, which is a bug in replay-harness"
        return (
            f"it was still waiting on {self._pending()} after {self.idle_for():.0f} s of real time ({remedy})"
        )

    def cut(self, status: Status, reason: str) -> None:
        with self.pipeline.lock:
            if self.cut_short is not None or self.over.is_set():
                return
            self.cut_short = status, reason
        if self.owner.clock is not None:
            self.owner.clock.end()
        self.over.set()
        self.on_cut_short()

    def note_servers(self) -> None:
        note_servers(self)

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        return self.lookout.intend(message) if self.lookout else {}

    def take_out_late_secrets(self) -> None:
        """From the journal, and from all that has been written from it."""
        redactor = self.pipeline.parts.scrubber.redactor
        self._mind_secrets()
        early, entries = self._events_before_a_secret, self.journal.entries
        is_kept = self.recorder is not None or any(entry.evidence == "live" for entry in entries)
        # What is replayed was redacted without today's environment and `redact`.
        is_mixed = is_kept and any(entry.evidence != "live" for entry in entries)
        if not (early or is_mixed):
            return
        clean = without_late_secrets(self.journal, redactor.known, early, is_kept=is_kept)
        if clean is self.journal:
            return
        self.pipeline.journal = clean
        try:
            self.file.replace(clean)
        except FileError:
            self.file.path.unlink(missing_ok=True)
        if self.recorder is not None:
            self.recorder.is_draft_stale = True
        if self.plan.purse is not None:
            save_branch(self)

    def _mind_secrets(self) -> None:
        learned = self.pipeline.parts.scrubber.redactor.learned
        if learned != self._learned:
            self._learned, self._events_before_a_secret = learned, len(self.journal.events)

    def _pending(self) -> str:
        with self.pipeline.lock:
            entries = [
                self.journal.entries[index] for index in sorted(one.index for one in self.pipeline.held)
            ]
        calls = [f"step {one.index}, {describe_call(one.kind, one.request)}" for one in entries]
        return listed(calls, 3) or "something that is not a call"

    def _write(self, event: Event) -> None:
        self._active = real.monotonic()
        self._mind_secrets()
        try:
            self._store(event)
        except FileError:  # The pipeline makes a problem of it, and sends nothing more.
            self._events_stored = len(self.journal.events)
            raise
        self._events_stored = len(self.journal.events)
        for follow in self.followers:
            follow(event)

    def _store(self, event: Event) -> None:
        # An interrupt can come between an event and its lines, on which later lines would build.
        is_behind = self._events_stored < len(self.journal.events) - 1
        try:
            if self.recorder is not None and is_behind:
                self.recorder.catch_up(self.journal)
            elif self.recorder is not None and isinstance(event, Answered):
                self.recorder.draft.add(self.journal.entries[event.index].as_exchange())
            if self.plan.purse is not None:
                paid = event if isinstance(event, Answered) and event.evidence == "live" else None
                if paid:
                    self.plan.purse.add(paid.cost)
                if paid or is_behind:
                    with entered(OUTSIDE):
                        save_branch(self)
        finally:
            if is_behind:
                self.file.replace(self.journal)
            else:
                self.file.add(event)
            if self.journal.ended is not None:
                self.file.close()


def _lookout(plan: Plan, scratch: Path, run_id: str, owner: LocalOwner) -> "Lookout | None":
    if not plan.options.watch:
        return None
    from harness.runner.watching import Lookout

    lookout = Lookout(plan, scratch, run_id)
    owner.watch = lookout.settings()
    return lookout
