"""Defines the `Source` protocol, which decides how a call is answered, and the source of a replay.

The source is the only step of the pipeline that depends on the kind of run. The other sources are in
`accepting`, `verifying`, `refresh.source`, `forking` and `recovery.source`.
"""

from dataclasses import replace
from typing import Protocol

from harness.core.changes import ChangeCause
from harness.core.events import Evidence
from harness.core.exchange import Exchange, WireRequest
from harness.core.journal import took_effect
from harness.core.lazy import dataclass
from harness.core.mcp import is_housekeeping
from harness.engine.matching.causes import cause_of
from harness.engine.matching.matcher import ExchangeFilter, Matcher, SentRequest
from harness.engine.matching.misses import describe_differences, explain_left_over, explain_miss
from harness.engine.secrets.scrubber import Scrubber

_UNDECLARED_HINT = (
    "A recorded function is not listed in `reads`, `effects` or `live`, so the harness could not intercept "
    "it. Declare it in one of those options."
)


@dataclass(frozen=True, slots=True)
class Found:
    """The source has a reply, so no real call is made."""

    exchange: Exchange
    """Its reply carries this run's volatile values. Its index is -1 if it does not come from a cassette."""
    evidence: Evidence = "recorded"
    children: tuple[Exchange, ...] = ()
    """The calls that were made inside this function when it was recorded."""
    drift: str | None = None
    """How the request differs from the recorded one, if relaxed matching accepted it."""
    instead_of: Exchange | None = None
    """For a made-up reply, the recorded model call whose cost is used as its estimate."""
    asks_again: bool = False
    """Whether a stand-in model is repeating what failed."""
    gave_up: bool = False
    """Whether a stand-in model is giving up on the task."""
    uncompared: tuple[str, ...] = ()
    """The fields of the request that a trace does not hold."""
    matcher: Matcher | None = None
    """The recording that the exchange is part of, if the call used a watched folder."""
    renews: bool = False
    """Whether this is a log-in that gives a new credential in place of an expired one."""
    lacks: tuple[str, ...] = ()
    """The ids that were taken out of a model's reply, because its request no longer held them."""

    @property
    def recorded(self) -> Exchange | None:
        """The exchange, if it comes from a cassette."""
        return self.exchange if self.exchange.index >= 0 else None


@dataclass(frozen=True, slots=True)
class Live:
    """The real call must be made."""

    recorded: Exchange | None = None
    """The cassette's exchange for this call, if it has one."""
    outgoing: WireRequest | None = None
    """The request to send in place of the agent's own, if that holds a stand-in for a secret."""


@dataclass(frozen=True, slots=True)
class Miss:
    """The request should have matched the cassette and does not, so the run fails."""

    message: str
    cause: ChangeCause | None = None


@dataclass(frozen=True, slots=True)
class Unanswerable:
    """A fault or a fork has led to a call that nothing can answer, so the run is inconclusive."""

    message: str


Answer = Found | Live | Miss | Unanswerable


class Source(Protocol):
    """Decides how each call of a run is answered."""

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return the answer to the call at step `index`. `is_live` says that it is declared `live`."""

    def left_over(self, made: int) -> str | None:
        """Return a message if the run, which made `made` calls, has left recorded exchanges unused."""


class ReplaySource:
    """Answers every call from the cassette, except those that are declared `live`."""

    def __init__(self, matcher: Matcher, scrubber: Scrubber, *, relaxed: bool) -> None:
        self._matcher = matcher
        self._scrubber = scrubber
        self._relaxed = relaxed

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Found | Live | Miss:
        """Return the matching exchange or, under relaxed matching, the nearest one as stale evidence."""
        matcher = self._matcher
        if is_live:
            return Live(matcher.take(sent))
        if exchange := take_match(matcher, sent, self._scrubber):
            return recorded_answer(matcher, exchange)
        if self._relaxed and (nearest := matcher.take_nearest(sent)):
            answer = recorded_answer(matcher, nearest.exchange)
            return replace(answer, evidence="stale", drift="; ".join(describe_differences(nearest)))
        return miss_for(matcher, index, sent)

    def left_over(self, made: int) -> str | None:
        """Return a message that lists the recorded exchanges which the agent never asked for, if any."""
        matcher = self._matcher
        unserved = list(matcher.unserved())
        parents = {exchange.parent for exchange in matcher.exchanges}
        undeclared = {exchange.index for exchange in unserved if matcher.is_undeclared(exchange)} - parents
        unused = [
            exchange
            for exchange in unserved
            if is_required(matcher, exchange) or exchange.index in undeclared
        ]
        if not unused:
            return None
        message = explain_left_over(unused, made)
        if undeclared:
            message += f"\n{_UNDECLARED_HINT}"
        return message


def is_required(matcher: Matcher, exchange: Exchange) -> bool:
    """Return whether a replay fails if the agent never asks for this exchange."""
    return matcher.is_replayed(exchange) and not is_housekeeping(exchange.request)


def is_reusable(exchange: Exchange) -> bool:
    """Return whether a new recording may reuse this exchange from a draft.

    Failed calls are not reused. They may be why the recording failed, and they cost nothing to repeat.
    """
    is_complete = exchange.ending == "complete" and exchange.detail is None
    return is_complete and took_effect(exchange.reply, exchange.ending)


def take_match(
    matcher: Matcher, sent: SentRequest, scrubber: Scrubber, allowed: ExchangeFilter | None = None
) -> Exchange | None:
    """Return the exchange that matches a request and mark it as served, or return None.

    The request may hold dummy values in place of recorded secrets. MCP housekeeping requests, such as
    listing the tools, may be repeated any number of times.
    """
    if exchange := matcher.take(sent, allowed):
        return exchange
    if matched := matcher.take_with_dummies(sent, allowed):
        exchange, dummies = matched
        scrubber.use_dummies(dummies)
        return exchange
    if is_housekeeping(sent.request):
        return matcher.take_again(sent, allowed or (lambda _: True))
    return None


def miss_for(matcher: Matcher, index: int, sent: SentRequest) -> Miss:
    """Return the miss for a request, with a message that compares it with the nearest recorded one."""
    nearest = matcher.nearest(sent)
    was_served = nearest is not None and nearest.exchange.index in matcher.served
    cause = (
        cause_of(sent.kind, sent.request, nearest.differences) if nearest and nearest.differences else None
    )
    return Miss(explain_miss(index, sent, nearest, was_served), cause)


def recorded_answer(matcher: Matcher, exchange: Exchange) -> Found:
    """Return a recorded exchange and the calls inside it as an answer, with this run's volatile values."""
    recording = matcher if exchange.files else None
    if exchange.index not in matcher.children:
        reply = matcher.unexpired(exchange, matcher.reply_today(exchange.reply))
        return Found(
            exchange if reply is exchange.reply else replace(exchange, reply=reply), matcher=recording
        )
    children = sorted(_descendants(matcher, exchange), key=lambda child: child.index)
    updated = [replace(call, reply=matcher.reply_today(call.reply)) for call in (exchange, *children)]
    answer = replace(updated[0], reply=matcher.unexpired(exchange, updated[0].reply))
    return Found(answer, children=tuple(updated[1:]), matcher=recording)


def _descendants(matcher: Matcher, exchange: Exchange) -> list[Exchange]:
    children = matcher.children.get(exchange.index, [])
    return [descendant for child in children for descendant in (child, *_descendants(matcher, child))]
