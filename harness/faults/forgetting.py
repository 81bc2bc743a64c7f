"""Finds the ids in a summary, and takes them out of a model's reply.

Each id that is taken out leaves a marker, such as `omitted_kqzd`. The marker does not reveal the id, but is
always the same for one id, so that the journal shows where the agent went on without it.
"""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from harness.core.effects import leaves
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading
from harness.dialects.base import Dialect
from harness.dialects.values import parse

MARKER = lazy_regex(r"omitted_[a-z]{6}")

_TOKEN = lazy_regex(r"[A-Za-z0-9]+(?:[-_][A-Za-z0-9]+)*")
_ADDRESS = lazy_regex(r"\b[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+")
_NOT_AN_ID = lazy_regex(
    r"(?i)\d+(?:st|nd|rd|th|[kmgt]?b|[mk]?[gms]|h|d|x|k|min|[ap]m)|\d+(?:-[a-z]+)+|v\d+|\d{4}-\d\d-\d\dT\d+"
    r"|\d+Z|SECRET_.*|(?:call|toolu)_\w+"
).fullmatch
_NUMBERED = lazy_regex(
    r"(?i)(?:#|\b(?:id|no|number|order|ticket|account|invoice|case|customer|user|booking|ref\w*ce)\b)"
    r"[ :#.*`]{0,4}(\d{2,}(?:-\d+)*)(?![\w-]|[.,]\d)"
)
_ID_FIELD = lazy_regex(r"""(?:\b(?:id|ID)|_id|[a-z]Id)\\*["']?\s*[:=]\s*\\*["']?([\w-]{2,})""")
_ESCAPED_SPACE = lazy_regex(r"\\+[nrt]")
_NOT_VALUES = frozenset({"null", "None", "true", "false", "True", "False", "the", "unknown"})


def ids_in(summary: str, request: Json) -> list[str]:
    """Return the ids that a summary has taken from the body of its request.

    An id is a word with letters and digits, an email address, or a value that is labelled as an id. An
    amount, a date or a redacted secret is not one.
    """
    source = text_of(request)
    words = (
        word for word in _TOKEN.findall(summary) if re.search(r"\d", word) and re.search("[A-Za-z]", word)
    )
    labelled = [*_NUMBERED.findall(summary), *_ID_FIELD.findall(f"{summary}\n{source}")]
    return [
        value
        for value in dict.fromkeys([*_ADDRESS.findall(summary), *words, *labelled])
        if not _NOT_AN_ID(value) and value not in _NOT_VALUES and not MARKER.fullmatch(value)
        if holds(summary, value) and holds(source, value)
    ]


def text_of(value: Json) -> str:
    """Return the strings and numbers of a JSON value as one text, with escaped line breaks as real ones."""
    return _ESCAPED_SPACE.sub("\n", "\n".join(leaves(value)))


def said_in(reading: Reading) -> str:
    """Return the text and the tool arguments of a model's reply as one text."""
    return text_of([reading.text, *(call.arguments for call in reading.tool_calls)])


def holds(text: str, value: str) -> bool:
    """Return whether a text has an id, other than as a part of a longer one."""
    return value in text and _pattern([value]).search(text) is not None


def marker_for(value: str) -> str:
    """Return what stands in a text for an id that has been taken out of it."""
    number = zlib.crc32(value.encode(errors="replace"))
    return "omitted_" + "".join(chr(ord("a") + number // 26**place % 26) for place in range(6))


def without_ids(dialect: Dialect, request: HttpRequest, reading: Reading, ids: Collection[str]) -> HttpReply:
    """Return a model's reply with a marker in place of each of these ids."""
    pattern = _pattern(ids)

    def edit(text: str) -> str:
        return pattern.sub(lambda match: marker_for(match[0]), text)

    def edit_document(text: str) -> str:
        value = parse(text)
        if not isinstance(value, dict | list):
            return edit(text)
        edited = _edit_values(value, edit)
        return text if edited == value else json.dumps(edited)

    return dialect.write(
        request,
        text=edit_document(reading.text),
        tool_calls=[replace(call, arguments=edit_document(call.arguments)) for call in reading.tool_calls],
        finish=reading.finish or "stop",
        usage=reading.usage,
        stored_id=reading.stored.id if reading.stored else None,
    )


def with_ids(value: Json, ids: Iterable[str]) -> Json:
    """Return a JSON value with these ids back in the places of their markers."""
    by_marker = {marker_for(known): known for known in ids}
    return _edit_values(value, lambda text: MARKER.sub(lambda match: by_marker.get(match[0], match[0]), text))


def _pattern(ids: Iterable[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
    return re.compile(rf"(?<![A-Za-z0-9])(?:{choices})(?![A-Za-z0-9]|[-.]\d)")


def _edit_values(value: Json, edit: Callable[[str], str]) -> Json:
    """Edit the keys, strings and whole numbers of a JSON value. A number that is edited becomes a string."""
    if isinstance(value, dict):
        return {edit(name): _edit_values(item, edit) for name, item in value.items()}
    if isinstance(value, list):
        return [_edit_values(item, edit) for item in value]
    if type(value) in (str, int) and (edited := edit(str(value))) != str(value):
        return edited
    return value
