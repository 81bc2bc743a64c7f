"""Where an answer comes from: the only step of the pipeline that depends on the mode."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from harness.core.events import Evidence
from harness.core.exchange import Exchange
from harness.core.journal import took_effect
from harness.core.mcp import is_upkeep
from harness.engine.matching.matcher import Allowed, Matcher, Sent
from harness.engine.matching.misses import drift, explain_left_over, explain_miss
from harness.engine.secrets.scrubber import Scrubber


@dataclass(frozen=True, slots=True)
class Found:
    exchange: Exchange
    """With today's values in its reply."""
    evidence: Evidence = "recorded"
    children: tuple[Exchange, ...] = ()
    drift: str | None = None
    instead_of: Exchange | None = None
    """For a reply that was made up: the recorded turn whose cost it is given."""
    asks_again: bool = False
    gave_up: bool = False

    @property
    def recorded(self) -> Exchange | None:
        return self.exchange if self.exchange.index >= 0 else None


@dataclass(frozen=True, slots=True)
class Live:
    recorded: Exchange | None = None
    """The cassette's own exchange for a call that really runs, if it has one."""


@dataclass(frozen=True, slots=True)
class Miss:
    message: str


@dataclass(frozen=True, slots=True)
class Off:
    """A fault has led to a call that nothing can answer."""

    message: str


Answer = Found | Live | Miss | Off


class Source(Protocol):
    def find(self, index: int, sent: Sent, is_live: bool) -> Answer: ...

    def left_over(self, made: int) -> str | None:
        """A message, if the run has left recorded exchanges unused."""


class Replaying:
    def __init__(self, matcher: Matcher, scrubber: Scrubber, *, relaxed: bool) -> None:
        self._matcher = matcher
        self._scrubber = scrubber
        self._relaxed = relaxed

    def find(self, index: int, sent: Sent, is_live: bool) -> Found | Live | Miss:
        matcher = self._matcher
        if is_live:
            return Live(matcher.take(sent))
        if exchange := take(matcher, sent, self._scrubber):
            return found(matcher, exchange)
        if self._relaxed and (near := matcher.take_nearest(sent)):
            return replace(found(matcher, near.exchange), evidence="stale", drift="; ".join(drift(near)))
        return missed(matcher, index, sent)

    def left_over(self, made: int) -> str | None:
        matcher = self._matcher
        parents = {exchange.parent for exchange in matcher.exchanges}
        undeclared = {one.index for one in matcher.unserved() if matcher.is_undeclared(one)} - parents
        unused = [one for one in matcher.unserved() if is_owed(matcher, one) or one.index in undeclared]
        if not unused:
            return None
        hint = "\nA recorded function is not in `reads`, `effects` or `live`, so it ran unseen. Declare it."
        return explain_left_over(unused, made) + (hint if undeclared else "")


class Recording:
    """Goes live, but never pays for what a draft holds, nor for a cassette's before the first miss."""

    def __init__(self, cassette: Matcher | None, drafts: Sequence[Matcher], scrubber: Scrubber) -> None:
        self._cassette = cassette
        self._drafts = drafts
        self._scrubber = scrubber

    def find(self, index: int, sent: Sent, is_live: bool) -> Found | Live | Miss:
        if is_live:
            return Live()
        answers = []
        # Every one is asked, so that none hands out the same answer to a later, identical request.
        for matcher in filter(None, (*self._drafts, self._cassette)):
            exchange = take(matcher, sent, self._scrubber)
            if exchange is None and matcher is self._cassette:
                self._cassette = None
            elif exchange is not None and (matcher is self._cassette or is_reusable(exchange)):
                answers.append(found(matcher, exchange))
        return answers[0] if answers else Live()

    def left_over(self, made: int) -> str | None:
        return None

    @property
    def changed_nothing(self) -> bool:
        cassette = self._cassette
        return (
            not self._drafts
            and cassette is not None
            and not any(is_owed(cassette, one) for one in cassette.unserved())
        )


def is_owed(matcher: Matcher, exchange: Exchange) -> bool:
    return matcher.is_replayed(exchange) and not is_upkeep(exchange.request)


def is_reusable(exchange: Exchange) -> bool:
    """A draft's failures may be why its recording failed, and they cost nothing to ask for again."""
    is_sound = exchange.ending == "complete" and exchange.detail is None
    return is_sound and took_effect(exchange.reply, exchange.ending)


def take(matcher: Matcher, sent: Sent, scrubber: Scrubber, allowed: Allowed | None = None) -> Exchange | None:
    if exchange := matcher.take(sent, allowed):
        return exchange
    if matched := matcher.take_with_dummies(sent, allowed):
        scrubber.use_dummies(matched[1])
        return matched[0]
    return matcher.take_again(sent, allowed or (lambda _: True)) if is_upkeep(sent.request) else None


def missed(matcher: Matcher, index: int, sent: Sent) -> Miss:
    nearest = matcher.nearest(sent)
    was_served = nearest is not None and nearest.exchange.index in matcher.served
    return Miss(explain_miss(index, sent, nearest, was_served))


def found(matcher: Matcher, exchange: Exchange) -> Found:
    if exchange.index not in matcher.children:
        reply = matcher.reply_today(exchange.reply)
        return Found(exchange if reply is exchange.reply else replace(exchange, reply=reply))
    children = sorted(_descendants(matcher, exchange), key=lambda child: child.index)
    today = [replace(one, reply=matcher.reply_today(one.reply)) for one in (exchange, *children)]
    return Found(today[0], children=tuple(today[1:]))


def _descendants(matcher: Matcher, exchange: Exchange) -> list[Exchange]:
    children = matcher.children.get(exchange.index, [])
    return [one for child in children for one in (child, *_descendants(matcher, child))]
