"""Connects watched state to a run: decides when to scan, and writes each change to the journal.

`harness.state` finds the changes and who made them. This module adds the step and the intent behind each
change, redacts it, and gives it a fingerprint that can be compared with another run's.
"""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.events import Answered, Attempt, Attempted, Delivered, Event, Problem
from harness.core.exchange import Json
from harness.core.text import clip
from harness.core.watch import Changed, Footprint, Mark, Watching
from harness.core.workspace import FileChange
from harness.engine import rewrite
from harness.engine.matching import volatile
from harness.engine.pipeline import Pipeline
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.runner.git_history import own_reads
from harness.runner.options import Options
from harness.runner.workspace import RunWorkspace
from harness.state import snapshots
from harness.state.copies import digest_of
from harness.state.file_contents import FileRedactor
from harness.state.snapshots import ChangeRecord, Snapshot
from harness.state.source import Evidence, Item, Source
from harness.state.tracker import Activity, ChangeTracker
from harness.state.watches import WatchPaths, make_sources
from harness.taps.inside.scope import OUTSIDE, entered

_MAX_INTENT_LENGTH = 500
# Intent numbers are unique in the whole process, because a thread may still hold one from an earlier run.
_intent_numbers = itertools.count()


@dataclass(frozen=True)
class _Intent:
    """An intent that the agent declared with `harness.intent`."""

    text: str
    step: int | None
    """The tool call inside which it was declared."""
    outer: int | None
    """The number of the intent that was in force at the time."""


class StateWatcher:
    """Watches the sources in the option `watch` for the length of one run.

    It takes a snapshot when it is created. It then scans when each call begins, when each live call ends,
    at each intent and at the end of the run.

    `updates` says that this run's outcome will replace that of `cassette`, `recording` that the run is a
    recording, and `goes_live` that its real calls may be stored.
    """

    def __init__(
        self,
        *,
        options: Options,
        root: Path,
        cassette_path: Path,
        scratch: Path,
        run_id: str,
        cassette: Cassette | None,
        updates: bool,
        recording: bool,
        goes_live: bool,
    ) -> None:
        self._options = options
        self._scratch = scratch
        self._root = root
        self._cassette = cassette
        self._stored_footprint = cassette.outcome.footprint if cassette and cassette.outcome else None
        self._goes_live = goes_live
        self._updates = updates
        self._recording = recording
        self._copies = snapshots.copies_in(root)
        paths = WatchPaths(root, scratch, [root / options.cassettes, cassette_path])
        sources = make_sources(options.watch, self._copies, paths)
        self._own_reads = own_reads if any(source.kind == "command" for source in sources) else nullcontext
        """A watched command may be git, which must not count as a reader of a stale repository."""
        with entered(OUTSIDE), self._own_reads():
            self._tracker = ChangeTracker(snapshots.take(self._copies, sources, run_id))
        self._attempt = 1
        self._open_calls: set[int] = set()
        """The tool calls that have not been answered yet."""
        self._last_step: int | None = None
        self._last_model_step: int | None = None
        self._intents: dict[int | None, _Intent] = {}
        self._current_intent: int | None = None
        self._open_intent_blocks: set[int] = set()
        self._has_ended = False

    def settings(self) -> dict[str, Json]:
        """Return the settings for the write hooks inside the agent."""
        return self._tracker.settings()

    def begin(self, pipeline: Pipeline) -> None:
        """Attach to the run's pipeline, and note in the journal that the snapshot has been taken."""
        snapshot = self._tracker.snapshot
        self._pipeline = pipeline
        known_secrets = pipeline.parts.scrubber.redactor.known
        self._describer = _ChangeDescriber(snapshot, self._options, self._scratch, known_secrets)
        due: tuple[Mark, ...] = ()
        if not self._updates and not self._recording:
            due = self._describer.expected_marks(self._stored_footprint)
        kinds = _kinds(snapshot.sources)
        self.workspace = pipeline.workspace = RunWorkspace(
            self,
            self._tracker,
            pipeline,
            self._file_redactor() if self._goes_live else None,
            cassette=self._cassette,
            is_recording=self._recording,
            scratch=self._scratch,
            root=self._root,
        )
        replayed = self.workspace.replayed_watches
        pipeline.note(Watching(pipeline.now(), kinds, self._stored_footprint, self._updates, due, replayed))

    def follow(self, event: Event) -> None:
        """Keep track of the run's calls, and scan if the event calls for it. Pass in every journal event."""
        match event:
            case Attempted():
                self.scan()
                if event.kind != "model":
                    self._open_calls.add(event.index)
            case Answered():
                self._open_calls.discard(event.index)
                self._last_step = event.index
                if event.reading:
                    self._last_model_step = event.index
            case Delivered() | Problem() if event.index is not None:
                self._open_calls.discard(event.index)
            case Attempt() if event.number > 1:
                self.scan()
                self._attempt = event.number
                self._open_calls.clear()
                self._open_intent_blocks.clear()
                self._current_intent = self._last_step = self._last_model_step = None
        self.workspace.follow(event)

    def mark(self, watch: int, item: Item | None) -> str | None:
        """Return the fingerprint by which checks compare an item."""
        return self._describer.fingerprint(self._tracker.snapshot.sources[watch], item)

    def note_same_start(self, watch: int) -> None:
        """Note that a folder has started as it did in the recording."""
        initial = self._tracker.snapshot.initial_items[watch]
        for mark in self._stored_footprint.marks if self._stored_footprint else ():
            if mark.watch == watch and mark.before:
                self._describer.note_recorded(watch, mark.place, initial.get(mark.place), mark.before)

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        """Handle a message from `harness.intent`, and return the reply.

        A message with `enter` or `leave` marks the start or the end of a `with` block. Any other message
        declares a new intent, and the reply holds its number.
        """
        with self._pipeline.lock:
            if "enter" in message:
                self._open_intent_blocks.add(message["enter"])
                return {}
            self.scan()
            if "leave" in message:
                self._open_intent_blocks.discard(message["leave"])
                finished = self._intents.get(message["leave"])
                self._current_intent = finished.outer if finished else None
                return {}
            text = self._describer.redacted(str(message.get("text")))[:_MAX_INTENT_LENGTH]
            self._current_intent = next(_intent_numbers)
            self._intents[self._current_intent] = _Intent(text, message.get("step"), message.get("outer"))
            return {"number": self._current_intent}

    def end(self) -> None:
        """Make the final scan, and stop watching."""
        with self._pipeline.lock:
            self.scan(last=True)
            self.workspace.end()
            self._has_ended = True
        self._copies.release()

    def scan(
        self,
        made: Mapping[tuple[int, str], FileChange] | None = None,
        step: int | None = None,
        *,
        last: bool = False,
    ) -> None:
        """Journal the changes since the last scan. `made` are those that `step` has just replayed."""
        if self._has_ended:
            return
        writes = dict.fromkeys(made or (), Evidence("run", step, None))
        with entered(OUTSIDE):
            with self._own_reads():
                records, error = self._tracker.scan(self._activity_for, last=last, made=writes)
            self.workspace.check_git_readers()
            self.workspace.attribute(records)
            for record in records:
                if made and (change := made.get((record.watch, record.name))):
                    self._describer.note_recorded(record.watch, record.name, record.after, change.mark)
                self._pipeline.note(self._describer.event(self._pipeline.now(), record, self._attempt))
            if error is not None:
                # Fail the run. Otherwise the changes that could not be seen would pass every check.
                self._pipeline.problem("storage", str(error))

    def _file_redactor(self) -> FileRedactor:
        own = Redactor(dict(os.environ), self._options.redact)
        folders = [*self.settings()["folders"], str(self._root), os.path.expanduser("~")]
        run, rules = self._pipeline.parts.scrubber.redactor, volatile.Rules(self._options.volatile)
        return FileRedactor(own, run, rules, folders, str(self._scratch))

    def _activity_for(self, write: Evidence | None) -> Activity:
        """Return the step and the intent behind a change. `write` is what the write log says about it."""
        entries = self._pipeline.journal.entries
        step = write.step if write else None
        innermost_calls = self._open_calls - {entries[index].parent for index in self._open_calls}
        if step is None and len(innermost_calls) == 1:
            [step] = innermost_calls
        acting = bool(self._open_calls or self._open_intent_blocks)
        activity = Activity(acting, self._last_step) if step is None else Activity(acting, step, during=True)

        number = write.intent if write and write.intent in self._intents else self._current_intent
        if declared := self._declared_intent(number, step):
            return replace(activity, intent=declared, intent_from="agent")
        if self._last_model_step is not None:
            turn = entries[self._last_model_step].received_reading
            if turn and turn.text.strip():
                return replace(activity, intent=turn.text.strip()[:_MAX_INTENT_LENGTH], intent_from="model")
        return activity

    def _declared_intent(self, number: int | None, step: int | None) -> str | None:
        """Return the text of the innermost intent that applies to `step`, starting from intent `number`.

        An intent that was declared inside a tool call applies only to that call and the calls nested in it.
        """
        enclosing_steps = {None, step}
        while step is not None:
            step = self._pipeline.journal.entries[step].parent
            enclosing_steps.add(step)
        while (intent := self._intents.get(number)) and intent.step not in enclosing_steps:
            number = intent.outer
        return intent.text if intent else None


class _ChangeDescriber:
    """Turns changes into journal events that are redacted and can be compared between runs."""

    def __init__(
        self, snapshot: Snapshot, options: Options, scratch: Path, known_secrets: rewrite.Finder
    ) -> None:
        self._snapshot = snapshot
        self._known_secrets = known_secrets
        """Finds the secrets that have appeared in the run's traffic."""
        self._rules = volatile.Rules(options.volatile)
        # This must not be the run's scrubber. A secret learned from a file would change how requests match.
        self._scrubber = Scrubber(Redactor(dict(os.environ), options.redact), str(scratch))
        self._recorded: dict[tuple[int, str], list[tuple[Item, str]]] = {}

    def note_recorded(self, watch: int, name: str, item: Item | None, fingerprint: str | None) -> None:
        """Give a file the fingerprint that it had in the recording, where its paths or mode may differ."""
        if item is not None and fingerprint is not None:
            self._recorded.setdefault((watch, name), []).append((item, fingerprint))

    def event(self, at: float, record: ChangeRecord, attempt: int) -> Changed:
        """Return the journal event for a change."""
        source = self._snapshot.sources[record.watch]
        initial = self._snapshot.initial_items[record.watch].get(record.name)
        before, after = self.redacted(record.before), self.redacted(record.after)
        return Changed(
            at=at,
            watch=record.watch,
            what=self.redacted(source.title(record.name)),
            place=self._normalised(source.place(record.name, record.after or record.before or {})),
            before=self._version(record, record.before),
            after=self._version(record, record.after),
            by=record.by,
            detail=clip(source.detail(before, after), 300),
            step=record.step,
            during=record.during,
            intent=record.intent,
            intent_from=record.intent_from,
            attempt=attempt,
            is_back=_comparable(source, initial) == _comparable(source, record.after),
        )

    def expected_marks(self, clean: Footprint | None) -> tuple[Mark, ...]:
        """Return the changes that the agent's own code made in the clean run and should make again.

        A change is expected only if its item starts as it did in the clean run. If the state was not reset,
        a correct agent may find that its work is already done.
        """
        sources = self._snapshot.sources
        if clean is None or clean.watches != _kinds(sources):
            return ()
        initial_fingerprints = cache(self._initial_fingerprints)

        def is_expected(mark: Mark) -> bool:
            present = initial_fingerprints(mark.watch, mark.place)
            if sources[mark.watch].kind == "folder":
                return present == ({mark.before} if mark.before else set())
            return mark.after not in present and (not mark.before or mark.before in present)

        return tuple(filter(is_expected, (clean.marks[number] for number in clean.own)))

    def redacted(self, value: Json) -> Json:
        """Return a value with its secrets and the scratch folder's path replaced."""
        return self._scrubber.json(rewrite.rewrite_json(value, self._known_secrets))

    def _initial_fingerprints(self, watch: int, place: str) -> set[str | None]:
        """Return the fingerprints of the items that were at `place` when the snapshot was taken."""
        source, items = self._snapshot.sources[watch], self._snapshot.initial_items[watch]
        if source.kind == "folder":
            return {self.fingerprint(source, items.get(place))} - {None}
        return {
            self.fingerprint(source, item)
            for name, item in items.items()
            if source.place(name, item) == place
        }

    def _version(self, record: ChangeRecord, item: Item | None) -> str | None:
        for known, fingerprint in reversed(self._recorded.get((record.watch, record.name), ())):
            if known == item:
                return fingerprint
        return self.fingerprint(self._snapshot.sources[record.watch], item)

    def fingerprint(self, source: Source, item: Item | None) -> str | None:
        """Return a hash of an item without its secrets and volatile values, or None if it is absent."""
        if item is None:
            return None
        text = json.dumps(self._normalised(source.comparable(item)), sort_keys=True)
        return digest_of([text.encode()])[:16]

    def _normalised(self, value: Json) -> Json:
        """Return a redacted value with its volatile parts, which differ from run to run, replaced."""
        find = volatile.Finder(self._rules).find
        return rewrite.rewrite_json(
            self.redacted(value),
            lambda text: [(start, end, f"<{slot.kind}>") for start, end, slot in find(text)],
        )


def _kinds(sources: Sequence[Source]) -> tuple[str, ...]:
    return tuple(source.kind for source in sources)


def _comparable(source: Source, item: Item | None) -> Json:
    return item and source.comparable(item)
