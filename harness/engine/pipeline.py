"""The one road that every exchange takes, whatever its kind or the mode."""

import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

from harness.core.errors import CheckFailed, FileError, Mismatch
from harness.core.events import Answered, Attempted, Delivered, Event, Evidence, Problem, ProblemKind
from harness.core.exchange import (
    Chunk,
    Delivery,
    Ending,
    Exchange,
    FunctionRequest,
    HttpReply,
    HttpRequest,
    Reply,
    WireRequest,
)
from harness.core.journal import Entry, Journal
from harness.core.usage import Reading
from harness.dialects import recognise
from harness.engine.calls import Call
from harness.engine.ceilings import Ceilings
from harness.engine.encodings import Undecodable
from harness.engine.intake import Intake
from harness.engine.keys import Keyer
from harness.engine.matching import Sent
from harness.engine.meter import Meter
from harness.engine.misses import describe_call
from harness.engine.scrubber import Scrubber
from harness.engine.sources import Found, Live, Miss, Source
from harness.engine.toolbox import Toolbox

_JSON = (("content-type", "application/json"),)
_IGNORED = Delivery(HttpReply(200, _JSON, (Chunk(0, b"{}"),)))
# Enough for an agent to clean up and say why; one that goes on asking would never stop.
_REFUSALS_BEFORE_THE_END = 10


@dataclass(frozen=True)
class Parts:
    scrubber: Scrubber
    intake: Intake
    keyer: Keyer
    toolbox: Toolbox
    source: Source
    meter: Meter
    ceilings: Ceilings


class Pipeline:
    """Any thread may call it. `write` gets each event once it is in the journal."""

    def __init__(
        self, journal: Journal, parts: Parts, now: Callable[[], float], write: Callable[[Event], None]
    ) -> None:
        self.journal = journal
        self.parts = parts
        self.now = now
        self.lock = threading.RLock()
        self.held: set[Call] = set()
        self._write = write
        self._live: dict[Call, Exchange | None] = {}
        self._undelivered: set[Call] = set()
        self._refusals = 0
        self._storage_failed = False

    @property
    def must_end(self) -> bool:
        return self._refusals > _REFUSALS_BEFORE_THE_END

    def ignore(self) -> Call:
        """A call that is answered here, and is neither sent nor stored."""
        return Call(self, -1, _IGNORED)

    def open(self, wire: WireRequest | FunctionRequest, parent: int | None) -> Call:
        with self.lock:
            kind, request = self.parts.intake.request(wire)
            sent = Sent(kind, request, self.parts.keyer.key(kind, request), self.now())
            index = len(self.journal.entries)
            change = None if self._is_inside_tool(parent) else self.parts.toolbox.change(kind, request)
            self.note(Attempted(sent.at, index, kind, request, parent, change))
            if self._storage_failed:
                return self._refuse(index, "storage", "Nothing more is sent, because it could not be stored.")
            if reason := self.parts.ceilings.refuses(kind, index):
                return self._refuse(index, "ceiling", reason)
            answer = self.parts.source.find(index, sent, self.parts.toolbox.is_live(kind, request))
            if isinstance(answer, Miss):
                return self._refuse(index, "miss", answer.message)
            return self._go_live(index, answer) if isinstance(answer, Live) else self._serve(index, answer)

    def finish(self, call: Call, ending: Ending, detail: str | None) -> Delivery | None:
        with self.lock:
            if call not in self._live:
                return None
            recorded = self._live.pop(call)
            entry = self.journal.entries[call.index]
            reply = self._gather(call, entry)
            reading = _read(entry, reply)
            hung_up = ending in ("abandoned", "stalled")
            if hung_up and (call.got_everything(reply) or (reading is not None and reading.terminated)):
                ending, detail = "complete", None
            detail = detail and self.parts.scrubber.text(detail)
            duration = self.now() - call.began
            exchange = Exchange(-1, entry.kind, entry.request, reply, ending, 0, duration, None, detail)
            self._answer(entry, exchange, "live", recorded, reading)
            self.note(Delivered(self.now(), call.index, ending))
            return None

    def delivered(self, call: Call, ending: Ending, sent: int | None) -> None:
        with self.lock:
            self.held.discard(call)
            if call in self._undelivered:
                self._undelivered.remove(call)
                self.note(Delivered(self.now(), call.index, ending))

    def holding(self, call: Call) -> None:
        with self.lock:
            if call in self._undelivered:
                self.held.add(call)

    def overrun(self, call: Call) -> None:
        entry = self.journal.entries[call.index]
        self.problem(
            "miss",
            f"Miss at step {call.index}: the agent read on in {describe_call(entry.kind, entry.request)}, "
            "past the point where it left off in the recording.",
            call.index,
        )

    def close_calls(self) -> None:
        """The run is over, so whatever is still in flight will never end in any other way."""
        with self.lock:
            for call in list(self._live):
                call.finish("stalled", "still open when the run ended")
            for call in sorted(self._undelivered, key=lambda call: call.index):
                call.delivered("stalled" if call in self.held else "abandoned")

    def problem(self, kind: ProblemKind, message: str, index: int | None = None) -> None:
        with self.lock:
            message = self.parts.scrubber.text(message)
            if not any((old.kind, old.message) == (kind, message) for old in self.journal.problems):
                self.note(Problem(self.now(), kind, message, index))

    def note(self, event: Event) -> None:
        with self.lock:
            self.journal.apply(event)
            try:
                self._write(event)
            except FileError as error:
                if not self._storage_failed:
                    self._storage_failed = True
                    self.journal.apply(Problem(self.now(), "storage", str(error)))

    def _is_inside_tool(self, parent: int | None) -> bool:
        """A declared function's calls are part of its own effect, unless the function is `live`."""
        while parent is not None:
            entry = self.journal.entries[parent]
            if self.parts.toolbox.is_skipped(entry.kind, entry.request):
                return True
            parent = entry.parent
        return False

    def _refuse(self, index: int, kind: ProblemKind, message: str) -> Call:
        if kind != "storage":
            self.problem(kind, message, index)
        self._refusals += kind != "miss"
        if self.journal.entries[index].kind == "function" and not self.must_end:
            raise (Mismatch if kind == "miss" else CheckFailed)(message)
        # No SDK retries a 400, and each shows its message.
        error = {"type": f"harness_{kind}", "message": message}
        body = json.dumps({"type": "error", "error": error}).encode()
        reply = HttpReply(400, (*_JSON, ("x-should-retry", "false")), (Chunk(0, body),))
        return Call(self, index, Delivery(reply))

    def _go_live(self, index: int, answer: Live) -> Call:
        call = Call(self, index)
        self._live[call] = answer.recorded
        return call

    def _serve(self, index: int, found: Found) -> Call:
        places = {found.exchange.index: index}
        for child in found.children:
            places[child.index] = place = len(self.journal.entries)
            self.note(Attempted(self.now(), place, child.kind, child.request, places[child.parent or 0]))
            entry = self.journal.entries[place]
            self._answer(entry, child, found.evidence, child, _read(entry, child.reply))
            self.note(Delivered(self.now(), place, child.ending))
        exchange, entry = found.exchange, self.journal.entries[index]
        self._answer(entry, exchange, found.evidence, exchange, _read(entry, exchange.reply), found.drift)
        reply = exchange.reply and self.parts.scrubber.restored(exchange.reply)
        call = Call(self, index, Delivery(reply, exchange.ending, exchange.detail))
        self._undelivered.add(call)
        return call

    def _gather(self, call: Call, entry: Entry) -> Reply | None:
        try:
            reply = call.gathered(entry.request)
        except Undecodable as error:
            self.problem(
                "unsupported",
                f"The reply to {describe_call(entry.kind, entry.request)} cannot be decoded, so it cannot be "
                f"redacted or stored: {error}. "
                "List the host under `ignore`, or declare the function that calls it.",
            )
            return None
        return reply and self.parts.intake.reply(reply, entry.kind)

    def _answer(
        self,
        entry: Entry,
        exchange: Exchange,
        evidence: Evidence,
        recorded: Exchange | None,
        reading: Reading | None,
        drift: str | None = None,
    ) -> None:
        cost: Decimal | None = Decimal(0)
        if reading is not None:
            assert isinstance(entry.request, HttpRequest) and isinstance(exchange.reply, HttpReply | None)
            cost = self.parts.meter.cost(entry.request, exchange.reply, exchange.ending, reading)
        answer = Answered(
            self.now(),
            entry.index,
            exchange.reply,
            exchange.ending,
            evidence,
            exchange.duration,
            exchange.detail,
            reading=reading,
            cost=cost,
            drift=drift,
        )
        if recorded is not None:
            answer = replace(answer, recorded=recorded.index, recorded_at=recorded.started)
        self.note(answer)
        self.parts.ceilings.add(entry)


def _read(entry: Entry, reply: Reply | None) -> Reading | None:
    if entry.kind != "model" or not isinstance(entry.request, HttpRequest):
        return None
    assert isinstance(reply, HttpReply | None)
    dialect = recognise(entry.request)
    return dialect.read(entry.request, reply) if dialect else Reading()
