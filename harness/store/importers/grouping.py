"""Collects the records of each trace, which may be anywhere in any number of files.

The records wait in a temporary database, so that memory does not grow with the number of traces. SQLite
deletes its file as soon as it has opened it.
"""

import pickle
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.core import limits
from harness.core.conversation import Called, Entry, Said
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.store.importers.assembly import merge_spans
from harness.store.importers.base import UnusableTrace
from harness.store.importers.containers import Item
from harness.store.importers.doubles import distinct_calls, fingerprint, is_inside
from harness.store.importers.spans import Span
from harness.store.importers.vocabularies import SpanCall, kind_of


@dataclass(frozen=True, slots=True)
class _Summary:
    """As much of a model call as is needed to tell which run it belongs to."""

    trace: str
    span: Span
    """Only its times and its scope."""
    reply_id: str | None
    history: int
    continues: tuple[int, tuple[str, ...]] | None
    """The hash of its history up to the model's last turn, and the ids of that turn's calls."""
    leaves: tuple[int, tuple[str, ...]] | None
    """The same, for a call that would follow this one."""
    conversation: str


class Spool:
    """Holds records by the id of their trace."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE records (trace INTEGER, record BLOB)")
        self._database.execute("CREATE INDEX by_trace ON records (trace)")
        self._numbers: dict[str, int] = {}
        self._sizes: list[int] = []
        self._rootless: set[str] = set()
        self._span_traces: set[str] = set()

    def __contains__(self, trace: str) -> bool:
        return trace in self._numbers

    def close(self) -> None:
        """Delete the records."""
        self._database.close()

    def add(self, trace: str, item: Item) -> None:
        """Add a record to a trace."""
        if (number := self._numbers.setdefault(trace, len(self._numbers))) == len(self._sizes):
            self._sizes.append(0)
        data = pickle.dumps(item)
        self._sizes[number] += len(data)
        if self._sizes[number] <= limits.TRACE:
            try:
                self._database.execute("INSERT INTO records VALUES (?, ?)", (number, data))
            except sqlite3.OperationalError as error:
                raise FileError(
                    f"Cannot hold the traces in a temporary file ({error}). "
                    "Make room on the disk, or set TMPDIR to another folder."
                ) from None
        if isinstance(item, Span):
            self._span_traces.add(trace)
            if not item.parent and item.start and kind_of(item) == "model":
                self._rootless.add(trace)

    def records(self, traces: Sequence[str]) -> list[Json]:
        """Return the records of these traces, in the order in which they were added."""
        numbers = [self._numbers[trace] for trace in traces]
        if sum(self._sizes[number] for number in numbers) > limits.TRACE:
            raise UnusableTrace(
                f"It is larger than the limit of {limits.in_mib(limits.TRACE)} for one trace. Export a "
                "part of it."
            )
        query = "SELECT record FROM records WHERE trace = ? ORDER BY rowid"
        return [
            pickle.loads(data) for number in numbers for (data,) in self._database.execute(query, (number,))
        ]

    def runs(self) -> list[list[str]]:
        """Return the ids of the traces that make up each run.

        A model call without a root span is a trace of its own. It joins the trace that has a copy of it, or
        else the call whose history it extends, or else the calls with its conversation id.
        """
        runs = {trace: [trace] for trace in self._numbers}
        lone, rooted = self._summaries() if self._rootless and len(runs) > 1 else ([], {})
        waiting: dict[int, list[tuple[tuple[str, ...], str]]] = {}
        conversations: dict[str, str] = {}
        for call in sorted(lone, key=lambda call: call.span.start or 0):
            copies = rooted.setdefault(call.history, [])
            run = next((other.trace for other in reversed(copies) if _is_copy(call, other)), None)
            if run is None:
                run = _take_previous(waiting, call) or conversations.get(call.conversation) or call.trace
                if call.leaves:
                    waiting.setdefault(call.leaves[0], []).append((call.leaves[1], run))
                copies.append(replace(call, trace=run))
            if call.conversation:
                conversations[call.conversation] = run
            if run != call.trace:
                runs[run] += runs.pop(call.trace)
        return list(runs.values())

    def _summaries(self) -> tuple[list[_Summary], dict[int, list[_Summary]]]:
        """Return the calls that are alone in their traces, and the others by the hash of their history."""
        lone: list[_Summary] = []
        rooted: dict[int, list[_Summary]] = {}
        for trace, number in self._numbers.items():
            if trace not in self._span_traces or self._sizes[number] > limits.TRACE:
                continue
            calls = distinct_calls(*merge_spans(self.records([trace])))
            for summary in _summarise(trace, calls):
                if trace in self._rootless and len(calls) == 1:
                    lone.append(summary)
                else:
                    rooted.setdefault(summary.history, []).append(summary)
        return lone, rooted


def _summarise(trace: str, calls: list[SpanCall]) -> Iterator[_Summary]:
    for call in calls:
        history, span, reply = call.request.entries or (), call.span, call.reply
        end = max((index + 1 for index, entry in enumerate(history) if _is_models(entry)), default=0)
        start = end
        while start and _is_models(history[start - 1]):
            start -= 1
        continues = _turn_key(history[:start], history[start:end]) if end else None
        leaves = continues if call.failure else None  # A retry continues what the failed call did.
        if reply:
            made = [Called(made.id, made.name, None) for made in reply.tool_calls]
            leaves = _turn_key(history, (Said("assistant", reply.text), *made))
        yield _Summary(
            trace,
            Span("", "", "", start=span.start, end=span.end, scope=span.scope),
            call.about.id,
            fingerprint(history),
            continues,
            leaves,
            str(span.attributes.get("gen_ai.conversation.id") or ""),
        )


def _is_models(entry: Entry) -> bool:
    return isinstance(entry, Called) or (isinstance(entry, Said) and entry.role == "assistant")


def _turn_key(before: tuple[Entry, ...], turn: tuple[Entry, ...]) -> tuple[int, tuple[str, ...]]:
    calls = [entry for entry in turn if isinstance(entry, Called)]
    text = "" if calls else "".join(str(entry.content) for entry in turn if isinstance(entry, Said))
    return hash((fingerprint((*before, *calls)), text)), tuple(call.id for call in calls)


def _is_copy(call: _Summary, other: _Summary) -> bool:
    if call.reply_id and other.reply_id and call.reply_id != other.reply_id:
        return False
    return call.span.scope != other.span.scope and is_inside(call.span, other.span)


def _take_previous(waiting: dict[int, list[tuple[tuple[str, ...], str]]], call: _Summary) -> str | None:
    """Remove and return the run whose last reply this call's history repeats, with the same call ids."""
    if call.continues is None:
        return None
    key, ids = call.continues
    candidates = waiting.get(key, [])
    for index in reversed(range(len(candidates))):
        if candidates[index][0] == ids or not any(candidates[index][0]) or not any(ids):
            return candidates.pop(index)[1]
    return None
