"""Finds the spans and the message lists in a record, whichever tool exported it.

A record is one JSON value from a file, or one row from a database. `_CONTAINERS` says how each kind is
recognised. A vendor's row becomes a span whose attributes are the row's fields under that vendor's prefix.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from harness.core.exchange import Json, set_only
from harness.dialects.traced.messages import first, is_message
from harness.dialects.values import count, mapping, mappings, parse, string
from harness.store.importers.base import FORMATS, UnusableTrace
from harness.store.importers.message_lists import MessageRow, Run, as_message_row, as_run, plain_fields
from harness.store.importers.spans import Span, any_value, decoded, read_attributes, read_id, read_time

Record: TypeAlias = dict[str, Json]
Item: TypeAlias = Span | Run | MessageRow

_WRAPPERS = (
    "data",
    "trace",
    "traces",
    "spans",
    "rows",
    "runs",
    "post",
    "patch",
    "events",
    "results",
    "items",
)
_LANGFUSE_TYPES = (
    *("GENERATION", "SPAN", "EVENT", "TOOL", "AGENT"),
    *("CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)


def read_record(record: Json) -> Iterator[Item]:
    """Yield what a record holds. Raise `UnusableTrace` if it is in no known format."""
    if isinstance(record, list):
        rows = [as_message_row(item) for item in mappings(record)]
        if record and is_message(record[0]) and not any(row and row.conversation for row in rows):
            yield Run({"messages": record})
        else:
            for item in record:
                yield from read_record(item)
        return
    record = mapping(record)
    for recognises, read in _CONTAINERS:
        if recognises(record):
            yield from read(record)
            return
    if found := as_run(record) or as_message_row(record):
        yield found
    elif wrapped := [
        value for name in _WRAPPERS if isinstance(value := decoded(record.get(name)), list | dict)
    ]:
        for value in wrapped:
            yield from read_record(value)
    elif record:
        raise UnusableTrace(
            f"It holds a record in no known format. The harness imports {FORMATS}. "
            "For another format, write an importer."
        )


def _otlp(record: Record) -> Iterator[Span]:
    container = "tempo" if "batches" in record else "otlp"
    for resource in mappings(first(record, "resourceSpans", "resource_spans", "batches")):
        for group in mappings(first(resource, "scopeSpans", "scope_spans", "instrumentationLibrarySpans")):
            scope = mapping(first(group, "scope", "instrumentationLibrary"))
            for fields in mappings(group.get("spans")):
                span = _span(fields, container)
                span.scope, span.dropped = string(scope.get("name")), span.dropped or 0
                yield span
    for resource in mappings(first(record, "resourceLogs", "resource_logs")):
        for group in mappings(first(resource, "scopeLogs", "scope_logs")):
            for fields in mappings(first(group, "logRecords", "log_records")):
                yield from _log(fields | {"body": any_value(fields.get("body"))})


def _log(record: Record) -> Iterator[Span]:
    """Yield a GenAI log record as an event of its span."""
    attributes = read_attributes(record.get("attributes"))
    name = string(first(record, "eventName", "event_name") or attributes.get("event.name"))
    trace = read_id(first(record, "traceId", "trace_id"), 32)
    if name.startswith("gen_ai.") and trace:
        event = name, attributes | mapping(decoded(record.get("body")))
        yield Span("otlp", trace, read_id(first(record, "spanId", "span_id")), events=[event])


def _span(record: Record, container: str) -> Span:
    """Read a span whose fields have the names of OTLP, an SDK's dump, MLflow, Phoenix or Logfire."""
    ids = record | mapping(decoded(first(record, "context", "spanContext", "_spanContext")))
    parent = first(record, "parentSpanId", "parent_span_id", "parent_id", "parentId")
    if (context := first(record, "parent", "parentSpanContext")) and parent is None:
        parent = first(mapping(context), "span_id", "spanId")
    columns = {name[11:]: value for name, value in record.items() if name.startswith("attributes.")}
    attributes = read_attributes(record.get("attributes")) | read_attributes(columns)
    if kind := string(record.get("span_kind")):
        attributes.setdefault("openinference.span.kind", kind)
    events = [
        (string(first(event, "name", "event_name")), read_attributes(event.get("attributes")))
        for event in mappings(decoded(first(record, "events", "span_events", "otel_events")))
    ]
    scope = mapping(first(record, "scope", "instrumentationScope", "instrumentation_scope"))
    return Span(
        container,
        read_id(first(ids, "traceId", "trace_id", "context.trace_id"), 32),
        read_id(first(ids, "spanId", "span_id", "context.span_id")),
        read_id(parent),
        string(first(record, "name", "span_name")),
        _time(record, "start"),
        _time(record, "end"),
        attributes,
        string(scope.get("name") or record.get("otel_scope_name")),
        _error(record, events),
        count(first(record, "droppedAttributesCount", "dropped_attributes_count", "dropped_attributes")),
        [event for event in events if event[0].startswith("gen_ai.")],
    )


def _time(record: Record, which: str) -> float | None:
    suffixes = ("TimeUnixNano", "_time_unix_nano", "_time", "Time", "_timestamp", "_time_ns")
    return read_time(first(record, *(which + suffix for suffix in suffixes)))


def _error(record: Record, events: list[tuple[str, Record]]) -> str | None:
    status = mapping(record.get("status")) or record
    code = first(status, "code", "status_code", "otel_status_code", "status")
    if code != 2 and not string(code).upper().endswith("ERROR"):
        return None
    raised = next((fields for name, fields in reversed(events) if name == "exception"), {})
    message = first(status, "exception_message", "otel_status_message", "status_message", "description")
    if status is not record:
        message = message or status.get("message")
    return string(raised.get("exception.message")) or string(message)


def _dump(record: Record) -> Iterator[Span]:
    container = "span dump"
    if "span_kind" in record:
        container = "phoenix"
    elif "start_timestamp" in record:
        container = "logfire"
    yield _span(record, container)


def _mlflow(record: Record) -> Iterator[Span]:
    spans = mapping(decoded(record.get("data"))).get("spans")
    trace = string(first(mapping(decoded(record["info"])), "trace_id", "request_id"))
    for fields in mappings(spans):
        span = _span(fields, "mlflow")
        span.trace = trace or span.trace
        yield span


def _jaeger(record: Record) -> Iterator[Span]:
    tags = _jaeger_fields(record.get("tags"))
    logs = [_jaeger_fields(log.get("fields")) for log in mappings(record.get("logs"))]
    events = [(string(fields.get("event")), fields) for fields in logs]
    parents = [read_id(link.get("spanID")) for link in mappings(record.get("references"))]
    status = {
        "code": "ERROR" if tags.get("error") in (True, "true") else tags.get("otel.status_code"),
        "message": tags.get("otel.status_description"),
    }
    start = (count(record.get("startTime")) or 0) / 1e6
    yield Span(
        "jaeger",
        read_id(record.get("traceID"), 32),
        read_id(record.get("spanID")),
        parents[0] if parents else read_id(record.get("parentSpanID")),
        string(record.get("operationName")),
        start,
        start + (count(record.get("duration")) or 0) / 1e6,
        tags,
        string(first(tags, "otel.scope.name", "otel.library.name")),
        _error({"status": status}, events),
        count(tags.get("otel.dropped_attributes_count")),
        [event for event in events if event[0].startswith("gen_ai.")],
    )


def _jaeger_fields(fields: Json) -> Record:
    return {string(field.get("key")): field.get("value") for field in mappings(fields)}


def _langfuse_trace(record: Record) -> Iterator[Span]:
    trace = mapping(record.get("trace")) or record
    trace_id = string(trace.get("id"))
    metadata = plain_fields(mapping(decoded(trace.get("metadata"))))
    metadata |= set_only(name=trace.get("name") or None, session_id=first(trace, "sessionId", "session_id"))
    yield Span("langfuse", trace_id, "", metadata=metadata)
    for observation in mappings(record.get("observations")) or mappings(trace.get("observations")):
        yield from _langfuse_observation(observation | set_only(traceId=trace_id or None))


def _langfuse_observation(record: Record) -> Iterator[Span]:
    metadata = mapping(decoded(record.get("metadata")))
    kind = string(record.get("type")).upper()
    if kind not in _LANGFUSE_TYPES and record.get("model"):
        kind = "GENERATION"
    fields = {
        "type": kind,
        "input": record.get("input"),
        "output": record.get("output"),
        "model.name": first(record, "model", "providedModelName", "provided_model_name"),
        "model.parameters": first(record, "modelParameters", "model_parameters"),
        "usage_details": first(record, "usageDetails", "usage_details") or _if_counted(record.get("usage")),
        "metadata.ls_model_name": metadata.get("ls_model_name"),
        "metadata.tool_call_id": metadata.get("tool_call_id"),
    }
    attributes = read_attributes(metadata.get("attributes"))
    for name, value in attributes.items():
        if isinstance(value, str) and name.startswith(("gen_ai.request.", "ai.settings.")):
            attributes[name] = parse(value, otherwise=value) if "model" not in name else value
    yield Span(
        "langfuse",
        string(first(record, "traceId", "trace_id")),
        string(record.get("id")),
        string(first(record, "parentObservationId", "parent_observation_id")),
        string(record.get("name")),
        _time(record, "start"),
        _time(record, "end"),
        attributes | _prefixed("langfuse.observation.", fields),
        string(mapping(decoded(metadata.get("scope"))).get("name")),
        string(first(record, "statusMessage", "status_message")) if record.get("level") == "ERROR" else None,
        0,
    )


def _if_counted(usage: Json) -> Json:
    """Return Langfuse's older usage, unless it is the zeros that stand for none, or is not in tokens."""
    usage = mapping(usage)
    return usage if usage.get("total") and usage.get("unit") in (None, "TOKENS") else None


def _langsmith(record: Record) -> Iterator[Span]:
    # Each part of the dotted order is a time, "Z" and the id of a run, from the root down.
    path = [part.partition("Z")[2] for part in string(record.get("dotted_order")).split(".")]
    run_id = string(record.get("id")) or path[-1]
    trace = string(record.get("trace_id")) or path[0] or run_id
    extra = mapping(decoded(record.get("extra")))
    fields = {name: decoded(record.get(name)) for name in ("run_type", "inputs", "outputs")}
    fields["metadata"] = extra.get("metadata")
    fields["tool_call_id"] = extra.get("tool_call_id")
    yield Span(
        "langsmith",
        trace,
        run_id,
        string(record.get("parent_run_id")) or "".join(path[-2:-1]),
        string(record.get("name")),
        _time(record, "start"),
        _time(record, "end"),
        _prefixed("langsmith.", fields) | set_only(invocation_params=extra.get("invocation_params")),
        error=_without_traceback(record.get("error")),
        dropped=0,
    )
    for child in mappings(record.get("child_runs")):
        yield from _langsmith(child | {"trace_id": trace, "parent_run_id": run_id})


def _braintrust(record: Record) -> Iterator[Span]:
    about, metrics = (mapping(decoded(record.get(name))) for name in ("span_attributes", "metrics"))
    fields = {name: record.get(name) for name in ("input", "output")}
    fields |= {"type": about.get("type"), "metrics": metrics, "metadata": decoded(record.get("metadata"))}
    parents = decoded(record.get("span_parents"))
    span_id = str(first(record, "span_id", "id"))
    yield Span(
        "braintrust",
        str(record.get("root_span_id") or span_id),
        span_id,
        str(parents[0]) if isinstance(parents, list) and parents else "",
        string(about.get("name")),
        read_time(metrics.get("start")),
        read_time(metrics.get("end")),
        _prefixed("braintrust.", fields),
        error=_without_traceback(record.get("error")),
        dropped=0,
    )


def _without_traceback(error: Json) -> str | None:
    return str(error).partition("Traceback (most recent call last)")[0].strip() if error else None


def _prefixed(prefix: str, fields: Record) -> Record:
    return {prefix + name: value for name, value in fields.items() if value is not None}


def _has(*names: str) -> Callable[[Record], bool]:
    return lambda record: any(name in record for name in names)


def _is_langfuse_trace(record: Record) -> bool:
    return "observations" in record or "observations" in mapping(record.get("trace"))


def _is_span(record: Record) -> bool:
    context = mapping(decoded(first(record, "context", "spanContext", "_spanContext")))
    has_id = _has("spanId", "span_id", "context.span_id")(record | context)
    return has_id and not is_message(record) and "messages" not in record


_CONTAINERS: tuple[tuple[Callable[[Record], bool], Callable[[Record], Iterator[Span]]], ...] = (
    (_has("resourceSpans", "resource_spans", "batches", "resourceLogs", "resource_logs"), _otlp),
    (_has("spanID"), _jaeger),
    (_is_langfuse_trace, _langfuse_trace),
    (lambda record: record.get("type") in _LANGFUSE_TYPES and "id" in record, _langfuse_observation),
    (_has("run_type", "dotted_order"), _langsmith),
    (_has("span_attributes", "root_span_id"), _braintrust),
    (lambda record: "info" in record and "spans" in mapping(decoded(record.get("data"))), _mlflow),
    (lambda record: "body" in record and _is_span(record), _log),
    (_is_span, _dump),
)
