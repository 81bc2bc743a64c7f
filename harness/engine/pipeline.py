"""The pipeline that every call goes through, from the agent's request to the delivery of its reply.

The package docstring lists its steps.
"""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from harness.core.changes import ChangeCause
from harness.core.errors import CheckFailed, FileError, Mismatch
from harness.core.events import (
    Answered,
    Attempted,
    Delivered,
    Event,
    OffRecording,
    Problem,
    ProblemKind,
    UnreadTraffic,
)
from harness.core.exchange import (
    JSON_HEADERS,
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
from harness.core.lazy import dataclass
from harness.core.limits import SEND_LESS, PastLimit
from harness.core.workspace import FolderChanges
from harness.dialects.stream_usage import without_stored_usage
from harness.engine import answer_events
from harness.engine.call_order import CallOrder
from harness.engine.calls import Call
from harness.engine.ceilings import Ceilings, may_be_a_model
from harness.engine.encodings import Undecodable
from harness.engine.intake import Intake, expects_raw_body
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.matcher import SentRequest
from harness.engine.matching.misses import describe_call
from harness.engine.meter import Meter
from harness.engine.model_calls import read
from harness.engine.recovery.injector import ArmedFault, Injection, Injector, time_to_first_byte
from harness.engine.reservations import Refusal, Reservations
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Found, Live, Miss, Source, Unanswerable
from harness.engine.stored_history import StoredHistory
from harness.engine.tool_registry import ToolRegistry
from harness.engine.verifying import Verified

_EMPTY_DELIVERY = Delivery(HttpReply(200, JSON_HEADERS, (Chunk(0, b"{}"),)))
# This leaves an agent enough calls to clean up and report the error, but ends an agent that retries forever.
_MAX_REFUSALS = 10


@dataclass(frozen=True)
class PipelineParts:
    """The components that a pipeline uses. The runner builds them for each run."""

    scrubber: Scrubber
    intake: Intake
    key_builder: KeyBuilder
    tool_registry: ToolRegistry
    source: Source
    meter: Meter
    ceilings: Ceilings
    injector: Injector | None = None
    """This is set for every scenario, even without faults, because it gives tools their recorded duration."""
    prepare: Callable[[WireRequest | FunctionRequest, SentRequest], WireRequest | None] | None = None
    """This is set for a recording, a fork or a trial. It may return a request to replace the agent's."""


class Workspace(Protocol):
    """The run's watched folders."""

    def changes_made(self, entry: Entry, reply: Reply | None) -> tuple[FolderChanges, ...]:
        """Return what a real call, which has just ended, changed in them."""

    def replay(self, entry: Entry, found: Found, injection: Injection | None) -> tuple[FolderChanges, ...]:
        """Make a recorded call's changes, and return them. Raise `Mismatch` if they do not fit."""


class Pipeline:
    """Handles the calls of one run, and records each of them in the journal.

    A tap starts a call with `open`, and reports its progress through the `Call` that it gets back. Any thread
    may use the pipeline. `write` receives each event after it has been added to the journal. `recordings`
    holds the trunks and branches that may be replayed, whose overlapping calls keep their order.
    """

    def __init__(
        self,
        journal: Journal,
        parts: PipelineParts,
        now: Callable[[], float],
        write: Callable[[Event], None],
        recordings: Sequence[Sequence[Exchange]] = (),
    ) -> None:
        self.journal = journal
        self.parts = parts
        self.now = now
        self.lock = threading.RLock()
        self.order = CallOrder(journal, recordings, self.lock)
        self.held: set[Call] = set()
        """The calls whose replies a tap is currently holding back from the agent."""
        self.workspace: Workspace | None = None
        self._write = write
        self._reservations = Reservations(parts.ceilings, parts.meter)
        self._stored_history = StoredHistory(journal, parts.scrubber.restored)
        self._live: dict[Call, tuple[Exchange | None, Sequence[ArmedFault]]] = {}
        self._verified: dict[Call, Verified] = {}
        self._undelivered: set[Call] = set()
        # Distinct requests are numbered in order, because a hash would differ between processes.
        self._digests: dict[tuple[object, ...], int] = {}
        self._refusals = 0
        self._storage_failed = False

    @property
    def must_end(self) -> bool:
        """Whether the run has left the recording, or has had too many calls refused to continue.

        After a fault, a refusal would act as a second fault, so the first refusal ends the run.
        """
        injector = self.parts.injector
        limit = 0 if injector and injector.has_fired else _MAX_REFUSALS
        return self._refusals > limit or self.journal.off_recording is not None

    @property
    def is_waiting_on_live(self) -> bool:
        """Whether a real call is in progress."""
        return bool(self._live)

    def ignore(self) -> Call:
        """Return a call that gets an empty reply, and is neither sent nor stored."""
        return Call(self, -1, _EMPTY_DELIVERY)

    def open(self, wire: WireRequest | FunctionRequest, parent: int | None) -> Call:
        """Start a call. `parent` is the step of the function that is making it, if any.

        The returned call carries the reply to deliver. If it has none, the tap must make the real call. A
        function call that is refused raises `Mismatch` or `CheckFailed`, unless the run must end.
        """
        with self.lock:
            try:
                sent = self._read_request(wire)
                outgoing = self.parts.prepare(wire, sent) if self.parts.prepare else None
                if outgoing:
                    sent = self._read_request(outgoing)
            except PastLimit as cause:
                return self._refuse_oversized(wire, parent, cause)
            kind, request = sent.kind, sent.request
            index = len(self.journal.entries)
            change = None if self._is_inside_tool(parent) else self.parts.tool_registry.change(kind, request)
            digest = self._digests.setdefault(sent.key[:2], len(self._digests) + 1)
            self.note(Attempted(sent.at, index, kind, request, parent, change, digest))
            if self._storage_failed:
                return self._refuse(
                    index,
                    "storage",
                    "This call was not sent, because the harness can no longer store the run.",
                )
            if reason := self.parts.ceilings.reason_to_refuse(kind, index):
                return self._refuse(index, "ceiling", reason)
            call = self._answer(self.journal.entries[index], sent)
            outgoing = call.outgoing or outgoing
            if self.parts.meter.may_pay and isinstance(wire, WireRequest):
                is_live = call.delivery is None
                outgoing = self._stored_history.prepare(index, outgoing or wire, is_live=is_live) or outgoing
            call.outgoing = outgoing
            call.expects_raw_body = expects_raw_body(wire, kind)
            return call

    def admit(self, call: Call, *, can_wait: bool) -> bool:
        """Return whether a real call may leave the queue. If it is refused, it gets that as its delivery."""
        with self.lock:
            if call not in self._live:
                call.delivery = Delivery(None, "unreachable")  # The run has ended, so it must not be sent.
                return True
            entry = self.journal.entries[call.index]
            admission = self._reservations.admit(entry, call, self.now(), can_wait=can_wait)
            if isinstance(admission, Refusal):
                del self._live[call]
                self.order.forget_real_call(call.index)
                call.buffered = False
                call.delivery = self._refuse(call.index, "ceiling", admission.message).delivery
            return admission != "wait"

    def finish(self, call: Call, ending: Ending, detail: str | None) -> Delivery | None:
        """Record the end of a real call.

        If the reply was buffered so that a fault could change it, return what the tap must deliver.
        """
        with self.lock:
            if call not in self._live:
                return None
            recorded, due = self._live.pop(call)
            entry = self.journal.entries[call.index]
            try:
                reply = self._collect_reply(call, entry)
            except (Undecodable, PastLimit) as cause:
                self._report_unstorable(entry, cause)
                reply, ending, detail = None, "dropped", "its reply could not be stored"
            reading = read(entry.kind, entry.request, reply)
            hung_up = ending in ("abandoned", "stalled")
            if hung_up and (call.got_everything(reply) or (reading is not None and reading.terminated)):
                ending, detail = "complete", None
            detail = detail and self.parts.scrubber.text(detail)
            duration = self.now() - call.began
            overlaps = len(self.journal.entries) - call.index - 1
            real = Exchange(-1, entry.kind, entry.request, reply, ending, 0, duration, None, detail, overlaps)
            if recorded and recorded.reach and self.parts.tool_registry.reruns(entry.target):
                real = replace(real, reach=recorded.reach)  # It would have been blocked from reaching more.
            meter = self.parts.meter
            if verified := self._verified.pop(call, None):
                verified.compare(reply, ending, detail)
                answer = answer_events.for_replayed_call(self.now(), entry, verified, None, meter)
            else:
                answer = answer_events.for_exchange(self.now(), entry, real, "live", recorded, meter, reading)
                if self.workspace and (files := self.workspace.changes_made(entry, reply)):
                    answer = replace(answer, files=files)
            self._note_answer(answer)
            if not call.buffered:
                self.note(Delivered(self.now(), call.index, ending))
                return None
            injection = self._inject(due, entry, reply) if ending == "complete" else None
            self._undelivered.add(call)
            return self._prepare_delivery(entry, recorded, injection, None)

    def delivered(self, call: Call, ending: Ending) -> None:
        """Record how the delivery of a reply to the agent ended."""
        with self.lock:
            self.held.discard(call)
            if call in self._undelivered:
                self._undelivered.remove(call)
                self.note(Delivered(self.now(), call.index, ending))

    def holding(self, call: Call) -> None:
        """Note that the tap is holding back this call's reply."""
        with self.lock:
            if call in self._undelivered:
                self.held.add(call)

    def overrun(self, call: Call) -> None:
        """Report a miss because the agent read more of a stream than the recording holds."""
        entry = self.journal.entries[call.index]
        self.problem(
            "miss",
            f"Miss at step {call.index}: the agent read more of the reply to "
            f"{describe_call(entry.kind, entry.request)} than it did in the recording.",
            call.index,
        )

    def overflow(self, call: Call, cause: PastLimit) -> Exception:
        """End a call whose reply is too large and may be endless. Return the error for the tap to raise."""
        with self.lock:
            message = self._report_unstorable(self.journal.entries[call.index], cause)
            call.buffered = False
            call.finish("dropped", "its reply could not be stored")
            return FileError(message)

    def close_calls(self) -> None:
        """End the calls that are still in progress. The run is over, so nothing else will end them."""
        with self.lock:
            for call in list(self._live):
                call.buffered = False
                call.finish("stalled", "still open when the run ended")
            for call in sorted(self._undelivered, key=lambda call: call.index):
                call.delivered("stalled" if call in self.held else "abandoned")

    def problem(
        self, kind: ProblemKind, message: str, index: int | None = None, cause: ChangeCause | None = None
    ) -> None:
        """Add a problem to the journal with its message redacted, unless it is there already."""
        with self.lock:
            message = self.parts.scrubber.text(message)
            if not any((old.kind, old.message) == (kind, message) for old in self.journal.problems):
                self.note(Problem(self.now(), kind, message, index, cause))

    def note_unread_traffic(self, target: str) -> None:
        """Journal that no tap reads the traffic to "host:port", which makes the run's cost unknown."""
        with self.lock:
            host = self.parts.scrubber.text(target)
            if may_be_a_model(target) and host not in self.journal.unread_hosts:
                self.note(UnreadTraffic(self.now(), host))
                self.parts.ceilings.add_unread_traffic(host)

    def note(self, event: Event) -> None:
        """Add an event to the journal and write it out. If writing fails, later calls are refused."""
        with self.lock:
            self.journal.apply(event)
            self.order.follow(event)
            try:
                self._write(event)
            except FileError as error:
                if not self._storage_failed:
                    self._storage_failed = True
                    self.note(Problem(self.now(), "storage", str(error)))

    def _read_request(self, wire: WireRequest | FunctionRequest) -> SentRequest:
        kind, request = self.parts.intake.request(wire)
        return SentRequest(kind, request, self.parts.key_builder.key(kind, request), self.now())

    def _is_inside_tool(self, parent: int | None) -> bool:
        """Return whether a call is made inside a declared function that is not `live`.

        Such a call is part of that function's effect, and does not count as an effect of its own.
        """
        while parent is not None:
            entry = self.journal.entries[parent]
            if self.parts.tool_registry.is_skipped(entry.kind, entry.request):
                return True
            parent = entry.parent
        return False

    def _refuse(self, index: int, kind: ProblemKind, message: str, cause: ChangeCause | None = None) -> Call:
        """Refuse a call, by raising an error in a function call or by returning an HTTP 400."""
        if kind != "storage":
            self.problem(kind, message, index, cause)
        if kind != "miss":
            self._refusals += 1
        if self.journal.entries[index].kind == "function" and not self.must_end:
            if kind == "miss":
                raise Mismatch(message)
            raise CheckFailed(message)
        # SDKs do not retry a 400, and they all show its message.
        error = {"type": f"harness_{kind}", "message": message}
        body = json.dumps({"type": "error", "error": error}).encode()
        reply = HttpReply(400, (*JSON_HEADERS, ("x-should-retry", "false")), (Chunk(0, body),))
        return Call(self, index, Delivery(reply))

    def _refuse_oversized(
        self, wire: WireRequest | FunctionRequest, parent: int | None, cause: PastLimit
    ) -> Call:
        """Refuse a request that is too large or too deep to read, and journal it without its body."""
        kind, request = self.parts.intake.request(_without_body(wire))
        index = len(self.journal.entries)
        self.note(Attempted(self.now(), index, kind, request, parent))
        message = f"Step {index}, {describe_call(kind, request)}, was not sent: {cause}. {SEND_LESS}"
        return self._refuse(index, "unsupported", message)

    def _answer(self, entry: Entry, sent: SentRequest) -> Call:
        """Ask the source for the answer, and apply any fault that is due on this call."""
        injector = self.parts.injector
        is_live = self.parts.tool_registry.is_live(sent.kind, sent.request)
        if injector and (ongoing := injector.ongoing_fault(entry)):
            armed, found = ongoing
            return self._serve(entry, found, [armed])
        answer = self.parts.source.find(entry.index, sent, is_live)
        if isinstance(answer, Miss):
            return self._refuse(entry.index, "miss", answer.message, answer.cause)
        recorded = None if isinstance(answer, Unanswerable) else answer.recorded
        due = injector.due_faults(entry, recorded, is_live) if injector else []
        if isinstance(answer, Verified):
            call = Call(self, entry.index)
            call.buffered = True
            self._live[call], self._verified[call] = (recorded, ()), answer
            self.order.begin_real_call(entry, recorded)
            return call
        if isinstance(answer, Found):
            return self._serve(entry, answer, due)
        if due and not due[0].arrives and (injection := self._inject(due[:1], entry, None)):
            self._note_answer(
                answer_events.for_blocked_call(self.now(), entry, recorded, injection, self.parts.meter)
            )
            return self._call_with_delivery(entry, self._prepare_delivery(entry, recorded, injection, None))
        if isinstance(answer, Live):
            call = Call(self, entry.index)
            call.outgoing = answer.outgoing
            arriving = [armed for armed in due if armed.arrives]
            call.buffered = bool(arriving)
            self._live[call] = recorded, arriving
            self.order.begin_real_call(entry, recorded)
            return call
        self.note(OffRecording(self.now(), entry.index, self.parts.scrubber.text(answer.message)))
        return Call(self, entry.index, _EMPTY_DELIVERY)

    def _serve(self, entry: Entry, found: Found, due: Sequence[ArmedFault]) -> Call:
        """Answer a call with a stored reply, and journal the calls that were recorded inside it."""
        injection = self._inject(due, entry, found.exchange.reply)
        arrives = injection is None or injection.armed.arrives
        files = found.exchange.files if arrives else ()
        if files and self.workspace:
            try:
                files = self.workspace.replay(entry, found, injection)
            except Mismatch as miss:
                if self.parts.injector and self.parts.injector.has_fired:
                    self.note(OffRecording(self.now(), entry.index, self.parts.scrubber.text(str(miss))))
                    return Call(self, entry.index, _EMPTY_DELIVERY)
                return self._refuse(entry.index, "miss", str(miss))
        children = found.children if arrives else ()
        step_of = {found.exchange.index: entry.index}
        for child in children:
            step_of[child.index] = step = len(self.journal.entries)
            self.note(Attempted(self.now(), step, child.kind, child.request, step_of[child.parent or 0]))
            inner = self.journal.entries[step]
            self._note_answer(
                answer_events.for_exchange(self.now(), inner, child, found.evidence, child, self.parts.meter)
            )
            self.note(Delivered(self.now(), step, child.ending))
        answer = answer_events.for_replayed_call(self.now(), entry, found, injection, self.parts.meter)
        if found.renews or found.lacks:
            answer = replace(answer, renews=found.renews, lacks=found.lacks)
        self._note_answer(replace(answer, files=files) if files else answer)
        recorded_duration = time_to_first_byte(found.exchange) if arrives else None
        delivery = self._prepare_delivery(entry, found.recorded, injection, recorded_duration)
        return self._call_with_delivery(entry, delivery)

    def _inject(self, due: Sequence[ArmedFault], entry: Entry, reply: Reply | None) -> Injection | None:
        return self.parts.injector.inject(due, entry, reply) if self.parts.injector else None

    def _prepare_delivery(
        self,
        entry: Entry,
        recorded: Exchange | None,
        injection: Injection | None,
        recorded_duration: float | None,
    ) -> Delivery:
        """Return what the agent receives for a call whose true answer is already in the journal."""
        injector, answer = self.parts.injector, entry.answer
        assert answer is not None
        delivery = Delivery(answer.reply, answer.ending, answer.detail)
        if injector and injection:
            self.note(answer_events.for_fault(self.now(), entry, injection))
            injector.mark_fired(injection.armed, entry, recorded)
            delivery = injection.delivery
            if not entry.spoiled:
                delivery = replace(delivery, ending=answer.ending, detail=answer.detail)
        if injector:
            delivery = injector.with_delay(delivery, entry, recorded_duration)
        reply = delivery.reply and without_stored_usage(self.parts.scrubber.restored(delivery.reply))
        return delivery if reply is delivery.reply else replace(delivery, reply=reply)

    def _call_with_delivery(self, entry: Entry, delivery: Delivery) -> Call:
        call = Call(self, entry.index, delivery)
        self._undelivered.add(call)
        return call

    def _note_answer(self, answer: Answered) -> None:
        self.note(answer)
        self.parts.ceilings.add(self.journal.entries[answer.index])

    def _collect_reply(self, call: Call, entry: Entry) -> Reply | None:
        reply = call.collected_reply(entry.request)
        return reply and self.parts.intake.reply(reply, entry.kind, entry.request)

    def _report_unstorable(self, entry: Entry, cause: Undecodable | PastLimit) -> str:
        subject = f"The reply to {describe_call(entry.kind, entry.request)}"
        if isinstance(cause, PastLimit):
            message = (
                f"{subject} cannot be stored: {cause}. Request less data, or make that call outside the run."
            )
            self.problem("storage", message)
            self._storage_failed = True  # A retry would cost money and fail in the same way.
        else:
            message = (
                f"{subject} cannot be decoded, so it cannot be redacted or stored: {str(cause).rstrip('.')}. "
                "List the host under `ignore`, or declare the function that calls it."
            )
            self.problem("unsupported", message)
        return message


def _without_body(wire: WireRequest | FunctionRequest) -> WireRequest | FunctionRequest:
    if isinstance(wire, WireRequest):
        return replace(wire, content=b"")
    return replace(wire, arguments={})
