"""Compare two runs: where they diverge, and how their outcomes, effects, calls, tokens and spend differ.

Each difference is reported once. A model request repeats the whole conversation and its settings, so a
difference that later requests merely carry along is not reported again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from re import Pattern
from typing import Literal, NamedTuple

from harness.checks.messages import format_call, tool_names
from harness.core.effects import change_of, is_repeat
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry
from harness.core.plain import plain
from harness.core.text import brief, clip
from harness.core.tools import Tool, short_name
from harness.core.watch import change_verb
from harness.core.workspace import FolderChanges
from harness.engine.matching.differences import Differ, Difference
from harness.engine.matching.keys import Document, KeyBuilder
from harness.engine.tool_registry import ToolRegistry
from harness.report.alignment import align, diff_ranges, out_of_order
from harness.report.file_changes import file_changes
from harness.report.steps import Message, Step, StepReader
from harness.report.traces import Trace

_MAX_DIFFERENCES = 20
# Indexes into the pairs of values that are kept for the two runs.
_A, _B = 0, 1

Origin = Literal["settings", "prompt", "model", "tool"]
"""Where a difference lies: in a model's settings, in its messages, in its step or reply, or in a tool."""


@dataclass(frozen=True)
class Change:
    """One difference between two runs."""

    a: int | None
    """The step's index in the first run, or None if only the second run has the step."""
    b: int | None
    """The step's index in the second run, or None if only the first run has the step."""
    part: str
    """What differs: `step`, `order`, `request`, `message` or `result`."""
    text: str
    """A one-line description that is safe to print."""
    subject: str
    """What differs, without step or message numbers, so that it reads the same in every pair of runs."""
    detail: str
    """How it differs."""
    origin: Origin


class _Found(NamedTuple):
    """A `Change` without its steps."""

    part: str
    text: str
    subject: str
    detail: str
    origin: Origin


@dataclass(frozen=True)
class Side:
    """The outcome and the totals of one of the two runs."""

    name: str
    status: str
    output: Json
    model_calls: int
    tool_calls: int
    calls: dict[str, int]
    """The number of calls to each target."""
    input_tokens: int | None
    output_tokens: int | None
    spend: Decimal | None
    effects: list[str]
    """The effects that only this run applied, including changes to state that both runs watched."""
    undeclared: list[str]
    """The function calls that only this cassette has, where it is unknown whether they are effects."""


@dataclass(frozen=True)
class Comparison:
    """The result of comparing two runs."""

    a: Side
    b: Side
    changes: list[Change]
    """The differences in step order. The first is where the runs diverge."""
    output_changes: list[str]

    @property
    def same_outcome(self) -> bool:
        """Whether both runs ended with the same status and output."""
        return self.a.status == self.b.status and not self.output_changes

    @property
    def same_effects(self) -> bool:
        """Whether both runs are known to have applied the same effects."""
        return not any(side.effects or side.undeclared for side in (self.a, self.b))

    @property
    def same(self) -> bool:
        """Whether the steps, outcome and effects are all the same. Tokens and spend may still differ."""
        return not self.changes and self.same_outcome and self.same_effects


def compare(
    a: Trace, b: Trace, volatile: Sequence[str | Pattern[str]] = (), tools: Sequence[Tool] = ()
) -> Comparison:
    """Compare two runs, each made by `traces.load`, `traces.from_journal` or `traces.from_cassette`."""
    reader = StepReader(volatile, ToolRegistry([*tools, *declared_tools(a), *declared_tools(b)]))
    return _Comparer(a, b, reader).compare()


def declared_tools(trace: Trace) -> list[Tool]:
    """Infer from a journal how its tools were declared. A cassette gives none."""
    if trace.cassette:
        return []
    tools: dict[str, Tool] = {}
    for entry in trace.journal.entries:
        change, request = entry.call.change, entry.request
        if change and change.target:
            sent = request.arguments if isinstance(request, FunctionRequest) else request.body
            key = None
            if isinstance(sent, dict):
                # The idempotency key is the argument that was sent but is not part of the change.
                key = next(iter(sent.keys() - change.arguments.keys()), None)
            if key or change.target not in tools:
                tools[change.target] = Tool(change.target, change.role, key=key)
        elif not change and isinstance(request, FunctionRequest) and entry.parent is None:
            tools.setdefault(request.name, Tool(request.name))
    return list(tools.values())


def harmless_repeats(trace: Trace) -> set[int]:
    """Return the indexes of repeated effects that changed nothing, thanks to a key or to idempotence."""
    applied: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    repeated = set()
    for entry in trace.journal.effects:
        change = change_of(entry)
        if not (entry.applied and (change.idempotent or change.key is not None)):
            continue
        earlier = applied[change.tool, change.key]
        if any(is_repeat(change, change_of(previous)) for previous in earlier):
            repeated.add(entry.index)
        earlier.append(entry)
    return repeated


def extra_state_changes(trace: Trace, other_trace: Trace) -> list[str]:
    """Describe the changes to watched state that the other run lacks, if both had the same watches."""
    own, other = trace.footprint, other_trace.footprint
    if own is None or other is None or own.watches != other.watches:
        return []
    return [
        f"{clip(mark.place)} {change_verb(mark.before or None, mark.after or None)} (watched)"
        for mark in (Counter(own.marks) - Counter(other.marks)).elements()
    ]


class _Comparer:
    """Walks through two aligned runs, and remembers which differences it has already reported."""

    def __init__(self, a: Trace, b: Trace, reader: StepReader) -> None:
        self._traces, self._reader = (a, b), reader
        self._key_builders = KeyBuilder(reader.rules, reader.tools), KeyBuilder(reader.rules, reader.tools)
        self._steps = [
            reader.steps(trace.journal.entries, key_builder)
            for trace, key_builder in zip((a, b), self._key_builders, strict=True)
        ]
        self._reported_messages: tuple[Counter[int], Counter[int]] = Counter(), Counter()
        """For each run, the ids of the messages that the other run is already known to lack."""
        self._reported_settings: set[str] = set()

    def compare(self) -> Comparison:
        pairs = align(*self._steps)
        moved = {old.entry.index for old, _ in out_of_order(pairs)}
        changes: list[Change] = []
        for old, new in pairs:
            a, b = (step.entry.index if step else None for step in (old, new))
            found = []
            if old and new:
                if a in moved:
                    text = "made earlier in B, before calls that it follows in A"
                    found.append(_Found("order", text, _call_name(old), "made earlier", _origin(old)))
                found += self._request_changes(old, new, is_first=not changes)
                found += self._result_changes(old, new)
                found += self._file_changes(old, new)
            elif old:
                found.append(self._extra_step(_A, old))
            elif new:
                found.append(self._extra_step(_B, new))
            changes += [Change(a, b, *difference) for difference in found]
        outputs = (Document("", None, plain(trace.output)) for trace in self._traces)
        return Comparison(self._side(_A), self._side(_B), changes, self._differences(*outputs))

    def _extra_step(self, side: int, step: Step) -> _Found:
        self._mark_reply_reported(side, step)
        what = "model call" if step.entry.kind == "model" else format_call(step.entry)
        text = f"only in {'AB'[side]}: {what} -> {outline(step.result)}"
        detail = "no longer made" if side == _A else "newly made"
        return _Found("step", text, _call_name(step), detail, _origin(step))

    def _request_changes(self, old: Step, new: Step, *, is_first: bool) -> Iterator[_Found]:
        if old.request_id == new.request_id:
            return
        is_model = old.entry.kind == "model"
        lines = self._differences(old.document, new.document, is_model=is_model)
        # A model's settings are sent again with every call, so each difference in them is reported once.
        for line in lines:
            if not is_model or line not in self._reported_settings:
                yield _request_change(old, line)
        if is_model:
            self._reported_settings.update(lines)
        if old.message_ids != new.message_ids:
            yield from self._message_changes(old, new, is_first)
        elif not lines:
            yield from self._raw_request_changes(old, new)

    def _raw_request_changes(self, old: Step, new: Step) -> Iterator[_Found]:
        """Compare whole requests, for a difference that the dialect does not read, such as a cache marker."""
        documents = (
            key_builder.document(step.entry.kind, step.entry.request)
            for key_builder, step in zip(self._key_builders, (old, new), strict=True)
        )
        lines = self._differences(*documents, is_model=old.entry.kind == "model")
        for line in lines or ["its tool calls and results are paired differently"]:
            if line not in self._reported_settings:
                self._reported_settings.add(line)
                yield _request_change(old, line)

    def _result_changes(self, old: Step, new: Step) -> list[_Found]:
        if old.reply_id == new.reply_id:
            return []
        self._mark_reply_reported(_A, old)
        self._mark_reply_reported(_B, new)
        lines = []
        if old.result.keys() == new.result.keys():
            lines = self._differences(Document("", None, old.result), Document("", None, new.result))
        if not lines:
            lines = [f"[-{outline(old.result)}-]{{+{outline(new.result)}+}}"]
        subject = f"the result of {_call_name(old)}"
        return [_Found("result", line, subject, line, _origin(old)) for line in lines]

    def _file_changes(self, old: Step, new: Step) -> Iterator[_Found]:
        """Compare what two calls did to watched folders, if both runs watched any."""
        if not all(trace.footprint for trace in self._traces):
            return
        sides = [
            {(row["folder"], row["path"]): row for row in file_changes(_files(step))} for step in (old, new)
        ]
        marks = [_marks(step) for step in (old, new)]
        differing = (
            key for key in sorted(sides[_A] | sides[_B]) if marks[_A].get(key, "") != marks[_B].get(key, "")
        )
        for key in islice(differing, _MAX_DIFFERENCES):
            ours, theirs = (_describe_file(side.get(key)) for side in sides)
            lines = self._differences(Document("", None, ours), Document("", None, theirs))
            detail = f"file {clip(key[1], 200)}: {lines[0] if lines else 'its content differs'}"
            yield _Found("result", detail, f"the files that {_call_name(old)} changed", detail, "tool")

    def _message_changes(self, old: Step, new: Step, is_first: bool) -> Iterator[_Found]:
        unmatched: tuple[Counter[int], Counter[int]] = Counter(), Counter()

        def should_report(side: int, message_id: int) -> bool:
            unmatched[side][message_id] += 1
            if unmatched[side][message_id] > self._reported_messages[side][message_id]:
                self._reported_messages[side][message_id] += 1
                return True
            return is_first

        for is_equal, old_range, new_range in diff_ranges(old.message_ids, new.message_ids):
            if is_equal:
                continue
            removed = [i for i in old_range if should_report(_A, old.message_ids[i])]
            added = [i for i in new_range if should_report(_B, new.message_ids[i])]
            while removed or added:
                if removed and added and old.messages[removed[0]]["role"] == new.messages[added[0]]["role"]:
                    position = added.pop(0)
                    yield self._edit(old.messages[removed.pop(0)], new.messages[position], position)
                elif len(removed) >= len(added):
                    position = removed.pop(0)
                    yield _extra_message(_A, old.messages[position], position)
                else:
                    position = added.pop(0)
                    yield _extra_message(_B, new.messages[position], position)

    def _edit(self, old: Message, new: Message, position: int) -> _Found:
        documents = (Document("", None, {**message, "id": None}) for message in (old, new))
        parts = []
        for difference in islice(Differ(*self._key_builders, is_model=False).between(*documents), 3):
            if difference.path == ("content",):
                parts.append(difference.show())
            else:
                parts.append(_describe_difference(difference))
        role, detail = clip(new["role"], 20), "; ".join(parts)
        return _Found(
            "message", f"message {position} ({role}): {detail}", f"a {role} message", detail, "prompt"
        )

    def _mark_reply_reported(self, side: int, step: Step) -> None:
        """Keep a differing reply from being reported again when the next request includes it as history."""
        text, calls = step.result.get("text"), step.result.get("calls", ())
        messages = [{"role": "call", "name": call["name"], "content": call["arguments"]} for call in calls]
        if text:
            messages.append({"role": "assistant", "content": text})
        key_builder = self._key_builders[side]
        self._reported_messages[side].update(
            self._reader.message_id(message, key_builder) for message in messages
        )

    def _differences(self, old: Document, new: Document, *, is_model: bool = False) -> list[str]:
        found = list(islice(Differ(*self._key_builders, is_model).between(old, new), _MAX_DIFFERENCES + 1))
        lines = [_describe_difference(difference) for difference in found[:_MAX_DIFFERENCES]]
        if len(found) > _MAX_DIFFERENCES:
            lines.append("and in more places")
        return lines

    def _side(self, side: int) -> Side:
        trace, steps = self._traces[side], self._steps[side]
        totals = trace.listing.as_json()["totals"]
        # A call that the harness refused never reached a model or a tool, so it is not counted.
        made = [step.entry for step in steps if step.entry.answer or step.entry.struck]
        tools = Counter(entry.target for entry in made if entry.kind != "model")
        models = sum(entry.kind == "model" and entry.answer is not None for entry in trace.journal.entries)
        return Side(
            name=trace.name,
            status=trace.status,
            output=plain(trace.output),
            model_calls=models,
            tool_calls=tools.total(),
            calls={"model": models, **tools},
            input_tokens=totals["input_tokens"],
            output_tokens=totals["output_tokens"],
            spend=trace.spend,
            effects=[*self._extra_calls(side, "effect"), *extra_state_changes(trace, self._traces[1 - side])],
            undeclared=self._extra_calls(side, "undeclared"),
        )

    def _extra_calls(self, side: int, role: str) -> list[str]:
        """Describe the applied calls with this role that the other run lacks."""
        remaining = Counter(step.request_id for step in self._applied_steps(1 - side, role))
        extra = []
        for step in self._applied_steps(side, role):
            remaining[step.request_id] -= 1
            if remaining[step.request_id] < 0:
                extra.append(f"{_call_with_arguments(step)} (step {step.entry.index})")
        return extra

    def _applied_steps(self, side: int, role: str) -> list[Step]:
        repeated = harmless_repeats(self._traces[side])
        return [
            step
            for step in self._steps[side]
            if step.entry.applied
            and step.entry.index not in repeated
            and self._role(side, step.entry) == role
        ]

    def _role(self, side: int, entry: Entry) -> str:
        """Classify a call as `effect`, `read` or `undeclared`."""
        tools = self._reader.tools
        cassette = self._traces[side].cassette
        if cassette is None or entry.parent is not None:
            return "effect" if entry.call.change else "read"
        if entry.kind == "function" and tools.declared(entry.kind, entry.request) is None:
            if all(short_name(tool.function) != entry.target for tool in cassette.header.tools or ()):
                return "undeclared"
            return "effect" if entry.call.change else "read"
        return "effect" if tools.change(entry.kind, entry.request) else "read"


def outline(result: dict[str, Json], width: int = 70) -> str:
    """Summarise a step's result in at most `width` characters."""
    parts = []
    if "ending" in result:
        parts.append(f"[{result['ending']}]")
    if result.get("status", 0) >= 300:
        parts.append(f"HTTP {result['status']}")
    if "raised" in result:
        parts.append(f"raised {result['raised']}")
    elif "calls" in result:
        calls = (f"{call['name']} {brief(call['arguments'], width)}" for call in result["calls"])
        parts.append("calls " + ", ".join(calls))
    else:
        for name in ("text", "items", "value", "body", "finish"):
            if name in result:
                parts.append(brief(result[name], width))
                break
    return clip(" ".join(parts), width)


def _call_with_arguments(step: Step) -> str:
    if isinstance(step.entry.request, FunctionRequest) or step.entry.arguments is None:
        return format_call(step.entry)
    return f"{format_call(step.entry)} {brief(step.entry.arguments, 80)}"


def _describe_difference(difference: Difference) -> str:
    if difference.place == "$":
        return difference.show()
    return f"at {difference.place}: {difference.show()}"


def _extra_message(side: int, message: Message, position: int) -> _Found:
    sender = f"{message['role']} {message.get('name', '')}".strip()
    detail = f"{clip(sender, 60)} {brief(message['content'])}"
    subject = "a dropped message" if side == _A else "a new message"
    return _Found("message", f"message {position} only in {'AB'[side]}: {detail}", subject, detail, "prompt")


def _request_change(step: Step, line: str) -> _Found:
    place, separator, detail = line.partition(": ")
    subject = "the model request" if step.entry.kind == "model" else _call_name(step)
    if line.startswith("at ") and separator:
        subject += " " + re.sub(r"\[\d+\]", "[]", place)
    else:
        detail = line
    return _Found("request", line, subject, detail, "settings" if step.entry.kind == "model" else "tool")


def _call_name(step: Step) -> str:
    return "a model call" if step.entry.kind == "model" else f"a call of {tool_names([step.entry.target])}"


def _origin(step: Step) -> Origin:
    return "model" if step.entry.kind == "model" else "tool"


def _files(step: Step) -> tuple[FolderChanges, ...]:
    return step.entry.answer.files if step.entry.answer else ()


def _marks(step: Step) -> dict[tuple[int, str], Json]:
    """Return the fingerprint and any new mode of what a call left at each path that it changed."""
    return {
        (folder.folder, change.path): (change.after, change.mode)
        for folder in _files(step)
        for change in folder.changes
    }


def _describe_file(row: dict[str, Json] | None) -> str:
    return "unchanged" if row is None else f"{row['how']} {row['note']}\n{row['diff']}"
