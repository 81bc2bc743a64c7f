"""A run in a few lines, with its faults marked."""

from harness.checks.messages import call_of
from harness.core.events import Attempt, Attempted, Killed, Left, Returned, Started, Stopped
from harness.core.exchange import FunctionReply
from harness.core.journal import Entry, Journal
from harness.core.mcp import McpReply, summary
from harness.core.text import brief, clip, count

_BEFORE, _AFTER, _LAST = 2, 6, 3


def timeline(journal: Journal) -> list[str]:
    rows: list[tuple[bool, str]] = []
    for event in journal.events:
        if isinstance(event, Attempted):
            entry = journal.entries[event.index]
            what = "model" if entry.kind == "model" else clip(call_of(entry), 90)
            mark = f"   <== {clip(entry.fault)}" if entry.fault else ""
            rows.append((bool(mark), f"{event.at:8.2f}s  {entry.index:>3}  {what}: {_result(entry)}{mark}"))
        elif not isinstance(event, Started) and (words := aside(event, journal)):
            rows.append((False, f"{event.at:8.2f}s       {words}"))
    first = next((place for place, (marked, _) in enumerate(rows) if marked), len(rows))
    lines, skipped = [], 0
    for place, (_, row) in enumerate(rows):
        if first - _BEFORE <= place <= first + _AFTER or place >= len(rows) - _LAST:
            lines += [f"{'':16}({count(skipped, 'more step')})"] * bool(skipped) + [row]
            skipped = 0
        else:
            skipped += 1
    if journal.ended:
        lines.append(
            f"{journal.ended.at:8.2f}s       {journal.ended.status}: {clip(journal.ended.reason, 140)}"
        )
    return lines


def aside(event: object, journal: Journal) -> str | None:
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


def _result(entry: Entry) -> str:
    reply, heard = entry.received, entry.heard
    ending = entry.struck.ending if entry.struck and entry.spoiled else entry.ending
    applied = "applied; " if entry.call.change and entry.applied else ""
    if entry.answer is None:
        return "no answer"
    if ending != "complete":
        return f"{applied}{ending}"
    if isinstance(reply, McpReply):
        return applied + clip(summary(reply), 70)
    if entry.kind == "mcp" and entry.http_status == 200:
        return f"{applied}a reply that is not JSON-RPC"
    if isinstance(reply, FunctionReply):
        return applied + (f"raised {reply.error.type.rpartition(':')[2]}" if reply.error else "returned")
    if heard is None or (entry.http_status or 0) >= 400:
        return f"{applied}HTTP {entry.http_status}"
    calls = ", ".join(f"{call.name} {call.arguments}" for call in heard.tool_calls)
    by = " (stand-in)" if entry.evidence == "stand-in" else ""
    return (f"calls {clip(calls, 70)}" if calls else brief(heard.text, 70)) + by
