"""Searches text for the secrets that are already known, in each form in which they may be written."""

import html
import json
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

from harness.core.lazy import lazy_regex
from harness.engine.secrets.rules import Found

_PLAIN = lazy_regex(r"[\w.~-]*", re.ASCII).fullmatch
_ESCAPED_IN_JSON = lazy_regex(r'["\\\x00-\x1f]')
_IN_NUMBER = lazy_regex(r"(?<=\w)|(?<=\d\.)")
_NUMBER_CONTINUES = lazy_regex(r"\w|\.\d")


class KnownSecrets:
    """A growing set of strings to search for, at a cost that stops growing with their number.

    The first strings, and any very short ones, are searched for directly. The rest are indexed by short
    substrings (grams), which are looked up at every `_STRIDE` characters of the text.
    """

    _DIRECT, _GRAM, _STRIDE = 48, 4, 5

    def __init__(self) -> None:
        self.forms: dict[str, str] = {}
        """Maps each written form of a secret to the secret itself."""
        self.needs_escapes = False
        """Whether any form has a character that JSON would escape."""
        self._direct: list[str] = []
        self._grams: dict[str, set[tuple[int, int]]] = {}

    def add(self, form: str, value: str) -> None:
        """Start searching for `form`, which is one way of writing the secret `value`."""
        self.forms[form] = value
        self.needs_escapes |= bool(_ESCAPED_IN_JSON.search(form))
        window = self._GRAM + self._STRIDE - 1
        if len(self._direct) < self._DIRECT or len(form) < window:
            self._direct.append(form)
            return
        # Wherever the form occurs in a text, one of these grams starts at a multiple of the stride.
        first = (len(form) - window) // 2
        for offset in range(first, first + self._STRIDE):
            self._grams.setdefault(form[offset : offset + self._GRAM], set()).add((offset, len(form)))

    def may_be_in(self, text: str) -> bool:
        """Return whether any form occurs in the text. This is faster than `find`."""
        return any(map(text.__contains__, self._direct)) or bool(self._grams and any(self._by_grams(text)))

    def find(self, text: str) -> list[Found]:
        """Return every occurrence, in no order. An all-digit secret is skipped inside a longer number."""
        matches = list(self._by_grams(text)) if self._grams else []
        for form in self._direct:
            position = text.find(form)
            while position >= 0:
                matches.append((position, form))
                position = text.find(form, position + len(form))
        if not matches:
            return []
        return [
            Found(start, start + len(form), self.forms[form])
            for start, form in matches
            if not (form.isdigit() and _in_longer_number(text, start, start + len(form)))
        ]

    def _by_grams(self, text: str) -> Iterator[tuple[int, str]]:
        for position in range(0, len(text), self._STRIDE):
            for offset, length in self._grams.get(text[position : position + self._GRAM], ()):
                form = text[position - offset : position - offset + length]
                if position >= offset and form in self.forms:
                    yield position - offset, form


def written_forms(value: str) -> list[str]:
    """Return the forms in which a secret may be written: as it is, and escaped for JSON, URLs or HTML."""
    forms = [value]
    if not _PLAIN(value):
        raw = value.encode(errors="surrogatepass")
        for ascii_only in (True, False):
            once = json.dumps(value, ensure_ascii=ascii_only)[1:-1]
            forms += [once, once.replace("/", "\\/"), json.dumps(once, ensure_ascii=False)[1:-1]]
        encoded = [quote(raw, safe=""), quote(raw), quote(raw, safe="!*'()"), quote_plus(raw)]
        forms += [*encoded, re.sub("%..", lambda code: code[0].lower(), encoded[0])]
        forms += [html.escape(value), raw.decode("latin-1")]
    return forms


def _in_longer_number(text: str, start: int, end: int) -> bool:
    return bool(_IN_NUMBER.match(text, start) or _NUMBER_CONTINUES.match(text, end))
