"""Finds the recorded exchange that answers a request."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from os.path import commonprefix
from typing import NamedTuple

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.engine.bindings import Bindings, Conflict
from harness.engine.differences import Differ, Difference
from harness.engine.keys import Document, Key, Keyer, Link, Shape
from harness.engine.redaction import PLACEHOLDER
from harness.engine.rewrite import Span, rewrite_json
from harness.engine.scrubber import rewrite_any_reply
from harness.engine.toolbox import Toolbox
from harness.engine.volatile import Path, Rules, Slot

_CANDIDATES = 25
_DIFFERENCES = 20


class Sent(NamedTuple):
    """A request of today's run."""

    kind: Kind
    request: Request
    key: Key
    at: float


class Nearest(NamedTuple):
    exchange: Exchange
    differences: list[Difference]
    conflict: str | None = None


class Matcher:
    """One run's view of one cassette: what it has been served, and under which names."""

    def __init__(self, cassette: Cassette, rules: Rules, toolbox: Toolbox, today: Keyer) -> None:
        trunk = cassette.trunk
        toolbox.tell_apart(one.request.name for one in trunk if isinstance(one.request, FunctionRequest))
        self._toolbox = toolbox
        self._today = today
        self._recorded = Keyer(rules, toolbox)
        duration = max((one.started + one.duration for one in trunk), default=0)
        self._bindings = Bindings(cassette.header.recorded_at.timestamp(), duration)
        self.children: dict[int, list[Exchange]] = defaultdict(list)
        self.exchanges = self._matchable(trunk)
        self.served: set[int] = set()
        self._keys = {one.index: self._recorded.key(one.kind, one.request) for one in self.exchanges}
        # Dicts keep the recorded order, and give up a served exchange at no cost.
        self._waiting: dict[object, dict[int, Exchange]] = defaultdict(dict)
        for exchange in self.exchanges:
            for queue in self._queues(self._keys[exchange.index]):
                queue[exchange.index] = exchange
        self._with_secrets = [one for one in self.exchanges if self._has_secret(one)]
        if rules.chosen:
            self._bindings.from_replies = self._values_from_replies()

    def take(self, sent: Sent) -> Exchange | None:
        """The first exchange not yet served whose request is this one."""
        for exchange in chain.from_iterable(queue.values() for queue in self._queues(sent.key)):
            if self._bind(exchange, sent) is None:
                self.serve(exchange)
                return exchange
        return None

    def take_with_dummies(self, sent: Sent) -> tuple[Exchange, dict[str, str]] | None:
        """A match where the agent holds a dummy, unknown to us, in the place of a recorded secret."""
        document = self._today.document(sent.kind, sent.request)
        for nearest in self._ranked(
            sent, (one for one in self._with_secrets if one.index not in self.served)
        ):
            values = [_fills(one.recorded, one.sent) for one in nearest.differences]
            if not values or not all(values):
                continue
            patched = document
            for one in nearest.differences:
                patched = patched._replace(
                    **{one.part: _put(getattr(patched, one.part), one.path, one.recorded)}
                )
            if exchange := self.take(sent._replace(key=self._today.key_of(sent.kind, patched))):
                return exchange, {name: value for found in values for name, value in found.items()}
        return None

    def take_nearest(self, sent: Sent) -> Nearest | None:
        """For relaxed matching. Another URL, or a stream for a plain call, is never near."""
        for nearest in self._ranked(sent, self.unserved()):
            if not any(one.part == "route" or one.path == ("stream",) for one in nearest.differences):
                self._bind(nearest.exchange, sent)
                self.serve(nearest.exchange)
                return nearest
        return None

    def nearest(self, sent: Sent) -> Nearest | None:
        same = [one for one in self.exchanges if self._keys[one.index].digest == sent.key.digest]
        for exchange in same:
            if exchange.index in self.served and self._conflict(exchange, sent) is None:
                return Nearest(exchange, [])
        ranked = self._ranked(sent, self.unserved()) or self._ranked(sent, reversed(self.exchanges))
        return ranked[0] if ranked else None

    def serve(self, exchange: Exchange) -> None:
        self.served.add(exchange.index)
        for queue in self._queues(self._keys[exchange.index]):
            queue.pop(exchange.index, None)

    def unserved(self) -> Iterator[Exchange]:
        return (exchange for exchange in self.exchanges if exchange.index not in self.served)

    def reply_today(self, reply: Reply | None) -> Reply | None:
        return rewrite_any_reply(reply, self._to_today) if reply and self._bindings.renamed else reply

    def json_today(self, value: Json) -> Json:
        return rewrite_json(value, self._to_today) if self._bindings.renamed else value

    def json_as_recorded(self, value: Json) -> Json:
        def find(text: str) -> list[Span]:
            return [(a, b, self._bindings.recorded(slot)) for a, b, slot in self._today.finder.find(text)]

        return rewrite_json(value, find)

    def _to_today(self, text: str) -> list[Span]:
        spans = ((a, b, self._bindings.today(slot)) for a, b, slot in self._recorded.finder.find(text))
        return [(start, end, value) for start, end, value in spans if value != text[start:end]]

    def _queues(self, key: Key) -> tuple[dict[int, Exchange], ...]:
        return self._waiting[key.digest, key.exact], self._waiting[key.digest]

    def _bind(self, exchange: Exchange, sent: Sent) -> str | None:
        try:
            self._bindings.keep(self._bindings.attempt(self._keys[exchange.index], sent.key, sent.at))
        except Conflict as conflict:
            return str(conflict)
        return None

    def _conflict(self, exchange: Exchange, sent: Sent) -> str | None:
        try:
            self._bindings.attempt(self._keys[exchange.index], sent.key, sent.at)
        except Conflict as conflict:
            return str(conflict)
        return None

    def _matchable(self, trunk: Sequence[Exchange]) -> list[Exchange]:
        """The exchanges that the agent has to ask for. The rest come along with their function."""
        matchable, skipped = [], set()
        for exchange in trunk:
            if exchange.parent is not None and exchange.parent in skipped:
                self.children[exchange.parent].append(exchange)
                skipped.add(exchange.index)
                continue
            matchable.append(exchange)
            if self._toolbox.is_skipped(exchange.kind, exchange.request):
                skipped.add(exchange.index)
        return matchable

    def _values_from_replies(self) -> set[Slot]:
        sent: set[Slot] = set()
        told: set[Slot] = set()
        seen: set[Link] = set()

        def note(text: str) -> list[Span]:
            told.update(slot for _, _, slot in self._recorded.finder.find(text) if slot not in sent)
            return []

        for exchange in self.exchanges:
            key = self._keys[exchange.index]
            sent.update(slot for link in _links(key, seen) for slot in link.slots)
            sent.update(slot for slots in key.loose.values() for slot in slots)
            if exchange.reply and self.is_replayed(exchange):
                rewrite_any_reply(exchange.reply, note)
                if not isinstance(exchange.reply, HttpReply):
                    note(repr(exchange.reply.value))  # Numbers too.
        return {slot for slot in told if slot.kind not in ("port", "secret")}

    def is_replayed(self, exchange: Exchange) -> bool:
        """False for what really runs today: a live tool, or a function that is no longer declared."""
        if exchange.kind == "function":
            return self._toolbox.is_skipped(exchange.kind, exchange.request)
        return not self._toolbox.is_live(exchange.kind, exchange.request)

    def is_undeclared(self, exchange: Exchange) -> bool:
        return exchange.kind == "function" and self._toolbox.declared(exchange.kind, exchange.request) is None

    def _has_secret(self, exchange: Exchange) -> bool:
        return any(link.has_secret for link in self._keys[exchange.index].chains)

    def _ranked(self, sent: Sent, exchanges: Iterable[Exchange]) -> list[Nearest]:
        """The likeliest few of `exchanges`, nearest first."""
        document = self._today.document(sent.kind, sent.request)
        route = self._today.shape(document.route, None, Shape(False))
        scored: list[tuple[int, Exchange, Document]] = []
        for exchange in exchanges:
            if exchange.kind == sent.kind:
                recorded = self._recorded.document(exchange.kind, exchange.request)
                other = self._recorded.shape(recorded.route, None, Shape(False))
                if other == route or (sent.kind != "function" and _related(route, other, sent.kind)):
                    scored.append((-len(commonprefix([route + "\n", other + "\n"])), exchange, recorded))
        scored.sort(key=lambda item: item[0])
        differ = Differ(self._recorded, self._today, sent.kind == "model")
        ranked = []
        for _, exchange, recorded in scored[:_CANDIDATES]:
            differences = list(islice(differ.between(recorded, document), _DIFFERENCES))
            ranked.append(
                Nearest(exchange, differences, None if differences else self._conflict(exchange, sent))
            )
        return sorted(ranked, key=_distance)


def _distance(nearest: Nearest) -> tuple[bool, int]:
    return any(one.part == "route" for one in nearest.differences), len(nearest.differences)


def _related(route: str, other: str, kind: Kind) -> bool:
    """Model calls are comparable wherever they go; other calls only on one host."""
    return kind == "model" or route.split("/")[2:3] == other.split("/")[2:3]


def _links(key: Key, seen: set[Link]) -> Iterator[Link]:
    for tip in key.chains:
        link: Link | None = tip
        while link is not None and link not in seen:
            seen.add(link)
            yield link
            link = link.before


def _fills(recorded: Json, sent: Json) -> dict[str, str]:
    """What `sent` has in the place of each placeholder, if it is otherwise the same text."""
    if not isinstance(recorded, str) or not isinstance(sent, str):
        return {}
    names, pattern, at = [], "", 0
    for found in PLACEHOLDER.finditer(recorded):
        names.append(found[0])
        pattern += re.escape(recorded[at : found.start()]) + r"""([^\s"'&]+?)"""
        at = found.end()
    filled = names and re.fullmatch(pattern + re.escape(recorded[at:]), sent)
    return dict(zip(names, filled.groups(), strict=True)) if filled else {}


def _put(value: Json, path: Path, leaf: Json) -> Json:
    if not path:
        return leaf
    copy = value.copy()
    copy[path[0]] = _put(value[path[0]], path[1:], leaf)
    return copy
