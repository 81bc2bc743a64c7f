"""Format counts and convert amounts of money. An unknown value is never shown as zero."""

from decimal import Decimal

from harness.core.text import count


def format_count(number: int | None) -> str:
    """Return the number with thousands separators, or "unknown" for None."""
    return "unknown" if number is None else f"{number:,}"


def as_float(amount: Decimal | None) -> float | None:
    """Convert an amount of money to a float, for JSON."""
    return None if amount is None else float(amount)


def as_decimal(amount: float | None) -> Decimal | None:
    """Reverse `as_float`. Going through `str` restores any amount of up to 15 digits exactly."""
    return None if amount is None else Decimal(str(amount))


def describe_size(size: int, before: int | None) -> str:
    """Describe the size of a new recording, and the cassette's previous size if that was different."""
    if before in (None, size):
        return count(size, "exchange")
    return f"{count(size, 'exchange')} (it had {before})"
