"""Format a comparison of two runs for `harness diff`, as text or as JSON."""

from itertools import groupby

from harness.core.exchange import Json
from harness.core.text import clip, count, dollars, inert
from harness.report.comparison import Change, Comparison, Side
from harness.report.numbers import as_float, format_change, format_count

_MAX_STEPS = 10
_MAX_LINES = 6


def as_json(comparison: Comparison) -> dict[str, Json]:
    """Return the whole comparison as a JSON object."""
    first = comparison.changes[0] if comparison.changes else None
    return {
        "same": comparison.same,
        "same_outcome": comparison.same_outcome,
        "same_effects": comparison.same_effects,
        "parts_at": first and {"a": first.a, "b": first.b},
        "changes": [
            {"a": change.a, "b": change.b, "part": change.part, "text": change.text}
            for change in comparison.changes
        ],
        "output_changes": comparison.output_changes,
        "a": _side_as_json(comparison.a),
        "b": _side_as_json(comparison.b),
    }


def as_text(comparison: Comparison) -> str:
    """Return the comparison as text for a terminal. Long lists of differences are cut short."""
    a, b = comparison.a, comparison.b
    lines = [f"A: {inert(a.name)}", f"B: {inert(b.name)}", "", *_step_lines(comparison.changes), ""]
    status = f"both {a.status}" if a.status == b.status else f"A {a.status}, B {b.status}"
    if "unknown" in (a.status, b.status):
        lines.append(f"Outcome: {status}; a file that stores no outcome has no output to compare")
    elif comparison.output_changes:
        lines += [f"Outcome: {status}; the output differs", *_indent_and_limit(comparison.output_changes)]
    else:
        lines.append(f"Outcome: {status}; the output is the same")
    return "\n".join([*lines, *_effect_lines(a, b), "", _totals_table(a, b)])


def _side_as_json(side: Side) -> dict[str, Json]:
    fields = {name: value for name, value in vars(side).items() if name != "spend"}
    return {**fields, "spend_usd": as_float(side.spend)}


def _step_lines(changes: list[Change]) -> list[str]:
    if not changes:
        return ["Every step is the same."]
    groups = groupby(changes, lambda change: (change.a, change.b))
    steps = [(_step_label(*indexes), list(group)) for indexes, group in groups]
    lines = [f"They diverge at {steps[0][0]}. {count(len(changes), 'change')} in all, as [-A-]{{+B+}}:"]
    for label, group in steps[:_MAX_STEPS]:
        lines += [label, *_indent_and_limit([_change_line(change) for change in group])]
    if len(steps) > _MAX_STEPS:
        lines.append(f"and {count(len(steps) - _MAX_STEPS, 'more step')}. --json lists them all.")
    return lines


def _change_line(change: Change) -> str:
    if change.part in ("request", "result"):
        return f"{change.part} {change.text}"
    return change.text


def _step_label(a: int | None, b: int | None) -> str:
    if a == b:
        return f"step {a}"
    return ", ".join(f"step {step} of {name}" for name, step in (("A", a), ("B", b)) if step is not None)


def _indent_and_limit(lines: list[str]) -> list[str]:
    kept = lines[:_MAX_LINES]
    if len(lines) > _MAX_LINES:
        kept.append(f"and {len(lines) - _MAX_LINES} more")
    return [f"  {line}" for line in kept]


def _effect_lines(a: Side, b: Side) -> list[str]:
    effects = _label_by_side(a.effects, b.effects)
    undeclared = _label_by_side(a.undeclared, b.undeclared)
    if not effects and not undeclared:
        return ["Effects: the same"]
    lines = []
    if effects:
        lines += ["Effects: they differ", *_indent_and_limit(effects)]
    if undeclared:
        lines.append("Effects: these calls differ, and a cassette does not say whether they are effects")
        lines += [*_indent_and_limit(undeclared), "  Name each function in --reads or --effects."]
    return lines


def _label_by_side(in_a: list[str], in_b: list[str]) -> list[str]:
    return [f"only in A: {call}" for call in in_a] + [f"only in B: {call}" for call in in_b]


def _totals_table(a: Side, b: Side) -> str:
    from tabulate import tabulate

    counts: list[tuple[str, int | None, int | None]] = [
        ("model calls", a.model_calls, b.model_calls),
        ("tool calls", a.tool_calls, b.tool_calls),
    ]
    for target in {**a.calls, **b.calls}:
        if target != "model" and a.calls.get(target) != b.calls.get(target):
            counts.append((f"- {clip(target, 60)}", a.calls.get(target, 0), b.calls.get(target, 0)))
    counts += [
        ("input tokens", a.input_tokens, b.input_tokens),
        ("output tokens", a.output_tokens, b.output_tokens),
    ]
    rows = [
        [name, format_count(old), format_count(new), format_change(old, new)] for name, old, new in counts
    ]
    rows.append(["spend", dollars(a.spend), dollars(b.spend), format_change(a.spend, b.spend)])
    alignment = ("left", "right", "right", "right")
    return tabulate(rows, ("", "A", "B", "change"), disable_numparse=True, colalign=alignment)
