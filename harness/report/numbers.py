"""Figures, for people and for JSON. An unknown one never looks like 0."""

from decimal import Decimal

from harness.core.text import count


def figure(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def as_float(amount: Decimal | None) -> float | None:
    return None if amount is None else float(amount)


def as_decimal(amount: float | None) -> Decimal | None:
    """By way of its shortest text, which gives back any amount of up to 15 digits."""
    return None if amount is None else Decimal(str(amount))


def resized(size: int, before: int | None) -> str:
    """What a new recording did to a cassette's size."""
    return count(size, "exchange") + ("" if before in (None, size) else f" (it had {before})")
