"""Whether a run has got worse than an earlier one: dearer, longer, or finding less."""

from collections.abc import Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Literal, NamedTuple, TypedDict

from harness.core.text import clip, dollars, listed

DEFAULTS = {"spend": "10%", "calls": "0", "targets": "0"}
_ANY = "any"


class Figures(NamedTuple):
    spend: Decimal | None
    calls: int
    targets: Sequence[str] | None = None
    """Those that were found. None if none was sought, or if they cannot be compared."""


class Gate(TypedDict):
    """One comparison, in plain values that can travel from an xdist worker."""

    name: str
    before: str
    after: str
    tolerance: str
    verdict: Literal["pass", "fail"]
    message: str


def tolerances(given: object) -> dict[str, str]:
    """From a table, or from texts such as `spend=10%`. Raises ValueError."""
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
            raise ValueError(f'{name} takes a number from 0, a share such as "10%", or "any"')
    return table


def gates(before: Figures, after: Figures, tolerance: Mapping[str, str]) -> list[Gate]:
    allowed = {**DEFAULTS, **tolerance}
    found = [_spend(before.spend, after.spend, allowed["spend"])]
    is_worse = _exceeds(after.calls - before.calls, before.calls, allowed["calls"])
    found.append(_gate("calls", str(before.calls), str(after.calls), allowed["calls"], is_worse))
    if before.targets is not None and after.targets is not None:
        was, now = len(before.targets), len(after.targets)
        lost = listed([clip(one, 40) for one in before.targets if one not in after.targets])
        is_worse = _exceeds(was - now, was, allowed["targets"])
        found.append(_gate("targets", str(was), str(now), allowed["targets"], is_worse, f" Lost: {lost}."))
    return found


def _spend(before: Decimal | None, after: Decimal | None, tolerance: str) -> Gate:
    if before is not None and after is not None:
        is_worse = _exceeds(after - before, before, tolerance)
        return _gate("spend", dollars(before), dollars(after), tolerance, is_worse)
    gate = _gate("spend", dollars(before), dollars(after), tolerance, tolerance != _ANY)
    if gate["message"]:
        gate["message"] = (
            f"spend cannot be compared: it was {gate['before']} and is {gate['after']}. "
            'Give `prices`, or set its tolerance to "any".'
        )
    return gate


def _exceeds(loss: Decimal | int, base: Decimal | int, tolerance: str) -> bool:
    if tolerance == _ANY:
        return False
    amount = Decimal(tolerance.removesuffix("%"))
    return loss > (base * amount / 100 if tolerance.endswith("%") else amount)


def _gate(name: str, before: str, after: str, tolerance: str, is_worse: bool, detail: str = "") -> Gate:
    message = f"{name} went from {before} to {after}, beyond the tolerance of {tolerance}.{detail}"
    verdict: Literal["pass", "fail"] = "fail" if is_worse else "pass"
    return Gate(
        name=name,
        before=before,
        after=after,
        tolerance=tolerance,
        verdict=verdict,
        message=message * is_worse,
    )
