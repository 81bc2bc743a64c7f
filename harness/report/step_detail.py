"""One step in full, as `harness show --at` prints it."""

import json
from collections.abc import Iterator, Sequence

from harness.core.errors import UsageError
from harness.core.exchange import HttpRequest, Json
from harness.core.journal import total
from harness.core.text import count, dollars, inert
from harness.engine.readings import conversation_of
from harness.report.numbers import as_float
from harness.report.steps import Message, message_of, received, result_of
from harness.report.traces import Trace


def as_json(traces: Sequence[Trace], index: int) -> dict[str, Json]:
    """`traces` holds a run, or a cassette's trunk and then its branches."""
    trace, place = _find(traces, index)
    entry, request = trace.journal.entries[place], trace.journal.entries[place].request
    conversation = conversation_of(entry.kind, request)
    return {
        **trace.listed.as_json()["exchanges"][place],
        "branch": trace.reason if trace.status == "branch" else None,
        "route": f"{request.method} {request.url}" if isinstance(request, HttpRequest) else None,
        "request": entry.arguments,
        "settings": conversation.settings if conversation.entries else None,
        "messages": [message_of(piece) for piece in conversation.entries],
        "continues": conversation.after or conversation.thread,
        "fault": entry.fault,
        "result": received(entry),
        "true_result": result_of(entry.reply, entry.ending, entry.reading) if entry.disrupted else None,
        "spend_before_usd": as_float(total(trace.costs[:place])),
        "spend_so_far_usd": as_float(total(trace.costs[: place + 1])),
    }


def as_text(traces: Sequence[Trace], index: int) -> str:
    trace, place = _find(traces, index)
    step = as_json(traces, index)
    inside = "" if step["parent"] is None else f", inside step {step['parent']}"
    lines = [inert(f"Step {index}: {step['kind']} {step['route'] or step['target']}{inside}")]
    lines += [inert(f"This is a branch: {step['branch']}")] if step["branch"] else []
    if step["continues"]:
        lines.append(inert(f"It goes on from {step['continues']}: the provider holds the earlier messages."))
    if step["messages"]:
        lines += _block("settings", step["settings"])
        lines += [
            line
            for at, one in enumerate(step["messages"])
            for line in _block(_title(at, one), one["content"])
        ]
    elif step["request"] is not None:
        lines += _block("request" if step["route"] else "arguments", step["request"])
    if step["true_result"]:
        lines += _result("true result", step["true_result"])
    lines += _result(f"result, under {step['fault']}" if step["fault"] else "result", step["result"])
    costs, ceiling = trace.costs, trace.journal.started.max_spend
    spend = (
        f"Spend so far{' in this branch' * bool(step['branch'])}: {dollars(total(costs[: place + 1]))} "
        f"({dollars(total(costs[:place]))} before this step, {dollars(costs[place])} in it), "
        f"of {dollars(trace.spend)} in all"
    )
    return "\n".join(
        [*lines, "", spend + ("" if ceiling is None else f"; the ceiling is {dollars(ceiling)}")]
    )


def _find(traces: Sequence[Trace], index: int) -> tuple[Trace, int]:
    steps = {
        entry.index: (trace, place) for trace in traces for place, entry in enumerate(trace.journal.entries)
    }
    if index not in steps:
        span = f", numbered from {min(steps)} to {max(steps)}" if steps else ""
        raise UsageError(
            f"There is no step {index}: {inert(traces[0].name)} has {count(len(steps), 'step')}{span}. "
            "Leave out --at to list them."
        )
    return steps[index]


def _title(place: int, message: Message) -> str:
    if message["role"] == "call":
        return f"message {place}, call of {message['name']} (id {message['id']})"
    if message["role"] == "result":
        return f"message {place}, {'error' if message.get('error') else 'result'} (id {message['id']})"
    return f"message {place}, {message['role']}"


def _result(title: str, result: dict[str, Json]) -> Iterator[str]:
    notes = [f"{name} {result[name]}" for name in ("status", "finish", "ending") if name in result]
    yield from ("", inert(f"[{', '.join([title, *notes])}]"))
    for name in ("text", "items", "value", "body", "raised", "error"):
        if name in result:
            yield from _indented(f"{name} {result[name]}" if name in ("raised", "error") else result[name])
    for call in result.get("calls", ()):
        yield from _indented(f"calls {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")


def _block(title: str, value: Json) -> list[str]:
    return ["", inert(f"[{title}]"), *_indented(value)]


def _indented(value: Json) -> list[str]:
    """Indented, so that no recorded line can pass for one of ours."""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return [f"  {inert(line)}" if line else "" for line in text.split("\n")]
