"""Compiles the `volatile` option, and finds the values in a text that may differ from run to run.

A rule may identify a value by its JSON path or by the text around it (a regex with a group). When that value
appears again later without this context, it is called an echo, and it is volatile there too.
"""

import difflib
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import NamedTuple, TypeAlias

from harness.core.errors import UsageError
from harness.core.lazy import dataclass, lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.engine.matching.machine import KIND as MACHINE
from harness.engine.matching.machine import MachineChanges

Path: TypeAlias = tuple[str | int, ...]


class Slot(NamedTuple):
    """A volatile value, and the kind of rule that found it."""

    kind: str
    value: str


@dataclass(frozen=True)
class _Rule:
    kind: str
    pattern: re.Pattern[str]
    hints: tuple[str, ...] = ("",)
    """A text can match only if it contains one of these strings, so most texts skip the regex."""


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?"
    "|Sep(?:tember)?|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = "(?:(?:(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day|Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?"
_HEX = "[0-9a-fA-F]"
_NAMED_RULES = {
    "timestamp": (
        _Rule(
            "timestamp",
            lazy_regex(r"(?<!\d)\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"),
        ),
        _Rule("epoch", lazy_regex(r"(?<![0-9A-Za-z.])[12]\d{9}(?:\.\d+|\d{3})?(?![0-9A-Za-z])")),
    ),
    "uuid": (
        _Rule("uuid", lazy_regex(rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"), ("-",)),
        _Rule(
            "uuid hex",
            lazy_regex(rf"(?<!{_HEX})[0-9a-f]{{12}}[47][0-9a-f]{{3}}[89ab][0-9a-f]{{15}}(?!{_HEX})"),
        ),
    ),
    "date": (
        _Rule("date", lazy_regex(r"(?<!\d)\d{4}-\d\d-\d\d(?!\d)"), ("-",)),
        _Rule("date, month first", lazy_regex(rf"\b{_WEEKDAY}{_MONTH} \d\d?,? \d{{4}}\b")),
        _Rule("date, day first", lazy_regex(rf"\b{_WEEKDAY}\d\d? {_MONTH},? \d{{4}}\b")),
    ),
}
_SECRET = _Rule("secret", PLACEHOLDER, ("__S",))
_PORT = _Rule(
    "port",
    lazy_regex(r"(?:127\.0\.0\.1|localhost|\[::1\])(?::|%3[Aa])(\d{1,5})(?!\d)"),
    ("127.0.0.1", "localhost", "[::1]"),
)
_PATH_STEP = lazy_regex(r"""(\.\.?)([^.\[\]]+)|\[(\d+|\*)\]|\[["']([^"']+)["']\]""")
_HEADER = "header:"
_ANY_DEPTH = object()
_MIN_ECHO_LENGTH = 6


class Rules:
    """The compiled form of the `volatile` option. An invalid rule raises `UsageError`."""

    def __init__(
        self,
        volatile: Sequence[str | re.Pattern[str]] = (),
        *,
        filtered: bool = False,
        machine: MachineChanges | None = None,
    ) -> None:
        self.machine = machine or None
        """How the machine, the user and the folders differ from the recording's, if they do."""
        self.filtered = filtered
        """Whether vcrpy made the recording, in which case its filters may have removed some values."""
        texts = [rule for rule in volatile if isinstance(rule, str)]
        self.ignored_headers = {
            text.removeprefix(_HEADER).strip().lower() for text in texts if text.startswith(_HEADER)
        }
        """The request headers that are not compared."""
        self.paths = [_parse_path(text) for text in texts if text.startswith("$")]
        custom = [
            _compile_custom_rule(rule)
            for rule in volatile
            if not isinstance(rule, str) or not (rule in _NAMED_RULES or rule.startswith(("$", _HEADER)))
        ]
        named = [rule for name, rules in _NAMED_RULES.items() if name in texts for rule in rules]
        if machine:
            named.insert(0, _Rule(MACHINE, machine.pattern(), tuple(machine.kinds)))
        # Earlier rules win where two overlap, so that part of a timestamp is not taken for a date.
        self.text_rules = (_SECRET, *custom, *named, _PORT)
        self.has_user_rules = bool(volatile)
        self.has_echoes = bool(self.paths) or any(rule.pattern.groups for rule in custom)
        hints = (hint for rule in self.text_rules for hint in rule.hints)
        self.hints = ("",) if self.has_echoes else ("\\u", "\\/", *hints)
        """A text without any of these strings has no volatile value, even after it is unescaped."""

    def may_occur_in(self, json_text: str) -> bool:
        """Return whether serialised JSON may contain a volatile value. This is only a quick check."""
        return any(map(json_text.__contains__, self.hints))

    def covers(self, path: Path) -> bool:
        """Return whether a JSON path rule selects this path."""
        return any(_path_matches(steps, path) for steps in self.paths)


class Finder:
    """Finds volatile values. It tracks echoes, so the recording and the current run each need their own."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._echoes: dict[str, str] = {}
        self._matched_texts: set[str] = set()

    def note_matched(self, text: str) -> None:
        """Remember a text that has become part of a key. `expect_echo` explains why."""
        if self.rules.has_echoes:
            self._matched_texts.add(text)

    def expect_echo(self, slot: Slot) -> None:
        """Treat a value that was found by its path or its context as volatile wherever it appears later.

        A value that was already sent as plain text is left alone, because a history that is sent again must
        keep its key.
        """
        value = slot.value
        if len(value) < _MIN_ECHO_LENGTH or value in self._echoes:
            return
        if not any(value in text and _whole_word_pattern(value).search(text) for text in self._matched_texts):
            self._echoes[value] = slot.kind

    def find(self, text: str) -> list[tuple[int, int, Slot]]:
        """Return the start, end and slot of each volatile value in a text, in order and without overlaps."""
        spans: list[tuple[int, int, Slot]] = []
        for rule in self.rules.text_rules:
            for hint in rule.hints:
                if hint in text:
                    spans = _merge_spans(spans, self._apply(rule, text))
                    break
        for value, kind in self._echoes.items():
            if value in text:
                matches = _whole_word_pattern(value).finditer(text)
                spans = _merge_spans(spans, [(*match.span(), Slot(kind, value)) for match in matches])
        return spans

    def _apply(self, rule: _Rule, text: str) -> list[tuple[int, int, Slot]]:
        group = 1 if rule.pattern.groups and rule is not _SECRET else 0
        spans = []
        for match in rule.pattern.finditer(text):
            slot = Slot(rule.kind, match[group])
            if rule.kind == MACHINE and self.rules.machine:
                slot = Slot(self.rules.machine.kinds[slot.value], slot.value)
            if not slot.value or (is_time(slot) and parse_time(slot) is None):
                continue
            if group and rule is not _PORT:
                self.expect_echo(slot)
            # A value that two rules find keeps the kind under which it was first found.
            if rule is not _SECRET and slot.value in self._echoes:
                slot = Slot(self._echoes[slot.value], slot.value)
            spans.append((*match.span(group), slot))
        return spans


def _whole_word_pattern(value: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![0-9A-Za-z]){re.escape(value)}(?![0-9A-Za-z])")


def is_machine_fact(slot: Slot) -> bool:
    """Return whether a slot names the machine, the user or a folder."""
    return slot.kind.startswith(MACHINE)


def is_time(slot: Slot) -> bool:
    """Return whether a slot holds a date or a timestamp."""
    return slot.kind.startswith("date") or slot.kind in ("timestamp", "epoch")


def parse_time(slot: Slot) -> float | None:
    """Return a date as a number of days or a timestamp as seconds, or None if the value is not valid."""
    try:
        if slot.kind == "epoch":
            is_milliseconds = slot.value.isdigit() and len(slot.value) == 13
            return float(slot.value) / (1000 if is_milliseconds else 1)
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


def _merge_spans(
    first: list[tuple[int, int, Slot]], second: list[tuple[int, int, Slot]]
) -> list[tuple[int, int, Slot]]:
    """Combine two lists of spans. A span in `second` is dropped if it overlaps one in `first`."""
    if not first or not second:
        return first or second
    taken = {at for start, end, _ in first for at in range(start, end)}
    return sorted(first + [span for span in second if taken.isdisjoint(range(span[0], span[1]))])


def _compile_custom_rule(rule: str | re.Pattern[str]) -> _Rule:
    usage = "Give uuid, date, timestamp, header:NAME, a regex, or a JSON path such as $.metadata.request_id."
    if isinstance(rule, str) and re.fullmatch(r"[A-Za-z_]+", rule):
        close = difflib.get_close_matches(rule.lower(), _NAMED_RULES, n=1)
        hint = f"Did you mean {close[0]}?" if close else usage
        raise UsageError(f"volatile: there is no rule called {rule!r}. {hint}")
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise UsageError(f"volatile: {rule!r} is not a valid regex ({error}). {usage}") from None
    if pattern.fullmatch(""):
        raise UsageError(f"volatile: {pattern.pattern!r} matches empty text. Make it match only the value.")
    return _Rule(f"/{pattern.pattern}/", pattern)


def _parse_path(text: str) -> tuple[object, ...]:
    steps: list[object] = []
    at = 1
    while match := _PATH_STEP.match(text, at):
        dots, name, index, quoted = match.groups()
        if dots == "..":
            steps.append(_ANY_DEPTH)
        steps.append(int(index) if index and index != "*" else name or index or quoted)
        at = match.end()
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
