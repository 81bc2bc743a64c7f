"""Formats a run as a short timeline with its faults marked, for failure messages and reports."""

from harness.checks.messages import format_call
from harness.core.events import Attempt, Attempted, Killed, Left, Returned, Started, Stopped
from harness.core.exchange import FunctionReply
from harness.core.journal import Entry, Journal
from harness.core.mcp import McpReply, summary
from harness.core.text import brief, clip, count

_ROWS_BEFORE_FAULT = 2
_ROWS_AFTER_FAULT = 6
_ROWS_AT_END = 3


def timeline(journal: Journal) -> list[str]:
    """Return the lines of a run's timeline. It shows the steps around the first fault, and the last few."""
    rows: list[str] = []
    fault_rows = []
    for event in journal.events:
        if isinstance(event, Attempted):
            entry = journal.entries[event.index]
            name = "model" if entry.kind == "model" else clip(format_call(entry), 90)
            row = f"{event.at:8.2f}s  {entry.index:>3}  {name}: {describe_result(entry)}"
            if entry.fault:
                fault_rows.append(len(rows))
                row += f"   <== {clip(entry.fault)}"
            rows.append(row)
        elif not isinstance(event, Started) and (description := describe_event(event, journal)):
            rows.append(f"{event.at:8.2f}s       {description}")

    lines = _abridge(rows, first_fault=min(fault_rows, default=len(rows)))
    if ended := journal.ended:
        lines.append(f"{ended.at:8.2f}s       {ended.status}: {clip(ended.reason, 140)}")
    return lines


def describe_event(event: object, journal: Journal) -> str | None:
    """Describe an event that is not a call, or return None if a timeline does not show it."""
    match event:
        case Stopped():
            return f"stop delivered ({event.how})"
        case Attempt() if event.number > 1:
            how = "the task is delivered again" if event.cause == "redeliver" else "started again"
            return f"{how} (attempt {event.number})"
        case Killed():
            return "killed"
        case Left():
            return f"left behind: {clip(event.what)}"
        case Returned() if any((entry.ended or entry.started) > event.at for entry in journal.effects):
            return "the agent returned"
    return None


def _abridge(rows: list[str], first_fault: int) -> list[str]:
    """Keep the rows near the first fault and at the end. Replace the others with a count."""
    lines = []
    skipped = 0
    for position, row in enumerate(rows):
        is_near_fault = first_fault - _ROWS_BEFORE_FAULT <= position <= first_fault + _ROWS_AFTER_FAULT
        if not is_near_fault and position < len(rows) - _ROWS_AT_END:
            skipped += 1
            continue
        if skipped:
            lines.append(f"{'':16}({count(skipped, 'more step')})")
            skipped = 0
        lines.append(row)
    return lines


def describe_result(entry: Entry) -> str:
    """Say in a few words what the agent received for a call."""
    if entry.answer is None:
        return "no answer"
    reply, reading = entry.received, entry.received_reading
    ending = entry.struck.ending if entry.struck and entry.spoiled else entry.ending
    prefix = "applied; " if entry.call.change and entry.applied else ""
    if ending != "complete":
        return f"{prefix}{ending}"
    if isinstance(reply, McpReply):
        return prefix + clip(summary(reply), 70)
    if entry.kind == "mcp" and entry.http_status == 200:
        return f"{prefix}a reply that is not JSON-RPC"
    if isinstance(reply, FunctionReply):
        if reply.error:
            return f"{prefix}raised {reply.error.type.rpartition(':')[2]}"
        return f"{prefix}returned"
    if reading is None or (entry.http_status or 0) >= 400:
        return f"{prefix}HTTP {entry.http_status}"
    calls = ", ".join(f"{call.name} {call.arguments}" for call in reading.tool_calls)
    text = f"calls {clip(calls, 70)}" if calls else brief(reading.text, 70)
    if entry.evidence == "stand-in":
        text += " (stand-in)"
    return text
