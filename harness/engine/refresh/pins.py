"""Gives each pinned step its recorded reply, however its request has changed."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Exchange, HttpRequest, Kind, Request
from harness.core.lazy import dataclass
from harness.dialects.traced.exchanges import is_traced
from harness.dialects.values import mapping
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.model_calls import dialect_of
from harness.engine.refresh.effects import target_without_port
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Found, Miss, recorded_answer, take_match


@dataclass
class Pin:
    """One entry of the `pin` option."""

    given: int | str
    exchange: Exchange
    step: int | None = None
    """The step of this run that got the reply, once one has."""


class Pins:
    """The pinned steps of one run. A pin on the second model call answers the run's second one."""

    def __init__(self, pins: Sequence[Pin], matcher: Matcher, scrubber: Scrubber) -> None:
        self.has_new_request = False
        """Whether a pinned reply has been served to a request that differs from the recorded one."""
        self._matcher = matcher
        self._scrubber = scrubber
        self._calls: Counter[str] = Counter()
        self._pins = {pin.exchange.index: pin for pin in pins}
        self._due: dict[int, tuple[str, int]] = {}
        """For each pinned exchange, its target and its number among the calls of that target."""
        recorded: Counter[str] = Counter()
        for exchange in matcher.exchanges:
            target = target_without_port(exchange.kind, exchange.request)
            recorded[target] += 1
            if exchange.index in self._pins:
                self._due[exchange.index] = target, recorded[target]

    def find(self, index: int, sent: SentRequest) -> Found | Miss | None:
        """Return the pinned reply if it is this call's turn. This must be asked about every call."""
        target = target_without_port(sent.kind, sent.request)
        self._calls[target] += 1
        waiting = [self._pins[at] for at, (name, _) in self._due.items() if name == target]
        if not waiting:
            return None
        if exchange := take_match(self._matcher, sent, self._scrubber, lambda step: step.index in self._due):
            return self._serve(self._pins[exchange.index], index)
        pin = next((pin for pin in waiting if self._is_due(pin.exchange, sent)), None)
        if pin is None:
            return None
        is_any_format = is_traced(pin.exchange.request)
        if not is_any_format and _format(sent.kind, sent.request) != _format(sent.kind, pin.exchange.request):
            return Miss(
                f"Step {index} is pinned, but its recorded reply is in another format than the agent now "
                "asks for, because the API or the streaming has changed. Remove the pin, or make this call "
                "as it was recorded."
            )
        self._matcher.serve(pin.exchange)
        self.has_new_request = True
        return replace(self._serve(pin, index), evidence="stale", drift="its reply is pinned")

    def _is_due(self, pinned: Exchange, sent: SentRequest) -> bool:
        target, number = self._due[pinned.index]
        if not self._overlapped_same_target(pinned, target):
            return self._calls[target] >= number
        nearest = self._matcher.nearest(sent)  # Calls that overlap come in any order.
        return nearest is not None and nearest.exchange is pinned

    def _overlapped_same_target(self, pinned: Exchange, target: str) -> bool:
        return any(
            other is not pinned
            and other.index <= pinned.index + pinned.overlaps
            and pinned.index <= other.index + other.overlaps
            and target_without_port(other.kind, other.request) == target
            for other in self._matcher.exchanges
        )

    def _serve(self, pin: Pin, step: int) -> Found:
        pin.step = step
        del self._due[pin.exchange.index]
        return recorded_answer(self._matcher, pin.exchange)


def _format(kind: Kind, request: Request) -> object:
    if kind != "model" or not isinstance(request, HttpRequest):
        return None
    is_streamed = (
        bool(mapping(request.body).get("stream")) or "stream" in request.url.rpartition("/")[2].lower()
    )
    return type(dialect_of(kind, request)), is_streamed
