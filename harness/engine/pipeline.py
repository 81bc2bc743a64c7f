"""The one road that every exchange takes, whatever its kind or the mode."""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness.core.errors import CheckFailed, FileError, Mismatch
from harness.core.events import Answered, Attempted, Delivered, Event, OffRecording, Problem, ProblemKind
from harness.core.exchange import (
    Chunk,
    Delivery,
    Ending,
    Exchange,
    FunctionRequest,
    HttpReply,
    Reply,
    WireRequest,
)
from harness.core.journal import Entry, Journal
from harness.core.limits import SEND_LESS, PastLimit
from harness.engine import answer_events
from harness.engine.calls import Call
from harness.engine.ceilings import Ceilings
from harness.engine.encodings import Undecodable
from harness.engine.intake import Intake
from harness.engine.matching.keys import Keyer
from harness.engine.matching.matcher import Sent
from harness.engine.matching.misses import describe_call
from harness.engine.meter import Meter
from harness.engine.model_calls import read
from harness.engine.recovery.injector import Armed, Injector, Strike, time_of
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Found, Live, Miss, Off, Source
from harness.engine.tool_registry import Toolbox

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
    injector: Injector | None = None
    """Set for a scenario, even one with no faults, since its tools take their recorded time."""
    prepare: Callable[[WireRequest | FunctionRequest, Sent], WireRequest | None] | None = None
    """Set for a fork or a trial. It may give a request to send, and to journal, in the agent's stead."""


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
        self._live: dict[Call, tuple[Exchange | None, Sequence[Armed]]] = {}
        self._undelivered: set[Call] = set()
        self._digests: dict[tuple[object, ...], int] = {}  # Counted, as a hash differs between processes.
        self._refusals = 0
        self._storage_failed = False

    @property
    def must_end(self) -> bool:
        """After a fault a refusal would be one more fault, so there the first one ends the run."""
        injector = self.parts.injector
        patience = 0 if injector and injector.has_fired else _REFUSALS_BEFORE_THE_END
        return self._refusals > patience or self.journal.off_recording is not None

    @property
    def is_waiting_on_live(self) -> bool:
        return bool(self._live)

    def ignore(self) -> Call:
        """A call that is answered here, and is neither sent nor stored."""
        return Call(self, -1, _IGNORED)

    def open(self, wire: WireRequest | FunctionRequest, parent: int | None) -> Call:
        with self.lock:
            try:
                sent = self._taken_in(wire)
                outgoing = self.parts.prepare(wire, sent) if self.parts.prepare else None
                sent = self._taken_in(outgoing) if outgoing else sent
            except PastLimit as cause:
                return self._refuse_unread(wire, parent, cause)
            kind, request = sent.kind, sent.request
            index = len(self.journal.entries)
            change = None if self._is_inside_tool(parent) else self.parts.toolbox.change(kind, request)
            digest = self._digests.setdefault(sent.key[:2], len(self._digests) + 1)
            self.note(Attempted(sent.at, index, kind, request, parent, change, digest))
            if self._storage_failed:
                return self._refuse(index, "storage", "Nothing more is sent, because it could not be stored.")
            if reason := self.parts.ceilings.refuses(kind, index):
                return self._refuse(index, "ceiling", reason)
            call = self._answer(self.journal.entries[index], sent)
            call.outgoing = outgoing
            return call

    def finish(self, call: Call, ending: Ending, detail: str | None) -> Delivery | None:
        with self.lock:
            if call not in self._live:
                return None
            recorded, aimed = self._live.pop(call)
            entry = self.journal.entries[call.index]
            try:
                reply = self._gather(call, entry)
            except (Undecodable, PastLimit) as cause:
                self._cannot_store(entry, cause)
                reply, ending, detail = None, "dropped", "its reply could not be stored"
            reading = read(entry.kind, entry.request, reply)
            hung_up = ending in ("abandoned", "stalled")
            if hung_up and (call.got_everything(reply) or (reading is not None and reading.terminated)):
                ending, detail = "complete", None
            detail = detail and self.parts.scrubber.text(detail)
            duration, overlaps = self.now() - call.began, len(self.journal.entries) - call.index - 1
            real = Exchange(-1, entry.kind, entry.request, reply, ending, 0, duration, None, detail, overlaps)
            self._note(
                answer_events.answered(self.now(), entry, real, "live", recorded, self.parts.meter, reading)
            )
            if not call.buffered:
                self.note(Delivered(self.now(), call.index, ending))
                return None
            strike = self._strike(aimed, entry, reply) if ending == "complete" else None
            self._undelivered.add(call)
            return self._delivery(entry, recorded, strike, None)

    def delivered(self, call: Call, ending: Ending) -> None:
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

    def overflow(self, call: Call, cause: PastLimit) -> Exception:
        """End a call whose reply may never end. Returns what the tap is to raise."""
        with self.lock:
            message = self._cannot_store(self.journal.entries[call.index], cause)
            call.buffered = False
            call.finish("dropped", "its reply could not be stored")
            return FileError(message)

    def close_calls(self) -> None:
        """The run is over, so whatever is still in flight will never end in any other way."""
        with self.lock:
            for call in list(self._live):
                call.buffered = False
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
                    self.note(Problem(self.now(), "storage", str(error)))

    def _taken_in(self, wire: WireRequest | FunctionRequest) -> Sent:
        kind, request = self.parts.intake.request(wire)
        return Sent(kind, request, self.parts.keyer.key(kind, request), self.now())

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

    def _refuse_unread(
        self, wire: WireRequest | FunctionRequest, parent: int | None, cause: PastLimit
    ) -> Call:
        bare = replace(wire, content=b"") if isinstance(wire, WireRequest) else replace(wire, arguments={})
        (kind, request), index = self.parts.intake.request(bare), len(self.journal.entries)
        self.note(Attempted(self.now(), index, kind, request, parent))
        message = f"Step {index}, {describe_call(kind, request)}, was not sent: {cause}. {SEND_LESS}"
        return self._refuse(index, "unsupported", message)

    def _answer(self, entry: Entry, sent: Sent) -> Call:
        injector, is_live = self.parts.injector, self.parts.toolbox.is_live(sent.kind, sent.request)
        if injector and (followed := injector.following(entry)):
            return self._serve(entry, followed[1], [followed[0]])
        answer = self.parts.source.find(entry.index, sent, is_live)
        if isinstance(answer, Miss):
            return self._refuse(entry.index, "miss", answer.message)
        recorded = None if isinstance(answer, Off) else answer.recorded
        aimed = injector.aimed_at(entry, recorded, is_live) if injector else []
        if isinstance(answer, Found):
            return self._serve(entry, answer, aimed)
        if aimed and not aimed[0].arrives and (strike := self._strike(aimed[:1], entry, None)):
            self._note(answer_events.turned_away(self.now(), entry, recorded, strike, self.parts.meter))
            return self._hand_over(entry, self._delivery(entry, recorded, strike, None))
        if isinstance(answer, Live):
            call = Call(self, entry.index)
            arriving = [one for one in aimed if one.arrives]
            call.buffered = bool(arriving)
            self._live[call] = recorded, arriving
            return call
        self.note(OffRecording(self.now(), entry.index, self.parts.scrubber.text(answer.message)))
        return Call(self, entry.index, _IGNORED)

    def _serve(self, entry: Entry, found: Found, aimed: Sequence[Armed]) -> Call:
        strike = self._strike(aimed, entry, found.exchange.reply)
        arrives = strike is None or strike.armed.arrives
        places = {found.exchange.index: entry.index}
        for child in found.children if arrives else ():
            places[child.index] = place = len(self.journal.entries)
            self.note(Attempted(self.now(), place, child.kind, child.request, places[child.parent or 0]))
            inner = self.journal.entries[place]
            self._note(answer_events.answered(self.now(), inner, child, found.evidence, child, self.parts.meter))
            self.note(Delivered(self.now(), place, child.ending))
        self._note(answer_events.served(self.now(), entry, found, strike, self.parts.meter))
        takes = time_of(found.exchange) if arrives else None
        return self._hand_over(entry, self._delivery(entry, found.recorded, strike, takes))

    def _strike(self, aimed: Sequence[Armed], entry: Entry, reply: Reply | None) -> Strike | None:
        return self.parts.injector.strike(aimed, entry, reply) if self.parts.injector else None

    def _delivery(
        self, entry: Entry, recorded: Exchange | None, strike: Strike | None, takes: float | None
    ) -> Delivery:
        """What the agent is to get of a call whose true answer is in the journal."""
        injector, answer = self.parts.injector, entry.answer
        assert answer is not None
        delivery = Delivery(answer.reply, answer.ending, answer.detail)
        if injector and strike:
            self.note(answer_events.struck(self.now(), entry, strike))
            injector.fired(strike.armed, entry, recorded)
            true_ending = replace(strike.delivery, ending=answer.ending, detail=answer.detail)
            delivery = strike.delivery if entry.spoiled else true_ending
        if injector:
            delivery = injector.paced(delivery, entry, takes)
        reply = delivery.reply and self.parts.scrubber.restored(delivery.reply)
        return delivery if reply is delivery.reply else replace(delivery, reply=reply)

    def _hand_over(self, entry: Entry, delivery: Delivery) -> Call:
        call = Call(self, entry.index, delivery)
        self._undelivered.add(call)
        return call

    def _note(self, answer: Answered) -> None:
        self.note(answer)
        self.parts.ceilings.add(self.journal.entries[answer.index])

    def _gather(self, call: Call, entry: Entry) -> Reply | None:
        reply = call.gathered(entry.request)
        return reply and self.parts.intake.reply(reply, entry.kind)

    def _cannot_store(self, entry: Entry, cause: Undecodable | PastLimit) -> str:
        about = f"The reply to {describe_call(entry.kind, entry.request)}"
        if isinstance(cause, PastLimit):
            message = f"{about} cannot be stored: {cause}. Ask for less, or make that call outside the run."
            self.problem("storage", message)
            self._storage_failed = True  # A retry would be paid for, and fare no better.
        else:
            message = (
                f"{about} cannot be decoded, so it cannot be redacted or stored: {str(cause).rstrip('.')}. "
                "List the host under `ignore`, or declare the function that calls it."
            )
            self.problem("unsupported", message)
        return message
