"""Writes a cassette or a run as OpenTelemetry GenAI spans, in OTLP JSON.

The `gen_ai.*` attributes are for other tools. They cannot hold a wire exchange, so the root span also has the
whole cassette, which is what an import reads.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from urllib.parse import urlsplit

from harness.core.cassette import Cassette, Header, Outcome
from harness.core.conversation import Called, Conversation, Said
from harness.core.events import Attempt, Graded, Judged, Killed, Problem, Stopped
from harness.core.exchange import Exchange, FunctionReply, HttpReply, HttpRequest, Json, set_only
from harness.core.journal import Entry, Journal, took_effect
from harness.core.plain import plain
from harness.core.tools import target_of
from harness.core.usage import Reading
from harness.core.version import __version__
from harness.core.watch import footprint
from harness.dialects.parsing import model_asked_for
from harness.dialects.values import mapping, parse
from harness.engine.model_calls import conversation_of, reading_of
from harness.runner.recording import called_tools
from harness.store.cassette_format import EXPORT_ATTRIBUTE, to_lines
from harness.store.imported_prices import with_prices

_INTERNAL, _CLIENT = 1, 3
_ERROR = 2
_PARAMETERS = ("temperature", "top_p", "top_k", "max_tokens", "seed", "frequency_penalty", "presence_penalty")
_PROVIDERS = {
    "openai.azure.com": "azure.ai.openai",
    "amazonaws.com": "aws.bedrock",
    "aiplatform.googleapis.com": "gcp.vertex_ai",
    "googleapis.com": "gcp.gemini",
    "openai.com": "openai",
    "anthropic.com": "anthropic",
}
_FINISH_REASONS = {"tool_calls": "tool_call", "refusal": "content_filter"}


@dataclass
class _Span:
    name: str
    kind: int
    start: float
    end: float
    attributes: dict[str, Json]
    error: str | None = None
    parent: int | None = None
    """The step that it is inside, or None for a child of the root."""
    events: list[tuple[float, str, dict[str, Json]]] = field(default_factory=list)


def export_cassette(cassette: Cassette) -> Json:
    """Return an OTLP request with one trace: the cassette's clean run."""
    spans = list(_call_spans(cassette.trunk))
    root = _root(cassette, spans)
    if case := cassette.case:
        root.events.append(_evaluation(root.end, case.test, "pass" if case.passed else "fail"))
    return _request(cassette.header.recorded_at, root, spans)


def export_run(journal: Journal, text: str, replayed: Header | None) -> Json:
    """Return an OTLP request for a run. `text` is its journal's file, `replayed` its cassette's header."""
    exchanges = list(map(_as_received, journal.entries))
    spans = list(_call_spans(exchanges))
    for span, entry in zip(spans, journal.entries, strict=True):
        _add_entry(span, entry)
    root = _root(_cassette_of(journal, exchanges, replayed), spans)
    root.attributes |= {
        "harness.run.id": journal.started.run_id,
        "harness.mode": journal.started.mode,
        "harness.evidence": journal.evidence,
        "harness.faults": list(journal.started.faults) or None,
        "harness.attempts": max(len(journal.attempts), 1),
        "harness.verdict": journal.judged and journal.judged.verdict,
        "harness.journal": text,
    }
    root.end = max([root.end, *(getattr(event, "at", 0) for event in journal.events)])
    root.events += _run_events(journal)
    if ended := journal.ended:
        root.attributes["harness.status"] = ended.status
        root.error = ended.reason if ended.status in ("failed", "hung", "died") else None
    if journal.judged and journal.judged.failed:
        root.error = f"failed checks: {', '.join(journal.judged.failed)}"
    if journal.problems:
        root.error = journal.problems[0].message
    return _request(journal.started.started_at, root, spans)


def _as_received(entry: Entry) -> Exchange:
    """Return a call as the agent saw it. A reply that no real server gave to this request is stale."""
    if entry.answer is None:
        refused = "the harness did not answer it"
        return Exchange(
            entry.index,
            entry.kind,
            entry.request,
            None,
            "unreachable",
            entry.started,
            0,
            entry.parent,
            refused,
        )
    exchange = entry.as_exchange()
    if entry.struck and entry.spoiled:
        stale = f"the fault {entry.fault} made this reply"
        return replace(exchange, reply=entry.struck.reply, ending=entry.struck.ending, stale=stale)
    if entry.evidence not in ("recorded", "live"):
        return replace(exchange, stale=exchange.stale or f"its evidence was {entry.evidence}")
    return exchange


def _cassette_of(journal: Journal, exchanges: Sequence[Exchange], replayed: Header | None) -> Cassette:
    """Return a run as a cassette. It ends before any unanswered call, which a replay then misses too."""
    started, ended = journal.started, journal.ended
    answered = next((entry.index for entry in journal.entries if entry.answer is None), len(exchanges))
    trunk = tuple(exchanges[:answered])
    header = Header(started.started_at, __version__, started.task, tools=called_tools(journal))
    if replayed is not None:
        tools = None if replayed.tools is None else header.tools
        header = replace(
            header, secret_variables=replayed.secret_variables, reasoning=replayed.reasoning, tools=tools
        )
    outcome = None
    if ended is not None and not journal.problems:
        outcome = Outcome(ended.status, ended.output, footprint(journal.events))
    return Cassette(with_prices(header, trunk), trunk, outcome)


def _root(cassette: Cassette, spans: Sequence[_Span]) -> _Span:
    task, outcome = cassette.header.task, cassette.outcome
    providers = (span.attributes.get("gen_ai.provider.name") for span in spans)
    attributes = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": task,
        "gen_ai.provider.name": next(filter(None, providers), None),
        "harness.status": outcome and outcome.status,
        "harness.output": outcome and _text(plain(outcome.output)),
        EXPORT_ATTRIBUTE: b"".join(to_lines(cassette)).decode(),
    }
    end = max((span.end for span in spans), default=0)
    return _Span(f"invoke_agent {task}", _INTERNAL, 0, end, attributes)


def _call_spans(exchanges: Sequence[Exchange]) -> Iterator[_Span]:
    requested: list[Called] = []
    for exchange in exchanges:
        request, reading = exchange.request, reading_of(exchange)
        if reading is not None and isinstance(request, HttpRequest):
            name, attributes = _model_call(exchange, request, reading)
            requested += [Called(call.id, call.name, parse(call.arguments)) for call in reading.tool_calls]
        else:
            name, attributes = _tool_call(exchange, requested)
        if isinstance(request, HttpRequest):
            attributes |= {"http.request.method": request.method, "url.full": request.url}
        if isinstance(exchange.reply, HttpReply):
            attributes["http.response.status_code"] = exchange.reply.status
        kind, message = _failure(exchange, reading)
        attributes |= {"harness.step": exchange.index, "harness.ending": exchange.ending, "error.type": kind}
        end = max(exchange.ended or 0, exchange.started + exchange.duration)
        span_kind = _CLIENT if isinstance(request, HttpRequest) else _INTERNAL
        yield _Span(name, span_kind, exchange.started, end, attributes, message, exchange.parent)


def _model_call(exchange: Exchange, request: HttpRequest, reading: Reading) -> tuple[str, dict[str, Json]]:
    conversation, usage, url = conversation_of(exchange.kind, request), reading.usage, urlsplit(request.url)
    model, host = model_asked_for(request) or usage.model, url.hostname or ""
    operation = "embeddings" if "embed" in url.path.rpartition("/")[2].lower() else "chat"
    dialect = "anthropic" if url.path.endswith("/messages") else "openai"
    settings = mapping(conversation.settings)
    tools = [
        {"type": "function", "name": name, "parameters": schema}
        for name, schema in conversation.tools.items()
    ]
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": next(
            (name for end, name in _PROVIDERS.items() if host.endswith(end)), dialect
        ),
        "gen_ai.request.model": model,
        **{f"gen_ai.request.{name}": settings.get(name) for name in _PARAMETERS},
        "gen_ai.input.messages": _text(_messages(conversation)),
        "gen_ai.tool.definitions": _text(tools) if tools else None,
        "gen_ai.response.model": usage.model,
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "server.address": host or None,
    }
    if reading.text or reading.tool_calls or reading.finish:
        parts = [{"type": "text", "content": reading.text}] if reading.text else []
        for call in reading.tool_calls:
            arguments = parse(call.arguments, otherwise=call.arguments)
            parts.append({"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments})
        finish = _FINISH_REASONS.get(reading.finish or "", reading.finish or "error")
        attributes["gen_ai.response.finish_reasons"] = [finish]
        attributes["gen_ai.output.messages"] = _text(
            [{"role": "assistant", "parts": parts, "finish_reason": finish}]
        )
    return f"{operation} {model or ''}".strip(), attributes


def _messages(conversation: Conversation) -> list[Json]:
    messages: list[Json] = []
    for entry in conversation.entries:
        if isinstance(entry, Said):
            role = entry.role
            part = {"type": "text" if isinstance(entry.content, str) else "other", "content": entry.content}
        elif isinstance(entry, Called):
            role = "assistant"
            part = {"type": "tool_call", "id": entry.id, "name": entry.name, "arguments": entry.arguments}
        else:
            role, part = "tool", {"type": "tool_call_response", "id": entry.id, "response": entry.content}
        if role == "assistant" and messages and messages[-1]["role"] == role:
            messages[-1]["parts"].append(part)
        else:
            messages.append({"role": role, "parts": [part]})
    return messages


def _tool_call(exchange: Exchange, requested: list[Called]) -> tuple[str, dict[str, Json]]:
    """Describe a call of a tool, and take the model's request for it out of `requested`."""
    request, reply = exchange.request, exchange.reply
    name = target_of(exchange.kind, request).partition("?")[0]
    arguments = request.body if isinstance(request, HttpRequest) else plain(request.arguments)
    result = None
    if isinstance(reply, HttpReply):
        result = reply.body.decode(errors="replace")
    elif reply is not None and reply.error is None:
        result = _text(plain(reply.value if reply.items is None else list(reply.items)))
    namesakes = [call for call in requested if call.name == name.rpartition(".")[2]]
    same = [call for call in namesakes if mapping(call.arguments).items() <= mapping(arguments).items()]
    if asked := next(iter(same or namesakes), None):
        requested.remove(asked)
    return f"execute_tool {name}", {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function" if exchange.kind == "function" else "extension",
        "gen_ai.tool.call.id": asked.id if asked else None,
        "gen_ai.tool.call.arguments": None if arguments is None else _text(arguments),
        "gen_ai.tool.call.result": result,
    }


def _failure(exchange: Exchange, reading: Reading | None) -> tuple[str, str] | tuple[None, None]:
    """Return the type and the message of a call's error."""
    reply = exchange.reply
    if isinstance(reply, FunctionReply) and reply.error:
        return reply.error.type.rpartition(":")[2], reply.error.message
    if isinstance(reply, HttpReply) and reply.status >= 400:
        return str(reply.status), (reading and reading.error) or f"HTTP {reply.status}"
    if exchange.ending not in ("complete", "abandoned"):
        return exchange.ending, exchange.detail or exchange.ending
    if reading and reading.error:
        return "model_error", reading.error
    if isinstance(reply, FunctionReply) and not took_effect(reply, exchange.ending):
        return "tool_error", "the tool reported an error"
    return None, None


def _add_entry(span: _Span, entry: Entry) -> None:
    span.attributes |= {
        "harness.attempt": entry.attempt,
        "harness.evidence": entry.evidence,
        "harness.fault": entry.fault,
        "harness.denied": entry.denied or None,
        "harness.cost_usd": None if entry.cost is None or entry.kind != "model" else float(entry.cost),
    }
    if change := entry.call.change:
        span.attributes |= {
            "harness.effect.role": change.role,
            "harness.effect.applied": entry.applied,
            "harness.effect.acknowledged": entry.acknowledged,
        }
    if struck := entry.struck:
        span.events.append((struck.at, "harness.fault", {"harness.fault": struck.fault}))


def _run_events(journal: Journal) -> Iterator[tuple[float, str, dict[str, Json]]]:
    for event in journal.events:
        match event:
            case Attempt(at, number, cause):
                yield at, "harness.attempt", {"harness.attempt": number, "harness.cause": cause}
            case Killed(at, fault):
                yield at, "harness.fault", {"harness.fault": fault}
            case Stopped(at, how):
                yield at, "harness.stop", {"harness.cause": how}
            case Problem(at, kind, message):
                yield _evaluation(at, kind, "fail", message)
            case Graded(at, rubric, grade, reason):
                yield _evaluation(at, rubric, grade, reason)
            case Judged(at, scenario, verdict):
                yield _evaluation(at, scenario, verdict, event.reason or event.recovery)
                for check, message in event.failed.items():
                    yield _evaluation(at, check, "fail", message)


def _evaluation(
    at: float, name: str, label: str, why: str | None = None
) -> tuple[float, str, dict[str, Json]]:
    attributes = {
        "gen_ai.evaluation.name": name,
        "gen_ai.evaluation.score.label": label,
        "gen_ai.evaluation.score.value": {"pass": 1.0, "fail": 0.0}.get(label),
        "gen_ai.evaluation.explanation": why,
    }
    return at, "gen_ai.evaluation.result", attributes


def _request(began: datetime, root: _Span, children: Sequence[_Span]) -> Json:
    """Return the spans as OTLP JSON. The ids follow from the content, so an export can be repeated."""
    trace = _hex_id(root.attributes[EXPORT_ATTRIBUTE] + root.attributes.get("harness.run.id", ""))
    origin = round(began.replace(tzinfo=began.tzinfo or UTC).timestamp() * 1e6) * 1000

    def span_id(step: int | None) -> str:
        return _hex_id(f"{trace} {step}")[:16]

    def time(at: float) -> str:
        return str(max(origin + round(at * 1e9), 0))

    def record(span: _Span, step: int | None) -> Json:
        events = [
            {"timeUnixNano": time(at), "name": name, "attributes": _attributes(attributes)}
            for at, name, attributes in span.events
        ]
        return set_only(
            traceId=trace,
            spanId=span_id(step),
            parentSpanId=None if span is root else span_id(span.parent),
            name=_encodable(span.name),
            kind=span.kind,
            startTimeUnixNano=time(span.start),
            endTimeUnixNano=time(span.end),
            attributes=_attributes(span.attributes),
            events=events or None,
            status=None if span.error is None else {"code": _ERROR, "message": _encodable(span.error)},
        )

    spans = [record(root, None), *(record(span, span.attributes["harness.step"]) for span in children)]
    scope = {"scope": {"name": "replay-harness", "version": __version__}, "spans": spans}
    resource = {"attributes": _attributes({"service.name": "replay-harness"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [scope]}]}


def _attributes(values: dict[str, Json]) -> list[Json]:
    return [{"key": key, "value": _typed(value)} for key, value in values.items() if value is not None]


def _typed(value: Json) -> Json:
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int) and abs(value) < 2**63:
        return {"intValue": str(value)}
    if isinstance(value, float) and abs(value) < float("inf"):
        return {"doubleValue": value}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(_typed, value))}}
    return {"stringValue": _encodable(_text(value))}


def _text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _encodable(text: str) -> str:
    """Escape any lone surrogate, since protobuf takes only valid UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _hex_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
