"""Reads the `redact` option. Each entry is a field's name, a JSON path, a regex or a secret itself."""

import re
from collections.abc import Mapping, Sequence

from harness.core.errors import UsageError
from harness.core.lazy import lazy_regex
from harness.engine.secrets import rules

_IDENTIFIER = lazy_regex(r"[A-Za-z]+(?:[-_][A-Za-z]+)*").fullmatch
_ONLY_A_NAME = lazy_regex(r"[xX]-[\w-]+|[A-Z]+(?:_[A-Z0-9]+)+|[a-z]{1,7}|[A-Z]{1,7}").fullmatch
_NAME_ENDING = lazy_regex(
    r"(?:^|_)(?:id|name|number|no|email|address|phone|date|birth|code|header|field)$|^(?:password|username)$"
).search


class RedactOption:
    """The entries of `redact`, sorted by their kind. An entry that could be of two kinds counts as both."""

    def __init__(self, entries: Sequence[object], environment: Mapping[str, str]) -> None:
        self.names: set[str] = set()
        """The fields whose values are secret, as `rules.words` writes them."""
        self.patterns: list[re.Pattern[str]] = []
        self.secrets: list[str] = []
        self.words: list[re.Pattern[str]] = []
        """Finds the entries that may be a name or a secret, wherever they are not used as a name."""
        for position, entry in enumerate(entries, 1):
            self._add(position, entry, environment)

    @property
    def stems(self) -> set[str]:
        """The longest word of each name, which any text that contains the name must also contain."""
        return {max(name.split("_"), key=len).encode("ascii", "replace").decode() for name in self.names}

    def _add(self, position: int, entry: object, environment: Mapping[str, str]) -> None:
        # An entry may be a secret itself, so messages give its position and not its text.
        where = f"Entry {position} of `redact`"
        if isinstance(entry, re.Pattern) and isinstance(entry.pattern, str):
            self._add_pattern(where, entry)
        elif not isinstance(entry, str) or not entry.strip():
            raise UsageError(f"{where} is empty or is not a string. Give a name, a secret or a regex.")
        elif entry.startswith(("$.", "$[")):
            names = [name for name in re.findall(r"""[^$.\[\]'"*]+""", entry) if re.search(r"[^\W\d]", name)]
            if not names:
                raise UsageError(f"{where} is a JSON path with no name in it. End it with a field's name.")
            self.names.add(rules.words(names[-1]))
        else:
            if re.fullmatch(r"[\w .-]*\w", entry) and rules.words(entry):
                self.names.add(rules.words(entry))
            if re.search(r"[\\^$.|?*+(\[{]", entry) and (pattern := _compiled(entry)):
                self._add_pattern(where, pattern)
            if entry not in environment and not _ONLY_A_NAME(entry):
                self._add_literal(entry)

    def _add_literal(self, entry: str) -> None:
        if not _IDENTIFIER(entry):
            self.secrets.append(entry)
        elif not _NAME_ENDING(rules.words(entry)):
            self.words.append(re.compile(rf"""{entry}(?<![A-Za-z]{entry})(?![A-Za-z]|\\*["']\s*:|=)"""))

    def _add_pattern(self, where: str, pattern: re.Pattern[str]) -> None:
        if pattern.search(""):
            raise UsageError(
                f"{where} is a regex that matches the empty string. Make it need at least one character, "
                "or pass re.compile(re.escape(...)) if it is meant literally."
            )
        self.patterns.append(pattern)


def _compiled(entry: str) -> re.Pattern[str] | None:
    try:
        return re.compile(entry)
    except (re.error, OverflowError):
        return None
