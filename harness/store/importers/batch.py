"""Imports the traces of several files or of a query together."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness.core import limits
from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.text import clip, inert
from harness.store.file_starts import is_ours
from harness.store.importers.assembly import NoAgent, from_messages, from_spans
from harness.store.importers.base import FORMATS, Refused, UnusableTrace, WireRecording
from harness.store.importers.containers import Item, read_record
from harness.store.importers.conversion import to_cassette
from harness.store.importers.exports import exported_cassette
from harness.store.importers.files import importer_for, stem
from harness.store.importers.grouping import Spool
from harness.store.importers.message_lists import MessageRow, Run
from harness.store.importers.spans import Span, read_id
from harness.store.lines import display_path
from harness.store.vcrpy.reading import Secrets

_LISTED_IDS = 5


class Batch:
    """The traces of one import. Add its sources, and then convert each run. Close it afterwards."""

    def __init__(self, redact: Secrets = ()) -> None:
        self.refused: list[Refused] = []
        """The parts of the sources that could not be read."""
        self.on_record: Callable[[], object] = lambda: None
        """Called for each record that is read, to show progress."""
        self._redact = redact
        self._spool = Spool()
        self._recordings: dict[str, WireRecording] = {}
        self._damaged: dict[str, str] = {}
        self._copies: dict[str, int] = {}
        self._conversations: dict[tuple[str, str], str] = {}

    def close(self) -> None:
        """Delete the temporary copy of the records."""
        self._spool.close()

    def add_file(self, path: Path) -> None:
        """Read a file. Raise a FileError if it is in no known format, or cannot be read to its end."""
        if (importer := importer_for(path)) is None:
            if is_ours(path):
                raise FileError(f"{display_path(path)} is a cassette already. Name a trace or a vcrpy file.")
            raise FileError(f"{display_path(path)} is in no known format. The harness imports {FORMATS}.")
        self.add_records(importer.read(path), display_path(path), stem(path))

    def add_records(self, records: Iterable[Json], source: str, name: str) -> None:
        """Read records. `source` says where they come from, and `name` is for runs that have no id."""
        seen: set[str] = set()
        try:
            for number, record in enumerate(records, 1):
                self.on_record()
                if isinstance(record, Refused):
                    self.refused.append(record)
                    self._damaged |= {read_id(trace, 32): record.name for trace in record.traces}
                    self._damaged |= dict.fromkeys(record.traces, record.name)
                elif isinstance(record, WireRecording):
                    self._recordings[self._unused(record.id)] = record
                else:
                    try:
                        for item in read_record(record):
                            seen.add(self._add(item, source, name))
                    except UnusableTrace as error:
                        self.refused.append(Refused(f"{source}, record {number}", str(error)))
        except FileError:
            self._damaged |= dict.fromkeys(seen, source)
            raise

    def runs(self, only: str | None = None) -> list[list[str]]:
        """Return the ids of the traces that make up each run. `only` is an id, or the start of just one."""
        runs = [*([name] for name in self._recordings), *self._spool.runs()]
        if only is None:
            return runs
        spellings = {only, read_id(only, 32)}
        chosen = [run for run in runs if spellings.intersection(run)]
        chosen = chosen or [run for run in runs if any(trace.startswith(only) for trace in run)]
        if len(chosen) != 1:
            cause = "Several traces have an id that begins with" if chosen else "No trace has the id"
            raise FileError(f"{cause} {inert(clip(only, 80))}. Choose one of: {_listed(chosen or runs)}")
        return chosen

    def convert(self, run: list[str]) -> Cassette | Refused:
        """Return a run as a redacted cassette, or the reason why it is refused."""
        name = f"trace {inert(clip(run[0], 80))}"
        try:
            if recording := self._recordings.get(run[0]):
                return recording.load(self._redact)
            if places := [self._damaged[trace] for trace in run if trace in self._damaged]:
                raise UnusableTrace(
                    f"A part of it may be lost, since {places[0]} is damaged. Export it again."
                )
            records = self._spool.records(run)
            if isinstance(records[0], Span):
                spans = [record for record in records if isinstance(record, Span)]
                if exported := exported_cassette(spans, self._redact):
                    return exported
                return to_cassette(from_spans(run[0], spans), self._redact)
            if isinstance(records[0], MessageRow):
                rows = [record.message for record in records if isinstance(record, MessageRow)]
                records = [Run({"messages": rows})]
            return to_cassette(from_messages(run[0], records[0]), self._redact)
        except UnusableTrace as error:
            return Refused(name, inert(str(error)), isinstance(error, NoAgent))
        except FileError as error:
            return Refused(name, str(error))
        except limits.PastLimit as error:
            return Refused(name, f"It is past a limit: {error}. Export a smaller run.")

    def only_cassette(self, trace: str | None = None) -> Cassette:
        """Return the one run, or the one that `trace` names. Raise a FileError otherwise."""
        if self.refused and trace is None:
            raise FileError(f"{self.refused[0].name}: {self.refused[0].reason}")
        runs = self.runs(trace)
        if len(runs) == 1 and (recording := self._recordings.get(runs[0][0])):
            return recording.load(self._redact)
        results = self._agent_runs(runs)
        if (result := next(results, None)) is None:
            raise FileError(
                "No trace holds a model call. Add an instrumentor for the model's SDK, or check the export."
            )
        if next(results, None) is not None:
            raise FileError(
                f"There are {len(runs):,} traces: {_listed(runs)}. Pick one with `harness import FILE "
                "--trace ID -o NAME`, or import them all with `harness import FILE -o FOLDER/`."
            )
        if isinstance(result, Refused):
            raise FileError(f"Cannot import {result.name}. {result.reason}")
        return result

    def _agent_runs(self, runs: list[list[str]]) -> Iterator[Cassette | Refused]:
        results = map(self.convert, runs)
        return (result for result in results if not (isinstance(result, Refused) and result.is_unrelated))

    def _add(self, item: Item, source: str, name: str) -> str:
        """Add an item to its trace, and return the id of that trace if the item is only a part of it."""
        if isinstance(item, Run):
            self._spool.add(self._unused(item.id or name), item)
            return ""
        if isinstance(item, Span):
            trace = item.trace or name
        elif (trace := self._conversations.get((source, item.conversation), "")) == "":
            trace = self._conversations[source, item.conversation] = self._unused(item.conversation or name)
        self._spool.add(trace, item)
        return trace

    def _unused(self, wanted: str) -> str:
        """Return an id that no trace has yet, by numbering it if necessary."""
        trace = wanted
        while trace in self._spool or trace in self._recordings:
            self._copies[wanted] = self._copies.get(wanted, 1) + 1
            trace = f"{wanted}-{self._copies[wanted]}"
        return trace


def _listed(runs: list[list[str]]) -> str:
    names = ", ".join(inert(clip(run[0], 80)) for run in runs[:_LISTED_IDS])
    return f"{names} and {len(runs) - _LISTED_IDS:,} more" if len(runs) > _LISTED_IDS else names or "(none)"
