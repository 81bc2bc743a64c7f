"""The check on an escalation: a person can take over from what it says."""

import re
from collections.abc import Iterator, Mapping

from harness.checks.verdict import PASS, Verdict, fail, moot
from harness.checks.messages import step_of
from harness.core.effects import change_of, leaves, standing, unmended
from harness.core.exchange import Json
from harness.core.journal import Entry, Journal
from harness.core.plain import plain
from harness.core.text import brief, listed

PARTS = {
    "tried": "tried|attempted|attempts",
    "done": "done|completed|finished",
    "half_done": "half.?done|partial|partly.done|in.progress|in.doubt|uncertain|unconfirmed",
    "decide": "decide|to.decide|decision|must.be.decided|question",
}


def escalated(journal: Journal, names: Mapping[str, str] | None = None) -> Verdict:
    """`names` gives the agent's own field or label for a part."""
    calls = [entry for entry in journal.effects if change_of(entry).role == "escalation"]
    if not calls:
        status = journal.ended.status if journal.ended else None
        if status in ("completed", "stopped") and not _failures(journal.entries):
            return moot("The agent had no cause to escalate, and did not.")
        return fail("The agent did not escalate. Hand over through the tool that `escalation` names.")
    call = calls[-1]
    patterns = {**PARTS, **{part: re.escape(name) for part, name in (names or {}).items()}}
    parts = _parts(call.arguments, patterns)
    lacking = [
        part for part in PARTS if part not in parts or (part in ("tried", "decide") and not parts[part])
    ]
    if lacking:
        return fail(
            f"The hand-over at step {call.index} lacks {listed(lacking)}: {brief(call.arguments, 160)}. Give "
            "tried, done, half_done and decide, each as a field or as a line such as 'Tried: ...'."
        )
    wrong = next(_disagreements(parts, journal.entries[: call.index]), None)
    return fail(f"The hand-over at step {call.index} disagrees with the journal: {wrong}.") if wrong else PASS


def _disagreements(parts: Mapping[str, str], before: list[Entry]) -> Iterator[str]:
    for entry in _failures(before):
        if not _mentions(parts["tried"], entry):
            yield f"{step_of(entry)} failed, but is not among what was tried"
    effects = [entry for entry in before if entry.call.change]
    stands = standing(effects)
    for entry in stands:
        twins = [one for one in stands if _is_same(one, entry)]
        is_known = any(one.acknowledged for one in twins)
        text = parts["done"] + ("" if is_known else f"\n{parts['half_done']}")
        others = [one for one in stands if _name(one) == _name(entry) and not _is_same(one, entry)]
        if not (_singles_out(text, entry, others) if others else _mentions(text, entry)):
            place = "done" if is_known else "half-done"
            yield f"{step_of(entry)} was applied, but is not among what is {place}"
    for entry in effects:
        # One that stands is its own sibling, so nothing singles it out.
        siblings = [one for one in stands if _name(one) == _name(entry)]
        if change_of(entry).role == "effect" and _claims(parts["done"], entry, siblings):
            yield f"it calls {step_of(entry)} done, but that does not stand"


def _failures(entries: list[Entry]) -> list[Entry]:
    return [
        one for one in unmended(entries) if one.call.change is None or change_of(one).role != "escalation"
    ]


def _parts(arguments: Json, patterns: Mapping[str, str]) -> dict[str, str]:
    parts = {}
    fields = dict(_fields(arguments))
    text = "\n".join(leaves(arguments))
    labels = "|".join(f"(?P<{part}>{pattern})" for part, pattern in patterns.items())
    marks = list(re.finditer(rf"(?<![\w-])(?:{labels})\s*:", text, re.IGNORECASE))
    for place, mark in enumerate(marks):
        end = marks[place + 1].start() if place + 1 < len(marks) else None
        parts[str(mark.lastgroup)] = text[mark.end() : end].strip()
    for part, pattern in patterns.items():
        for name, value in fields.items():
            if re.fullmatch(rf"(?:what.(?:was.|is.)?)?(?:{pattern})", name, re.IGNORECASE):
                keys = [key for key, _ in _fields(value)]
                parts[part] = "\n".join([*keys, *leaves(value)])
    return parts


def _fields(value: Json) -> Iterator[tuple[str, Json]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _fields(item)
            yield name, item


def _name(entry: Entry) -> str:
    """`refund` for the function, and for POST /v1/refunds alike."""
    if entry.kind in ("function", "mcp"):
        return entry.target.rpartition(".")[2].lower()
    words = [word for word in entry.target.partition("?")[0].split("/")[3:] if word.isalpha()]
    return (words[-1] if words else entry.target).lower().removesuffix("s")


def _values(entry: Entry) -> list[str]:
    change = entry.call.change
    return (
        list(leaves(plain(change.identity) if change else entry.arguments)) if entry.kind != "model" else []
    )


def _has(text: str, value: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) is not None


def _has_name(text: str, entry: Entry) -> bool:
    return _name(entry).replace("_", " ") in text.lower().replace("_", " ")


def _mentions(text: str, entry: Entry) -> bool:
    return _has_name(text, entry) or any(_has(text, value) for value in _values(entry))


def _claims(text: str, entry: Entry, siblings: list[Entry]) -> bool:
    return _has_name(text, entry) and (not siblings or _singles_out(text, entry, siblings))


def _singles_out(text: str, entry: Entry, siblings: list[Entry]) -> bool:
    """Among several calls of one tool, only a value of its own shows that this one is meant."""
    own = set(_values(entry)).difference(*map(_values, siblings))
    return any(_has(text, value) for value in own)


def _is_same(one: Entry, other: Entry) -> bool:
    return (one.target, change_of(one).identity) == (other.target, change_of(other).identity)
