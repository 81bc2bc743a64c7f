"""Compares two runs: where they part, and how their outcomes, effects, calls, tokens and spend differ."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from re import Pattern

from harness.checks.wording import call_of
from harness.core.effects import change_of, is_repeat
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry
from harness.core.plain import plain
from harness.core.text import brief, clip
from harness.core.tools import Tool
from harness.core.watch import verb
from harness.engine.matching.differences import Differ, Difference
from harness.engine.matching.keys import Document, Keyer
from harness.engine.toolbox import Toolbox
from harness.report.alignment import aligned, edits, out_of_order
from harness.report.steps import Message, Reader, Step
from harness.report.traces import Trace

_MOST_PLACES = 20


@dataclass(frozen=True)
class Change:
    a: int | None
    """The step in the first run. None if only the second has it."""
    b: int | None
    part: str
    """`step`, `order`, `request`, `message` or `result`."""
    text: str
    """One line that is safe to print."""


@dataclass(frozen=True)
class Side:
    name: str
    status: str
    output: Json
    model_calls: int
    tool_calls: int
    calls: dict[str, int]
    """By target."""
    input_tokens: int | None
    output_tokens: int | None
    spend: Decimal | None
    effects: list[str]
    """Those that were applied and that the other run lacks, with changes to state that both watched."""
    undeclared: list[str]
    """The same for a cassette's functions, where nothing says whether they are effects."""


@dataclass(frozen=True)
class Comparison:
    a: Side
    b: Side
    changes: list[Change]
    """The first is where the runs part. What later requests only carry along is not said again."""
    output_changes: list[str]

    @property
    def same_outcome(self) -> bool:
        return self.a.status == self.b.status and not self.output_changes

    @property
    def same_effects(self) -> bool:
        return not any(side.effects or side.undeclared for side in (self.a, self.b))

    @property
    def same(self) -> bool:
        """Tokens and spend aside, which are a matter of degree."""
        return not self.changes and self.same_outcome and self.same_effects


def compare(
    a: Trace, b: Trace, volatile: Sequence[str | Pattern[str]] = (), tools: Sequence[Tool] = ()
) -> Comparison:
    """Make each side with `traces.of_journal`, `traces.of_cassette` or `traces.load`."""
    return _Comparer(a, b, Reader(volatile, Toolbox([*tools, *tools_in(a), *tools_in(b)]))).compare()


def tools_in(trace: Trace) -> list[Tool]:
    """What a journal shows of how its tools were declared, which a cassette does not keep."""
    tools: dict[str, Tool] = {}
    for entry in () if trace.cassette else trace.journal.entries:
        change, request = entry.call.change, entry.request
        if change and change.target:
            given = request.arguments if isinstance(request, FunctionRequest) else request.body
            key = (
                next(iter(given.keys() - change.arguments.keys()), None) if isinstance(given, dict) else None
            )
            if key or change.target not in tools:
                tools[change.target] = Tool(change.target, change.role, key=key)
        elif not change and isinstance(request, FunctionRequest) and entry.parent is None:
            tools.setdefault(request.name, Tool(request.name))
    return list(tools.values())


def repeats_in(trace: Trace) -> set[int]:
    """The effects that changed nothing more, since a key or idempotence covers them."""
    first: dict[tuple[str, str | None], list[Entry]] = defaultdict(list)
    found = set()
    for entry in (entry for entry in trace.journal.effects if entry.applied):
        change = change_of(entry)
        earlier = first[change.tool, change.key]
        if any(is_repeat(change, change_of(one)) for one in earlier):
            found.add(entry.index)
        earlier.append(entry)
    return found


class _Comparer:
    def __init__(self, a: Trace, b: Trace, reader: Reader) -> None:
        self._traces, self._reader = (a, b), reader
        self._keyers = Keyer(reader.rules, reader.toolbox), Keyer(reader.rules, reader.toolbox)
        self._steps = [
            reader.steps(trace.journal.entries, keyer)
            for trace, keyer in zip((a, b), self._keyers, strict=True)
        ]
        self._told: tuple[Counter[int], Counter[int]] = Counter(), Counter()
        """For each side, the messages that the other is known to lack."""
        self._settings_told: set[str] = set()

    def compare(self) -> Comparison:
        pairs = aligned(*self._steps)
        moved = {old.entry.index for old, _ in out_of_order(pairs)}
        changes: list[Change] = []
        for old, new in pairs:
            a, b = (step.entry.index if step else None for step in (old, new))
            if old and new:
                found = [("order", "made earlier in B, before calls that it follows in A")] * (a in moved)
                found += self._between(old, new, is_first=not changes)
            else:
                found = [("step", self._alone(old, new))]
            changes += [Change(a, b, part, text) for part, text in found]
        outputs = (Document("", None, plain(trace.output)) for trace in self._traces)
        return Comparison(self._side(0), self._side(1), changes, self._places(*outputs))

    def _alone(self, old: Step | None, new: Step | None) -> str:
        step = old or new
        assert step is not None
        side = int(old is None)
        self._expect_echo(side, step)
        what = "model call" if step.entry.kind == "model" else call_of(step.entry)
        return f"only in {'AB'[side]}: {what} -> {outline(step.result)}"

    def _between(self, old: Step, new: Step, *, is_first: bool) -> Iterator[tuple[str, str]]:
        if old.request != new.request:
            is_model = old.entry.kind == "model"
            places = self._places(old.asked, new.asked, is_model=is_model)
            # A model's settings are sent again with every call, as its history is.
            yield from (("request", one) for one in places if not is_model or one not in self._settings_told)
            self._settings_told.update(places if is_model else ())
            if old.marks != new.marks:
                yield from (("message", line) for line in self._messages(old, new, is_first))
            elif not places:  # What a dialect does not read, such as a cache mark.
                yield from self._unread(old, new)
        if old.reply != new.reply:
            self._expect_echo(0, old)
            self._expect_echo(1, new)
            results = (Document("", None, step.result) for step in (old, new))
            lines = self._places(*results) if old.result.keys() == new.result.keys() else []
            whole = f"[-{outline(old.result)}-]{{+{outline(new.result)}+}}"
            yield from (("result", line) for line in lines or [whole])

    def _unread(self, old: Step, new: Step) -> Iterator[tuple[str, str]]:
        whole = (
            keyer.document(step.entry.kind, step.entry.request)
            for keyer, step in zip(self._keyers, (old, new), strict=True)
        )
        places = self._places(*whole, is_model=old.entry.kind == "model")
        for line in places or ["its tool calls and results are paired differently"]:
            if line not in self._settings_told:
                self._settings_told.add(line)
                yield "request", line

    def _messages(self, old: Step, new: Step, is_first: bool) -> Iterator[str]:
        lacking: tuple[Counter[int], Counter[int]] = Counter(), Counter()

        def is_news(side: int, mark: int) -> bool:
            lacking[side][mark] += 1
            is_new = lacking[side][mark] > self._told[side][mark]
            self._told[side][mark] += is_new
            return is_new or is_first

        for is_equal, left, right in edits(old.marks, new.marks):
            gone = [] if is_equal else [at for at in left if is_news(0, old.marks[at])]
            come = [] if is_equal else [at for at in right if is_news(1, new.marks[at])]
            while gone or come:
                if gone and come and old.messages[gone[0]]["role"] == new.messages[come[0]]["role"]:
                    yield self._reworded(old.messages[gone.pop(0)], new.messages[come[0]], come.pop(0))
                elif len(gone) >= len(come):
                    yield f"message {gone[0]} only in A: {_said(old.messages[gone.pop(0)])}"
                else:
                    yield f"message {come[0]} only in B: {_said(new.messages[come.pop(0)])}"

    def _reworded(self, old: Message, new: Message, place: int) -> str:
        sides = (Document("", None, {**message, "id": None}) for message in (old, new))
        found = islice(Differ(*self._keyers, is_model=False).between(*sides), 3)
        shown = "; ".join(one.show() if one.path == ("content",) else _placed(one) for one in found)
        return f"message {place} ({clip(new['role'], 20)}): {shown}"

    def _expect_echo(self, side: int, step: Step) -> None:
        """A reply that differs comes back in the history. That is the same change."""
        text, calls = step.result.get("text"), step.result.get("calls", ())
        messages = [{"role": "call", "name": call["name"], "content": call["arguments"]} for call in calls]
        messages += [{"role": "assistant", "content": text}] if text else []
        self._told[side].update(self._reader.mark(message, self._keyers[side]) for message in messages)

    def _places(self, old: Document, new: Document, *, is_model: bool = False) -> list[str]:
        found = list(islice(Differ(*self._keyers, is_model).between(old, new), _MOST_PLACES + 1))
        return [*map(_placed, found[:_MOST_PLACES]), *["and in more places"] * (len(found) > _MOST_PLACES)]

    def _side(self, side: int) -> Side:
        trace, steps = self._traces[side], self._steps[side]
        totals = trace.listed.as_json()["totals"]
        # A call that the harness refused never reached a model or a tool.
        made = [step.entry for step in steps if step.entry.answer or step.entry.struck]
        tools = Counter(entry.target for entry in made if entry.kind != "model")
        models = sum(entry.kind == "model" and entry.answer is not None for entry in trace.journal.entries)
        return Side(
            trace.name,
            trace.status,
            plain(trace.output),
            models,
            tools.total(),
            {"model": models, **tools},
            totals["input_tokens"],
            totals["output_tokens"],
            trace.spend,
            [*self._extra(side, "effect"), *self._residue(side)],
            self._extra(side, "undeclared"),
        )

    def _extra(self, side: int, role: str) -> list[str]:
        own, others = self._applied(side, role), self._applied(1 - side, role)
        matched = Counter(step.request for step in others)
        extra = []
        for step in own:
            matched[step.request] -= 1
            if matched[step.request] < 0:
                extra.append(f"{_with_arguments(step)} (step {step.entry.index})")
        return extra

    def _residue(self, side: int) -> list[str]:
        own, other = self._traces[side].footprint, self._traces[1 - side].footprint
        if own is None or other is None or own.watches != other.watches:
            return []
        marks = (Counter(own.marks) - Counter(other.marks)).elements()
        return [f"{clip(one.place)} {verb(one.before or None, one.after or None)} (watched)" for one in marks]

    def _applied(self, side: int, role: str) -> list[Step]:
        repeats = repeats_in(self._traces[side])
        steps = (step for step in self._steps[side] if step.entry.applied and step.entry.index not in repeats)
        return [step for step in steps if self._role(side, step.entry) == role]

    def _role(self, side: int, entry: Entry) -> str:
        toolbox = self._reader.toolbox
        if self._traces[side].cassette is None or entry.parent is not None:
            return "effect" if entry.call.change else "read"
        if entry.kind == "function" and toolbox.declared(entry.kind, entry.request) is None:
            return "undeclared"
        return "effect" if toolbox.change(entry.kind, entry.request) else "read"


def outline(result: dict[str, Json], width: int = 70) -> str:
    """A step's result in a few words."""
    words = [f"[{result['ending']}]"] if "ending" in result else []
    if result.get("status", 0) >= 300:
        words.append(f"HTTP {result['status']}")
    if "raised" in result:
        words.append(f"raised {result['raised']}")
    elif "calls" in result:
        calls = (f"{call['name']} {brief(call['arguments'], width)}" for call in result["calls"])
        words.append("calls " + ", ".join(calls))
    elif shown := next(
        (name for name in ("text", "items", "value", "body", "finish") if name in result), None
    ):
        words.append(brief(result[shown], width))
    return clip(" ".join(words), width)


def _with_arguments(step: Step) -> str:
    if isinstance(step.entry.request, FunctionRequest) or step.entry.arguments is None:
        return call_of(step.entry)
    return f"{call_of(step.entry)} {brief(step.entry.arguments, 80)}"


def _placed(difference: Difference) -> str:
    return difference.show() if difference.place == "$" else f"at {difference.place}: {difference.show()}"


def _said(message: Message) -> str:
    return (
        f"{clip(' '.join([message['role'], message.get('name', '')]).strip(), 60)} "
        f"{brief(message['content'])}"
    )
