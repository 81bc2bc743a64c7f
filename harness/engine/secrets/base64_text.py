"""Finds base64 that decodes to text, such as a file from GitHub's API, so that it can be searched."""

import base64
import binascii
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from harness.core.lazy import lazy_regex
from harness.engine.secrets.vendors import long_words

_ALPHABET = string.ascii_letters + string.digits + "+/_-"
_LINE = lazy_regex(r"[\w+/-]++", re.ASCII)
_BREAK = lazy_regex(r"(?:\r?\n|(?:\\{1,8}+r)?\\{1,8}+n)[ \t]*+")
_PADDING = lazy_regex(r"={0,2}")
_WRAPPED_WIDTHS = (60, 64, 76)
_FROM_URL_SAFE = str.maketrans("-_", "+/")
_CONTROL = lazy_regex(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\x7f]").search
_BEGINS_AS_TEXT = lazy_regex(
    rb"(?>(?:[\t\n\r -~]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xf4][\x80-\xbf]{2,3})*)(?:[\xc2-\xf4][\x80-\xbf]?)?"
).fullmatch
_ENCODED_PLACEHOLDERS = ("X19TRUNSRVRf", "9fU0VDUkVU", "fX1NFQ1JFVF")
"""The base64 of "__SECRET_" at each of its three possible offsets."""
_HALVES = [half for marker in _ENCODED_PLACEHOLDERS for half in (marker[:5], marker[-5:])]
"""A line break can split only one half of a marker."""


class Encoded(NamedTuple):
    """A range of base64 in a text, what it decodes to, and how it is written."""

    start: int
    end: int
    text: str
    is_url_safe: bool
    is_padded: bool
    width: int
    line_break: str

    def written(self, text: str) -> str:
        """Return other text in base64 that is written in the same way."""
        encode = base64.urlsafe_b64encode if self.is_url_safe else base64.b64encode
        encoded = encode(text.encode(errors="replace")).decode()
        if not self.is_padded:
            encoded = encoded.rstrip("=")
        if not self.line_break:
            return encoded
        return self.line_break.join(
            encoded[at : at + self.width] for at in range(0, len(encoded), self.width)
        )


def decoded_text(encoded: str) -> str | None:
    """Return the text that some base64 decodes to, or None if it is not text."""
    bare = encoded.rstrip("=").translate(_FROM_URL_SAFE)
    try:
        text = base64.b64decode(bare + "=" * (-len(bare) % 4), validate=True).decode()
    except ValueError:
        return None
    return None if _CONTROL(text) else text


def begins_as_text(text: str, start: int) -> bool:
    """Return whether the long word at `start` may be part of the base64 of a text. This is fast."""
    if text[start - 1 : start] in ("+", "/"):
        start += -len(_word_before(text, start)) % 4
    try:
        return bool(_BEGINS_AS_TEXT(binascii.a2b_base64(text[start : start + 12].translate(_FROM_URL_SAFE))))
    except ValueError:
        return False


def may_hold_placeholder(text: str) -> bool:
    """Return whether the base64 in a text may hold a placeholder."""
    # Every marker has a V, and the search for one character is much the fastest.
    if "V" not in text or not any(map(text.__contains__, _HALVES)):
        return False
    joined = _BREAK.sub("", text)
    return any(marker in joined for marker in _ENCODED_PLACEHOLDERS)


def encoded_texts(text: str) -> Iterator[Encoded]:
    """Yield each range of base64 that decodes to text."""
    done = 0
    for start in long_words(text, text.encode("ascii", "replace")):
        if start < done or not begins_as_text(text, start):
            continue
        if text[start - 1 : start] in ("+", "/"):
            start -= len(_word_before(text, start))
        encoded, done = _read(text, start)
        if encoded:
            yield encoded


def _word_before(text: str, start: int) -> str:
    before = text[max(start - 64, 0) : start]
    return before[len(before.rstrip(_ALPHABET)) :]


def _read(text: str, start: int) -> tuple[Encoded | None, int]:
    """Read base64 that may be wrapped. Return it if it is text, and the offset up to which it was read."""
    first = _LINE.match(text, start)
    if first is None:
        return None, start
    lines, width, line_break = [first], len(first[0]), ""
    while width in _WRAPPED_WIDTHS and len(lines[-1][0]) == width:
        gap = _BREAK.match(text, lines[-1].end())
        line = gap and _LINE.match(text, gap.end())
        if not gap or not line or len(line[0]) > width:
            break
        lines.append(line)
        line_break = gap[0]
    for used in (lines, lines[:-1]):  # After a full line, the next one may be something else.
        joined = "".join(line[0] for line in used)
        if used and (decoded := decoded_text(joined)):
            padding = _PADDING.match(text, used[-1].end())
            assert padding is not None
            is_padded = bool(padding[0]) or len(joined) % 4 == 0
            is_url_safe = "-" in joined or "_" in joined or not is_padded
            line_break = line_break if len(used) > 1 else ""
            end = padding.end()
            return Encoded(start, end, decoded, is_url_safe, is_padded, width, line_break), end
    return None, lines[-1].end()
