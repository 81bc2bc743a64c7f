"""Show one step of a run in full, with its request and its result, for `harness show --at`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from harness.core.errors import UsageError
from harness.core.exchange import HttpRequest, Json
from harness.core.journal import total
from harness.core.reach import Reach, describe_access
from harness.core.text import count, dollars, inert
from harness.engine.model_calls import conversation_of
from harness.report import file_changes
from harness.report.numbers import as_float
from harness.report.steps import Message, delivered_result, to_message, to_result
from harness.report.traces import Trace


def as_json(traces: Sequence[Trace], index: int) -> dict[str, Json]:
    """Return the step with this index as a JSON object.

    `traces` holds either one run, or a cassette's trunk followed by its branches.
    """
    trace, position = _find_step(traces, index)
    entry = trace.journal.entries[position]
    request = entry.request
    conversation = conversation_of(entry.kind, request)
    return {
        **trace.listing.as_json()["exchanges"][position],
        "branch": trace.reason if trace.status == "branch" else None,
        "route": f"{request.method} {request.url}" if isinstance(request, HttpRequest) else None,
        "request": entry.arguments,
        "settings": conversation.settings if conversation.entries else None,
        "messages": [to_message(turn) for turn in conversation.entries],
        "continues": conversation.after or conversation.thread,
        "fault": entry.fault,
        "result": delivered_result(entry),
        "true_result": to_result(entry.reply, entry.ending, entry.reading) if entry.disrupted else None,
        "reach": entry.reach and asdict(entry.reach),
        "files": file_changes.file_changes(entry.answer.files if entry.answer else ()),
        "spend_before_usd": as_float(total(trace.costs[:position])),
        "spend_so_far_usd": as_float(total(trace.costs[: position + 1])),
    }


def as_text(traces: Sequence[Trace], index: int) -> str:
    """Return the step with this index as text for a terminal."""
    trace, position = _find_step(traces, index)
    step = as_json(traces, index)
    heading = f"Step {index}: {step['kind']} {step['route'] or step['target']}"
    if step["parent"] is not None:
        heading += f", inside step {step['parent']}"
    lines = [inert(heading)]
    if step["branch"]:
        lines.append(inert(f"This is a branch: {step['branch']}"))
    if step["continues"]:
        lines.append(inert(f"It continues {step['continues']}: the provider holds the earlier messages."))
    if step["messages"]:
        lines += _block("settings", step["settings"])
        for number, message in enumerate(step["messages"]):
            lines += _block(_message_title(number, message), message["content"])
    elif step["request"] is not None:
        lines += _block("request" if step["route"] else "arguments", step["request"])
    if step["true_result"]:
        lines += _result_block("true result", step["true_result"])
    lines += _result_block(f"result, under {step['fault']}" if step["fault"] else "result", step["result"])
    entry = trace.journal.entries[position]
    if entry.reach is not None:
        lines += _reach_block(entry.reach, is_recorded=entry.reached is None)
    lines += file_changes.as_lines(step["files"])
    return "\n".join([*lines, "", _spend_line(trace, position)])


def _find_step(traces: Sequence[Trace], index: int) -> tuple[Trace, int]:
    """Return the trace that has the step, and the step's position in that trace."""
    steps = {
        entry.index: (trace, position)
        for trace in traces
        for position, entry in enumerate(trace.journal.entries)
    }
    if index not in steps:
        span = f", numbered from {min(steps)} to {max(steps)}" if steps else ""
        raise UsageError(
            f"There is no step {index}: {inert(traces[0].name)} has {count(len(steps), 'step')}{span}. "
            "Leave out --at to list them."
        )
    return steps[index]


def _spend_line(trace: Trace, position: int) -> str:
    costs, ceiling = trace.costs, trace.journal.started.max_spend
    label = "Spend so far in this branch" if trace.status == "branch" else "Spend so far"
    line = (
        f"{label}: {dollars(total(costs[: position + 1]))} "
        f"({dollars(total(costs[:position]))} before this step, {dollars(costs[position])} in it), "
        f"of {dollars(trace.spend)} in all"
    )
    if ceiling is not None:
        line += f"; the ceiling is {dollars(ceiling)}"
    return line


def _message_title(number: int, message: Message) -> str:
    if message["role"] == "call":
        return f"message {number}, call of {message['name']} (id {message['id']})"
    if message["role"] == "result":
        return f"message {number}, {'error' if message.get('error') else 'result'} (id {message['id']})"
    return f"message {number}, {message['role']}"


def _result_block(title: str, result: dict[str, Json]) -> Iterator[str]:
    notes = [f"{name} {result[name]}" for name in ("status", "finish", "ending") if name in result]
    yield ""
    yield inert(f"[{', '.join([title, *notes])}]")
    for name in ("text", "items", "value", "body"):
        if name in result:
            yield from _indent(result[name])
    for name in ("raised", "error"):
        if name in result:
            yield from _indent(f"{name} {result[name]}")
    for call in result.get("calls", ()):
        yield from _indent(f"calls {call['name']} {json.dumps(call['arguments'], ensure_ascii=False)}")


def _reach_block(reach: Reach, *, is_recorded: bool) -> list[str]:
    lines = [*map(describe_access, reach.accesses), *(f"not observed: {gap}" for gap in reach.gaps)]
    if reach.changed_nothing:
        lines.append("it changed nothing")
    title = "reached while recording" if is_recorded else "reached"
    return ["", f"[{title}]", *(f"  {inert(line)}" for line in lines)] if lines else []


def _block(title: str, value: Json) -> list[str]:
    return ["", inert(f"[{title}]"), *_indent(value)]


def _indent(value: Json) -> list[str]:
    """Indent recorded text, so that no line of it can be mistaken for the harness's own output."""
    text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return [f"  {inert(line)}" if line else "" for line in text.split("\n")]
