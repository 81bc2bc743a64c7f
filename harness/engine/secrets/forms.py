"""The search for the secrets that are known, in each way of writing them."""

import re
from collections.abc import Iterator

from harness.engine.secrets.rules import Found

_ESCAPED_IN_JSON = re.compile(r'["\\\x00-\x1f]')
_IN_NUMBER = re.compile(r"(?<=\w)|(?<=\d\.)")
_NUMBER_GOES_ON = re.compile(r"\w|\.\d")


class Forms:
    """Finds any of a growing number of strings, at a cost that stops growing with their number."""

    _DIRECT, _GRAM, _STRIDE = 48, 4, 5

    def __init__(self) -> None:
        self.forms: dict[str, str] = {}
        """From each way of writing a secret to the secret."""
        self.needs_escapes = False
        """Whether any of them would be written otherwise inside JSON."""
        self._direct: list[str] = []
        self._grams: dict[str, set[tuple[int, int]]] = {}

    def add(self, form: str, value: str) -> None:
        self.forms[form] = value
        self.needs_escapes |= bool(_ESCAPED_IN_JSON.search(form))
        window = self._GRAM + self._STRIDE - 1
        if len(self._direct) < self._DIRECT or len(form) < window:
            self._direct.append(form)
            return
        # Wherever the form stands, one of these grams falls on a multiple of the stride.
        first = (len(form) - window) // 2
        for offset in range(first, first + self._STRIDE):
            self._grams.setdefault(form[offset : offset + self._GRAM], set()).add((offset, len(form)))

    def may_be_in(self, text: str) -> bool:
        return any(map(text.__contains__, self._direct)) or bool(self._grams and any(self._by_grams(text)))

    def find(self, text: str) -> list[Found]:
        places = list(self._by_grams(text)) if self._grams else []
        for form in self._direct:
            at = text.find(form)
            while at >= 0:
                places.append((at, form))
                at = text.find(form, at + len(form))
        if not places:
            return []
        return [
            Found(start, start + len(form), self.forms[form])
            for start, form in places
            if not (form.isdigit() and _in_longer_number(text, start, start + len(form)))
        ]

    def _by_grams(self, text: str) -> Iterator[tuple[int, str]]:
        for at in range(0, len(text), self._STRIDE):
            for offset, length in self._grams.get(text[at : at + self._GRAM], ()):
                form = text[at - offset : at - offset + length]
                if at >= offset and form in self.forms:
                    yield at - offset, form


def _in_longer_number(text: str, start: int, end: int) -> bool:
    return bool(_IN_NUMBER.match(text, start) or _NUMBER_GOES_ON.match(text, end))
