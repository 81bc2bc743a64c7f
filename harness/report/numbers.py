"""Format counts and convert amounts of money. An unknown value is never shown as zero."""

from decimal import Decimal

from harness.core.text import count, dollars


def format_count(number: int | None) -> str:
    """Return the number with thousands separators, or "unknown" for None."""
    return "unknown" if number is None else f"{number:,}"


def format_change(old: int | Decimal | None, new: int | Decimal | None) -> str:
    """Format the change in a count or an amount of money, such as `+100 (+25%)`."""
    if old is None or new is None:
        return "unknown"
    if old == new:
        return "none"
    size = abs(new - old)
    sign = "+" if new > old else "-"
    amount = dollars(size) if isinstance(size, Decimal) else f"{size:,}"
    if not old:
        return f"{sign}{amount}"
    return f"{sign}{amount} ({(new - old) / old:+.0%})"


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
