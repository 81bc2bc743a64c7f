"""Where to cut a reply so that what is left looks whole, but means something else."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from harness.core.usage import ToolCall
from harness.dialects.values import parse

_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{1,3})?"
_NUMBER_IN_TEXT = re.compile(r"[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?")
_JSON_TOKEN = re.compile(rf'"(?P<string>(?:[^"\\]|\\.)*)"(?P<key>\s*:)?|(?P<number>{_NUMBER})')
# One character as JSON writes it, so that no cut falls inside an escape or a surrogate pair.
_JSON_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.", re.DOTALL)


def cut_text(text: str) -> str | None:
    """The text up to the middle of its last long number, or else two thirds of it. None if too short."""
    for match in reversed(list(_NUMBER_IN_TEXT.finditer(text))):
        if shorter := _cut_number(match[0]):
            return text[: match.start()] + shorter
    text = text.rstrip()
    return text[: len(text) * 2 // 3].rstrip() or None


def cut_calls(calls: Sequence[ToolCall]) -> list[ToolCall] | None:
    """The calls up to the last whose arguments can be cut, with those cut."""
    for position, call in reversed(list(enumerate(calls))):
        if (arguments := cut_arguments(call.arguments)) is not None:
            return [*calls[:position], replace(call, arguments=arguments)]
    return None


def cut_arguments(arguments: str) -> str | None:
    """JSON text up to the middle of its last value that has one. None if it holds nothing, or is not JSON."""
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
    # Every value is a single digit, a flag or the like, so all that a cut can do is lose them.
    return arguments.lstrip()[0] if isinstance(value, dict | list) else None


def _cut_number(number: str) -> str | None:
    """About half of it, provided that this is another number: 12.50 is not cut to 12.5."""
    whole = Decimal(number.replace(",", ""))
    for length in sorted(range(1, len(number)), key=lambda length: abs(length - len(number) // 2)):
        start = number[:length]
        if start[-1].isdigit() and Decimal(start.replace(",", "")) != whole:
            return start
    return None
