"""Helpers that format recorded text and numbers for messages."""

import json
from collections.abc import Iterable
from decimal import Decimal

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex

# What a terminal would act on: control characters, line separators, direction overrides, lone surrogates.
_UNSAFE = lazy_regex("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Escape control characters, so that the text is a single line that is safe to print in a terminal."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def as_typed(text: str) -> str:
    """Recover the UTF-8 text of an argument or a variable whose bytes an ASCII locale has escaped."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        return text


def clip(text: str, width: int = 100) -> str:
    """Shorten text to `width` characters, and make it safe to print."""
    return inert(text if len(text) <= width else text[: width - 3] + "...")


def brief(value: Json, width: int = 100) -> str:
    """Format a value as JSON, shortened to `width` characters."""
    return clip(json.dumps(value, ensure_ascii=False, default=str), width)


def dollars(amount: Decimal | None) -> str:
    """Format an amount in USD. It shows cents, or up to four significant digits of a small amount."""
    if amount is None:
        return "unknown"
    places = max(4, 3 - amount.adjusted()) if amount else 2
    whole, _, fraction = f"{amount:,.{places}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def count(number: int, noun: str) -> str:
    """Format a number with a noun in the singular or plural, as in "1 call" and "2 branches"."""
    if number == 1:
        return f"{number:,} {noun}"
    suffix = "es" if noun.endswith(("ch", "ss")) else "s"
    return f"{number:,} {noun}{suffix}"


def listed(items: list[str], most: int = 8) -> str:
    """Join items with commas. Those after the first `most` are summarised as "and N more"."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def distinct(values: Iterable[str | None]) -> tuple[str, ...]:
    """Return the values that are not empty, sorted and without repeats, as a header stores them."""
    return tuple(sorted(set(filter(None, values))))
