"""Merges the spans that describe one model call, so that it is replayed and counted once.

A call is traced twice when two instrumentors are active, and Logfire splits a streamed call into two spans.
"""

from dataclasses import replace

from harness.core.conversation import Called, Entry, Returned, Said
from harness.core.trace import EVERY_PARAMETER
from harness.store.importers.spans import Span
from harness.store.importers.vocabularies import SpanCall, SpanKind, read_call

_CLOCK_SLACK = 0.005
"""The seconds by which the times of two tracers may disagree."""
_RECENT_CALLS = 64
"""How many earlier calls are searched for a copy."""


def distinct_calls(spans: dict[str, Span], kinds: dict[str, SpanKind]) -> list[SpanCall]:
    """Return a trace's model calls in the order in which they began, with the copies of each merged."""
    calls = {span.id: read_call(span) for span in spans.values() if kinds[span.id] == "model"}
    children: dict[str, list[str]] = {}
    for span_id in calls:
        children.setdefault(_model_parent(spans[span_id], spans, kinds), []).append(span_id)
    chains: list[list[SpanCall]] = []
    pending: list[tuple[str, list[SpanCall]]] = [(span_id, []) for span_id in children.get("", [])]
    while pending:
        span_id, outer = pending.pop()
        chain, inner = [*outer, calls[span_id]], children.get(span_id, [])
        if len(inner) == 1:
            pending.append((inner[0], chain))
        elif any(calls[child].request.entries is not None for child in inner):
            pending += [(child, []) for child in inner]  # The outer span is a loop or a retry around them.
        else:
            chains.append(chain)
    chains.sort(key=lambda chain: (chain[0].span.start or 0, _history_length(chain[0])))
    distinct: list[SpanCall] = []
    for call in map(_merge, chains):
        for index in reversed(range(max(0, len(distinct) - _RECENT_CALLS), len(distinct))):
            if _are_copies(distinct[index], call):
                distinct[index] = _merge([distinct[index], call])
                break
        else:
            distinct.append(call)
    return distinct


def fingerprint(entries: tuple[Entry, ...]) -> int:
    """Return a hash of what every source keeps alike: the text of the system and the user, and the tools."""
    parts = []
    for entry in entries:
        if isinstance(entry, Called):
            parts.append(entry.name)
        elif isinstance(entry, Said) and entry.role != "assistant":
            parts.append(str(entry.content))
    return hash((*parts, sum(isinstance(entry, Returned) for entry in entries)))


def is_inside(inner: Span, outer: Span) -> bool:
    """Return whether one span ran within the time of another."""
    if inner.start is None or inner.end is None or outer.start is None or outer.end is None:
        return False
    return outer.start - _CLOCK_SLACK <= inner.start <= outer.end and inner.end <= outer.end + _CLOCK_SLACK


def _history_length(call: SpanCall) -> int:
    return len(call.request.entries or ())


def _model_parent(span: Span, spans: dict[str, Span], kinds: dict[str, SpanKind]) -> str:
    """Return the id of the model span around a span, or "" if a tool or an agent lies between them."""
    seen = {span.id}
    while span.parent in spans and span.parent not in seen:
        span = spans[span.parent]
        seen.add(span.id)
        if kinds[span.id] != "other":
            return span.id if kinds[span.id] == "model" else ""
    return ""


def _are_copies(earlier: SpanCall, later: SpanCall) -> bool:
    ids = earlier.about.id, later.about.id
    if (all(ids) and ids[0] != ids[1]) or (earlier.failure is None) != (later.failure is None):
        return False
    histories = earlier.request.entries, later.request.entries
    if earlier.reply is None and earlier.failure is None and histories[0] is not None and later.reply:
        return histories[0] == histories[1]
    # One tracer's calls that are alike and overlap are parallel samples.
    if earlier.span.scope == later.span.scope:
        return False
    if not (is_inside(later.span, earlier.span) or is_inside(earlier.span, later.span)):
        return False
    if histories[0] is None or histories[1] is None:
        return all(ids)
    return fingerprint(histories[0]) == fingerprint(histories[1])


def _merge(copies: list[SpanCall]) -> SpanCall:
    """Merge copies, which are given from the outermost to the one nearest the wire."""
    if len(copies) == 1:
        return copies[0]
    inward = copies[::-1]
    best = max(inward, key=_completeness)
    request = best.request
    for copy in inward:
        if copy.source.is_in_sdk:
            added = copy.request.parameters.items()
            known = {name: value for name, value in added if request.state(name) == "unknown"}
            request = replace(request, parameters=request.parameters | known)
    about = next((copy.about for copy in inward if copy.about.usage.input_tokens is not None), best.about)
    reply = best.reply or next(filter(None, (copy.reply for copy in inward)), None)
    ends = [copy.span.end for copy in copies if copy.span.end is not None]
    return replace(
        best,
        span=replace(best.span, start=copies[0].span.start, end=max(ends, default=None)),
        request=request,
        reply=reply,
        about=replace(about, id=about.id or best.about.id, finish=about.finish or best.about.finish),
        failure=None if reply else next(filter(None, (copy.failure for copy in inward)), None),
        damage=None if request.entries else next(filter(None, (copy.damage for copy in inward)), None),
    )


def _completeness(call: SpanCall) -> tuple[bool, bool, bool, bool, int]:
    request = call.request
    has_all = EVERY_PARAMETER in request.recorded
    return request.entries is not None, bool(request.tools), bool(call.reply), has_all, len(request.recorded)
