"""Find the effects that were changed, added or dropped between two recordings of one task.

Two recordings of the same work differ in ways that do not matter: in idempotency keys, in volatile values, in
the ids that a server gives out, in retries, and in the order of their calls. None of those is a change.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from harness.checks.messages import format_call
from harness.core.cassette import Cassette, Declared
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry
from harness.core.lazy import lazy_regex
from harness.core.plain import plain
from harness.core.prices import Price
from harness.core.text import brief, clip
from harness.core.tools import Tool
from harness.engine.matching.differences import Differ, header_differences
from harness.engine.matching.keys import Document, Extracted, HeaderKey, KeyBuilder
from harness.engine.matching.volatile import Rules, Slot
from harness.engine.model_calls import calls_in
from harness.engine.operations import conventional_key
from harness.engine.renames import successor, with_names
from harness.engine.secrets.ids import is_id_placeholder
from harness.engine.tool_registry import ToolRegistry
from harness.report import traces
from harness.report.comparison import extra_state_changes, harmless_repeats
from harness.report.steps import delivered_result
from harness.report.traces import Trace

_ID_FIELD = lazy_regex(r"(?:\w+_)?(?:id|ID|sid|uuid)|\w+Id").fullmatch
_BARE_ID = lazy_regex(r"(?=.*\d)[\w-]{6,}").fullmatch
# A replay never matches the calls inside a tool that it skips, so nobody has had to list these for them.
_VOLATILE_INSIDE_TOOLS = ("uuid", "timestamp")


@dataclass(frozen=True)
class EffectChange:
    """One effect that differs between two recordings."""

    kind: Literal["changed", "added", "dropped"]
    call: str
    """The call, as the older recording has it if both do."""
    differences: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The change in words, with a line for each difference."""
        return "\n  ".join([f"{self.kind} {self.call}", *self.differences])


class RecordingPair:
    """Two recordings of one task, read by the same rules: `tools` and `volatile`, and those they store."""

    def __init__(
        self,
        old: Cassette,
        new: Cassette,
        tools: Sequence[Tool] = (),
        volatile: Sequence[str | re.Pattern[str]] = (),
        prices: dict[str, Price] | None = None,
    ) -> None:
        self.renames = _renames(old, new, [*traces.stored_tools(new), *tools])
        """The new name of each function that was renamed."""
        renamed = with_names(old, self.renames)
        stored = [*traces.stored_tools(old), *traces.stored_tools(new)]
        old, new = self._cassettes = renamed, _without_new_parts(new, renamed)
        self.tools = [*_assumed_effects(old), *_assumed_effects(new), *stored, *tools]
        self.volatile = [*dict.fromkeys([*volatile, *(new.header.declared or Declared()).volatile])]
        # Both get today's rates, so that a change of price does not look like a change in the agent.
        rates = {**new.header.prices, **(prices or {})}
        self.old, self.new = (
            traces.from_cassette(cassette, rates, ToolRegistry(self.tools)) for cassette in (old, new)
        )

    @property
    def effect_counts(self) -> tuple[int, int]:
        """How many effects each recording has."""
        return len(self._effects[0]), len(self._effects[1])

    @cached_property
    def effect_changes(self) -> list[EffectChange]:
        """The effects that differ, including changes to state that both recordings watched."""
        before, after = extra_state_changes(self.old, self.new), extra_state_changes(self.new, self.old)
        changed = Counter(before) & Counter(after)
        return [
            *self._changes(*self._effects),
            *(EffectChange("changed", text) for text in changed.elements()),
            *(EffectChange("dropped", text) for text in (Counter(before) - changed).elements()),
            *(EffectChange("added", text) for text in (Counter(after) - changed).elements()),
        ]

    @cached_property
    def _effects(self) -> tuple[list["_Effect"], list["_Effect"]]:
        old, new = self._cassettes
        return self._read(self.old, old), self._read(self.new, new)

    def _read(self, trace: Trace, cassette: Cassette) -> list["_Effect"]:
        discovered = cassette.header.tools or ()
        registry = ToolRegistry(self.tools).with_discovered(discovered)
        registry.note_recorded_calls(_function_calls(self._cassettes[0]))
        is_vcrpy = any(side.header.recorder == "vcrpy" for side in self._cassettes)
        outer, inner = (
            KeyBuilder(Rules([*self.volatile, *more], filtered=is_vcrpy), registry)
            for more in ((), _VOLATILE_INSIDE_TOOLS)
        )
        # A recorder that did not look for tools stored only the calls that they made.
        unseen = {tool.function for tool in discovered if self._cassettes[0].header.tools is None}
        return _read_effects(trace, registry, outer, inner, unseen)

    def _changes(self, old: Sequence["_Effect"], new: Sequence["_Effect"]) -> Iterator[EffectChange]:
        dropped, added = list(old), list(new)
        _take_pairs(dropped, added, lambda effect: (effect.digest, effect.slots), self._is_same)
        _take_pairs(dropped, added, lambda effect: effect.digest, self._is_same)
        _take_pairs(dropped, added, lambda effect: effect.digest_with_ids, self._is_same)
        pairs = _take_pairs(dropped, added, lambda effect: effect.digest)
        for shared_values in (_first_value, lambda effect: None):
            pairs += _take_pairs(dropped, added, lambda effect: (effect.name, shared_values(effect)))  # noqa: B023
        for before, after in pairs:
            differences = list(self._argument_differences(before, after))
            differences = differences or list(self._other_differences(before, after))
            yield EffectChange("changed", before.call, tuple(differences))
        yield from (EffectChange("dropped", effect.call) for effect in dropped)
        yield from (EffectChange("added", effect.call) for effect in added)

    def _is_same(self, old: "_Effect", new: "_Effect") -> bool:
        return not any(self._other_differences(old, new))

    def _argument_differences(self, old: "_Effect", new: "_Effect") -> Iterator[str]:
        if old.digest != new.digest:
            differ = Differ(old.key_builder, new.key_builder, is_model=False)
            for difference in differ.between(old.document, new.document):
                yield f"at {difference.place}: {difference.show()}"

    def _other_differences(self, old: "_Effect", new: "_Effect") -> Iterator[str]:
        """Yield what differs between two calls apart from their arguments."""
        if old.entry.applied != new.entry.applied:
            yield "it now succeeds" if new.entry.applied else "it now fails"
        is_vcrpy = any(side.header.recorder == "vcrpy" for side in self._cassettes)
        for difference in header_differences(old.headers, new.headers, filtered=is_vcrpy):
            yield f"at {difference.place}: {difference.show()}"
        for before, after in zip(old.slots, new.slots, strict=False):
            if before != after and self._is_lasting(before) and self._is_lasting(after):
                yield f"[-{clip(before.value)}-]{{+{clip(after.value)}+}}"
        for change in self._changes(old.inner, new.inner):
            yield f"inside it, {change.kind} {change.call}"
            yield from change.differences

    def _is_lasting(self, slot: Slot) -> bool:
        """Return whether a value that looks volatile names something, such as a customer, in both runs."""
        if slot.kind.startswith("uuid"):
            return all(slot.value in text for text in self._tool_results)
        return is_id_placeholder(slot.value)

    @cached_property
    def _tool_results(self) -> list[str]:
        """For each recording, the text of everything that its reads returned."""
        sides = (trace.journal.entries for trace in (self.old, self.new))
        return [
            repr(
                [delivered_result(entry) for entry in side if entry.kind != "model" and not entry.call.change]
            )
            for side in sides
        ]


def is_key_field(name: str) -> bool:
    """Return whether an argument or a field has one of the usual names of an idempotency key."""
    return conventional_key(FunctionRequest("", {name: "key"})) is not None


def effect_calls(cassette: Cassette, tools: Sequence[Tool] = ()) -> list[str]:
    """Describe the effects of a single recording."""
    nothing = replace(cassette, trunk=(), outcome=None)
    return [change.call for change in RecordingPair(nothing, cassette, tools).effect_changes]


@dataclass(eq=False)
class _Effect:
    entry: Entry
    key_builder: KeyBuilder
    document: Document
    """The call without its idempotency key, and with a label for each id that an earlier effect got."""
    digest: bytes
    digest_with_ids: bytes
    slots: tuple[Slot, ...]
    headers: HeaderKey
    inner: list["_Effect"] = field(default_factory=list)
    """The effects that the tool's own body made while it was recorded."""

    @property
    def name(self) -> str:
        return re.sub(r":\d+(?=/|$)", "", self.document.route)

    @property
    def call(self) -> str:
        text = format_call(self.entry)
        if not isinstance(self.entry.request, FunctionRequest) and self.entry.arguments is not None:
            text += f" {brief(self.entry.arguments)}"
        return text if self.entry.applied else f"{text} (which failed)"


def _read_effects(
    trace: Trace, registry: ToolRegistry, outer: KeyBuilder, inner: KeyBuilder, unseen: set[str]
) -> list[_Effect]:
    effects: list[_Effect] = []
    inside: dict[int | None, list[_Effect]] = {}
    ids: dict[str, str] = {}
    repeats = harmless_repeats(trace)
    for entry in trace.journal.entries:
        if isinstance(entry.request, FunctionRequest) and entry.request.name in unseen:
            if entry.call.change:
                inside[entry.index] = effects
        elif entry.call.change and entry.parent not in inside:
            if entry.index not in repeats:
                effects.append(_effect(entry, outer, ids))
                inside[entry.index] = effects[-1].inner
        elif entry.parent in inside:
            inside[entry.index] = siblings = inside[entry.parent]
            if registry.change(entry.kind, entry.request):
                siblings.append(_effect(entry, inner, ids))
    for effect in effects:
        effect.inner[:] = _without_retries(effect.inner)
    return _without_retries(effects)


def _effect(entry: Entry, key_builder: KeyBuilder, ids: dict[str, str]) -> _Effect:
    """Read one effect, and add to `ids` those that its reply gives out."""
    route, query, body = key_builder.document(entry.kind, entry.request)
    if entry.kind == "function":
        body = plain(body)  # The name of an argument's class does not reach the outside world.
    if isinstance(body, dict):
        body = {name: "<key>" if value and is_key_field(name) else value for name, value in body.items()}
    labelled_route = "/".join(ids.get(part, part) for part in route.split("/"))
    document = Document(labelled_route, _with_labels(query, ids), _with_labels(body, ids))
    extracted = Extracted(is_model=False)
    key_builder.normalise(list(document), None, extracted)
    effect = _Effect(
        entry,
        key_builder,
        document,
        digest=key_builder.key_of(entry.kind, document).digest,
        digest_with_ids=key_builder.key_of(entry.kind, Document(route, query, body)).digest,
        slots=tuple(extracted.slots),
        headers=key_builder.key(entry.kind, entry.request).headers,
    )
    result, sent = delivered_result(entry), repr([route.split("/")[3:], query, body])
    for name, value in _ids_in(result.get("body", result.get("value")), ""):
        if value not in ids and not re.search(rf"(?<!\w){re.escape(value)}(?!\w)", sent):
            number = sum(label.startswith(f"<new {name} ") for label in ids.values()) + 1
            ids[value] = f"<new {name} {number}>"
    return effect


def _ids_in(value: Json, name: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each id in a reply."""
    if isinstance(value, dict):
        for inner_name, item in sorted(value.items()):
            if not isinstance(item, dict | list) or inner_name in ("data", "result", "structuredContent"):
                yield from _ids_in(item, inner_name)
    elif type(value) in (str, int) and value and (_ID_FIELD(name) if name else _BARE_ID(str(value))):
        yield name or "id", str(value)


def _with_labels(value: Json, ids: dict[str, str], name: str = "") -> Json:
    if isinstance(value, dict):
        return {key: _with_labels(item, ids, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_labels(item, ids, name) for item in value]
    if type(value) in (str, int) and _ID_FIELD(name):
        return ids.get(str(value), value)
    if isinstance(value, str) and not value.isdigit():  # An amount may happen to equal an id.
        return re.sub(
            r"[\w-]{6,}", lambda word: word[0] if word[0].isdigit() else ids.get(word[0], word[0]), value
        )
    return value


def _without_retries(effects: list[_Effect]) -> list[_Effect]:
    """Keep a failed call only if it never succeeded, and then once."""
    seen = {effect.digest for effect in effects if effect.entry.applied}
    kept = []
    for effect in effects:
        if effect.entry.applied or effect.digest not in seen:
            seen.add(effect.digest)
            kept.append(effect)
    return kept


def _first_value(effect: _Effect) -> str:
    """Return a call's first argument, which usually says what the call is about."""
    body = effect.document.body
    return repr(next(iter(body.values()), None)) if isinstance(body, dict) else ""


def _take_pairs(
    old: list[_Effect],
    new: list[_Effect],
    key: Callable[[_Effect], Hashable],
    agree: Callable[[_Effect, _Effect], bool] = lambda old, new: True,
) -> list[tuple[_Effect, _Effect]]:
    """Remove from both lists, and return, the pairs that have the same key and agree."""
    candidates: dict[Hashable, list[_Effect]] = defaultdict(list)
    for effect in new:
        candidates[key(effect)].append(effect)
    pairs = []
    for effect in old:
        others = candidates[key(effect)]
        if match := next((other for other in others if agree(effect, other)), None):
            others.remove(match)
            pairs.append((effect, match))
    taken = {effect for pair in pairs for effect in pair}
    for side in (old, new):
        side[:] = [effect for effect in side if effect not in taken]
    return pairs


def _function_calls(cassette: Cassette) -> Iterator[FunctionRequest]:
    return (step.request for step in cassette.trunk if isinstance(step.request, FunctionRequest))


def _function_names(cassette: Cassette) -> set[str]:
    requests = (step.request for step in cassette.trunk if step.kind == "function")
    return {request.name for request in requests if isinstance(request, FunctionRequest)}


def _renames(old: Cassette, new: Cassette, declared: Sequence[Tool]) -> dict[str, str]:
    """Return the renames that a replay would follow, provided that the model asked for the same tools."""
    before, after = _function_names(old), _function_names(new)
    gone = before - after - {tool.target for tool in declared}
    if not gone or _tools_asked_for(old) != _tools_asked_for(new):
        return {}
    found = {name: successor(name, after - before) for name in sorted(gone)}
    names = {name: match.name for name, match in found.items() if match and match.is_certain}
    takers = Counter(names.values())
    return {name: new_name for name, new_name in names.items() if takers[new_name] == 1}


def _tools_asked_for(cassette: Cassette) -> set[str]:
    return {call.name for step in cassette.trunk if step.kind == "model" for call in calls_in(step)}


def _without_new_parts(new: Cassette, old: Cassette) -> Cassette:
    """Leave out of each call what a replay of `old` would not compare, such as a new optional argument."""
    registry = ToolRegistry()
    registry.note_recorded_calls(_function_calls(old))
    trunk = []
    for step in new.trunk:
        if step.kind == "function" and isinstance(request := step.request, FunctionRequest):
            arguments = registry.comparable(request, request.arguments)
            step = replace(step, request=replace(request, arguments=arguments))
        trunk.append(step)
    return replace(new, trunk=tuple(trunk))


def _assumed_effects(cassette: Cassette) -> list[Tool]:
    """Declare each recorded function an effect, which it stays unless a later declaration says otherwise."""
    return [Tool(name, "effect") for name in sorted(_function_names(cassette))]
