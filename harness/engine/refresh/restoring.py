"""Gives a refreshed cassette the old one's ids, ports and times, so that its diff shows only real changes.

The result must replay exactly as the new recording would. So a value is renamed everywhere or nowhere, ids
stay new if the agent may have computed something from one, and times stay new from where the order changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, HttpReply, HttpRequest, Json, Reply, Request
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpRequest, is_protocol
from harness.engine.matching.headers import compared_headers
from harness.engine.matching.volatile import Finder, Rules, Slot, is_machine_fact, is_time
from harness.engine.refresh.effects import target_without_port, whole_words
from harness.engine.refresh.same_replies import Kept, kept_reply
from harness.engine.rewrite import Finder as SpanFinder
from harness.engine.rewrite import Span, rewrite_json, rewrite_request
from harness.engine.secrets.scrubber import rewrite_any_reply
from harness.engine.tool_registry import ToolRegistry

_OPAQUE = lazy_regex(r"(?<![0-9A-Za-z])(?=[A-Za-z]*[0-9])[0-9A-Za-z]{6,}").findall
"""Finds what could be an id, a hash or a time."""
_NUMBERED_SECRET = lazy_regex(r"__SECRET_[0-9]+__").fullmatch


def with_recorded_details(
    new: Cassette, old: Cassette, rules: Rules, tool_registry: ToolRegistry
) -> Cassette:
    """Return the new cassette with the old one's incidental details wherever those change nothing."""
    pairs = _counterparts(new.trunk, old.trunk)
    new = _with_old_values(new, pairs, rules)
    kept = {index: reply for index, step in pairs.items() if (reply := kept_reply(new.trunk[index], step))}
    if not (new.outcome and old.outcome and new.outcome.output == old.outcome.output):
        kept = {index: reply for index, reply in kept.items() if not reply.is_cut_differently}
    restored = _with_old_replies(new, pairs, kept)
    if restored is None or _may_be_derived(restored, old, pairs, rules, tool_registry):
        identical = {
            index: reply
            for index, reply in kept.items()
            if _body(reply.reply) == _body(new.trunk[index].reply)
        }
        restored = _with_old_replies(new, pairs, identical) or new
    return replace(restored, trunk=_with_old_times(restored.trunk, old.trunk, pairs, tool_registry))


def _counterparts(new: Sequence[Exchange], old: Sequence[Exchange]) -> dict[int, Exchange]:
    """Return the old exchange that stands in the same place as each new one, by the new one's index."""
    targets = ([target_without_port(step.kind, step.request) for step in trunk] for trunk in (new, old))
    ours, theirs = targets
    if ours == theirs:
        return dict(enumerate(old))
    blocks = SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    return {start + offset: old[other + offset] for start, other, size in blocks for offset in range(size)}


def _with_old_values(new: Cassette, pairs: dict[int, Exchange], rules: Rules) -> Cassette:
    """Rename the ports, the secrets and the volatile ids that the agent made. Dates stay today's."""
    ours, theirs = Finder(rules), Finder(rules)
    renamed: dict[Slot, str] = {}
    present: set[Slot] = set()
    for step in new.trunk:
        sent = _slots(ours, _compared(step))
        recorded = _slots(theirs, _compared(pairs[step.index])) if step.index in pairs else []
        if [slot.kind for slot in sent] == [slot.kind for slot in recorded]:
            for slot, before in zip(sent, recorded, strict=True):
                is_own = slot.kind == "port" or (slot not in present and not is_time(slot))
                if slot.kind == "secret" and not all(map(_NUMBERED_SECRET, (slot.value, before.value))):
                    continue
                if is_own and not is_machine_fact(slot):
                    renamed.setdefault(slot, before.value)
        present.update(sent, _slots(ours, _body(step.reply)))
    wanted = list(renamed.values())
    renamed = {
        slot: value
        for slot, value in renamed.items()
        if Slot(slot.kind, value) not in present and wanted.count(value) == 1
    }

    def find(text: str) -> list[Span]:
        return [(start, end, renamed[slot]) for start, end, slot in ours.find(text) if slot in renamed]

    return _rewritten(new, find) if renamed else new


def _with_old_replies(new: Cassette, pairs: dict[int, Exchange], kept: dict[int, Kept]) -> Cassette | None:
    """Put the kept replies in place, and rename their ids everywhere. Return None if the ids would clash."""
    ids = {pair for reply in kept.values() for pair in reply.ids.items()}
    renamed = {ours: theirs for ours, theirs in ids if ours != theirs}
    if renamed:
        is_one_to_one = len(ids) == len(dict(ids)) == len({theirs for _, theirs in ids})
        taken = whole_words(set(renamed.values()) - set(renamed))
        if not is_one_to_one or any(len(ours) < 2 or ours.isdecimal() for ours in renamed):
            return None
        if any(taken.search(text) for step in new.trunk for text in _texts(_body(step.reply), set())):
            return None
        pattern = whole_words(renamed)
        new = _rewritten(new, lambda text: [(*at.span(), renamed[at[0]]) for at in pattern.finditer(text)])
    trunk = []
    for step in new.trunk:
        if step.index in kept:
            step = replace(step, reply=kept[step.index].reply, duration=pairs[step.index].duration)
        trunk.append(_with_old_headers(step, pairs[step.index]) if step.index in pairs else step)
    return replace(new, trunk=tuple(trunk))


def _with_old_headers(new: Exchange, old: Exchange) -> Exchange:
    if not isinstance(new.request, HttpRequest) or not isinstance(old.request, HttpRequest):
        return new
    if _headers(new) != _headers(old) or (new.kind != "model" and _compared(new) != _compared(old)):
        return new
    return replace(new, request=replace(new.request, headers=old.request.headers))


def _may_be_derived(
    restored: Cassette, old: Cassette, pairs: dict[int, Exchange], rules: Rules, tool_registry: ToolRegistry
) -> bool:
    """Return whether the agent used a value that may come from a reply's new id or time, such as its hash.

    A replay would compute that value from the old id, and so would not match.
    """
    finder, seen = Finder(rules), set[int]()

    def tokens(value: Json) -> set[str]:
        found = set()
        for text in _texts(value, seen):
            volatile = [slot.value for _, _, slot in finder.find(text)]
            found |= set(_OPAQUE(text)) - set(_OPAQUE(" ".join(volatile)))
        return found

    parts = [[_compared(step), _body(step.reply)] for step in old.trunk]
    known = tokens([parts, old.outcome and old.outcome.output])
    follows_model_call = False
    for step in restored.trunk:
        parts.append([_compared(step)])  # This keeps it alive, since `seen` holds its id.
        sent, before = tokens(parts[-1]), pairs.get(step.index)
        if follows_model_call and not sent <= known:
            return True
        if follows_model_call and before and _has_another_key(step, before, tool_registry):
            return True
        known |= sent
        if not tool_registry.is_live(step.kind, step.request):
            known |= tokens(_body(step.reply))
        follows_model_call |= step.kind == "model"
    return not tokens(restored.outcome and restored.outcome.output) <= known


def _has_another_key(new: Exchange, old: Exchange, tool_registry: ToolRegistry) -> bool:
    """Return whether an effect's idempotency key is compared in a replay, and is not the recorded one."""
    key = tool_registry.idempotency_key(new.kind, new.request)
    is_new = key is not None and key != tool_registry.idempotency_key(old.kind, old.request)
    return is_new and str(key) in repr(tool_registry.arguments_without_key(new.kind, new.request))


def _with_old_times(
    new: Sequence[Exchange], old: Sequence[Exchange], pairs: dict[int, Exchange], tool_registry: ToolRegistry
) -> tuple[Exchange, ...]:
    """Keep the old times while the same calls begin and end in the same order, and shift the rest."""
    same, open_calls = 0, 0
    ours, theirs = _moments(new, tool_registry), _moments(old, tool_registry)
    for moment, before in zip(ours, theirs, strict=False):
        index, is_start = moment
        if moment != before or pairs.get(index) is not old[index]:
            break
        if is_start and not open_calls:
            same = index
        open_calls += 1 if is_start else -1
    else:
        if len(ours) == len(theirs) or not open_calls:
            same = ours[len(theirs)][0] if len(ours) > len(theirs) else len(new)
    same = next((index for index in range(same) if pairs.get(index) is not old[index]), same)
    trunk = [
        replace(step, started=before.started, ended=before.ended, overlaps=before.overlaps)
        for step, before in zip(new[:same], old, strict=False)
    ]
    if 0 < same < len(new):
        last = max(_end(step) for step in trunk if not is_protocol(step.request) or step is trunk[-1])
        shift = max(last - new[same].started + 0.001, 0)
    else:
        shift = 0
    trunk += [replace(step, started=step.started + shift, ended=_end(step) + shift) for step in new[same:]]
    return tuple(trunk)


def _moments(trunk: Sequence[Exchange], tool_registry: ToolRegistry) -> list[tuple[int, bool]]:
    """Return the start (True) and end (False) of each call whose order a replay keeps, in order."""
    hidden: set[int] = set()
    moments = []
    for step in trunk:
        if step.parent not in hidden and not is_protocol(step.request):
            # Format 1 has rough times, but knows which call had last begun when another one ended.
            last = min(step.index + step.overlaps, len(trunk) - 1)
            end = (trunk[last].started, last) if step.ended is None else (step.ended, step.index)
            moments += [((step.started, step.index, 0, 0), True), ((*end, 1, -step.index), False)]
        if step.parent in hidden or tool_registry.is_skipped(step.kind, step.request):
            hidden.add(step.index)
    return [(key[1] if is_start else -key[3], is_start) for key, is_start in sorted(moments)]


def _end(step: Exchange) -> float:
    return step.started + step.duration if step.ended is None else step.ended


def _rewritten(cassette: Cassette, find: SpanFinder) -> Cassette:
    trunk = tuple(
        replace(
            step,
            request=rewrite_request(step.request, find),
            reply=step.reply and rewrite_any_reply(step.reply, find),
            files=tuple(
                replace(folder.rewritten(lambda text: rewrite_json(text, find)), start=folder.start)
                for folder in step.files
            ),
        )
        for step in cassette.trunk
    )
    outcome = cassette.outcome and replace(
        cassette.outcome, output=rewrite_json(cassette.outcome.output, find)
    )
    return replace(cassette, trunk=trunk, outcome=outcome)


def _slots(finder: Finder, value: Json) -> list[Slot]:
    return list(dict.fromkeys(slot for text in _texts(value, set()) for _, _, slot in finder.find(text)))


def _headers(step: Exchange) -> dict[str, str]:
    assert isinstance(step.request, HttpRequest)
    return compared_headers(step.request.headers, is_model=step.kind == "model")


def _compared(step: Exchange) -> Json:
    """Return the parts of a request that a replay compares."""
    request: Request = step.request
    if isinstance(request, HttpRequest):
        return [request.url, _headers(step), request.body]
    return [request.server, request.arguments] if isinstance(request, McpRequest) else request.arguments


def _body(reply: Reply | None) -> Json:
    if isinstance(reply, HttpReply):
        return reply.body.decode(errors="replace")
    return None if reply is None else repr(reply)


def _texts(value: Json, seen: set[int]) -> Iterator[str]:
    """Yield the strings and numbers in a value. A history's shared items, noted in `seen`, are read once."""
    if isinstance(value, dict | list):
        if id(value) not in seen:
            seen.add(id(value))
            for item in value.values() if isinstance(value, dict) else value:
                yield from _texts(item, seen)
    elif value is not None:
        yield str(value)
