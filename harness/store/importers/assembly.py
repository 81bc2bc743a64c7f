"""Builds a `Trace` from the spans or the messages of one run, or refuses it with the reason."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from harness.core import limits
from harness.core.conversation import Called, Entry, Returned, Said
from harness.core.exchange import Json
from harness.core.trace import HIDDEN, ModelCall, ToolRun, Trace, TracedReply, TraceOrigin
from harness.core.usage import ToolCall
from harness.dialects.values import dump, parse
from harness.store.importers.base import UnusableTrace
from harness.store.importers.doubles import distinct_calls
from harness.store.importers.message_lists import Run, plain_fields, read_calls
from harness.store.importers.spans import Span
from harness.store.importers.vocabularies import (
    LENGTH_SETTING,
    SpanCall,
    SpanKind,
    kind_of,
    read_tool_run,
    with_event_attributes,
)

_SHORTEST_LIMIT = 32  # Shorter values share a length by chance.
_LATER_CALLS = 200
"""How many later calls are searched for the results of a reply's tool calls."""


class NoAgent(UnusableTrace):
    """The trace is of something other than an agent."""


def merge_spans(records: Iterable[Span]) -> tuple[dict[str, Span], dict[str, SpanKind]]:
    """Return a trace's spans by their ids, each merged from its records, and the kind of each."""
    spans: dict[str, Span] = {}
    for number, record in enumerate(records):
        record.id = record.id or f"#{number}"
        if (known := spans.setdefault(record.id, record)) is not record:
            known.merge(record)
    return spans, {span.id: kind_of(with_event_attributes(span)) for span in spans.values()}


def from_spans(trace_id: str, records: Iterable[Span]) -> Trace:
    """Build a trace from its spans. Raise `UnusableTrace` if it could not be replayed."""
    spans, kinds = merge_spans(records)
    if len(spans) > limits.TRACE_SPANS:
        raise limits.PastLimit(f"it has more than {limits.TRACE_SPANS:,} spans")
    found = distinct_calls(spans, kinds)
    if not found:
        if "agent" in kinds.values() or ("tool" in kinds.values() and len(spans) > 1):
            raise UnusableTrace(
                "It has only agent and tool spans, so no model call can be rebuilt. Add an instrumentor for "
                "the model's SDK, or record the agent with `harness record`."
            )
        raise NoAgent("It holds no model call. Add an instrumentor for the model's SDK.")
    warnings = _check(found)
    began = min((span.start for span in spans.values() if span.start), default=0.0)
    calls = [_model_call(call, found[index + 1 : index + 2], began) for index, call in enumerate(found)]
    runs = [
        replace(read_tool_run(span), **_times(span, began))
        for span in spans.values()
        if kinds[span.id] == "tool" and not _is_copy_of_parent(span, spans, kinds)
    ]
    histories = [call.request.entries for call in calls]
    turns = _user_turns(histories)
    origin = TraceOrigin(
        trace_id,
        found[0].span.format,
        ", ".join(dict.fromkeys(call.source.name for call in found)),
        turns[0] if turns else None,
        turns,
        {name: value for span in spans.values() for name, value in span.metadata.items()},
        tuple(warnings),
    )
    steps = _steps(calls, histories, sorted(runs, key=lambda run: run.started))
    return Trace(origin, steps, datetime.fromtimestamp(began, UTC) if began else None)


def from_messages(trace_id: str, run: Run) -> Trace:
    """Build a trace from a list of messages. Raise `UnusableTrace` if it could not be replayed."""
    if len(run.fields["messages"]) > limits.TRACE_MESSAGES:
        raise limits.PastLimit(f"it has more than {limits.TRACE_MESSAGES:,} messages")
    calls, history = read_calls(run)
    histories = [*(call.request.entries for call in calls), history]
    turns = _user_turns(histories)
    metadata = plain_fields({name: value for name, value in run.fields.items() if name != "system"})
    if isinstance(nested := run.fields.get("metadata"), dict):
        metadata = plain_fields(nested) | metadata
    origin = TraceOrigin(trace_id, "messages", "", turns[0] if turns else None, turns, metadata)
    return Trace(origin, _steps(calls, histories, []))


def _check(calls: Sequence[SpanCall]) -> list[str]:
    """Refuse calls that lack what a replay needs, and return warnings about the rest."""
    warnings = []
    for number, call in enumerate(calls, 1):
        which, setting = f"Model call {number} of {len(calls)}", call.source.content_setting
        if reason := call.source.not_calls or call.damage:
            raise UnusableTrace(reason)
        if call.failure:
            continue
        if call.reply is None and call.request.entries is not None:
            raise UnusableTrace(
                f"{which} has no reply. It may be one event of a call and not a call, or it may not have "
                f"finished, or its output was not recorded. {setting}"
            )
        if call.reply is None or (
            call.request.entries is None
            and not call.is_hidden
            and not (call.source.first_request_only and number > 1)
        ):
            raise UnusableTrace(f"{which} has no content: the trace does not hold its messages. {setting}")
        if call.is_hidden and call.request.entries is None:
            warnings.append(f"Its requests are hidden, so a replay cannot compare the prompts. {setting}")
        elif call.request.entries is None:
            warnings.append("It holds only the first request, so a replay cannot compare the later ones.")
    if length := _suspect_length(calls):
        warnings.append(
            f"Its longest values all have {length:,} characters, and may be cut. {LENGTH_SETTING}"
        )
    return list(dict.fromkeys(warnings))


def _suspect_length(calls: Sequence[SpanCall]) -> int | None:
    """Return the length at which flattened values seem to have been cut, which leaves no other mark."""
    texts = {
        (value, name.endswith((".content", ".text", ".arguments", ".description")))
        for call in calls
        for name, value in call.span.attributes.items()
        if isinstance(value, str)
    }
    longest = max((len(text) for text, _ in texts), default=0)
    at_limit = sum(len(text) == longest and is_content for text, is_content in texts)
    is_round = longest % 500 == 0 or longest.bit_count() == 1
    return longest if longest >= _SHORTEST_LIMIT and at_limit >= (1 if is_round else 2) else None


def _times(span: Span, began: float) -> dict[str, Json]:
    start = span.start or began
    return {"started": max(0.0, start - began), "duration": max(0.0, (span.end or start) - start)}


def _model_call(call: SpanCall, following: Sequence[SpanCall], began: float) -> ModelCall:
    times = _times(call.span, began)
    if call.reply is None or (call.failure and not call.reply.text and not call.reply.tool_calls):
        return ModelCall(call.request, None, call.failure, call.provider, **times)
    reply = replace(call.reply, usage=call.about.usage, id=call.about.id, finish=call.about.finish)
    for later in following:
        # The next request repeats this reply, and may have the signatures that the reply's copy lost.
        echoed = later.reasoning[len(call.reasoning) :]
        is_echo = _is_echo(reply.tool_calls, _last_turn(later.request.entries)[0], by_id=False)
        if is_echo and (_signatures(echoed) > _signatures(reply.reasoning) or not reply.reasoning):
            reply = replace(reply, reasoning=tuple(filter(None, echoed)))
    return ModelCall(call.request, reply, None, call.provider, **times)


def _signatures(reasoning: Sequence[Json]) -> int:
    return sum("signature" in thought for thought in reasoning)


def _is_copy_of_parent(span: Span, spans: dict[str, Span], kinds: dict[str, SpanKind]) -> bool:
    return (
        kinds.get(span.parent) == "tool"
        and read_tool_run(spans[span.parent]).name == read_tool_run(span).name
    )


def _user_turns(histories: Sequence[tuple[Entry, ...] | None]) -> tuple[Json, ...]:
    """Return what the user said. A sub-agent's history does not continue the first one, and is left out."""
    said: list[Json] | None = None
    earlier = 0
    for history in histories:
        texts = [
            entry.content
            for entry in history or ()
            if isinstance(entry, Said) and entry.role == "user" and isinstance(entry.content, str)
        ]
        if said is None and texts:
            said, earlier = texts, len(texts) - 1
        elif said and texts[: len(said)] == said:
            said = texts
    return tuple((said or [])[earlier:])


def _last_turn(history: tuple[Entry, ...] | None) -> tuple[list[Called], list[Returned]]:
    """Return the tool calls of the model's last turn in a history, and the results that follow them."""
    calls: list[Called] = []
    results: list[Returned] = []
    for entry in reversed(history or ()):
        if isinstance(entry, Called):
            calls.append(entry)
        elif calls:
            break
        elif isinstance(entry, Returned):
            results.append(entry)
        elif entry.role == "assistant":
            return [], []
    return calls[::-1], results[::-1]


def _arguments(call: ToolCall) -> Json:
    return parse(call.arguments or "{}", otherwise=call.arguments)


def _is_echo(made: Sequence[ToolCall], echoed: Sequence[Called], *, by_id: bool) -> bool:
    if not made or [call.name for call in made] != [call.name for call in echoed]:
        return False
    if by_id:
        return all(call.id and call.id == echo.id for call, echo in zip(made, echoed, strict=True))
    return all(echo.arguments in (_arguments(call), HIDDEN) for call, echo in zip(made, echoed, strict=True))


def _results(
    reply: TracedReply, later_turns: Sequence[tuple[list[Called], list[Returned]]]
) -> tuple[TracedReply, list[Returned | None]]:
    """Return the reply with any ids that only its echo has, and the result of each of its tool calls."""
    for by_id in (True, False):
        for echoed, results in later_turns:
            if not _is_echo(reply.tool_calls, echoed, by_id=by_id):
                continue
            pairs = zip(reply.tool_calls, echoed, strict=True)
            reply = replace(
                reply, tool_calls=tuple(replace(call, id=call.id or echo.id) for call, echo in pairs)
            )
            ids = Counter(echo.id for echo in echoed)
            if len(ids) == len(echoed) and all(result.id in ids for result in results):
                by_call = {result.id: result for result in results}
                return reply, [by_call.get(echo.id) for echo in echoed]
            return reply, [*results, *[None] * len(echoed)][: len(echoed)]
    return reply, [None] * len(reply.tool_calls)


def _take_run(runs: list[ToolRun], call: ToolCall, since: float) -> ToolRun | None:
    """Remove and return the span's run for a tool call: the one with its id, its arguments or its name."""
    named = [run for run in runs if run.name == call.name and run.started >= since]
    for fitting in (
        [run for run in named if call.id and run.call_id == call.id],
        [run for run in named if run.arguments == _arguments(call)],
        [run for run in named if not run.call_id or not call.id],
    ):
        if fitting:
            runs.remove(fitting[0])
            return fitting[0]
    return None


def _steps(
    calls: Sequence[ModelCall], histories: Sequence[tuple[Entry, ...] | None], runs: list[ToolRun]
) -> tuple[ModelCall | ToolRun, ...]:
    """Put each tool run after the reply that asked for it, and any other at the time when it began."""
    turns = list(map(_last_turn, histories))
    steps: list[ModelCall | ToolRun] = []
    for index, call in enumerate(calls):
        if call.reply is None:
            steps.append(call)
            continue
        reply, results = _results(call.reply, turns[index + 1 : index + 1 + _LATER_CALLS])
        if reply.tool_calls and reply.finish in (None, "stop"):
            reply = replace(reply, finish="tool_calls")
        steps.append(replace(call, reply=reply))
        for made, result in zip(reply.tool_calls, results, strict=True):
            run = _take_run(runs, made, call.started)
            if run is None and result is None:
                continue
            run = run or ToolRun(made.name, result=HIDDEN, started=call.started + call.duration)
            if result and result.content != HIDDEN:
                text = result.content if isinstance(result.content, str) else dump(result.content)
                failed = text if result.is_error else None
                run = replace(run, result=result.content, error=failed if run.error is None else run.error)
            steps.append(replace(run, arguments=_arguments(made), call_id=made.id))
    for run in runs:
        later = (index for index, step in enumerate(steps) if step.started > run.started)
        steps.insert(next(later, len(steps)), replace(run, call_id=""))
    return tuple(steps)
