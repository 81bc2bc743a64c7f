"""Finds the recorded exchange that answers a request."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import attrgetter
from os.path import commonprefix
from typing import NamedTuple

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.engine.matching.bindings import Bindings, Conflict, Trial
from harness.engine.matching.differences import Differ, Difference
from harness.engine.matching.keys import Document, Key, Keyer, Link, Shape
from harness.engine.matching.volatile import Path, Rules, Slot
from harness.engine.rewrite import Finder, Span, rewrite_json, rewrite_text
from harness.engine.secrets.redaction import PLACEHOLDER
from harness.engine.secrets.scrubber import rewrite_any_reply
from harness.engine.tool_registry import Toolbox

_CANDIDATES = 25
_DIFFERENCES = 20
_has_secret = attrgetter("has_secret")


Allowed = Callable[[Exchange], bool]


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
        self.exchanges: list[Exchange] = []
        self.served: set[int] = set()
        self._keys: dict[int, Key] = {}
        self._alike: dict[bytes, list[Exchange]] = defaultdict(list)
        self._trials: dict[int, Trial] = {}
        # These keep the recorded order. A plain dict would step over every served exchange to find its first.
        self._waiting: dict[object, dict[int, Exchange]] = defaultdict(OrderedDict)
        self._with_secrets: list[Exchange] = []
        self.add(trunk)

    def add(self, exchanges: Sequence[Exchange]) -> None:
        for exchange in self._matchable(exchanges):
            self.exchanges.append(exchange)
            key = self._keys[exchange.index] = self._recorded.key(exchange.kind, exchange.request)
            self._alike[key.digest].append(exchange)
            for queue in self._queues(key):
                queue[exchange.index] = exchange
            if any(map(_has_secret, key.chains)):
                self._with_secrets.append(exchange)
        if exchanges and self._recorded.finder.rules.chosen:
            self._bindings.from_replies = self._values_from_replies()

    def take(self, sent: Sent, allowed: Allowed | None = None, *, anew: bool = False) -> Exchange | None:
        """The first exchange not yet served whose request is this one."""
        exact, alike = self._queues(sent.key)
        for exchange in chain(exact.values(), alike.values()):
            if (allowed is None or allowed(exchange)) and self._bind(exchange, sent, anew=anew) is None:
                self.serve(exchange)
                return exchange
        return None

    def restart(self) -> None:
        """The agent has been started again, so every exchange is waiting as it was at first."""
        self.served.clear()
        self._waiting.clear()
        for exchange in self.exchanges:
            for queue in self._queues(self._keys[exchange.index]):
                queue[exchange.index] = exchange
        self._bindings.restart()

    def take_again(self, sent: Sent, allowed: Allowed) -> Exchange | None:
        """For a retry, which may bring new volatile values in the place of those that its first try bound."""
        tried = [one for one in self._alike.get(sent.key.digest, ()) if one.index in self._trials]
        tried = sorted(filter(allowed, reversed(tried)), key=lambda one: one.index in self.served)
        for rebind in (False, True):
            for exchange in tried:
                if self._bind(exchange, sent, afresh=rebind) is None:
                    self.serve(exchange)
                    return exchange
        return None

    def unserve(self, index: int) -> None:
        """The agent never got that exchange, so it is next in line again."""
        self.served.discard(index)
        key = self._keys[index]
        exchange = next(one for one in self._alike[key.digest] if one.index == index)
        for queue in self._queues(key):
            waiting = sorted({**queue, index: exchange}.items())
            queue.clear()
            queue.update(waiting)

    def agree(self, recorded: Json, sent: Json, at: float) -> bool:
        """Whether two parts of model requests are the same but for volatile values, which this binds."""
        old = self._recorded.key_of("model", Document("", None, recorded))
        new = self._today.key_of("model", Document("", None, sent))
        if old.digest != new.digest:
            return False
        try:
            self._bindings.keep(self._bindings.attempt(old, new, at))
        except Conflict:
            return False
        return True

    def take_with_dummies(
        self, sent: Sent, allowed: Allowed | None = None
    ) -> tuple[Exchange, dict[str, str]] | None:
        """A match where the agent holds a dummy, unknown to us, in the place of a recorded secret."""
        if not self._with_secrets:
            return None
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
            if exchange := self.take(sent._replace(key=self._today.key_of(sent.kind, patched)), allowed):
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
        for exchange in self._alike.get(sent.key.digest, ()):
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
        if reply is None or not self._bindings.renamed or self._has_nothing_to_rename(reply):
            return reply
        return rewrite_any_reply(reply, self._to_today)

    def _has_nothing_to_rename(self, reply: Reply) -> bool:
        """Most replies, where only a port has changed. A stream may split one, so it is always read."""
        if not isinstance(reply, HttpReply) or reply.streamed:
            return False
        ports = self._bindings.changed_ports()
        texts = (reply.body, *(value.encode(errors="replace") for _, value in reply.headers))
        return ports is not None and not any(port.encode() in text for port in ports for text in texts)

    def json_today(self, value: Json) -> Json:
        return rewrite_json(value, self._to_today) if self._bindings.renamed else value

    def json_as_recorded(self, value: Json) -> Json:
        return rewrite_json(value, self._to_recorded)

    def exchange_today(self, exchange: Exchange) -> Exchange:
        return _rewritten(exchange, self._to_today) if self._bindings.renamed else exchange

    def exchange_as_recorded(self, exchange: Exchange) -> Exchange:
        return _rewritten(exchange, self._to_recorded) if self._bindings.renamed else exchange

    def _to_recorded(self, text: str) -> list[Span]:
        return [(a, b, self._bindings.recorded(slot)) for a, b, slot in self._today.finder.find(text)]

    def _to_today(self, text: str) -> list[Span]:
        spans = ((a, b, self._bindings.today(slot)) for a, b, slot in self._recorded.finder.find(text))
        return [(start, end, value) for start, end, value in spans if value != text[start:end]]

    def _queues(self, key: Key) -> tuple[dict[int, Exchange], dict[int, Exchange]]:
        return self._waiting[key.digest, key.exact], self._waiting[key.digest]

    def _bind(
        self, exchange: Exchange, sent: Sent, *, afresh: bool = False, anew: bool = False
    ) -> str | None:
        freed = self._bindings.forget(self._trials[exchange.index]) if afresh else None
        try:
            trial = self._bindings.attempt(self._keys[exchange.index], sent.key, sent.at, anew=afresh or anew)
        except Conflict as conflict:
            if freed is not None:
                self._bindings.keep(freed)
            return str(conflict)
        self._bindings.keep(trial)
        if afresh or exchange.index not in self._trials:
            self._trials[exchange.index] = trial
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


def _rewritten(exchange: Exchange, find: Finder) -> Exchange:
    request = exchange.request
    if isinstance(request, FunctionRequest):
        request = replace(request, arguments=rewrite_json(request.arguments, find))
    else:
        headers = tuple((name, rewrite_text(value, find)) for name, value in request.headers)
        body = rewrite_json(request.body, find)
        request = replace(request, url=rewrite_text(request.url, find), headers=headers, body=body)
    return replace(
        exchange, request=request, reply=exchange.reply and rewrite_any_reply(exchange.reply, find)
    )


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
