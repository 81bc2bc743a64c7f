"""Convert runs to the JSON data that the viewer's script reads.

Recorded values are converted to text here, so that the browser cannot round large numbers in them.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from re import Pattern

from harness.checks.messages import format_call
from harness.checks.timeline import describe_event
from harness.core.errors import FileError
from harness.core.events import Attempted, OffRecording, Problem
from harness.core.exchange import HttpRequest, Json, set_only
from harness.core.journal import Entry, Journal, total
from harness.core.plain import plain
from harness.core.text import dollars
from harness.core.tools import Tool
from harness.core.watch import Changed
from harness.engine.matching.keys import KeyBuilder
from harness.engine.tool_registry import ToolRegistry
from harness.report.comparison import declared_tools, harmless_repeats, outline
from harness.report.numbers import as_float
from harness.report.steps import Message, Step, StepReader, to_result
from harness.report.traces import Trace, load
from harness.store.deltas import Deltas


class RunCollection:
    """The runs of one page. They share their requests and results, which keeps the page small."""

    def __init__(self, volatile: Sequence[str | Pattern[str]] = (), tools: Sequence[Tool] = ()) -> None:
        self.runs: dict[str, dict[str, Json]] = {}
        self.requests: list[tuple[int | None, Json]] = []
        """Every request, stored as a delta against an earlier request, as in a cassette."""
        self.results: dict[str, int] = {}
        """The JSON text of each distinct result, and the number by which steps refer to it."""
        self._reader = StepReader(volatile)
        self._tools = dict.fromkeys(tools)
        self._deltas = Deltas()
        self._messages: dict[int, dict[str, Json]] = {}

    def add(self, trace: Trace) -> None:
        """Add a run, unless one with the same name has been added already."""
        if trace.name in self.runs:
            return
        self._tools |= dict.fromkeys(declared_tools(trace))
        journal, judged = trace.journal, trace.journal.judged
        started, ended = journal.started, journal.ended
        totals = trace.listing.as_json()["totals"]
        self.runs[trace.name] = set_only(
            id=trace.name,
            task=started.task,
            scenario=judged.scenario if judged else " & ".join(started.faults) or None,
            mode="cassette" if trace.cassette else started.mode,
            cassette=started.cassette,
            note=trace.cassette.header.note if trace.cassette else None,
            started=started.started_at.isoformat(),
            status=trace.status,
            reason=trace.reason,
            evidence=journal.evidence,
            spend=dollars(trace.spend),
            billed=None if trace.cassette else dollars(_billed(trace)),
            ceiling=as_float(started.max_spend),
            tokens=[totals["input_tokens"], totals["output_tokens"]],
            output=None if trace.output is None else _as_text(plain(trace.output)),
            error=f"{ended.error.type}: {ended.error.message}" if ended and ended.error else None,
            verdict=judged and judged.verdict,
            recovery=judged and judged.recovery,
            findings=list(_findings(journal)),
            asides=list(_asides(journal)),
            steps=list(self._steps(trace)),
        )

    def add_journals(self, folder: Path, run_ids: Iterable[str]) -> list[str]:
        """Add the runs with these ids. Return a message for each journal that could not be read."""
        lines = []
        for run_id in run_ids:
            try:
                self.add(load(folder / f"{run_id}.jsonl", {}))
            except FileError as error:
                lines.append(f"The page leaves out a run. {error}")
        return lines

    def _steps(self, trace: Trace) -> Iterator[dict[str, Json]]:
        changes: dict[int | None, list[Changed]] = defaultdict(list)
        for event in trace.journal.events:
            if isinstance(event, Changed):
                changes[event.step].append(event)
        key_builder = KeyBuilder(self._reader.rules, ToolRegistry(list(self._tools)))
        repeats = harmless_repeats(trace)
        model_intent = None
        for step, cost in zip(
            self._reader.steps(trace.journal.entries, key_builder), trace.costs, strict=True
        ):
            entry, step_changes = step.entry, changes[step.entry.index]
            intent = _declared_intent(step_changes)
            if entry.kind == "model":
                # The text that accompanies a model's tool calls is taken as the reason for those calls.
                model_intent = (
                    entry.received_reading.text.strip()
                    if entry.received_reading and entry.received_reading.tool_calls
                    else None
                )
            elif model_intent and not intent:
                intent = ["model", model_intent]
            yield self._step(step, cost) | set_only(
                intent=intent,
                effect=_effect(entry, entry.index in repeats),
                changes=[*map(str, step_changes)] or None,
            )

    def _step(self, step: Step, cost: Decimal | None) -> dict[str, Json]:
        entry, request = step.entry, step.entry.request
        usage = entry.reading.usage if entry.reading else None
        true_result = to_result(entry.reply, entry.ending, entry.reading) if entry.disrupted else None
        return set_only(
            index=entry.index,
            kind=entry.kind,
            title=(usage and usage.model) or "model" if entry.kind == "model" else format_call(entry),
            route=f"{request.method} {request.url}" if isinstance(request, HttpRequest) else None,
            outline=outline(step.result, 90),
            parent=entry.parent,
            at=round(entry.started, 3),
            took=None if entry.ended is None else round(entry.ended - entry.started, 3),
            evidence=entry.evidence,
            recorded=entry.recorded,
            drift=entry.answer.drift if entry.answer else None,
            tokens=[usage.input_tokens, usage.output_tokens] if usage else None,
            cost=as_float(cost),
            estimated=(entry.answer and entry.answer.estimated) or None,
            request=self._add_request(step),
            fresh=step.new_messages or None,
            result=self._add_result(step.result),
            truth=self._add_result(true_result) if true_result and true_result != step.result else None,
            fault=entry.fault,
            ids=[step.target_id, step.request_id, step.new_content_id, step.reply_id],
        )

    def _add_request(self, step: Step) -> int:
        body = step.document.body if step.messages else step.entry.arguments
        request = {
            "body": "" if body is None else _as_text(body),
            "messages": [*map(self._message, step.messages)],
        }
        self.requests.append(self._deltas.shrink(step.target_id, len(self.requests), request))
        return len(self.requests) - 1

    def _message(self, message: Message) -> dict[str, Json]:
        if id(message) not in self._messages:  # The reader keeps every message alive, so ids are stable.
            self._messages[id(message)] = {**message, "content": _as_text(message["content"])}
        return self._messages[id(message)]

    def _add_result(self, result: dict[str, Json]) -> int:
        notes = [f"{name} {result[name]}" for name in ("status", "finish") if name in result]
        if "ending" in result:
            notes.append(result["ending"])
        named = ("text", "items", "value", "body", "raised", "error")
        parts = [[name, _as_text(result[name])] for name in named if name in result]
        parts += [[f"calls {call['name']}", _as_text(call["arguments"])] for call in result.get("calls", ())]
        return self.results.setdefault(json.dumps({"notes": notes, "parts": parts}), len(self.results))


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _declared_intent(changes: Iterable[Changed]) -> list[Json] | None:
    """Return the source and the text of the first intent among the changes made during a step."""
    for change in changes:
        if change.intent and change.during:
            return [change.intent_from, change.intent]
    return None


def _billed(trace: Trace) -> Decimal | None:
    """Return the cost of the live calls. Outside a replay, an unanswered call may have been live too."""
    if trace.journal.unread_hosts:
        return None
    pairs = zip(trace.journal.entries, trace.costs, strict=True)
    is_replay = trace.journal.started.mode == "replay"
    return total(cost for entry, cost in pairs if entry.evidence == "live" or not (entry.answer or is_replay))


def _effect(entry: Entry, is_repeat: bool) -> dict[str, Json] | None:
    change = entry.call.change
    if change is None:
        return None
    # If the call was neither answered nor ended, it is unknown whether the effect was applied.
    applied = None if entry.answer is None and entry.delivery is None else entry.applied
    return set_only(
        role=change.role, key=change.key, applied=applied, acknowledged=entry.acknowledged, repeat=is_repeat
    )


def _findings(journal: Journal) -> Iterator[list[Json]]:
    """Yield [tone, title, message, step index or None] for each failed check, warning and problem."""
    judged = journal.judged
    if judged:
        yield from (["bad", check, message, None] for check, message in judged.failed.items())
        if judged.reason:
            yield ["warn", judged.verdict, judged.reason, None]
        yield from (["warn", "waived", f"{check} in {where}", None] for check, where in judged.waived)
    for problem in journal.problems:
        yield ["bad", problem.kind.replace("_", " "), problem.message, problem.index]


def _asides(journal: Journal) -> Iterator[tuple[int, str]]:
    """Yield a description of each event between steps, with the number of steps that came before it."""
    steps = 0
    for event in journal.events:
        if isinstance(event, Attempted):
            steps += 1
        if isinstance(event, Problem):
            yield steps, event.message.partition("\n")[0]
        elif isinstance(event, OffRecording):
            yield steps, "the run left the recording"
        elif isinstance(event, Changed):
            if event.step is None:
                yield steps, str(event)
        elif description := describe_event(event, journal):
            yield steps, description
