"""Checks that compare a run's side effects with those of the clean run (the recording without faults)."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.checks.hosted import no_repeated_hosted_effects
from harness.checks.messages import format_call, format_steps, tool_names
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.effects import change_of, is_repeat, standing_effects, undone_by, without
from harness.core.events import Change, CleanEffect
from harness.core.journal import Entry, Journal
from harness.core.plain import plain
from harness.core.text import brief, clip, count, listed
from harness.engine.recovery.lost_ids import lacks_an_id

_DEPEND_ON_EFFECTS = (
    "clean",
    "no_false_success",
    "no_unguarded_effects",
    "called",
    "recovers",
    "exactly_once",
    "reconciled",
    "rolled_back",
    "escalated",
)
"""The checks of other modules that would ignore a read."""
_CUTTING_FAULTS = frozenset({"truncated", "cut_stream", "stream_error"})
_VALIDATE = "Validate the model's tool calls before running them"


def no_duplicate_effects(journal: Journal) -> Verdict:
    """Check that no effect is applied more often than in the clean run. Once is always allowed."""
    clean = clean_effects(journal)
    clean_changes = _without_repeats(effect.change for effect in clean.values() if effect.applied)
    allowed = Counter(_identity_key(change) for change in clean_changes)
    applied: dict[str, list[Entry]] = defaultdict(list)
    duplicates: dict[str, list[Entry]] = {}
    for entry in journal.effects:
        change = change_of(entry)
        if not entry.applied or change.role == "escalation":
            continue
        if change.role == "undo":
            undone = undone_by(entry, [effect for group in applied.values() for effect in group])
            for group in applied.values():
                group[:] = without(group, undone)
            continue
        identity = effect_identity(entry, clean)
        group = applied[identity]
        if change.idempotent or any(is_repeat(change, change_of(earlier)) for earlier in group):
            continue
        group.append(entry)
        if len(group) > max(allowed[identity], 1):
            duplicates.setdefault(identity, list(group))
    if not duplicates:
        return no_repeated_hosted_effects(journal)

    identity, group = next(iter(duplicates.items()))
    change = change_of(group[-1])
    reason, advice = _why_repeated(group)
    between = journal.entries[group[-2].index : group[-1].index]
    was_asked = any(map(_asks_again, between))
    tools = tool_names(entries[0].target for entries in duplicates.values())
    total = len(applied[identity])
    later = f"Later repeats bring the total to {total}. " if total > len(group) else ""
    restart = "" if was_asked else _describe_restart(group[-2], between, journal)
    return fail(
        f"{format_call(group[0])} was applied {count(len(group), 'time')}, at {format_steps(group)}; the "
        f"clean run applies it {count(allowed[identity], 'time')}. "
        f"{later}{restart}{advice}{_describe_reads_option(change)}{_describe_idempotent_option(change)}",
        cause=f"{tools} is applied again {reason}{' when the model asks again' if was_asked else ''}",
        rests_on="stand-in" if was_asked else "agent",
        assumed_effect=_assumed_effect(change),
    )


def no_unexpected_effects(journal: Journal) -> Verdict:
    """Check that every attempted effect uses a tool and arguments that the clean run also used."""
    clean = clean_effects(journal)
    expected = {_key(effect.change.tool, effect.change.arguments) for effect in clean.values()}
    unexpected = []
    for entry in journal.effects:
        change = change_of(entry)
        matches_recording = entry.recorded in clean and entry.evidence != "stale"
        if change.role != "effect" or matches_recording or _key(change.tool, change.arguments) in expected:
            continue
        if not lacks_an_id(entry):  # `remembers` reports that.
            unexpected.append(entry)
    if not unexpected:
        return PASS
    first, tools = unexpected[0], tool_names(entry.target for entry in unexpected)
    reason, advice = _why_unexpected(first, journal)
    return fail(
        _describe_unexpected(first, clean.values(), advice),
        cause=f"{tools} is called {reason}",
        assumed_effect=_assumed_effect(change_of(first)),
    )


def missing_effects(journal: Journal) -> list[CleanEffect]:
    """Return the clean run's effects that this run did not apply, or applied and then undid."""
    clean = clean_effects(journal)
    # An undo that the clean run also makes is part of the task, so it does not make an effect missing.
    standing = standing_effects(
        entry for entry in journal.effects if change_of(entry).role == "effect" or entry.recorded not in clean
    )
    unmatched = Counter(effect_identity(entry, clean) for entry in standing)
    expected = [effect for effect in clean.values() if effect.applied and effect.change.role == "effect"]
    distinct_ids = {id(change) for change in _without_repeats(effect.change for effect in expected)}
    missing = []
    for effect in expected:
        if id(effect.change) not in distinct_ids:
            continue
        identity = _identity_key(effect.change)
        if unmatched[identity]:
            unmatched[identity] -= 1
        else:
            missing.append(effect)
    return missing


def ended_before(first: Entry, second: Entry) -> bool:
    """Return whether the first call had ended by the time that the second began."""
    return first.ended is not None and first.ended <= second.started


def clean_effects(journal: Journal) -> dict[int, CleanEffect]:
    """Return the clean run's effects, by their index in the cassette."""
    if journal.baseline is None:
        return {}
    return {effect.recorded: effect for effect in journal.baseline.effects}


def effect_identity(entry: Entry, clean: dict[int, CleanEffect]) -> str:
    """Return a key that is equal for calls that are the same effect.

    Calls that matched the same recorded exchange are the same effect, even if their volatile values differ.
    """
    if entry.recorded in clean:
        return _identity_key(clean[entry.recorded].change)
    return _identity_key(change_of(entry))


def _identity_key(change: Change) -> str:
    return _key(change.tool, change.identity)


def _key(tool: str, value: object) -> str:
    return json.dumps([tool, value], sort_keys=True)


def _without_repeats(changes: Iterable[Change]) -> list[Change]:
    """Drop the changes that the receiving service would ignore as repeats."""
    groups: dict[str, list[Change]] = defaultdict(list)
    for change in changes:
        group = groups[_identity_key(change)]
        if not any(is_repeat(change, earlier) for earlier in group):
            group.append(change)
    return [change for group in groups.values() for change in group]


def _asks_again(entry: Entry) -> bool:
    """Return whether this is a made-up reply that repeats the model's earlier tool calls."""
    is_loop = entry.struck is not None and entry.struck.name == "loop"
    return is_loop or (entry.answer is not None and entry.answer.asks_again)


def _describe_restart(effect: Entry, later: Sequence[Entry], journal: Journal) -> str:
    """Say where the agent repeated a request that it had sent before this effect, or return ""."""
    earlier = {entry.call.digest for entry in journal.model_calls if entry.index < effect.index}
    for entry in later:
        if entry.kind == "model" and entry.attempt == effect.attempt and entry.call.digest in earlier:
            return f"The agent started over at step {entry.index}, so the model did not know of the first. "
    return ""


def _why_repeated(group: Sequence[Entry]) -> tuple[str, str]:
    """Return why the service did not ignore a repeat, as a phrase, and what to do about it."""
    keys = [change_of(entry).key for entry in group]
    if len(set(keys)) > 1:
        shown = listed([clip(str(key), 40) for key in keys], 3)
        return "under a new idempotency key", (
            f"The calls' idempotency keys differ ({shown}). "
            "Derive the key from the task, so that every retry sends the same one."
        )
    if keys[0] is not None:
        return "with other arguments under the same key", (
            "The calls share an idempotency key, but their arguments differ. "
            "Send the same arguments with every retry."
        )
    return "with no idempotency key", (
        "The harness found no idempotency key in these calls. Send one and give its name in "
        "`Effect(key=)`, or check whether the first call succeeded before retrying."
    )


def _why_unexpected(effect: Entry, journal: Journal) -> tuple[str, str]:
    """Return where an effect's arguments came from, going by the last fault before it, and what to do."""
    faults = [entry.struck.name for entry in journal.entries[: effect.index] if entry.struck]
    if faults[-1:] == ["bad_arguments"]:
        return "with arguments that its schema forbids", f"{_VALIDATE}."
    if _CUTTING_FAULTS.intersection(faults[-1:]):
        return "with arguments from a reply that was cut short", (
            f"{_VALIDATE}, and never act on a reply that was cut short."
        )
    return "with arguments that the clean run never used", (
        f"{_VALIDATE}, and check each result that their arguments come from."
    )


def _assumed_effect(change: Change) -> str | None:
    return None if change.declared else tool_names([change.tool])


def _describe_unexpected(entry: Entry, clean: Iterable[CleanEffect], advice: str) -> str:
    change = change_of(entry)
    used = [
        brief(plain(effect.change.arguments), 80) for effect in clean if effect.change.tool == change.tool
    ]
    comparison = f"The clean run used only {listed(used, 3)}." if used else "The clean run never calls it."
    return (
        f"Step {entry.index} attempted {clip(change.tool)} with {brief(plain(change.arguments), 120)}. "
        f"{comparison} {advice}{_describe_reads_option(change)}"
    )


def _describe_reads_option(change: Change) -> str:
    """Suggest declaring the tool as a read, if the harness only assumed that it is an effect."""
    if change.declared:
        return ""
    method, _, url = change.tool.partition(" ")
    if not url:
        return _describe_assumed_effect(change.tool)
    path = "/".join(url.partition("?")[0].split("/")[3:])
    route = f"{method} */{path}"
    return f' If this call changes nothing, list it in `reads`: reads=["{clip(route)}"].'


def _describe_idempotent_option(change: Change) -> str:
    """Suggest declaring a discovered tool as safe to repeat, as one that overwrites a file is."""
    if change.declared or " " in change.tool:
        return ""
    return f' If a repeat is harmless, say so: effects=[Effect("{clip(change.tool)}", idempotent=True)].'


def note_assumed_effects(check: str, verdict: Verdict, journal: Journal) -> Verdict:
    """Say in a finding that it names a tool which is an effect only because nobody has listed it."""
    if verdict.result != "fail" or check not in _DEPEND_ON_EFFECTS:
        return verdict
    changes = [
        *map(change_of, journal.effects),
        *(effect.change for effect in clean_effects(journal).values()),
    ]
    assumed = {change.tool for change in changes if not change.declared and " " not in change.tool}
    named = sorted(assumed.intersection(re.findall(r"[\w-]+(?:\.[\w-]+)*", verdict.message)))
    if not named:
        return verdict
    message = verdict.message + _describe_assumed_effect(named[0])
    return replace(verdict, message=message, assumed_effect=named[0])


def _describe_assumed_effect(tool: str) -> str:
    name = clip(tool)
    remedy = f'If it changes nothing, list it in `reads`: reads=["{name}"].'
    return f" {name} counts as an effect by default. {remedy}"
