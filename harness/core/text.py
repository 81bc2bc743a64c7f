"""Putting recorded text and figures into messages."""

import json
import re
from decimal import Decimal

from harness.core.exchange import Json

# Controls, line separators, direction overrides and lone surrogates: all that a terminal would act on.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def as_typed(text: str) -> str:
    """An argument or a variable as the UTF-8 that it was, where an ASCII locale has escaped its bytes."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        return text


def clip(text: str, width: int = 100) -> str:
    return inert(text if len(text) <= width else text[: width - 3] + "...")


def brief(value: Json, width: int = 100) -> str:
    return clip(json.dumps(value, ensure_ascii=False, default=str), width)


def dollars(amount: Decimal | None) -> str:
    """Cents, or as many more places as it takes to show four significant digits of a small sum."""
    if amount is None:
        return "unknown"
    places = max(4, 3 - amount.adjusted()) if amount else 2
    whole, _, fraction = f"{amount:,.{places}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun.endswith(("ch", "ss")) else "s")


def listed(items: list[str], most: int = 8) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
