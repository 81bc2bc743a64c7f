"""A comparison, as `harness diff` prints it."""

from dataclasses import asdict
from decimal import Decimal
from itertools import groupby

from harness.core.exchange import Json
from harness.core.text import clip, count, dollars, inert
from harness.report.comparison import Change, Comparison, Side
from harness.report.numbers import as_float, figure

_STEPS_SHOWN = 10
_LINES_SHOWN = 6


def as_json(comparison: Comparison) -> dict[str, Json]:
    first = comparison.changes[0] if comparison.changes else None
    return {
        "same": comparison.same,
        "same_outcome": comparison.same_outcome,
        "same_effects": comparison.same_effects,
        "parts_at": first and {"a": first.a, "b": first.b},
        "changes": [asdict(change) for change in comparison.changes],
        "output_changes": comparison.output_changes,
        "a": _side(comparison.a),
        "b": _side(comparison.b),
    }


def as_text(comparison: Comparison) -> str:
    a, b = comparison.a, comparison.b
    lines = [f"A: {inert(a.name)}", f"B: {inert(b.name)}", "", *_steps(comparison.changes), ""]
    status = f"both {a.status}" if a.status == b.status else f"A {a.status}, B {b.status}"
    if "unknown" in (a.status, b.status):
        lines.append(f"Outcome: {status}; a file that stores no outcome has no output to compare")
    else:
        verdict = "differs" if comparison.output_changes else "is the same"
        lines += [f"Outcome: {status}; the output {verdict}", *_some(comparison.output_changes)]
    return "\n".join([*lines, *_effects(a, b), "", _table(a, b)])


def _side(side: Side) -> dict[str, Json]:
    fields = {name: value for name, value in vars(side).items() if name != "spend"}
    return {**fields, "spend_usd": as_float(side.spend)}


def _steps(changes: list[Change]) -> list[str]:
    if not changes:
        return ["Every step is the same."]
    steps = [(_place(*key), list(group)) for key, group in groupby(changes, lambda one: (one.a, one.b))]
    lines = [f"They part at {steps[0][0]}. {count(len(changes), 'change')} in all, as [-A-]{{+B+}}:"]
    for place, group in steps[:_STEPS_SHOWN]:
        labelled = (
            f"{one.part} {one.text}" if one.part in ("request", "result") else one.text for one in group
        )
        lines += [place, *_some(list(labelled))]
    if len(steps) > _STEPS_SHOWN:
        lines.append(f"and {count(len(steps) - _STEPS_SHOWN, 'more step')}. --json lists them all.")
    return lines


def _place(a: int | None, b: int | None) -> str:
    if a == b:
        return f"step {a}"
    return ", ".join(f"step {step} of {name}" for name, step in (("A", a), ("B", b)) if step is not None)


def _some(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - _LINES_SHOWN} more"] * (len(lines) > _LINES_SHOWN)
    return [f"  {line}" for line in (*lines[:_LINES_SHOWN], *more)]


def _effects(a: Side, b: Side) -> list[str]:
    known, unsure = (
        [f"only in {name}: {one}" for name, side in (("A", a), ("B", b)) for one in getattr(side, field)]
        for field in ("effects", "undeclared")
    )
    if not known and not unsure:
        return ["Effects: the same"]
    lines = ["Effects: they differ", *_some(known)] if known else []
    if unsure:
        lines.append("Effects: these calls differ, and a cassette does not say whether they are effects")
        lines += [*_some(unsure), "  Name each function in --reads or --effects."]
    return lines


def _table(a: Side, b: Side) -> str:
    from tabulate import tabulate

    figures: list[tuple[str, int | None, int | None]] = [
        ("model calls", a.model_calls, b.model_calls),
        ("tool calls", a.tool_calls, b.tool_calls),
    ]
    for target in {**a.calls, **b.calls}:
        if target != "model" and a.calls.get(target) != b.calls.get(target):
            figures.append((f"- {clip(target, 60)}", a.calls.get(target, 0), b.calls.get(target, 0)))
    figures += [
        ("input tokens", a.input_tokens, b.input_tokens),
        ("output tokens", a.output_tokens, b.output_tokens),
    ]
    rows = [[name, figure(old), figure(new), _growth(old, new)] for name, old, new in figures]
    rows.append(["spend", dollars(a.spend), dollars(b.spend), _growth(a.spend, b.spend)])
    aligned = ("left", "right", "right", "right")
    return tabulate(rows, ("", "A", "B", "change"), disable_numparse=True, colalign=aligned)


def _growth(old: int | Decimal | None, new: int | Decimal | None) -> str:
    if old is None or new is None:
        return "unknown"
    if old == new:
        return "none"
    size = abs(new - old)
    amount = dollars(size) if isinstance(size, Decimal) else f"{size:,}"
    return f"{'+' if new > old else '-'}{amount}" + (f" ({(new - old) / old:+.0%})" if old else "")
