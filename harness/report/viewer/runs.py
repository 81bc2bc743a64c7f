"""Convert runs to the JSON data that the viewer's script reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from re import Pattern
from typing import TYPE_CHECKING

from harness.checks.messages import format_call
from harness.checks.timeline import describe_event
from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.core.events import (
    Answered,
    Attempted,
    Change,
    Checked,
    Delivered,
    Graded,
    OffRecording,
    Problem,
    TurnBegan,
)
from harness.core.exchange import HttpRequest, Json, set_only
from harness.core.journal import Entry, Journal, repeated_model_calls, rework, total
from harness.core.plain import plain
from harness.core.reach import Reach, describe_access
from harness.core.text import count, dollars
from harness.core.tools import Tool
from harness.core.watch import Changed
from harness.dialects.values import mapping, string
from harness.engine.tool_registry import ToolRegistry
from harness.report.comparison import harmless_repeats, outline
from harness.report.numbers import as_float
from harness.report.steps import delivered_result, to_result
from harness.report.traces import Trace, load, stored_tools
from harness.report.viewer.requests import RequestReader, Tables, as_text
from harness.report.viewer.run_findings import findings_in, rejection_of

if TYPE_CHECKING:
    from harness.report.viewer.step_ids import StepIds

Run = dict[str, Json]

_MAX_DIFF = 200_000
_RESULT_PARTS = ("text", "items", "value", "body", "raised", "error")


class RunCollection:
    """The runs of one page. They share their texts and messages, which keeps the page small."""

    def __init__(self, volatile: Sequence[str | Pattern[str]] = (), tools: Sequence[Tool] = ()) -> None:
        self.runs: dict[str, Run] = {}
        self.tables = Tables()
        self.unreadable: list[str] = []
        """Why each run that is left out could not be read."""
        self._volatile, self._tools = volatile, tools
        self._latest_bodies: dict[str, tuple[Json, int]] = {}

    def add(self, trace: Trace, *, is_alone: bool = False) -> None:
        """Add a run, unless its name is here already. One that `is_alone` is not prepared for comparing."""
        if trace.name in self.runs:
            return
        journal, judged, rejected = trace.journal, trace.journal.judged, rejection_of(trace.journal)
        started, ended = journal.started, journal.ended
        totals = trace.listing.as_json()["totals"]
        grades = [event for event in journal.events if isinstance(event, Graded)]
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
            uncompared=", ".join(journal.uncompared) or None,
            spend=dollars(trace.spend),
            billed=None if trace.cassette else dollars(_billed(trace)),
            limits=_limits(journal),
            rework=_rework(journal),
            tokens=[totals["input_tokens"], totals["output_tokens"]],
            output=None if trace.output is None else as_text(plain(trace.output)),
            error=f"{ended.error.type}: {ended.error.message}" if ended and ended.error else None,
            verdict=judged and judged.verdict,
            recovery=judged and judged.recovery,
            findings=findings_in(journal),
            rerun=rejected and rejected.rerun,
            record=rejected and rejected.record,
            grades=[[grade.grade, grade.rubric, grade.reason, grade.run_id] for grade in grades],
            turns=_turns(journal),
            asides=list(_asides(journal)),
            steps=list(self._steps(trace, None if is_alone else self._step_ids)),
        )
        if trace.cassette:
            _mark_weak_evidence(self.runs[trace.name], trace.cassette)

    def add_journals(self, folder: Path, run_ids: Iterable[str]) -> list[str]:
        """Add the runs with these ids. Return a message for each journal that could not be read."""
        lines = []
        for run_id in run_ids:
            try:
                self.add(load(folder / f"{run_id}.jsonl", {}))
            except FileError as error:
                self.unreadable.append(str(error))
                lines.append(f"The page leaves out a run. {error}")
        return lines

    @cached_property
    def _step_ids(self) -> "StepIds":
        from harness.report.viewer.step_ids import StepIds

        return StepIds(self.tables, self._volatile, self._tools)

    def _steps(self, trace: Trace, step_ids: "StepIds | None") -> Iterator[dict[str, Json]]:
        journal, reader = trace.journal, RequestReader(self.tables)
        changes: dict[int | None, list[Changed]] = defaultdict(list)
        for event in journal.events:
            if isinstance(event, Changed):
                changes[event.step].append(event)
        harmless = harmless_repeats(trace)
        paid_before = {repeat.again.index: repeat.earlier.index for repeat in repeated_model_calls(journal)}
        if step_ids:
            step_ids.begin(trace)
        model_intent = None
        stored = trace.cassette and self._registry_for(trace.cassette)
        for entry, cost in zip(journal.entries, trace.costs, strict=True):
            sent, result = reader.read(entry), delivered_result(entry)
            step_changes = changes.get(entry.index, ())
            intent = _declared_intent(step_changes)
            change, is_undeclared = entry.call.change, False
            if stored and entry.kind != "model" and entry.parent is None:
                if stored.declared(entry.kind, entry.request):
                    change = stored.change(entry.kind, entry.request)
                else:
                    is_undeclared = entry.kind == "function" and change is None
            if entry.kind == "model":
                # The text that accompanies a model's tool calls is taken as the reason for those calls.
                reading = entry.received_reading
                model_intent = reading.text.strip() if reading and reading.tool_calls else None
            elif model_intent and not intent:
                intent = ["model", model_intent]
            yield self._step(entry, sent.body, result, cost) | set_only(
                body=self._body(entry, sent.body),
                history=sent.history,
                ids=step_ids and step_ids.of(entry, sent, result),
                intent=intent,
                effect=change and _effect(entry, change, entry.index in harmless),
                undeclared=is_undeclared or None,
                changes=[*map(str, step_changes)] or None,
                files=self._files(entry),
                paidBefore=paid_before.get(entry.index),
                reach=entry.reach and _reach(entry.reach, is_recorded=entry.reached is None),
            )

    def _registry_for(self, cassette: Cassette) -> ToolRegistry:
        """Return the tools that were declared for a recording, and on top of them those that were given."""
        registry = ToolRegistry([*stored_tools(cassette), *self._tools])
        registry.note_commands(cassette.trunk)
        return registry

    def _step(
        self, entry: Entry, body: Json, result: dict[str, Json], cost: Decimal | None
    ) -> dict[str, Json]:
        request, answer = entry.request, entry.answer
        usage = answer.reading.usage if answer and answer.reading else None
        true_result = to_result(entry.reply, entry.ending, entry.reading) if entry.disrupted else None
        route = f"{request.method} {request.url}" if isinstance(request, HttpRequest) else None
        return set_only(
            index=entry.index,
            kind=entry.kind,
            title=(usage and usage.model) or _model_in(body) if entry.kind == "model" else format_call(entry),
            route=route and self.tables.text(route),
            outline=outline(result, 90),
            parent=entry.parent,
            at=round(entry.started, 3),
            took=None if entry.ended is None else round(entry.ended - entry.started, 3),
            evidence=answer and answer.evidence,
            recorded=answer and answer.recorded,
            drift=answer and answer.drift,
            tokens=usage and [usage.input_tokens, usage.output_tokens],
            cost=as_float(cost),
            estimated=(answer and answer.estimated) or None,
            result=self._result(result),
            truth=self._result(true_result) if true_result and true_result != result else None,
            fault=entry.fault,
        )

    def _files(self, entry: Entry) -> list[tuple[str, int]] | None:
        """Return a heading and the text of a diff for each watched file that a call changed."""
        if not (entry.answer and entry.answer.files):
            return None
        from harness.report.file_changes import file_changes, summary

        rows = file_changes(entry.answer.files)
        return [(summary(row), self.tables.text(_shortened(row["diff"]))) for row in rows] or None

    def _body(self, entry: Entry, body: Json) -> int:
        target = entry.target
        latest, number = self._latest_bodies.get(target, (None, None))
        if number is None or body is not latest:
            number = self.tables.text("" if body is None else body, like=number)
            self._latest_bodies[target] = body, number
        return number

    def _result(self, result: dict[str, Json]) -> list[Json]:
        """Return a result's notes, and the label and the text of each of its parts."""
        notes = [f"{name} {result[name]}" for name in ("status", "finish") if name in result]
        if "ending" in result:
            notes.append(result["ending"])
        text = self.tables.text
        parts = [[name, text(result[name])] for name in _RESULT_PARTS if name in result]
        parts += [[f"calls {call['name']}", text(call["arguments"])] for call in result.get("calls", ())]
        return [text(" · ".join(notes)), parts]


def _mark_weak_evidence(run: Run, cassette: Cassette) -> None:
    """Give a cassette the evidence that its replay would have, if that is not `recorded`."""
    if cassette.header.trace is not None:
        for marked in (run, *run["steps"]):
            marked["evidence"] = "trace"
    stale = {exchange.index: exchange.stale for exchange in cassette.trunk if exchange.stale}
    for step in run["steps"] if stale else ():
        if step["index"] in stale:
            run["evidence"], step["evidence"], step["drift"] = "stale", "stale", stale[step["index"]]


def _model_in(settings: Json) -> str:
    return string(mapping(settings).get("model")) or "model"


def _shortened(diff: str) -> str:
    """Return a diff without the lines that name its file, and without the end of a huge one."""
    diff = diff[max(diff.find("\n@@") + 1, 0) :] if diff.startswith("---") else diff
    if len(diff) > _MAX_DIFF:
        rest = count(len(diff) - _MAX_DIFF, "more character")
        return f"{diff[:_MAX_DIFF]}\n@@ and {rest}, which `harness show --at` prints"
    return diff.removesuffix("\n")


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


def _limits(journal: Journal) -> list[tuple[str, float]]:
    """Return the name and the amount of each limit on the whole run's spend, the lowest first."""
    limits = {
        (event.check, event.spend_limit)
        for event in journal.events
        if isinstance(event, Checked) and event.turn is None
    }
    limits.add(("max_spend", journal.started.max_spend))
    known = [(name, float(amount)) for name, amount in limits if amount is not None]
    return sorted(known, key=lambda limit: limit[::-1])


def _rework(journal: Journal) -> str | None:
    calls = sum(1 for _ in repeated_model_calls(journal))
    return f"{count(calls, 'model call')}, {dollars(rework(journal))}" if calls else None


def _reach(reach: Reach, *, is_recorded: bool) -> dict[str, Json]:
    return {
        "accesses": [[describe_access(access), access.refused is not None] for access in reach.accesses],
        "gaps": reach.gaps,
        "changedNothing": reach.changed_nothing,
        "recorded": is_recorded,
    }


def _effect(entry: Entry, change: Change, is_repeat: bool) -> dict[str, Json]:
    # If the call was neither answered nor ended, it is unknown whether the effect was applied.
    applied = None if entry.answer is None and entry.delivery is None else entry.applied
    return set_only(
        role=change.role, key=change.key, applied=applied, acknowledged=entry.acknowledged, repeat=is_repeat
    )


def _turns(journal: Journal) -> list[dict[str, Json]]:
    """Return each turn of a conversation, with the number of steps that came before it, and its output."""
    outputs = plain(journal.ended.output) if journal.is_conversation and journal.ended else None
    turns: list[dict[str, Json]] = []
    steps = 0
    for event in journal.events:
        if isinstance(event, Attempted):
            steps += 1
        elif isinstance(event, TurnBegan):
            has_output = isinstance(outputs, list) and len(turns) < len(outputs)
            output = as_text(outputs[len(turns)]) if has_output and outputs else None
            turns.append({"number": event.number, "start": steps, "output": output})
    return turns


def _asides(journal: Journal) -> Iterator[tuple[int, str]]:
    """Yield a description of each event between steps, with the number of steps that came before it."""
    steps = 0
    for event in journal.events:
        if isinstance(event, Attempted):
            steps += 1
        elif isinstance(event, Answered | Delivered):
            continue
        elif isinstance(event, Problem):
            yield steps, event.kind.replace("_", " ")  # Its message is among the findings.
        elif isinstance(event, OffRecording):
            yield steps, "the run left the recording"
        elif isinstance(event, Changed):
            if event.step is None:
                yield steps, str(event)
        elif description := describe_event(event, journal):
            yield steps, description
