"""Finds a target in a text as a whole token, for `found`."""

import re

from harness.core.lazy import lazy_regex

# Scripts that put no space between words, or that attach particles to them.
_UNSPACED = (
    r"\u0e00-\u0eff\u1000-\u109f\u1100-\u11ff\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3130-\u318f"
    r"\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
_LETTER = rf"[^\W_{_UNSPACED}]"
"""A letter or a digit that continues a word."""
_MINUS = r"[-\u2212]"
_CURRENCY = r"[$\u00a2-\u00a5\u20a0-\u20bf]"
_MAX_NUMBER_LENGTH = 40
_NUMBER = lazy_regex(r"\d+(?:[.,]\d+|['\u2019\u00a0\u202f]\d{3}(?!\d))+")
_ONE_NUMBER = lazy_regex(r"\d{1,3}(?:,\d{2,3})*,\d{3}(?:\.\d+)?|\d[^,]*(?:,\d{1,2})?")
"""Digits whose commas group them or mark the decimals. Any other commas separate the items of a list."""


def whole_tokens(target: str, text: str, body: str | None = None) -> list[str]:
    """Return each place where a text has the target, or the regex `body` instead, as a whole token.

    For example, A3 is not found in A30, XA3 or A3-1, and 250 is not found in -250, 1,250 or 250.5.
    """
    matches = _pattern(target, body).finditer(text)
    return [match[0] for match in matches if not _splits_a_number(match)]


def _pattern(target: str, body: str | None) -> re.Pattern[str]:
    before = after = ""
    if re.match(rf"{_LETTER}|_", target):
        before = rf"(?<!{_LETTER})(?<!{_LETTER}[-_])(?<!{_LETTER}__)"
    if re.search(rf"(?:{_LETTER}|_)$", target):
        after = rf"(?!_*{_LETTER})(?![-.]\d)"
    if re.match(rf"{_CURRENCY}?\d", target):
        before += rf"(?<!{_MINUS})(?<!{_MINUS}{_CURRENCY})(?<![\d\s]\.)(?<!^\.)"
    elif re.match(rf"{_MINUS}\d", target):
        before += rf"(?<!{_LETTER})"
    if re.search(r"\w@\w|[A-Za-z]\.[A-Za-z]{2}", target):  # An address, a host or a file's name.
        before += rf"(?<!{_LETTER}[.+])"
        after += rf"(?![-.]{_LETTER})"
    return re.compile(before + (body or re.escape(target)) + after)


def _splits_a_number(match: re.Match[str]) -> bool:
    """Return whether a match begins or ends in the middle of a number such as 12,50."""
    text, (start, end) = match.string, match.span()
    for number in _NUMBER.finditer(text, max(start - _MAX_NUMBER_LENGTH, 0), end + _MAX_NUMBER_LENGTH):
        if not any(number.start() < edge < number.end() for edge in (start, end)):
            continue
        is_in_a_word = re.match(_LETTER, text[max(number.start() - 1, 0) : number.start()])  # As in A3,250.
        if not is_in_a_word and _ONE_NUMBER.fullmatch(number[0]):
            return True
    return False
