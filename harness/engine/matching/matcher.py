"""Finds the recorded exchange that answers a request, and tracks which exchanges have been served."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain, islice
from operator import attrgetter
from os.path import commonprefix
from typing import NamedTuple

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.core.mcp import McpRequest
from harness.core.placeholders import PLACEHOLDER
from harness.engine.matching.bindings import Bindings, BindingSet, Conflict
from harness.engine.matching.causes import is_harmless
from harness.engine.matching.differences import Differ, Difference, header_differences, may_be_dummy
from harness.engine.matching.expiry import Expiries
from harness.engine.matching.keys import Document, Extracted, Key, KeyBuilder, Link
from harness.engine.matching.volatile import Path, Rules, Slot
from harness.engine.rewrite import Finder, Span, rewrite_json, rewrite_request, rewrite_text
from harness.engine.secrets.scrubber import rewrite_any_reply
from harness.engine.tool_registry import ToolRegistry

_MAX_CANDIDATES = 25
_MAX_DIFFERENCES = 20
_NEVER_RELAXED = {("stream",), ("x-amz-target",), ("x-http-method-override",), ("soapaction",)}
_has_secret = attrgetter("has_secret")


ExchangeFilter = Callable[[Exchange], bool]
"""Says whether a recorded exchange may be served."""


class SentRequest(NamedTuple):
    """A request from the current run, with its key and the time at which it was sent."""

    kind: Kind
    request: Request
    key: Key
    at: float


class Nearest(NamedTuple):
    """A recorded exchange that resembles a request, and the ways in which the two differ."""

    exchange: Exchange
    differences: list[Difference]
    conflict: str | None = None
    """Why the volatile values cannot be bound, if there is no other difference."""


class Matcher:
    """Matches the requests of one run against one cassette.

    Each `take` method marks the exchange that it returns as served, and binds the request's volatile values.
    `today` builds the keys of the current run's requests. `started_at` is when that run began, and without
    it no time has passed since the recording.
    """

    def __init__(
        self,
        cassette: Cassette,
        rules: Rules,
        tool_registry: ToolRegistry,
        today: KeyBuilder,
        started_at: datetime | None = None,
    ) -> None:
        trunk = cassette.trunk
        calls = [exchange.request for exchange in trunk if isinstance(exchange.request, FunctionRequest)]
        tool_registry.note_function_names(call.name for call in calls)
        tool_registry.note_recorded_calls(calls)
        self._is_filtered = rules.filtered
        # Format 1, which is the only one that lists no tools, did not store the Host header.
        self._has_hosts = cassette.header.tools is not None
        self._registry = tool_registry
        self._today = today
        self._recorded = KeyBuilder(rules, tool_registry)
        recorded_at = cassette.header.recorded_at
        self._bindings = Bindings(
            recorded_at, cassette.duration, started_at or recorded_at, cassette.highest_secret
        )
        if rules.machine:
            self._bindings.note_moved_folders(rules.machine)
        self._expiries = Expiries(cassette, started_at or recorded_at)
        self.exchanges: list[Exchange] = []
        """The exchanges that the agent can ask for."""
        self.children: dict[int, list[Exchange]] = defaultdict(list)
        """The exchanges inside functions that a replay skips, by the index of their parent."""
        self.served: set[int] = set()
        self._keys: dict[int, Key] = {}
        self._by_digest: dict[bytes, list[Exchange]] = defaultdict(list)
        self._bound_by: dict[int, BindingSet] = {}
        # Each queue keeps the recorded order. A plain dict would be slow here, because finding its first
        # item steps over all the items that were deleted.
        self._waiting: dict[object, dict[int, Exchange]] = defaultdict(OrderedDict)
        self._with_secrets: list[Exchange] = []
        self.add(trunk)

    def add(self, exchanges: Sequence[Exchange]) -> None:
        """Make more exchanges available, such as those of a branch."""
        for exchange in self._set_children_aside(exchanges):
            self.exchanges.append(exchange)
            key = self._keys[exchange.index] = self._recorded.key(exchange.kind, exchange.request)
            self._by_digest[key.digest].append(exchange)
            for queue in self._queues(key):
                queue[exchange.index] = exchange
            if exchange.kind == "http":
                self._bindings.note_credentials(key)
            if any(map(_has_secret, key.chains)):
                self._with_secrets.append(exchange)
        if exchanges and self._recorded.finder.rules.has_user_rules:
            self._bindings.from_replies = self._values_from_replies()

    def take(
        self, sent: SentRequest, allowed: ExchangeFilter | None = None, *, may_rebind: bool = False
    ) -> Exchange | None:
        """Return the first unserved exchange that matches the request, or None.

        An exchange with identical volatile values is preferred. With `may_rebind`, values that were bound
        before a restart may change.
        """
        identical, same_digest = self._queues(sent.key)
        for exchange in chain(identical.values(), same_digest.values()):
            if (allowed is None or allowed(exchange)) and self._bind(exchange, sent, may_rebind=may_rebind):
                self.serve(exchange)
                return exchange
        return None

    def take_again(self, sent: SentRequest, allowed: ExchangeFilter) -> Exchange | None:
        """Return an exchange that was matched before and that this request retries, or None.

        An exchange whose reply never arrived is preferred, and then the latest. A retry may bring new
        volatile values to replace those that its first try bound.
        """
        same_digest = self._by_digest.get(sent.key.digest, ())
        tried = [exchange for exchange in same_digest if exchange.index in self._bound_by]
        tried = sorted(filter(allowed, reversed(tried)), key=lambda exchange: exchange.index in self.served)
        for release_first in (False, True):
            for exchange in tried:
                if self._bind(exchange, sent, release_first=release_first):
                    self.serve(exchange)
                    return exchange
        return None

    def take_with_dummies(
        self, sent: SentRequest, allowed: ExchangeFilter | None = None
    ) -> tuple[Exchange, dict[str, str]] | None:
        """Match a request that holds dummy values, not recognised as secrets, where secrets were recorded.

        Return the exchange and the dummy value for each placeholder, or None.
        """
        if not self._with_secrets:
            return None
        document = self._today.document(sent.kind, sent.request)
        candidates = (exchange for exchange in self._with_secrets if exchange.index not in self.served)
        for nearest in self._ranked(sent, candidates):
            dummies = [dummy_values(diff.recorded, diff.sent) for diff in nearest.differences]
            if not dummies or not all(dummies) or any(diff.part == "headers" for diff in nearest.differences):
                continue
            patched = document
            for diff in nearest.differences:
                part = _with_value_at(getattr(patched, diff.part), diff.path, diff.recorded)
                patched = patched._replace(**{diff.part: part})
            key = self._today.key_of(sent.kind, patched)._replace(headers=sent.key.headers)
            if exchange := self.take(sent._replace(key=key), allowed):
                return exchange, {name: value for values in dummies for name, value in values.items()}
        return None

    def take_nearest(self, sent: SentRequest) -> Nearest | None:
        """Serve the exchange that `nearest_relaxed` finds."""
        if nearest := self.nearest_relaxed(sent):
            self.bind_despite(nearest, sent)
            self.serve(nearest.exchange)
        return nearest

    def nearest_relaxed(self, sent: SentRequest) -> Nearest | None:
        """Return the most similar unserved exchange, for relaxed matching.

        An exchange never qualifies if it has another URL or operation, or if only one of the two requests is
        streamed.
        """
        for nearest in self._ranked(sent, self.unserved()):
            if not any(map(_is_never_relaxed, nearest.differences)):
                return nearest
        return None

    def bind_despite(self, nearest: Nearest, sent: SentRequest) -> bool:
        """Bind the volatile values of a request that differs from its exchange, as far as that is possible.

        Return whether the differences are all harmless, and the two match in every other way.
        """
        exchange, recorded = nearest.exchange, self._keys[nearest.exchange.index]
        changed = {diff.path[0] for diff in nearest.differences if diff.part == "headers"}
        by_name = {name: value for name, value in sent.key.headers.by_name.items() if name not in changed}
        by_name |= {name: value for name, value in recorded.headers.by_name.items() if name in changed}
        key = sent.key
        in_content = [diff for diff in nearest.differences if diff.part != "headers"]
        harmless = len(in_content) < _MAX_DIFFERENCES and all(
            is_harmless(sent.kind, diff) for diff in nearest.differences
        )
        if harmless and in_content:
            differ = Differ(self._today, self._recorded, sent.kind == "model")
            new = self._today.document(sent.kind, sent.request)
            old = self._recorded.document(exchange.kind, exchange.request)
            parts = (differ.merged((), *pair, lambda value: value) for pair in zip(new, old, strict=True))
            key = self._today.key_of(sent.kind, Document(*parts))
        key = key._replace(headers=sent.key.headers._replace(by_name=by_name))
        return self._bind(exchange, sent._replace(key=key)) and harmless and key.digest == recorded.digest

    def changed_fields(self, nearest: Nearest, sent: SentRequest) -> dict[str, Json]:
        """Return the fields that make a recorded request match this one, in the recording's own values."""
        old, new, convert = nearest.exchange.request, sent.request, self.json_as_recorded
        parts = {diff.part for diff in nearest.differences}
        differ = Differ(self._recorded, self._today, sent.kind == "model")
        fields: dict[str, Json] = {}
        if isinstance(old, FunctionRequest) and isinstance(new, FunctionRequest):
            arguments = self._registry.comparable(new, new.arguments)
            fields["arguments"] = differ.merged((), old.arguments, arguments, convert)
            if isinstance(old, McpRequest) and isinstance(new, McpRequest):
                params = self._registry.comparable(new, new.params)
                fields["params"] = differ.merged((), old.params, params, convert)
            return fields
        assert not isinstance(old, FunctionRequest) and not isinstance(new, FunctionRequest)
        if "body" in parts:
            fields["body"] = differ.merged((), old.body, new.body, convert)
        if "query" in parts:
            fields["url"] = old.url.partition("?")[0] + convert("".join(new.url.partition("?")[1:]))
        if changed := {diff.path[0] for diff in nearest.differences if diff.part == "headers"}:
            fields["headers"] = [[name, value] for name, value in old.headers if name not in changed]
            fields["headers"] += [[name, convert(value)] for name, value in new.headers if name in changed]
        return fields

    def nearest(self, sent: SentRequest) -> Nearest | None:
        """Return the exchange that best explains a miss, without serving it."""
        for exchange in self._by_digest.get(sent.key.digest, ()):
            is_repeat = exchange.index in self.served and not self._header_differences(exchange, sent)
            if is_repeat and self._conflict(exchange, sent) is None:
                return Nearest(exchange, [])
        ranked = self._ranked(sent, self.unserved()) or self._ranked(sent, reversed(self.exchanges))
        return ranked[0] if ranked else None

    def match_parts(self, recorded: Json, sent: Json, at: float) -> bool:
        """Return whether parts of two model requests match. If they do, bind their volatile values."""
        old = self._recorded.key_of("model", Document("", None, recorded))
        new = self._today.key_of("model", self._today.as_recorded(Document("", None, sent)))
        if old.digest != new.digest:
            return False
        try:
            self._bindings.commit(self._bindings.propose(old, new, at))
        except Conflict:
            return False
        return True

    def with_request(self, sent: SentRequest, request: Request) -> SentRequest:
        """Return `sent` as it would be if the agent had made this request instead."""
        return sent._replace(request=request, key=self._today.key(sent.kind, request))

    def serve(self, exchange: Exchange) -> None:
        """Mark an exchange as served."""
        self.served.add(exchange.index)
        for queue in self._queues(self._keys[exchange.index]):
            queue.pop(exchange.index, None)

    def unserve(self, index: int) -> None:
        """Put an exchange back in its place in the queue, because the agent never received its reply."""
        self.served.discard(index)
        key = self._keys[index]
        exchange = next(exchange for exchange in self._by_digest[key.digest] if exchange.index == index)
        for queue in self._queues(key):
            waiting = sorted({**queue, index: exchange}.items())
            queue.clear()
            queue.update(waiting)

    def restart(self) -> None:
        """Make every exchange available again, because the agent has been restarted."""
        self.served.clear()
        self._waiting.clear()
        for exchange in self.exchanges:
            for queue in self._queues(self._keys[exchange.index]):
                queue[exchange.index] = exchange
        self._bindings.restart()

    def unserved(self) -> Iterator[Exchange]:
        """Return the exchanges that have not been served, in recorded order."""
        return (exchange for exchange in self.exchanges if exchange.index not in self.served)

    def is_replayed(self, exchange: Exchange) -> bool:
        """Return False if the call really runs now, as a live tool or an undeclared function does."""
        if exchange.kind == "function":
            return self._registry.is_skipped(exchange.kind, exchange.request)
        return not self._registry.is_live(exchange.kind, exchange.request)

    def is_undeclared(self, exchange: Exchange) -> bool:
        """Return whether the exchange is a call to a function that the current run does not declare."""
        return (
            exchange.kind == "function" and self._registry.declared(exchange.kind, exchange.request) is None
        )

    def reply_today(self, reply: Reply | None) -> Reply | None:
        """Return a recorded reply with the current run's volatile values."""
        if reply is None or not self._bindings.renamed or self._has_nothing_to_rename(reply):
            return reply
        return rewrite_any_reply(reply, self._to_today)

    def unexpired(self, exchange: Exchange, reply: Reply | None) -> Reply | None:
        """Return the reply to an exchange with its expiry times as far ahead as they were when recorded."""
        reply = self._expiries.refresh(exchange, reply)
        if self._expiries.recorded:
            self._today.to_recorded = self._expiries.to_recorded
        return reply

    def json_today(self, value: Json) -> Json:
        """Return recorded JSON with the current run's volatile values."""
        if self._expiries.recorded:
            value = rewrite_json(value, self._expiries.to_today)
        return rewrite_json(value, self._to_today) if self._bindings.renamed else value

    def json_as_recorded(self, value: Json) -> Json:
        """Return JSON from the current run with the recording's volatile values."""
        return rewrite_json(rewrite_json(value, self._expiries.to_recorded), self._to_recorded)

    def exchange_today(self, exchange: Exchange) -> Exchange:
        """Return a recorded exchange with the current run's volatile values."""
        return _rewrite_exchange(exchange, self._to_today) if self._bindings.renamed else exchange

    def exchange_as_recorded(self, exchange: Exchange) -> Exchange:
        """Return an exchange from the current run with the recording's volatile values."""
        return _rewrite_exchange(exchange, self._to_recorded) if self._bindings.renamed else exchange

    def _has_nothing_to_rename(self, reply: Reply) -> bool:
        """Check quickly for the common case: only ports have changed, and the reply mentions none of them."""
        # A stream may split a port between two events, so it always gets the full search.
        if not isinstance(reply, HttpReply) or reply.streamed:
            return False
        ports = self._bindings.changed_ports()
        texts = (reply.body, *(value.encode(errors="replace") for _, value in reply.headers))
        return ports is not None and not any(port.encode() in text for port in ports for text in texts)

    def _to_recorded(self, text: str) -> list[Span]:
        found = self._today.finder.find(text)
        return [(start, end, self._bindings.recorded(slot)) for start, end, slot in found]

    def _to_today(self, text: str) -> list[Span]:
        found = self._recorded.finder.find(text)
        spans = ((start, end, self._bindings.today(slot)) for start, end, slot in found)
        return [(start, end, value) for start, end, value in spans if value != text[start:end]]

    def _queues(self, key: Key) -> tuple[dict[int, Exchange], dict[int, Exchange]]:
        """Return the unserved exchanges with this digest in two queues: those with equal slots, and all."""
        return self._waiting[key.digest, key.slots_hash], self._waiting[key.digest]

    def _bind(
        self, exchange: Exchange, sent: SentRequest, *, release_first: bool = False, may_rebind: bool = False
    ) -> bool:
        """Bind the request's volatile values to those of the exchange, and return whether that succeeded.

        `release_first` first frees the values that the exchange's earlier match bound. They are restored if
        the new binding fails.
        """
        if self._header_differences(exchange, sent):
            return False
        released = self._bindings.release(self._bound_by[exchange.index]) if release_first else None
        try:
            proposal = self._bindings.propose(
                self._keys[exchange.index], sent.key, sent.at, may_rebind=release_first or may_rebind
            )
        except Conflict:
            if released is not None:
                self._bindings.commit(released)
            return False
        self._bindings.commit(proposal)
        if release_first or exchange.index not in self._bound_by:
            self._bound_by[exchange.index] = proposal
        return True

    def _header_differences(self, exchange: Exchange, sent: SentRequest) -> list[Difference]:
        recorded = self._keys[exchange.index].headers
        return header_differences(
            recorded, sent.key.headers, filtered=self._is_filtered, has_hosts=self._has_hosts
        )

    def _conflict(self, exchange: Exchange, sent: SentRequest) -> str | None:
        try:
            self._bindings.propose(self._keys[exchange.index], sent.key, sent.at)
        except Conflict as conflict:
            return str(conflict)
        return None

    def _set_children_aside(self, exchanges: Sequence[Exchange]) -> list[Exchange]:
        """Move the calls inside skipped functions to `children`, and return the other exchanges."""
        matchable, skipped = [], set()
        for exchange in exchanges:
            if exchange.parent is not None and exchange.parent in skipped:
                self.children[exchange.parent].append(exchange)
                skipped.add(exchange.index)
                continue
            matchable.append(exchange)
            if self._registry.is_skipped(exchange.kind, exchange.request):
                skipped.add(exchange.index)
        return matchable

    def _values_from_replies(self) -> set[Slot]:
        """Return the volatile-looking values that appear in a replayed reply before any request has them."""
        sent: set[Slot] = set()
        received: set[Slot] = set()
        seen: set[Link] = set()

        def collect(text: str) -> list[Span]:
            received.update(slot for _, _, slot in self._recorded.finder.find(text) if slot not in sent)
            return []

        for exchange in self.exchanges:
            key = self._keys[exchange.index]
            sent.update(slot for link in _unseen_links(key, seen) for slot in link.slots)
            sent.update(slot for slots in key.unmatched_slots.values() for slot in slots)
            if exchange.reply and self.is_replayed(exchange):
                rewrite_any_reply(exchange.reply, collect)
                if not isinstance(exchange.reply, HttpReply):
                    collect(repr(exchange.reply.value))  # This also finds values that are numbers.
        return {slot for slot in received if slot.kind not in ("port", "secret")}

    def _ranked(self, sent: SentRequest, exchanges: Iterable[Exchange]) -> list[Nearest]:
        """Compare the request with the exchanges whose routes are most like its own, nearest first."""
        document = self._today.document(sent.kind, sent.request)
        route = self._today.normalise(document.route, None, Extracted(False))
        scored: list[tuple[int, Exchange, Document]] = []
        for exchange in exchanges:
            if exchange.kind == sent.kind:
                recorded = self._recorded.document(exchange.kind, exchange.request)
                other = self._recorded.normalise(recorded.route, None, Extracted(False))
                if other == route or (sent.kind != "function" and _are_comparable(route, other, sent.kind)):
                    scored.append((-len(commonprefix([route + "\n", other + "\n"])), exchange, recorded))
        scored.sort(key=lambda item: item[0])
        differ = Differ(self._recorded, self._today, sent.kind == "model")
        ranked = []
        for _, exchange, recorded in scored[:_MAX_CANDIDATES]:
            differences = list(islice(differ.between(recorded, document), _MAX_DIFFERENCES))
            differences += self._header_differences(exchange, sent)
            conflict = None if differences else self._conflict(exchange, sent)
            ranked.append(Nearest(exchange, differences, conflict))
        return sorted(ranked, key=_distance)


def _rewrite_exchange(exchange: Exchange, find: Finder) -> Exchange:
    request = rewrite_request(exchange.request, find)
    reply = exchange.reply and rewrite_any_reply(exchange.reply, find)
    files = tuple(folder.rewritten(lambda text: rewrite_text(text, find)) for folder in exchange.files)
    return replace(exchange, request=request, reply=reply, files=files)


def _is_never_relaxed(difference: Difference) -> bool:
    if difference.path == ("stream",) and is_harmless("model", difference):
        return False
    return difference.part == "route" or difference.path in _NEVER_RELAXED


def _distance(nearest: Nearest) -> tuple[bool, int]:
    return any(diff.part == "route" for diff in nearest.differences), len(nearest.differences)


def _are_comparable(route: str, other: str, kind: Kind) -> bool:
    """Return whether two routes are worth comparing: always for model calls, and otherwise on one host."""
    return kind == "model" or route.split("/")[2:3] == other.split("/")[2:3]


def _unseen_links(key: Key, seen: set[Link]) -> Iterator[Link]:
    """Yield the links of a key that are not in `seen`, and add them to it."""
    for tip in key.chains:
        link: Link | None = tip
        while link is not None and link not in seen:
            seen.add(link)
            yield link
            link = link.previous


def dummy_values(recorded: Json, sent: Json) -> dict[str, str]:
    """Return what `sent` has in place of each placeholder, or nothing if the texts differ in another way."""
    if not isinstance(recorded, str) or not isinstance(sent, str):
        return {}
    names, pattern, at = [], "", 0
    for placeholder in PLACEHOLDER.finditer(recorded):
        names.append(placeholder[0])
        pattern += re.escape(recorded[at : placeholder.start()]) + r"""([^\s"'&]+?)"""
        at = placeholder.end()
    filled = names and re.fullmatch(pattern + re.escape(recorded[at:]), sent)
    values = dict(zip(names, filled.groups(), strict=True)) if filled else {}
    return values if all(may_be_dummy(name, value) for name, value in values.items()) else {}


def _with_value_at(value: Json, path: Path, replacement: Json) -> Json:
    if not path:
        return replacement
    copy = value.copy()
    copy[path[0]] = _with_value_at(value[path[0]], path[1:], replacement)
    return copy
