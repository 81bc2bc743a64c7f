"""Stores what each tool call changes in the watched folders, and makes those changes again in a replay."""

import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Protocol

from harness.core.cassette import Cassette
from harness.core.errors import FileError, Inconclusive, Mismatch
from harness.core.events import Answered, Attempt, Attempted, Delivered, Event, Problem
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Reply
from harness.core.fast_json import dumps
from harness.core.journal import Entry, took_effect
from harness.core.lazy import lazy_regex
from harness.core.litter import backup_name, is_litter
from harness.core.mcp import is_protocol
from harness.core.text import clip, count, listed
from harness.core.watch import Footprint
from harness.core.workspace import FROM_SCRATCH, FileChange, FolderChanges
from harness.engine.matching.matcher import Matcher
from harness.engine.matching.misses import describe_call
from harness.engine.pipeline import Pipeline
from harness.engine.recovery.concurrent_calls import overlap
from harness.engine.recovery.injector import Injection
from harness.engine.sources import Found
from harness.runner import git_history
from harness.state.call_claims import CallClaims, Claims
from harness.state.change_recording import ChangeDescriber, describe_start
from harness.state.change_replay import (
    Conflict,
    FolderReplay,
    Unsafe,
    backups_in_use,
    check_paths,
    compared_names,
    fitted_to_litter,
    renamed_folders,
    start_differences,
)
from harness.state.file_contents import FileRedactor, read_item
from harness.state.folder_writer import FolderWriter, Target
from harness.state.folders import FolderSource
from harness.state.snapshots import ChangeRecord, last_run_to_leave
from harness.state.source import Evidence, Item
from harness.state.tracker import ChangeTracker
from harness.taps.inside.scope import OUTSIDE, entered

_MAX_LISTED = 10
_WORDS = lazy_regex(r"[\w.-]+").findall
_OUTSIDE = "a path that lies outside the watched folder once its placeholders are filled in"
_EXCLUDE = "Folder(PATH, exclude=[GLOB])"


class Watcher(Protocol):
    """What a workspace needs from the object that watches the run's state."""

    def scan(self, made: Mapping[tuple[int, str], FileChange] | None = None, step: int | None = None) -> None:
        """Journal the changes since the last scan. `made` are those that `step` has just replayed."""

    def mark(self, watch: int, item: Item | None) -> str | None:
        """Return the fingerprint by which checks compare an item."""

    def note_same_start(self, watch: int) -> None:
        """Note that a folder has started as it did in the recording."""


class RunWorkspace:
    """The watched folders of one run. `redactor` is None if no real call of the run will be stored."""

    def __init__(
        self,
        watcher: Watcher,
        tracker: ChangeTracker,
        pipeline: Pipeline,
        redactor: FileRedactor | None,
        *,
        cassette: Cassette | None,
        is_recording: bool,
        scratch: Path,
        root: Path,
    ) -> None:
        self._watcher, self._tracker, self._pipeline, self._redactor = watcher, tracker, pipeline, redactor
        self._is_recording = is_recording
        self._clean: Footprint | None = cassette.outcome.footprint if cassette and cassette.outcome else None
        self._initial = tracker.snapshot.initial_items
        sources = enumerate(tracker.snapshot.sources)
        self._folders = [(watch, source) for watch, source in sources if isinstance(source, FolderSource)]
        """The index in `watch` and the source of each folder."""
        self._numbers = {watch: number for number, (watch, _) in enumerate(self._folders)}
        self._compared = [compared_names(source, self._initial[watch]) for watch, source in self._folders]
        self._litter = [
            {
                name: self._initial[watch][name]
                for name in filter(is_litter, self._initial[watch].keys() - compared)
            }
            for (watch, _), compared in zip(self._folders, self._compared, strict=True)
        ]
        self._replays = [FolderReplay(source, self._restore) for _, source in self._folders]
        kept = tracker.snapshot.kept_folder
        self._writers = [FolderWriter(source, kept) for _, source in self._folders]
        self._claims = CallClaims()
        self._references: dict[int, list[dict[str, object]]] = {}
        """The state of the git repositories in each folder when each running call began."""
        self._started: set[int] = set()
        """The folders whose start has been stored."""
        self._checked: set[tuple[Matcher, int]] = set()
        self._replayed: set[tuple[Matcher, int]] = set()
        self._pending_calls: dict[Matcher, OrderedDict[int, Exchange]] = {}
        """The recorded calls whose changes have not been made, in the order in which they ended."""
        self._deferred: dict[int, Callable[[], object]] = {}
        self._skipped: dict[int, bool] = {}
        """The real calls that a replay will answer, and whether each left a process running."""
        self._background: dict[tuple[int, str], Item | None] = {}
        """What a tool's leftover process has changed since the last call, with each item's earlier state."""
        self._written: set[int] = set()
        """The watches that a tool changes, in the cassette or in this run."""
        self._unseen_changes: set[tuple[int, str]] = set()
        """The items that an unseen writer, such as a shell, changed during a real call."""
        self._shared_changes: set[tuple[int, str]] = set()
        """The items that somebody else may have changed, which `reset` leaves alone."""
        self._is_writing = False
        paths = [Path(source.path) for _, source in self._folders]
        self.git = git_history.GitHistory(paths, pipeline, scratch, root)
        self.notes: list[str] = []
        """Once the run has ended: what the user should know that the replay has not repeated."""
        for exchange in cassette.trunk if cassette else ():
            self._note_written(exchange.files)

    @property
    def replayed_watches(self) -> tuple[int, ...]:
        """The indexes in `watch` of the folders whose changes the cassette holds."""
        return tuple(sorted(self._written))

    def follow(self, event: Event) -> None:
        """Keep track of the run's calls. Pass in every journal event, after any scan that it causes."""
        match event:
            case Attempted() if event.kind != "model" and self._redactor:
                outer, parent = [], event.parent
                while parent is not None:
                    outer.append(parent)
                    parent = self._pipeline.journal.entries[parent].parent
                self._claims.running[event.index] = Claims(outer, os.times().elapsed, self._tracker.items)
                with entered(OUTSIDE):
                    self._references[event.index] = [self.git.state(source) for _, source in self._folders]
                if self._background and self._is_tool(event.index):
                    for path, before in self._background.items():
                        self._claims.add(path, before, [event.index])
                    self._background.clear()
            case Answered() | Problem() if event.index is not None:
                self._claims.running.pop(event.index, None)
                self._references.pop(event.index, None)
            case Delivered() if make_changes := self._deferred.pop(event.index, None):
                try:
                    if event.ending == "complete":
                        make_changes()
                except Mismatch as miss:
                    self._pipeline.problem("miss", str(miss), event.index)
                except Unsafe as unsafe:
                    self._pipeline.problem("miss", _explain_unsafe(event.index, unsafe), event.index)
            case Attempt():
                self._claims.running.clear()

    def attribute(self, records: Sequence[ChangeRecord]) -> None:
        """Give the changes that a scan has found to the calls that made them."""
        suspects = self._suspects() if records and self._claims.running else {}
        for record in records:
            if record.watch not in self._numbers:
                continue
            if record.by != "run":
                may_be_a_tool = (record.by == "likely" or record.during) and not self._is_writing
                changed = self._unseen_changes if may_be_a_tool else self._shared_changes
                changed.add((record.watch, record.name))
            write = self._tracker.writes.get((record.watch, record.name))
            if write and write.step in self._claims.running:
                steps = [write.step]
            elif write and write.step is None:
                # This is the agent's own code, unless a shell that the agent keeps open has just started it.
                steps = [step for step in suspects if write.since > self._claims.running[step].began]
            else:
                steps = list(suspects)
            if len(steps) > 1:
                words = set(_WORDS(record.name.rpartition("/")[2]))
                steps = [step for step in steps if words <= suspects[step]] or steps
            if steps:
                self._claims.add((record.watch, record.name), record.before, steps)
            elif self._is_recording and self._is_left_by_a_tool(write) and not is_litter(record.name):
                self._background.setdefault((record.watch, record.name), record.before)

    def check_git_readers(self) -> None:
        """Fail the run if something has read a repository that lacks a replayed call's commits."""
        if message := self.git.misled_reader():
            self._pipeline.problem("unsupported", message)

    def end_test(self) -> None:
        """Raise `Inconclusive` if something has read such a repository since the run ended."""
        if message := self.git.misled_reader(is_last=True):
            raise Inconclusive(message)

    def end(self) -> None:
        """Make the notes. Fail a recording in which a tool's process changed files after the last call."""
        self.notes += self.git.notes()
        for (watch, source), replay in zip(self._folders, self._replays, strict=True):
            with entered(OUTSIDE):
                names = replay.files_with_made_up_secrets(self._tracker.items[watch])
            if names:
                self.notes.append(_explain_secrets([source.label if name == "." else name for name in names]))
        for (watch, name), before in self._background.items():
            if self._tracker.items[watch].get(name) != before:
                title = clip(self._tracker.snapshot.sources[watch].title(name), 200)
                self._pipeline.problem(
                    "unsupported",
                    f"{title} changed after the last tool call, while a process that a tool had started was "
                    f"still running, so no replay could change it. Have the tool wait for its process, or "
                    f"leave the file out with {_EXCLUDE}.",
                )
                return

    def changes_made(self, entry: Entry, reply: Reply | None) -> tuple[FolderChanges, ...]:
        """Return what a real call, which has just ended, changed in the folders."""
        self._watcher.scan()
        if entry.index not in self._claims.running or self._redactor is None:
            return ()
        accesses, gaps = (entry.reach.accesses, entry.reach.gaps) if entry.reach else ((), ())
        if entry.kind == "function" and self._will_be_answered(entry, has_reached_out=bool(accesses or gaps)):
            self._skipped[entry.index] = any(gap.endswith("still running") for gap in gaps)
        at_start = self._claims.running[entry.index].items
        earlier = self._claims.end(entry.index)
        files = []
        with entered(OUTSIDE):
            for number, (watch, source) in enumerate(self._folders):
                changes: tuple[FileChange, ...] = ()
                if before := {name: item for (index, name), item in earlier.items() if index == watch}:
                    items, mark = self._tracker.items[watch], partial(self._watcher.mark, watch)
                    same = {name: item for name, item in at_start[watch].items() if items.get(name) == item}
                    litter, redactor = self._litter[number], self._redactor
                    changes = ChangeDescriber(source, before, items, same, litter, redactor, mark).changes()
                    self._report_unstored(entry, source, changes)
                repositories = self._changed_repositories(entry.index, number)
                if changes or repositories or self._is_first_read(number, entry, reply):
                    files.append(self._with_start(FolderChanges(number, changes, None, repositories)))
        self._note_written(files)
        return tuple(files)

    def replay(self, entry: Entry, found: Found, injection: Injection | None) -> tuple[FolderChanges, ...]:
        """Make a recorded call's changes, and return them. Raise `Mismatch` if they do not fit."""
        exchange, matcher = found.exchange, found.matcher
        assert matcher is not None
        fault = injection.armed.fault if injection else None
        try:
            with entered(OUTSIDE):
                files = self._today(matcher, exchange)
                for folder in files:
                    self._check_recording(entry, matcher, folder.folder)
                if found.evidence == "stand-in" and not took_effect(exchange.reply, exchange.ending):
                    return ()
                if fault and (fault.name, fault.argument) == ("stop", "before"):
                    self._deferred[entry.index] = partial(self._make, entry, matcher, exchange)
                else:
                    self._make(entry, matcher, exchange)
                self._note_written(files)
                return tuple(map(self._with_start, files))
        except Unsafe as unsafe:
            raise Mismatch(_explain_unsafe(entry.index, unsafe)) from None

    def reset(self) -> None:
        """Put the folders that tools change back as the run found them, so that another run can start.

        A file stays as it is if somebody else may have changed it, during the run or since. A change
        during a real call may be the user's all the same, so such a file is backed up first.
        """
        for (watch, source), writer in zip(self._folders, self._writers, strict=True):
            if watch not in self._written:
                continue
            # The next run names whatever is still different.
            with entered(OUTSIDE), suppress(OSError, FileError):
                initial, left, items = self._initial[watch], self._tracker.items[watch], source.read()
                targets = {
                    name: target
                    for name in initial.keys() | left.keys()
                    if (watch, name) not in self._shared_changes
                    and initial.get(name) != left.get(name) == items.get(name)
                    and (target := _target_for(initial.get(name), source))
                }
                for name in items.keys() - targets.keys():
                    while (name := name.rpartition("/")[0]) in targets and targets[name].kind != "folder":
                        del targets[name]
                unseen = [name for name in targets if (watch, name) in self._unseen_changes]
                writer.back_up(items, [name for name in unseen if name in items])
                writer.write(items, targets, {})
                writer.put_back_unwatched()

    def _is_tool(self, step: int) -> bool:
        entry = self._pipeline.journal.entries[step]
        return bool(entry.call.change) if entry.kind == "http" else not is_protocol(entry.request)

    def _will_be_answered(self, entry: Entry, *, has_reached_out: bool) -> bool:
        """Return whether a replay will answer a real call from the cassette, instead of making it again."""
        registry, request = self._pipeline.parts.tool_registry, entry.request
        # While it is recorded, a discovered tool counts as one that runs again, whatever it has just done.
        if (
            entry.kind == "function"
            and isinstance(request, FunctionRequest)
            and registry.reruns(request.name)
        ):
            return has_reached_out and not registry.is_listed_live(request.name)
        return not registry.is_live(entry.kind, request)

    def _is_left_by_a_tool(self, write: Evidence | None) -> bool:
        """Return whether a change between calls comes from a process that a replay will not start."""
        return write.step in self._skipped if write else any(self._skipped.values())

    def _suspects(self) -> dict[int, set[str]]:
        """Return the running calls that an unseen writer may be working for, with their arguments' words."""
        entries = self._pipeline.journal.entries

        def is_server_starting(step: int) -> bool:
            return getattr(entries[step].request, "method", None) == "initialize"

        steps = self._claims.innermost(self._is_tool) or self._claims.innermost(is_server_starting)
        return {step: _words(entries[step].arguments) if len(steps) > 1 else set() for step in steps}

    def _changed_repositories(self, step: int, number: int) -> tuple[str, ...]:
        assert self._redactor is not None
        if not self._is_tool(step):
            return ()
        old, new = self._references[step][number], self.git.state(self._folders[number][1])
        return tuple(map(self._redactor.name, git_history.changed(old, new)))

    def _is_first_read(self, number: int, entry: Entry, reply: Reply | None) -> bool:
        """Return whether a call that changed nothing is the first whose reply depends on a folder."""
        if number in self._started:
            return False
        if not self._is_recording or not isinstance(reply, FunctionReply) or is_protocol(entry.request):
            return False
        source = self._folders[number][1]
        for access in entry.reach.accesses if entry.reach else ():
            if access.target.startswith(f"<watch {number}>"):
                return True
        backups = filter(None, map(backup_name, self._litter[number]))
        if any(name in dumps(entry.arguments).decode() for name in backups):
            return True
        words = _words([entry.arguments, reply.value, reply.items])
        names = (source.path_of(name).rpartition("/")[2] for name in self._compared[number])
        return any("." in name and name in words for name in names)

    def _with_start(self, folder: FolderChanges) -> FolderChanges:
        if not self._is_recording or folder.folder in self._started or folder.folder >= len(self._folders):
            return folder
        assert self._redactor is not None
        self._started.add(folder.folder)
        watch, source = self._folders[folder.folder]
        names = self._compared[folder.folder]
        return replace(folder, start=describe_start(source, self._initial[watch], names, self._redactor))

    def _note_written(self, files: Sequence[FolderChanges]) -> None:
        for folder in files:
            if folder.changes and folder.folder < len(self._folders):
                self._written.add(self._folders[folder.folder][0])

    def _report_unstored(self, entry: Entry, source: FolderSource, changes: Sequence[FileChange]) -> None:
        unstored = next((change.path for change in changes if change.kind == "not stored"), None)
        if unstored and self._will_be_answered(entry, has_reached_out=True):
            self._pipeline.problem(
                "unsupported",
                f"Step {entry.index} changed {clip(source.title(unstored), 200)}, which a cassette cannot "
                "store, because it is larger than `max_copy`, unreadable, or not a file, a folder or a link. "
                f"Leave it out with {_EXCLUDE}, or raise the folder's `max_copy`.",
            )

    def _check_recording(self, entry: Entry, matcher: Matcher, number: int) -> None:
        """Before a recording first changes a folder, check all that it will write, and the folder's start."""
        if (matcher, number) in self._checked or number >= len(self._folders):
            return
        watch, source = self._folders[number]
        inner = (child for children in matcher.children.values() for child in children)
        calls = sorted((call for call in matcher.exchanges if call.files), key=_end)
        recorded = [folder for call in calls for folder in call.files if folder.folder == number]
        nested = [folder for call in inner for folder in call.files if folder.folder == number]
        check_paths(source, self._initial[watch], (folder.changes for folder in recorded))
        start = next((folder.start for folder in recorded + nested if folder.start is not None), None)
        # A folder that only the agent's own code or a live tool writes to need not be reset between runs.
        is_output = self._clean and any(mark.watch == watch for mark in self._clean.marks)
        is_written = any(folder.changes for folder in recorded)
        if start is not None and (not is_output or is_written):
            fingerprints = {
                self._path_today(matcher, name if folder == "." else f"{folder}/{name}"): fingerprint
                for folder, entries in start.items()
                for name, fingerprint in entries.items()
            }
            initial = self._initial[watch]
            uses = (_arguments_and_changes(call, number) for call in sorted(matcher.exchanges, key=_end))
            names = self._compared[number] | backups_in_use([*self._litter[number], *fingerprints], uses)
            if lines := start_differences(source, initial, names, fingerprints, is_written=is_written):
                earlier_run = last_run_to_leave(self._tracker.snapshot, watch)
                raise Mismatch(_explain_start(entry, source, lines, earlier_run))
            self._watcher.note_same_start(watch)
        self._checked.add((matcher, number))

    def _make(self, entry: Entry, matcher: Matcher, exchange: Exchange) -> None:
        with entered(OUTSIDE):
            for earlier in self._prerequisites(matcher, exchange):
                if (matcher, earlier.index) not in self._replayed:
                    self._make(entry, matcher, earlier)
            is_repeat = (matcher, exchange.index) in self._replayed
            for folder in self._today(matcher, exchange):
                if folder.folder >= len(self._folders):
                    continue
                if folder.changes:
                    self._make_in_folder(entry, folder, is_repeat)
                for name in folder.repositories:
                    self.git.note_stale(self._folders[folder.folder][1], name, entry.index)
            self._replayed.add((matcher, exchange.index))
            self._pending_calls[matcher].pop(exchange.index, None)

    def _prerequisites(self, matcher: Matcher, exchange: Exchange) -> list[Exchange]:
        """Return the calls still to come that ended before this one, and on whose changes its own rest.

        Calls that run side by side may begin in any order. Unless every recorded call is bound to come, only
        those count that really overlapped.
        """
        if matcher not in self._pending_calls:
            calls = (call for call in matcher.exchanges if call.files and matcher.is_replayed(call))
            self._pending_calls[matcher] = OrderedDict((call.index, call) for call in sorted(calls, key=_end))
        journal = self._pipeline.journal
        is_strict = self._redactor is None and not journal.started.faults
        return [
            call
            for call in takewhile(
                lambda call: _end(call) < _end(exchange), self._pending_calls[matcher].values()
            )
            if (is_strict or overlap(call, exchange))
            and _touch_the_same(call, exchange)
            and all(entry.recorded != call.index for entry in journal.entries)
        ]

    def _make_in_folder(self, entry: Entry, folder: FolderChanges, is_repeat: bool) -> None:
        (watch, source), replay = self._folders[folder.folder], self._replays[folder.folder]
        items = self._tracker.items[watch]
        try:
            changes = [change.with_paths(self._restore) for change in folder.changes]
        except ValueError:
            raise Unsafe(_OUTSIDE) from None
        call = f"step {entry.index}, {describe_call(entry.kind, entry.request)}"
        try:
            check_paths(source, items, [changes])
            changes = fitted_to_litter(items, changes)
            targets = replay.plan(items, changes, is_repeat=is_repeat)
            self._writers[folder.folder].write(items, targets, renamed_folders(changes))
        except Conflict as conflict:
            raise Mismatch(
                f"Miss at {call}: its recorded changes to {clip(source.label, 200)} cannot be made, because "
                f"{conflict}. If the agent now treats that file differently, {FROM_SCRATCH}. If the file "
                f"differs in every run, leave it out with {_EXCLUDE}. This step has changed nothing. To undo "
                f"the earlier ones: harness state revert {self._tracker.snapshot.id}"
            ) from None
        except OSError as error:
            raise Mismatch(
                f"The recorded changes of {call} could not all be written to {clip(source.label, 200)}: "
                f"{error.strerror or error}. Check the folder's permissions, and that the disk has room."
            ) from None
        made = [change for change in changes if change.path in targets]
        self._is_writing = True  # A replayed call has made no other change than these.
        try:
            self._watcher.scan({(watch, change.path): change for change in made}, entry.index)
        finally:
            self._is_writing = False
        replay.note_made(self._tracker.items[watch], made)

    def _today(self, matcher: Matcher, exchange: Exchange) -> list[FolderChanges]:
        """Return a call's changes with this run's volatile values and paths."""
        try:
            return [folder.rewritten(matcher.json_today) for folder in exchange.files]
        except ValueError:
            raise Unsafe(_OUTSIDE) from None

    def _path_today(self, matcher: Matcher, path: str) -> str:
        return self._restore(matcher.json_today(path))

    def _restore(self, text: str) -> str:
        """Return stored text with this run's values for its placeholders."""
        if "__S" not in text:
            return text
        reply = self._pipeline.parts.scrubber.restored(FunctionReply(text))
        assert isinstance(reply, FunctionReply)
        return str(reply.value)


def _arguments_and_changes(call: Exchange, number: int) -> tuple[str, list[FileChange]]:
    """Return the text of a recorded tool call's arguments, and what the call changed in one folder."""
    arguments = call.request.arguments if isinstance(call.request, FunctionRequest) else None
    changes = [change for folder in call.files if folder.folder == number for change in folder.changes]
    return dumps(arguments).decode(), changes


def _touch_the_same(first: Exchange, second: Exchange) -> bool:
    """Return whether two calls changed or copied the same path, or one a path inside the other's."""

    def paths(call: Exchange) -> set[tuple[int, str]]:
        changes = ((folder.folder, change) for folder in call.files for change in folder.changes)
        return {
            (number, path)
            for number, change in changes
            for path in (change.path, change.source, change.to)
            if path
        }

    def reaches(inner: set[tuple[int, str]], outer: set[tuple[int, str]]) -> bool:
        return any((number, part) in outer for number, path in inner for part in _with_parents(path))

    ours, theirs = paths(first), paths(second)
    return reaches(ours, theirs) or reaches(theirs, ours)


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]


def _end(exchange: Exchange) -> float:
    return exchange.started + exchange.duration if exchange.ended is None else exchange.ended


def _words(value: Json) -> set[str]:
    return set(_WORDS(re.sub(r"\\[nrt]", " ", dumps(value).decode())))


def _target_for(item: Item | None, source: FolderSource) -> Target | None:
    if item is None:
        return Target("absent")
    if item["kind"] in ("folder", "link"):
        return Target(item["kind"], to=item.get("to", ""), mode=item.get("mode", 0))
    data = read_item(item, source.copies)
    return None if data is None else Target("file", data, mode=item["mode"])


def _explain_unsafe(step: int, unsafe: Unsafe) -> str:
    return (
        f"Step {step} was refused, because the cassette would write to {unsafe}. Either the cassette has "
        "been edited, or the folder has a link that the recording did not have. Restore the cassette from "
        f"version control, remove the link, or {FROM_SCRATCH}."
    )


def _explain_secrets(files: Sequence[str]) -> str:
    return (
        f"A tool wrote a secret to {listed([clip(name, 200) for name in files], 3)}, which the cassette does "
        "not store. The replay wrote a placeholder or a made-up value instead, so a test that looks at that "
        "value proves nothing. To get a real one, have the tool take it from an environment variable that "
        "the test sets."
    )


def _explain_start(entry: Entry, source: FolderSource, lines: Sequence[str], earlier_run: str | None) -> str:
    shown = list(lines[:_MAX_LISTED])
    if len(lines) > len(shown):
        shown.append(f"and {count(len(lines) - len(shown), 'more difference')}")
    listing = "".join(f"\n  {line}" for line in shown)
    if earlier_run:
        listing += (
            f"\nAn earlier run left changes there. To undo them: harness state revert {earlier_run} --likely"
        )
    return (
        f"Miss at step {entry.index}: the watched folder {clip(source.label, 200)} does not start as it did "
        f"in the recording:{listing}\nGive each run the same starting files, for example by copying them to "
        f"tmp_path. If the new files are meant, {FROM_SCRATCH}. If they do not matter, leave them out with "
        f"{_EXCLUDE}."
    )
