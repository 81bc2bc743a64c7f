"""Compares a run with an earlier one, to catch higher spend, more calls, fewer targets or other effects.

Each of the comparisons is a gate. Its tolerance is a number, a percentage, or "any".
"""

from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Literal, NamedTuple, TypedDict

from harness.core.text import clip, count, dollars, listed

DEFAULTS = {"spend": "10%", "calls": "0", "targets": "0", "effects": "0", "cases": "0"}
"""The default tolerance of each gate."""
_ANY = "any"


class Figures(NamedTuple):
    """The measurements of one run that the gates compare."""

    spend: Decimal | None
    calls: int
    targets: Sequence[str] | None = None
    """The targets that were found. None if the run looked for none, or if they cannot be compared."""
    billed_units: Mapping[Hashable, int] | None = None
    """How much the run used of each thing that has a price, such as one model's input tokens."""


class Gate(TypedDict):
    """The result of one comparison. It holds only plain values, so that an xdist worker can send it."""

    name: str
    before: str
    after: str
    tolerance: str
    verdict: Literal["pass", "fail"]
    message: str


def tolerances(given: object) -> dict[str, str]:
    """Parse tolerances from a mapping or from text such as `spend=10%`. Raise ValueError if invalid."""
    if isinstance(given, str | list | tuple):
        texts = [given] if isinstance(given, str) else given
        given = dict(part.partition("=")[::2] for text in texts for part in str(text).split(","))
    if not isinstance(given, Mapping):
        raise ValueError('it must be a table, such as {spend = "10%", calls = 2}')
    table = {str(name).strip(): str(value).strip() for name, value in given.items()}
    for name, value in table.items():
        if name not in DEFAULTS:
            raise ValueError(f"there is no gate called {clip(name)!r}. The gates are {', '.join(DEFAULTS)}")
        try:
            is_valid = value == _ANY or 0 <= Decimal(value.removesuffix("%")) < Decimal("Infinity")
        except InvalidOperation:
            is_valid = False
        if not is_valid:
            raise ValueError(f'{name} takes a number from 0, a percentage such as "10%", or "any"')
    return table


def gates(before: Figures, after: Figures, tolerance: Mapping[str, str]) -> list[Gate]:
    """Compare two runs, and return the result of each gate that applies."""
    allowed = {**DEFAULTS, **tolerance}
    results = [_spend_gate(before, after, allowed["spend"])]
    is_worse = exceeds(after.calls - before.calls, before.calls, allowed["calls"])
    results.append(_gate("calls", str(before.calls), str(after.calls), allowed["calls"], is_worse))
    if before.targets is not None and after.targets is not None:
        was, now = len(before.targets), len(after.targets)
        lost = listed([clip(target, 40) for target in before.targets if target not in after.targets])
        is_worse = exceeds(was - now, was, allowed["targets"])
        results.append(_gate("targets", str(was), str(now), allowed["targets"], is_worse, f" Lost: {lost}."))
    return results


def effects_gate(before: int, after: int, changes: Sequence[str], tolerance: Mapping[str, str]) -> Gate:
    """Judge the effects that were changed, added or dropped. `before` and `after` count all effects."""
    allowed = {**DEFAULTS, **tolerance}["effects"]
    is_worse = exceeds(len(changes), before, allowed)
    now = f"{after} with {count(len(changes), 'change')}" if changes else str(after)
    gate = _gate("effects", str(before), now, allowed, is_worse)
    if is_worse:
        gate["message"] = "\n    ".join([f"effects differ, beyond the tolerance of {allowed}:", *changes])
    return gate


def _spend_gate(old: Figures, new: Figures, tolerance: str) -> Gate:
    before, after = old.spend, new.spend
    if before is not None and after is not None:
        is_worse = exceeds(after - before, before, tolerance)
        return _gate("spend", dollars(before), dollars(after), tolerance, is_worse)
    may_be_worse = tolerance != _ANY and not _uses_no_more(old.billed_units, new.billed_units, tolerance)
    gate = _gate("spend", dollars(before), dollars(after), tolerance, may_be_worse)
    if gate["message"]:
        gate["message"] = (
            f"spend cannot be compared: it was {gate['before']} and is {gate['after']}. "
            'Give `prices`, or set its tolerance to "any".'
        )
    return gate


def _uses_no_more(
    before: Mapping[Hashable, int] | None, after: Mapping[Hashable, int] | None, tolerance: str
) -> bool:
    """Return whether the spend is within its tolerance whatever the prices are."""
    if before is None or after is None:
        return False
    share = tolerance if tolerance.endswith("%") else "0"
    return not any(
        exceeds(used - before.get(unit, 0), before.get(unit, 0), share) for unit, used in after.items()
    )


def exceeds(loss: Decimal | int, base: Decimal | int, tolerance: str) -> bool:
    """Return whether a worsening by `loss` is beyond the tolerance. A percentage is relative to `base`."""
    if tolerance == _ANY:
        return False
    amount = Decimal(tolerance.removesuffix("%"))
    if tolerance.endswith("%"):
        amount = base * amount / 100
    return loss > amount


def _gate(name: str, before: str, after: str, tolerance: str, is_worse: bool, detail: str = "") -> Gate:
    gate = Gate(name=name, before=before, after=after, tolerance=tolerance, verdict="pass", message="")
    if is_worse:
        gate["verdict"] = "fail"
        gate["message"] = (
            f"{name} went from {before} to {after}, beyond the tolerance of {tolerance}.{detail}"
        )
    return gate
