"""Truncates text and tool arguments at a point where the rest looks complete but means something else."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from harness.core.lazy import lazy_regex
from harness.core.usage import ToolCall
from harness.dialects.values import parse

_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?"
_NUMBER_IN_TEXT = lazy_regex(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_JSON_TOKEN = lazy_regex(rf'"(?P<string>(?:[^"\\]|\\.)*)"(?P<key>\s*:)?|(?P<number>{_NUMBER})')
# Matches one character of a JSON string, so that no cut falls inside an escape or a surrogate pair.
_JSON_CHARACTER = lazy_regex(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.", re.DOTALL)


def cut_text(text: str) -> str | None:
    """Cut the text in the middle of its last long number, or else after two thirds of its length.

    Return None if the text is too short to cut.
    """
    for match in reversed(list(_NUMBER_IN_TEXT.finditer(text))):
        if shorter := _cut_number(match[0]):
            return text[: match.start()] + shorter
    text = text.rstrip()
    return text[: len(text) * 2 // 3].rstrip() or None


def cut_calls(calls: Sequence[ToolCall]) -> list[ToolCall] | None:
    """Cut the last call whose arguments can be cut, and drop the calls after it. Return None if none can."""
    for position, call in reversed(list(enumerate(calls))):
        if (arguments := cut_arguments(call.arguments)) is not None:
            return [*calls[:position], replace(call, arguments=arguments)]
    return None


def cut_arguments(arguments: str) -> str | None:
    """Cut JSON text in the middle of the last value that is long enough.

    Return None if the text is not JSON, or its value is empty.
    """
    value = parse(arguments)
    if not value:
        return None
    for match in reversed(list(_JSON_TOKEN.finditer(arguments))):
        if match["number"] and (shorter := _cut_number(match["number"])):
            return arguments[: match.start()] + shorter
        if match["string"] and not match["key"]:
            characters = _JSON_CHARACTER.findall(match["string"])
            if kept := characters[: len(characters) * 2 // 3]:
                return arguments[: match.start("string")] + "".join(kept)
    # No value is long enough to cut (they are single digits, booleans and so on), so drop them all.
    return arguments.lstrip()[0] if isinstance(value, dict | list) else None


def _cut_number(number: str) -> str | None:
    """Return about the first half of a number, provided that its value differs: 12.50 is not cut to 12.5."""
    value = Decimal(number.replace(",", ""))
    for length in sorted(range(1, len(number)), key=lambda length: abs(length - len(number) // 2)):
        prefix = number[:length]
        if prefix[-1].isdigit() and Decimal(prefix.replace(",", "")) != value:
            return prefix
    return None
