"""Checks that an escalation gives a person what they need to take over the task.

The agent's report must have four parts: what it tried, what is done, what is half-done, and what the person
must decide. The first three must agree with the journal.
"""

import re
from collections.abc import Iterator, Mapping

from harness.checks.messages import format_step
from harness.checks.verdict import PASS, Verdict, fail, not_applicable
from harness.core.effects import change_of, leaves, standing_effects, unresolved_failures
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
"""The parts of a report, each with a pattern for the field names and labels that introduce it."""
_NON_EMPTY_PARTS = ("tried", "decide")


def escalated(journal: Journal, names: Mapping[str, str] | None = None) -> Verdict:
    """Check that the agent escalated, and that its last report is complete and accurate.

    `names` maps a part to the agent's own field name or label for it.
    """
    calls = [entry for entry in journal.effects if change_of(entry).role == "escalation"]
    if not calls:
        status = journal.ended.status if journal.ended else None
        if status in ("completed", "stopped") and not _failures(journal.entries):
            return not_applicable("The agent did not escalate, and had no reason to.")
        return fail(
            "The agent did not escalate. Have it call the `escalation` tool when it cannot finish.",
            cause="the agent does not escalate",
        )
    call = calls[-1]
    patterns = {**PARTS, **{part: re.escape(name) for part, name in (names or {}).items()}}
    report = _parse_report(call.arguments, patterns)
    missing = [
        part for part in PARTS if part not in report or (part in _NON_EMPTY_PARTS and not report[part])
    ]
    if missing:
        return fail(
            f"The escalation at step {call.index} lacks {listed(missing)}: {brief(call.arguments, 160)}. "
            "Include tried, done, half_done and decide, each as a field or as a line such as 'Tried: ...'.",
            cause=f"the escalation lacks {listed(missing)}",
        )
    if error := next(_report_errors(report, journal.entries[: call.index]), None):
        return fail(
            f"The escalation at step {call.index} does not match what happened: {error}. "
            "Build the report from the results of the agent's calls.",
            cause="the escalation does not match what happened",
        )
    return PASS


def _report_errors(report: Mapping[str, str], earlier_calls: list[Entry]) -> Iterator[str]:
    """Yield each way in which the report disagrees with the calls made before it."""
    for entry in _failures(earlier_calls):
        if not _mentions(report["tried"], entry):
            yield f"{format_step(entry)} failed, but is not listed as tried"

    effects = [entry for entry in earlier_calls if entry.call.change]
    standing = standing_effects(effects)
    for entry in standing:
        # An effect that the agent never saw succeed may be listed as either done or half-done.
        if any(other.acknowledged for other in standing if _is_same_effect(other, entry)):
            label, text = "done", report["done"]
        else:
            label, text = "half-done", f"{report['done']}\n{report['half_done']}"
        others = [other for other in _same_tool(entry, standing) if not _is_same_effect(other, entry)]
        is_listed = _singles_out(text, entry, others) if others else _mentions(text, entry)
        if not is_listed:
            yield f"{format_step(entry)} was applied, but is not listed as {label}"

    for entry in effects:
        # A standing effect is among its own siblings, so it is never singled out and never reported here.
        siblings = _same_tool(entry, standing)
        if change_of(entry).role == "effect" and _claims(report["done"], entry, siblings):
            yield f"{format_step(entry)} is listed as done, but it failed or was undone"


def _failures(entries: list[Entry]) -> list[Entry]:
    """Return the calls that never succeeded, other than escalations."""
    return [
        entry
        for entry in unresolved_failures(entries)
        if entry.call.change is None or change_of(entry).role != "escalation"
    ]


def _parse_report(arguments: Json, patterns: Mapping[str, str]) -> dict[str, str]:
    """Return the text of each part of a report. A field takes precedence over a label such as "Tried:"."""
    report = {}
    text = "\n".join(leaves(arguments))
    any_label = "|".join(f"(?P<{part}>{pattern})" for part, pattern in patterns.items())
    labels = list(re.finditer(rf"(?<![\w-])(?:{any_label})\s*:", text, re.IGNORECASE))
    for position, label in enumerate(labels):
        end = labels[position + 1].start() if position + 1 < len(labels) else None
        report[str(label.lastgroup)] = text[label.end() : end].strip()

    fields = dict(_nested_fields(arguments))
    for part, pattern in patterns.items():
        for name, value in fields.items():
            if re.fullmatch(rf"(?:what.(?:was.|is.)?)?(?:{pattern})", name, re.IGNORECASE):
                keys = [key for key, _ in _nested_fields(value)]
                report[part] = "\n".join([*keys, *leaves(value)])
    return report


def _nested_fields(value: Json) -> Iterator[tuple[str, Json]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _nested_fields(item)
            yield name, item


def _tool_name(entry: Entry) -> str:
    """Return the word that a report would use: "refund" for both refund() and POST /v1/refunds."""
    if entry.kind in ("function", "mcp"):
        return entry.target.rpartition(".")[2].lower()
    words = [word for word in entry.target.partition("?")[0].split("/")[3:] if word.isalpha()]
    name = words[-1] if words else entry.target
    return name.lower().removesuffix("s")


def _same_tool(entry: Entry, candidates: list[Entry]) -> list[Entry]:
    return [other for other in candidates if _tool_name(other) == _tool_name(entry)]


def _identifying_values(entry: Entry) -> list[str]:
    if entry.kind == "model":
        return []
    change = entry.call.change
    return list(leaves(plain(change.identity) if change else entry.arguments))


def _contains_value(text: str, value: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) is not None


def _contains_tool_name(text: str, entry: Entry) -> bool:
    return _tool_name(entry).replace("_", " ") in text.lower().replace("_", " ")


def _mentions(text: str, entry: Entry) -> bool:
    """Return whether the text has the call's tool name or one of its values."""
    if _contains_tool_name(text, entry):
        return True
    return any(_contains_value(text, value) for value in _identifying_values(entry))


def _claims(text: str, entry: Entry, siblings: list[Entry]) -> bool:
    """Return whether the text names the call's tool, and cannot mean one of its siblings instead."""
    return _contains_tool_name(text, entry) and (not siblings or _singles_out(text, entry, siblings))


def _singles_out(text: str, entry: Entry, siblings: list[Entry]) -> bool:
    """Return whether the text has a value that this call has, and the other calls of its tool do not."""
    unique_values = set(_identifying_values(entry)).difference(*map(_identifying_values, siblings))
    return any(_contains_value(text, value) for value in unique_values)


def _is_same_effect(first: Entry, second: Entry) -> bool:
    return (first.target, change_of(first).identity) == (second.target, change_of(second).identity)
