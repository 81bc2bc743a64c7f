"""Watched state in a run: when to look, and which step and intent each change belongs to."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.events import Answered, Attempt, Attempted, Delivered, Event, Problem
from harness.core.exchange import Json
from harness.core.watch import Watching
from harness.engine.pipeline import Pipeline
from harness.runner.changes import Teller
from harness.runner.plan import Plan
from harness.state import snapshots
from harness.state.write_log import Sighting
from harness.state.tracker import Moment, Watcher
from harness.state.watches import Where, sources_of
from harness.taps.inside.scope import OUTSIDE, entered

_LONGEST_INTENT = 500
_numbers = itertools.count()  # Unique in the process: a thread may still hold one of an earlier run.


@dataclass(frozen=True)
class _Intent:
    text: str
    step: int | None
    outer: int | None


class Lookout:
    """It looks as each call begins, as each live call ends, at each intent, and at the end."""

    def __init__(self, plan: Plan, scratch: Path, run_id: str) -> None:
        self._copies = copies = snapshots.copies_in(plan.root)
        where = Where(plan.root, scratch, [plan.root / plan.options.cassettes, plan.path])
        self._watcher = Watcher(snapshots.take(copies, sources_of(plan.options.watch, copies, where), run_id))
        self._plan, self._scratch = plan, scratch
        self._attempt = 1
        self._open: set[int] = set()
        """The tool calls that have not been answered."""
        self._last_step: int | None = None
        self._last_turn: int | None = None
        self._intents: dict[int | None, _Intent] = {}
        self._intent: int | None = None
        self._blocks: set[int] = set()
        self._is_over = False

    def settings(self) -> dict[str, Json]:
        return self._watcher.settings()

    def begin(self, pipeline: Pipeline) -> None:
        plan, snapshot = self._plan, self._watcher.snapshot
        self._pipeline = pipeline
        self._teller = Teller(snapshot, plan.options, self._scratch, pipeline.parts.scrubber.redactor.known)
        outcome = plan.cassette.outcome if plan.cassette else None
        kinds = tuple(source.kind for source in snapshot.sources)
        clean = outcome.footprint if outcome else None
        due = () if plan.updates or plan.recording else self._teller.due(clean)
        pipeline.note(Watching(pipeline.now(), kinds, clean, plan.updates, due))

    def follow(self, event: Event) -> None:
        match event:
            case Attempted():
                self._look()
                self._open |= set() if event.kind == "model" else {event.index}
            case Answered():
                if event.evidence == "live":
                    self._look()
                self._open.discard(event.index)
                self._last_step = event.index
                self._last_turn = event.index if event.reading else self._last_turn
            case Delivered() | Problem() if event.index is not None:
                self._open.discard(event.index)
            case Attempt() if event.number > 1:
                self._look()
                self._attempt, self._open, self._blocks = event.number, set(), set()
                self._intent = self._last_step = self._last_turn = None

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        with self._pipeline.lock:
            if "enter" in message:
                self._blocks.add(message["enter"])
                return {}
            self._look()
            if "leave" in message:
                self._blocks.discard(message["leave"])
                left = self._intents.get(message["leave"])
                self._intent = left.outer if left else None
                return {}
            text = self._teller.scrubbed(str(message.get("text")))[:_LONGEST_INTENT]
            self._intent = next(_numbers)
            self._intents[self._intent] = _Intent(text, message.get("step"), message.get("outer"))
            return {"number": self._intent}

    def end(self) -> None:
        with self._pipeline.lock:
            self._look(last=True)
            self._is_over = True
        self._copies.release()

    def _look(self, *, last: bool = False) -> None:
        if self._is_over:
            return
        with entered(OUTSIDE):
            records, error = self._watcher.look(self._moment, last=last)
            for record in records:
                self._pipeline.note(self._teller.event(self._pipeline.now(), record, self._attempt))
            if error is not None:  # Or else what went unseen would pass every check.
                self._pipeline.problem("storage", str(error))

    def _moment(self, sighting: Sighting | None) -> Moment:
        entries = self._pipeline.journal.entries
        step = sighting.step if sighting else None
        innermost = self._open - {entries[index].parent for index in self._open}
        if step is None and len(innermost) == 1:
            [step] = innermost
        acting = bool(self._open or self._blocks)
        moment = Moment(acting, self._last_step) if step is None else Moment(acting, step, during=True)
        number = sighting.intent if sighting and sighting.intent in self._intents else self._intent
        if said := self._said(number, step):
            return replace(moment, intent=said, intent_from="agent")
        heard = None if self._last_turn is None else entries[self._last_turn].heard
        if heard and heard.text.strip():
            return replace(moment, intent=heard.text.strip()[:_LONGEST_INTENT], intent_from="model")
        return moment

    def _said(self, number: int | None, step: int | None) -> str | None:
        """An intent that was declared inside a tool call ends with that call."""
        steps = {None, step}
        while step is not None:
            steps.add(step := self._pipeline.journal.entries[step].parent)
        while (intent := self._intents.get(number)) and intent.step not in steps:
            number = intent.outer
        return intent.text if intent else None
