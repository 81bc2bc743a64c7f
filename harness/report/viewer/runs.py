"""Runs as the page holds them. Every value is text by now, so a browser rounds no number in it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from re import Pattern

from harness.checks.timeline import aside
from harness.checks.wording import call_of
from harness.core.errors import FileError
from harness.core.events import Attempted, OffRecording, Problem
from harness.core.exchange import HttpRequest, Json, set_only
from harness.core.journal import Entry, Journal, total
from harness.core.plain import plain
from harness.core.text import dollars
from harness.core.tools import Tool
from harness.core.watch import Changed
from harness.engine.matching.keys import Keyer
from harness.engine.toolbox import Toolbox
from harness.report.comparison import outline, repeats_in, tools_in
from harness.report.numbers import as_float
from harness.report.steps import Message, Reader, Step, result_of
from harness.report.traces import Trace, load
from harness.store.deltas import Deltas


class Runs:
    def __init__(self, volatile: Sequence[str | Pattern[str]] = (), tools: Sequence[Tool] = ()) -> None:
        self.runs: dict[str, dict[str, Json]] = {}
        self.requests: list[tuple[int | None, Json]] = []
        """Each as what it adds to an earlier one, as in a cassette."""
        self.results: dict[str, int] = {}
        self._reader = Reader(volatile)
        self._tools = dict.fromkeys(tools)
        self._deltas = Deltas()
        self._messages: dict[int, dict[str, Json]] = {}

    def add(self, trace: Trace) -> None:
        if trace.name in self.runs:
            return
        self._tools |= dict.fromkeys(tools_in(trace))
        journal, judged = trace.journal, trace.journal.judged
        started, ended = journal.started, journal.ended
        totals = trace.listed.as_json()["totals"]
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
            output=None if trace.output is None else text_of(plain(trace.output)),
            error=f"{ended.error.type}: {ended.error.message}" if ended and ended.error else None,
            verdict=judged and judged.verdict,
            recovery=judged and judged.recovery,
            findings=list(_findings(journal)),
            asides=list(_asides(journal)),
            steps=list(self._steps(trace)),
        )

    def add_journals(self, folder: Path, run_ids: Iterable[str]) -> list[str]:
        """Returns a line for each run that had to be left out."""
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
        keyer = Keyer(self._reader.rules, Toolbox(list(self._tools)))
        repeats = repeats_in(trace)
        words = None
        for step, cost in zip(self._reader.steps(trace.journal.entries, keyer), trace.costs, strict=True):
            entry, own = step.entry, changes[step.entry.index]
            intent = next(([one.intent_from, one.intent] for one in own if one.intent and one.during), None)
            if entry.kind == "model":  # What it says as it asks for tools is its reason for them.
                words = entry.heard.text.strip() if entry.heard and entry.heard.tool_calls else None
            elif words and not intent:
                intent = ["model", words]
            yield self._step(step, cost) | set_only(
                intent=intent, effect=_effect(entry, entry.index in repeats), changes=[*map(str, own)] or None
            )

    def _step(self, step: Step, cost: Decimal | None) -> dict[str, Json]:
        entry, request = step.entry, step.entry.request
        usage = entry.reading.usage if entry.reading else None
        true = result_of(entry.reply, entry.ending, entry.reading) if entry.disrupted else None
        return set_only(
            index=entry.index,
            kind=entry.kind,
            title=(usage and usage.model) or "model" if entry.kind == "model" else call_of(entry),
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
            request=self._request(step),
            fresh=step.fresh or None,
            result=self._result(step.result),
            truth=self._result(true) if true and true != step.result else None,
            fault=entry.fault,
            meaning=[step.target, step.request, step.news, step.reply],
        )

    def _request(self, step: Step) -> int:
        body = step.asked.body if step.messages else step.entry.arguments
        request = {
            "body": "" if body is None else text_of(body),
            "messages": [*map(self._message, step.messages)],
        }
        self.requests.append(self._deltas.shrink(step.target, len(self.requests), request))
        return len(self.requests) - 1

    def _message(self, message: Message) -> dict[str, Json]:
        if id(message) not in self._messages:  # The reader keeps each alive.
            self._messages[id(message)] = {**message, "content": text_of(message["content"])}
        return self._messages[id(message)]

    def _result(self, result: dict[str, Json]) -> int:
        notes = [f"{name} {result[name]}" for name in ("status", "finish") if name in result]
        notes += [result["ending"]] if "ending" in result else []
        named = ("text", "items", "value", "body", "raised", "error")
        parts = [[name, text_of(result[name])] for name in named if name in result]
        parts += [[f"calls {call['name']}", text_of(call["arguments"])] for call in result.get("calls", ())]
        return self.results.setdefault(json.dumps({"notes": notes, "parts": parts}), len(self.results))


def text_of(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def _billed(trace: Trace) -> Decimal | None:
    """A call with no answer yet may be a live one."""
    pairs = zip(trace.journal.entries, trace.costs, strict=True)
    is_replay = trace.journal.started.mode == "replay"
    return total(cost for entry, cost in pairs if entry.evidence == "live" or not (entry.answer or is_replay))


def _effect(entry: Entry, is_repeat: bool) -> dict[str, Json] | None:
    change = entry.call.change
    if change is None:
        return None
    # With no answer and no end, nobody knows whether the other side acted.
    applied = None if entry.answer is None and entry.delivery is None else entry.applied
    return set_only(
        role=change.role, key=change.key, applied=applied, acknowledged=entry.acknowledged, repeat=is_repeat
    )


def _findings(journal: Journal) -> Iterator[list[Json]]:
    """A tone, a title, a message, and the step if there is one."""
    judged = journal.judged
    if judged:
        yield from (["bad", check, message, None] for check, message in judged.failed.items())
        yield from [["warn", judged.verdict, judged.reason, None]] if judged.reason else ()
        yield from (["warn", "waived", f"{check} in {where}", None] for check, where in judged.waived)
    for problem in journal.problems:
        yield ["bad", problem.kind.replace("_", " "), problem.message, problem.index]


def _asides(journal: Journal) -> Iterator[tuple[int, str]]:
    """What happened between the steps, each with the number of steps before it."""
    steps = 0
    for event in journal.events:
        steps += isinstance(event, Attempted)
        if isinstance(event, Problem):
            yield steps, event.message.partition("\n")[0]
        elif isinstance(event, OffRecording):
            yield steps, "the run left the recording"
        elif isinstance(event, Changed):
            yield from [(steps, str(event))] if event.step is None else ()
        elif words := aside(event, journal):
            yield steps, words
