"""Makes `max_spend` hold when model calls overlap, by reserving money for each call that is in flight.

A call's cost is known only once it has ended. So a live call is sent only while the spend so far, plus a
generous estimate for each call in flight, is under the ceiling. Otherwise it waits in a queue until those
calls have ended, and is then sent or refused. A generous estimate only ever makes a call wait.

The calls in flight may themselves be waiting for the agent, as a stream that it has not read does. Once they
have been silent for a while, a realistic estimate decides instead, so that the queue cannot deadlock.
"""

from decimal import Decimal
from typing import Literal, NamedTuple, Protocol

from harness.core.exchange import HttpRequest
from harness.core.journal import Entry
from harness.core.lazy import dataclass
from harness.core.prices import cost
from harness.core.text import count, dollars
from harness.core.usage import Usage
from harness.dialects.parsing import model_asked_for, output_limit
from harness.dialects.values import as_text
from harness.engine.ceilings import Ceilings, is_pending
from harness.engine.meter import Meter

_CHARACTERS_PER_TOKEN = 3
_TEMPLATE_TOKENS = 100
# Stored history, files and hosted tools make a short request large, so a model's first call is assumed to be.
_FIRST_INPUT_TOKENS, _FIRST_OUTPUT_TOKENS = 128_000, 16_000
_GENEROUS_OUTPUT_TOKENS, _LIKELY_OUTPUT_TOKENS = 4096, 500
_SILENCE_IN_REPLY, _SILENCE_BEFORE_REPLY = 2.0, 60.0
"""Seconds after which a silent call may be waiting for the agent."""
_SILENCES_BEFORE_REFUSAL = 5


class Refusal(NamedTuple):
    """The call must not be sent."""

    message: str


Admission = Literal["send", "wait"] | Refusal


class Progress(Protocol):
    """A real call, as far as its reply has arrived."""

    @property
    def heard_at(self) -> float | None:
        """When the last part of the reply arrived, or None if none has."""


@dataclass(frozen=True)
class _Reservation:
    entry: Entry
    call: Progress
    sent_at: float
    model: str | None
    input_tokens: int
    output_limit: int | None

    def silences(self, now: float) -> float:
        """Return how long the call has been silent, as a multiple of the silence that is suspicious."""
        if self.call.heard_at is None:
            return (now - self.sent_at) / _SILENCE_BEFORE_REPLY
        return (now - self.call.heard_at) / _SILENCE_IN_REPLY

    def output_tokens(self, assumed: int) -> int:
        return min(self.output_limit or assumed, assumed)


class _Largest(NamedTuple):
    """The largest figures among one model's finished calls."""

    cost: Decimal
    input_tokens: int
    output_tokens: int


class Reservations:
    """Decides when each live model call of a run may be sent. The caller holds the pipeline's lock."""

    def __init__(self, ceilings: Ceilings, meter: Meter) -> None:
        self._ceilings = ceilings
        self._meter = meter
        self._in_flight: list[_Reservation] = []
        self._largest: dict[str | None, _Largest] = {}
        self._estimates: dict[tuple[int, bool], Decimal | None] = {}

    def admit(self, entry: Entry, call: Progress, now: float, *, can_wait: bool) -> Admission:
        """Decide about a call, and reserve for it if it may be sent. Ask again while the answer is "wait".

        `can_wait` is false if waiting would block the event loop on which the other calls may depend.
        """
        request, suite = entry.request, self._ceilings.suite
        if entry.kind != "model" or not isinstance(request, HttpRequest):
            return "send"
        limits = (self._ceilings.remaining(), suite.remaining() if suite else None)
        if (remaining := min((limit for limit in limits if limit is not None), default=None)) is None:
            return "send"
        if request.method == "GET" or request.url.endswith("/cancel"):  # These end a call that is in flight.
            return "send"
        if reason := self._ceilings.reason_not_to_spend() or (suite and suite.refusal()):
            return Refusal(reason)
        self._release_finished()
        if not self._fits(remaining, generous=True):
            silences = min(reservation.silences(now) for reservation in self._in_flight)
            if can_wait and silences < 1:
                return "wait"
            if not self._fits(remaining, generous=False):
                if can_wait and silences < _SILENCES_BEFORE_REFUSAL:
                    return "wait"
                return Refusal(self._explain_stuck(remaining))
        size = len(as_text(request.body)) // _CHARACTERS_PER_TOKEN + _TEMPLATE_TOKENS
        model = model_asked_for(request)
        reservation = _Reservation(entry, call, now, model, size, output_limit(request))
        if suite:
            # Two runs that each hold an unread stream must not wait for each other.
            must_fit = all(can_wait and other.silences(now) < 1 for other in self._in_flight)
            if not suite.reserve(
                self._ceilings, entry.index, self._estimate(reservation, True), must_fit=must_fit
            ):
                return "wait"
        self._in_flight.append(reservation)
        return "send"

    def _release_finished(self) -> None:
        unfinished = []
        for reservation in self._in_flight:
            entry = reservation.entry
            if entry.answer is None or (entry.cost is None and is_pending(entry)):
                unfinished.append(reservation)
            elif entry.cost and entry.reading:
                usage, old = entry.reading.usage, self._largest.get(reservation.model)
                new = _Largest(entry.cost, usage.input_tokens or 0, usage.output_tokens or 0)
                self._largest[reservation.model] = _Largest(*map(max, old or new, new))  # type: ignore[arg-type]
                self._estimates.clear()
        self._in_flight = unfinished

    def _fits(self, remaining: Decimal, *, generous: bool) -> bool:
        """Return whether money is left if each call in flight costs what is estimated for it."""
        for reservation in self._in_flight:
            key = reservation.entry.index, generous
            if key not in self._estimates:
                self._estimates[key] = self._estimate(reservation, generous)
            if (estimate := self._estimates[key]) is None:
                return False
            remaining -= estimate
        return remaining > 0 or not self._in_flight

    def _estimate(self, reservation: _Reservation, generous: bool) -> Decimal | None:
        """Return what to reserve for a call, or None if it could cost anything."""
        largest, tokens_in = self._largest.get(reservation.model), reservation.input_tokens
        if not generous:
            tokens_out = largest.output_tokens if largest else _LIKELY_OUTPUT_TOKENS
        elif largest:
            tokens_in = max(tokens_in, largest.input_tokens)
            tokens_out = max(2 * largest.output_tokens, _GENEROUS_OUTPUT_TOKENS)
        else:
            tokens_in, tokens_out = max(tokens_in, _FIRST_INPUT_TOKENS), _FIRST_OUTPUT_TOKENS
        usage = Usage(reservation.model, tokens_in, reservation.output_tokens(tokens_out))
        assert isinstance(reservation.entry.request, HttpRequest)
        estimate = cost(usage, self._meter.expected_price(reservation.entry.request))
        if largest:
            return max(largest.cost, estimate or Decimal(0))
        return estimate

    def _explain_stuck(self, remaining: Decimal) -> str:
        return (
            f"A model call was refused, because the {count(len(self._in_flight), 'call')} in progress may "
            f"use up the {dollars(remaining)} that is left of `max_spend`. Raise `max_spend`, give any "
            "missing price in `prices`, or have the agent finish reading one reply before it asks for more."
        )
