"""Recognises an effect that a recording already holds, although the request for it is not quite the same.

A new model turn has new tool-call ids, and an agent may pass one on, or derive an idempotency key from it.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property

from harness.core.exchange import Exchange, FunctionRequest, Json, Kind, Request
from harness.core.lazy import lazy_regex
from harness.core.tools import target_of
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.model_calls import calls_in
from harness.engine.operations import is_key_field
from harness.engine.rewrite import Span, rewrite_request
from harness.engine.tool_registry import ToolRegistry

_LOOPBACK_PORT = lazy_regex(r"(?<=//)(?:127\.0\.0\.1|localhost|\[::1\]):\d+")


class RecordedEffects:
    """The effects of one cassette or draft. Each of them answers one call at most."""

    def __init__(self, matcher: Matcher, tool_registry: ToolRegistry) -> None:
        self._matcher = matcher
        self._registry = tool_registry
        self._served_children: set[int] = set()

    def take(self, sent: SentRequest, call_ids: Collection[str]) -> Exchange | None:
        """Return the recorded effect that differs from this call only in its key and its tool-call ids.

        `call_ids` holds the ids that the model has given in this run.
        """
        new_ids = _ids_in(sent.request, call_ids)
        new_key = self._registry.idempotency_key(sent.kind, sent.request)
        for exchange in self._candidates(sent):
            renamed = dict(zip(new_ids, _ids_in(exchange.request, self._call_ids), strict=False))
            request = _with_values(sent.request, renamed)
            if new_key and (old_key := self._registry.idempotency_key(exchange.kind, exchange.request)):
                key = self._registry.idempotency_key(sent.kind, request) or new_key
                request = _with_key(request, key, old_key)
            if self._take_if_same(exchange, self._matcher.with_request(sent, request)):
                return exchange
        return None

    def _take_if_same(self, exchange: Exchange, sent: SentRequest) -> bool:
        matcher = self._matcher
        if exchange.index not in self._children:
            return matcher.take(sent, lambda other: other is exchange) is not None
        # The call was made inside a function that now really runs, so the matcher does not offer it.
        recorded = matcher.with_request(sent, matcher.exchange_today(replace(exchange, reply=None)).request)
        if recorded.key.digest != sent.key.digest or _values(recorded) != _values(sent):
            return False
        self._served_children.add(exchange.index)
        return True

    def _candidates(self, sent: SentRequest) -> Iterator[Exchange]:
        target = target_without_port(sent.kind, sent.request)
        for exchange in (*self._matcher.unserved(), *filter(self._is_unserved, self._children.values())):
            is_comparable = exchange.kind == sent.kind and (
                sent.kind == "http" or target_without_port(exchange.kind, exchange.request) == target
            )
            if is_comparable and self._registry.change(exchange.kind, exchange.request):
                yield exchange

    def _is_unserved(self, child: Exchange) -> bool:
        outermost = child
        while (outer := self._children.get(outermost.parent or 0)) and outer is not outermost:
            outermost = outer
        return child.index not in self._served_children and outermost.parent not in self._matcher.served

    @cached_property
    def _children(self) -> dict[int, Exchange]:
        return {child.index: child for children in self._matcher.children.values() for child in children}

    @cached_property
    def _call_ids(self) -> set[str]:
        return {call.id for exchange in self._matcher.exchanges for call in calls_in(exchange) if call.id}


def target_without_port(kind: Kind, request: Request) -> str:
    """Return what a call is aimed at, without its query or the port of a local server."""
    return _LOOPBACK_PORT.sub("localhost", target_of(kind, request).partition("?")[0])


def whole_words(values: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that finds these values, except inside a longer word or number."""
    choices = "|".join(map(re.escape, sorted(values, key=len, reverse=True))) or "(?!)"
    return re.compile(f"(?<![0-9A-Za-z])(?:{choices})(?![0-9A-Za-z])")


def _values(sent: SentRequest) -> list[str]:
    return [slot.value for link in sent.key.chains for slot in link.slots if slot.kind != "port"]


def _parts(request: Request) -> Json:
    if isinstance(request, FunctionRequest):
        return request.arguments
    return [request.url, request.body, [value for _, value in request.headers]]


def _ids_in(request: Request, call_ids: Collection[str]) -> list[str]:
    """Return the tool-call ids in a request, in order, except for any that could be a plain number."""
    distinctive = [call_id for call_id in call_ids if len(call_id) > 1 and not call_id.isdecimal()]
    return list(dict.fromkeys(whole_words(distinctive).findall(repr(_parts(request)))))


def _with_values(request: Request, renamed: dict[str, str]) -> Request:
    pattern = whole_words(renamed)

    def find(text: str) -> list[Span]:
        return [(*found.span(), renamed[found[0]]) for found in pattern.finditer(text)]

    return rewrite_request(request, find) if renamed else request


def _with_key(request: Request, key: str, recorded: str) -> Request:
    """Replace an idempotency key in the field that has a key's name. Another argument may equal the key."""
    fields = request.arguments if isinstance(request, FunctionRequest) else request.body
    if not isinstance(fields, dict):
        return request
    fields = {
        name: recorded if is_key_field(name) and value == key else value for name, value in fields.items()
    }
    if isinstance(request, FunctionRequest):
        return replace(request, arguments=fields)
    return replace(request, body=fields)
