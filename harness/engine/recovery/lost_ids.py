"""Plays the model after `forget` has taken the ids out of a summary.

A request is matched with the ids put back, so the run follows the recording. Its reply then loses each id
that the request no longer holds, since no model could know it. Whatever id the agent still uses, it has kept
by itself.
"""

from dataclasses import replace

from harness.core.exchange import FunctionRequest, HttpRequest, Request
from harness.core.journal import Entry, Journal
from harness.engine.model_calls import dialect_of, reading_of, whole_conversation
from harness.engine.recovery.summaries import mentions_summary
from harness.engine.recovery.words import Prompt
from harness.engine.rewrite import Span, rewrite_json
from harness.engine.sources import Found
from harness.faults.forgetting import (
    MARKER,
    holds,
    ids_in,
    marker_for,
    said_in,
    text_of,
    with_ids,
    without_ids,
)


def dropped_ids(entry: Entry) -> list[str]:
    """Return the ids that `forget` took out of the reply to this call."""
    if entry.struck is None or entry.struck.name != "forget" or entry.reading is None:
        return []
    return ids_in(entry.reading.text, entry.arguments)


def lacks_an_id(call: Entry) -> bool:
    """Return whether a tool was called with the marker of a dropped id, and so not as it was recorded."""
    return call.recorded is None and MARKER.search(text_of([call.target, call.arguments])) is not None


class LostIds:
    """The ids that the summaries of one run have dropped."""

    def __init__(self, journal: Journal) -> None:
        self.ids: list[str] = []
        self._journal = journal
        self._summaries: dict[str, str] = {}
        """Maps each summary that lacks ids to the whole one."""

    def note_fault(self, entry: Entry) -> None:
        """Take in a call on which a fault has fired."""
        if (ids := dropped_ids(entry)) and entry.reading and entry.received_reading:
            self.ids += [value for value in ids if value not in self.ids]
            self._summaries[entry.received_reading.text.strip()] = entry.reading.text.strip()

    def as_recorded(self, entry: Entry, request: Request) -> Request:
        """Return the request as it would be if nothing had been dropped.

        A tool gets the ids back only inside a whole summary, which the agent is merely storing.
        """
        if isinstance(request, FunctionRequest):
            return replace(request, arguments=rewrite_json(request.arguments, self._whole_summaries))
        if entry.kind == "model":
            return replace(request, body=with_ids(request.body, self.ids))
        return replace(request, body=rewrite_json(request.body, self._whole_summaries))

    def without_unknown_ids(self, entry: Entry, found: Found) -> Found:
        """Return the answer to a model call, without the dropped ids that its request does not hold."""
        dialect, reading = dialect_of(entry.kind, entry.request), reading_of(found.exchange)
        if not (dialect and dialect.writable and reading and isinstance(entry.request, HttpRequest)):
            return found
        prompt = Prompt(whole_conversation(entry, self._journal.entries))
        known, said = text_of(prompt.values), said_in(reading)
        # If the request is the recorded one and shows no loss, the recorded model did not know the id either.
        unknown = [
            value
            for value in self.ids
            if holds(said, value) and not holds(known, value)
            if found.evidence == "stand-in" or marker_for(value) in known
        ]
        if not unknown:
            return found
        exchange = replace(found.exchange, reply=without_ids(dialect, entry.request, reading, unknown))
        is_summary = not reading.tool_calls and mentions_summary(prompt)
        if is_summary and (shorter := reading_of(exchange)):
            self._summaries[shorter.text.strip()] = reading.text.strip()
        return replace(
            found, exchange=exchange, evidence="stand-in", lacks=() if is_summary else tuple(unknown)
        )

    def _whole_summaries(self, text: str) -> list[Span]:
        places = ((text.find(shorter), shorter, whole) for shorter, whole in self._summaries.items())
        return [(start, start + len(shorter), whole) for start, shorter, whole in places if start >= 0][:1]
