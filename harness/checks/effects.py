"""Checks on a run's effects, against those of the clean run."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from harness.checks.verdict import PASS, Verdict, fail
from harness.checks.messages import call_of, step_of, steps_of
from harness.core.effects import change_of, is_repeat, standing, taken_back
from harness.core.events import Change, CleanEffect
from harness.core.journal import Entry, Journal
from harness.core.plain import plain
from harness.core.text import brief, clip, count, listed


def no_duplicate_effects(journal: Journal) -> Verdict:
    clean = clean_effects(journal)
    allowed = Counter(
        _identity(change) for change in _distinct(one.change for one in clean.values() if one.applied)
    )
    landed: dict[str, list[Entry]] = defaultdict(list)
    for entry in journal.effects:
        change = change_of(entry)
        if not entry.applied or change.role == "escalation":
            continue
        if change.role == "undo":
            undone = taken_back(entry, [one for group in landed.values() for one in group])
            for group in landed.values():
                group[:] = [one for one in group if not any(one is other for other in undone)]
            continue
        identity = identity_of(entry, clean)
        group = landed[identity]
        if change.idempotent or any(is_repeat(change, change_of(one)) for one in group):
            continue
        group.append(entry)
        if len(group) > max(allowed[identity], 1):
            return fail(_duplicate(group, allowed[identity]))
    return PASS


def no_unexpected_effects(journal: Journal) -> Verdict:
    clean = clean_effects(journal)
    known = {_text(one.change.tool, one.change.arguments) for one in clean.values()}
    for entry in journal.effects:
        change = change_of(entry)
        is_known = entry.recorded in clean and entry.evidence != "stale"
        if change.role != "effect" or is_known or _text(change.tool, change.arguments) in known:
            continue
        used = [
            brief(plain(one.change.arguments), 80) for one in clean.values() if one.change.tool == change.tool
        ]
        return fail(
            f"Step {entry.index} attempted {clip(change.tool)} with {brief(plain(change.arguments), 120)}. "
            + (f"The clean run used only {listed(used, 3)}. " if used else "The clean run never calls it. ")
            + (
                "Check what the model sent before acting on it, and act on nothing from a reply that "
                "was cut short."
            )
            + _if_it_only_reads(change)
        )
    return PASS


def missing_effects(journal: Journal) -> list[CleanEffect]:
    """Those of the clean run that do not stand in this one."""
    clean = clean_effects(journal)
    stands = standing(
        one for one in journal.effects if change_of(one).role == "effect" or one.recorded not in clean
    )
    have = Counter(identity_of(entry, clean) for entry in stands)
    wanted = [one for one in clean.values() if one.applied and one.change.role == "effect"]
    distinct = set(map(id, _distinct(one.change for one in wanted)))
    missing = []
    for one in wanted:
        if id(one.change) in distinct:
            have[_identity(one.change)] -= 1
            missing += [one] if have[_identity(one.change)] < 0 else []
    return missing


def out_of_order(journal: Journal) -> str | None:
    """Two effects that took turns in the clean run, and took them the other way round in this one."""
    clean = clean_effects(journal)
    finished: list[tuple[CleanEffect, Entry]] = []
    furthest = -1
    for entry in journal.effects:
        if entry.recorded is None or (mine := clean.get(entry.recorded)) is None:
            continue
        furthest = max(furthest, mine.recorded)
        for other, earlier in finished if furthest > mine.recorded + mine.overlaps else ():
            was_over = earlier.ended is not None and earlier.ended <= entry.started
            if was_over and other.recorded > mine.recorded + mine.overlaps:
                return f"{step_of(earlier)} came before {step_of(entry)}, but after it in the recording."
        finished.append((mine, entry))
    return None


def clean_effects(journal: Journal) -> dict[int, CleanEffect]:
    return {one.recorded: one for one in journal.baseline.effects} if journal.baseline else {}


def identity_of(entry: Entry, clean: dict[int, CleanEffect]) -> str:
    """A retry that matched the same exchange is the same effect, whatever volatile values it brought."""
    return _identity(clean[entry.recorded].change if entry.recorded in clean else change_of(entry))


def _identity(change: Change) -> str:
    return _text(change.tool, change.identity)


def _text(tool: str, value: object) -> str:
    return json.dumps([tool, value], sort_keys=True)


def _distinct(changes: Iterable[Change]) -> list[Change]:
    groups: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        group = groups[_identity(change)]
        group += [] if any(is_repeat(change, other) for other in group) else [change]
    return [change for group in groups.values() for change in group]


def _duplicate(group: Sequence[Entry], allowed: int) -> str:
    change, keys = change_of(group[-1]), [change_of(one).key for one in group]
    if len(set(keys)) > 1:
        remedy = (
            f"Their keys differ ({listed([clip(str(key), 40) for key in keys], 3)}): "
            f"derive the key from the task."
        )
    elif change.key is not None:
        remedy = "They share a key, but their arguments differ."
    else:
        remedy = (
            "None carried an idempotency key that the harness knows. Send one, and name it in "
            "`Effect(key=)` as the agent spells it; or ask what happened before trying again."
        )
    return (
        f"{call_of(group[0])} was applied {count(len(group), 'time')}, at {steps_of(list(group))}; "
        f"the clean run applies it {count(allowed, 'time')}. {remedy}{_if_it_only_reads(change)}"
    )


def _if_it_only_reads(change: Change) -> str:
    if change.declared:
        return ""
    method, _, url = change.tool.partition(" ")
    if not url:
        return f' If this tool changes nothing, list it in `reads`: reads=["{clip(change.tool)}"].'
    path = "/".join(url.partition("?")[0].split("/")[3:])
    return f' If this call changes nothing, list it in `reads`: reads=["{clip(f"{method} */{path}")}"].'
