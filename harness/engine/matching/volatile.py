"""Finds the values that may differ from run to run."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import NamedTuple, TypeAlias

from harness.core.errors import UsageError
from harness.engine.secrets.redaction import PLACEHOLDER

Path: TypeAlias = tuple[str | int, ...]


class Slot(NamedTuple):
    """One volatile value."""

    kind: str
    value: str


@dataclass(frozen=True)
class _Rule:
    kind: str
    pattern: re.Pattern[str]
    hints: tuple[str, ...] = ("",)
    """Text without any of these cannot match, which spares most text the regex."""


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    "|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = "(?:(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?"
_HEX = "[0-9a-fA-F]"
_NAMED = {
    "timestamp": (
        _Rule(
            "timestamp",
            re.compile(r"(?<!\d)\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"),
        ),
        _Rule("epoch", re.compile(r"(?<![0-9A-Za-z.])[12]\d{9}(?:\.\d+|\d{3})?(?![0-9A-Za-z])")),
    ),
    "uuid": (
        _Rule("uuid", re.compile(rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"), ("-",)),
        _Rule(
            "uuid hex",
            re.compile(rf"(?<!{_HEX})[0-9a-f]{{12}}[47][0-9a-f]{{3}}[89ab][0-9a-f]{{15}}(?!{_HEX})"),
        ),
    ),
    "date": (
        _Rule("date", re.compile(r"(?<!\d)\d{4}-\d\d-\d\d(?!\d)"), ("-",)),
        _Rule("date, month first", re.compile(rf"\b{_WEEKDAY}{_MONTH} \d\d?,? \d{{4}}\b")),
        _Rule("date, day first", re.compile(rf"\b{_WEEKDAY}\d\d? {_MONTH},? \d{{4}}\b")),
    ),
}
_SECRET = _Rule("secret", PLACEHOLDER, ("__S",))
_PORT = _Rule(
    "port",
    re.compile(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::|%3[Aa])(\d{1,5})(?!\d)"),
    ("127.0.0.1", "localhost", "[::1]"),
)
_STEP = re.compile(r"""(\.\.?)([^.\[\]]+)|\[(\d+|\*)\]|\[["']([^"']+)["']\]""")
_ANY_DEPTH = object()
_SHORTEST_ECHO = 6


class Rules:
    """The `volatile` option, compiled."""

    def __init__(self, volatile: Sequence[str | re.Pattern[str]] = (), *, filtered: bool = False) -> None:
        self.filtered = filtered
        """Whether the recording is vcrpy's, and so may have been through its filters."""
        texts = [rule for rule in volatile if isinstance(rule, str)]
        self.paths = [_parse_path(text) for text in texts if text.startswith("$")]
        custom = [
            _custom(rule)
            for rule in volatile
            if not isinstance(rule, str) or not (rule in _NAMED or rule.startswith("$"))
        ]
        named = [rule for name, rules in _NAMED.items() if name in texts for rule in rules]
        # Earlier rules win where two overlap, so a timestamp is not cut up as a date.
        self.text_rules = (_SECRET, *custom, *named, _PORT)
        self.chosen = bool(volatile)
        self.has_echoes = bool(self.paths) or any(rule.pattern.groups for rule in custom)
        hints = (hint for rule in self.text_rules for hint in rule.hints)
        self.hints = ("",) if self.has_echoes else ("\\u", "\\/", *hints)
        """Text without any of these holds nothing volatile, even once its escapes are undone."""

    def is_hinted(self, written: str) -> bool:
        """For a value that is written as JSON."""
        return any(map(written.__contains__, self.hints))

    def covers(self, path: Path) -> bool:
        return any(_path_matches(steps, path) for steps in self.paths)


class Finder:
    """Finds one side's volatile values: the recording's, or today's."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._echoes: dict[str, str] = {}
        self._matched: set[str] = set()

    def note_matched(self, text: str) -> None:
        if self.rules.has_echoes:
            self._matched.add(text)

    def expect_echo(self, slot: Slot) -> None:
        """A value that was found by its place or its context may come back without either.

        Not so one that was sent without them before: a history that is sent again must keep its key.
        """
        value = slot.value
        if len(value) < _SHORTEST_ECHO or value in self._echoes:
            return
        if not any(value in text and _whole(value).search(text) for text in self._matched):
            self._echoes[value] = slot.kind

    def find(self, text: str) -> list[tuple[int, int, Slot]]:
        spans: list[tuple[int, int, Slot]] = []
        for rule in self.rules.text_rules:
            for hint in rule.hints:
                if hint in text:
                    spans = _merged(spans, self._apply(rule, text))
                    break
        for value, kind in self._echoes.items():
            if value in text:
                found = _whole(value).finditer(text)
                spans = _merged(spans, [(*one.span(), Slot(kind, value)) for one in found])
        return spans

    def _apply(self, rule: _Rule, text: str) -> list[tuple[int, int, Slot]]:
        group = 1 if rule.pattern.groups and rule is not _SECRET else 0
        spans = []
        for found in rule.pattern.finditer(text):
            slot = Slot(rule.kind, found[group])
            if not slot.value or (is_time(slot) and moment(slot) is None):
                continue
            if group and rule is not _PORT:
                self.expect_echo(slot)
            if rule is not _SECRET and slot.value in self._echoes:  # What two rules find is one value.
                slot = Slot(self._echoes[slot.value], slot.value)
            spans.append((*found.span(group), slot))
        return spans


def _whole(value: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![0-9A-Za-z]){re.escape(value)}(?![0-9A-Za-z])")


def is_time(slot: Slot) -> bool:
    return slot.kind.startswith("date") or slot.kind in ("timestamp", "epoch")


def moment(slot: Slot) -> float | None:
    """A date in days, or a timestamp in seconds. None if it only looks like one."""
    try:
        if slot.kind == "epoch":
            return float(slot.value) / (1000 if slot.value.isdigit() and len(slot.value) == 13 else 1)
        if slot.kind == "timestamp":
            when = datetime.fromisoformat(slot.value)
            return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        if slot.kind == "date":
            return date.fromisoformat(slot.value).toordinal()
        day, year = map(int, re.findall(r"\d+", slot.value))
        month = re.findall("[A-Za-z]+", slot.value)[-1]
        return date(year, _MONTHS.index(month[:3].lower()) + 1, day).toordinal()
    except ValueError:
        return None


def _merged(
    first: list[tuple[int, int, Slot]], second: list[tuple[int, int, Slot]]
) -> list[tuple[int, int, Slot]]:
    if not first or not second:
        return first or second
    taken = {at for start, end, _ in first for at in range(start, end)}
    return sorted(first + [span for span in second if taken.isdisjoint(range(span[0], span[1]))])


def _custom(rule: str | re.Pattern[str]) -> _Rule:
    forms = "Give uuid, date, timestamp, a regex, or a JSON path such as $.metadata.request_id."
    if isinstance(rule, str) and re.fullmatch(r"[A-Za-z_]+", rule):
        close = difflib.get_close_matches(rule.lower(), _NAMED, n=1)
        hint = f"Did you mean {close[0]}?" if close else forms
        raise UsageError(f"volatile: there is no rule called {rule!r}. {hint}")
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise UsageError(f"volatile: {rule!r} is not a valid regex ({error}). {forms}") from None
    if pattern.fullmatch(""):
        raise UsageError(f"volatile: {pattern.pattern!r} matches empty text. Make it match only the value.")
    return _Rule(f"/{pattern.pattern}/", pattern)


def _parse_path(text: str) -> tuple[object, ...]:
    steps: list[object] = []
    at = 1
    while found := _STEP.match(text, at):
        dots, name, index, quoted = found.groups()
        if dots == "..":
            steps.append(_ANY_DEPTH)
        steps.append(int(index) if index and index != "*" else name or index or quoted)
        at = found.end()
    if at < len(text) or not steps:
        raise UsageError(
            f"volatile: cannot read the JSON path {text!r}. "
            "Write it like $.metadata.id, $.items[*].id or $..id."
        )
    return tuple(steps)


def _path_matches(steps: tuple[object, ...], path: Path) -> bool:
    if not steps or not path:
        return not steps and not path
    if steps[0] is _ANY_DEPTH:
        return any(_path_matches(steps[1:], path[skip:]) for skip in range(len(path)))
    return steps[0] in ("*", path[0]) and _path_matches(steps[1:], path[1:])
