"""Finds the values in a run's output that differ by themselves: new ids, clock readings and addresses.

The stored output and the new one are walked side by side. A pair of values is excused only if both look like
something that a run makes up, and the stored one did not come from a request or a reply. Replies are the same
in every replay, so a value that was copied from one has no reason to change.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from harness.core.exchange import FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.core.lazy import dataclass, lazy_regex
from harness.core.usage import Reading
from harness.engine.matching.volatile import Finder, Path, Rules, is_time, parse_time

_UUID = r"[0-9a-f]{8}-?[0-9a-f]{4}-?[1467][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12}"
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_TIMESTAMP = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:Z|[+-]\d\d:?\d\d)?"
_DATETIME_REPR = r"datetime\(\d{4}(?:, \d+){4,6}"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = rf"\d{{4}}-\d\d-\d\d|(?:[A-Z][a-z]+,? )?(?:{_MONTH} \d\d?|\d\d? {_MONTH}),? \d{{4}}"
_TEMPORARY = r"(?:harness-|tmp)[a-z0-9_]{8}\b|pytest-of-[^/\\]+[/\\]pytest-\d+(?:[/\\]popen-gw\d+)?"
_SET = r"\{'[^'\n]*'(?:, '[^'\n]*')+\}"
_NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
_WORD = r"(?<![0-9A-Za-z])[0-9A-Za-z]{8,}(?![0-9A-Za-z]|\.\d)"
_TOKEN = lazy_regex(
    rf"({_SET}|{_DATETIME_REPR}|{_TIMESTAMP}|{_DATE}|{_CLOCK}|(?i:{_UUID})|{_TEMPORARY}|{_WORD}|{_NUMBER})"
)
_EPOCH = r"[12]\d{9}(?:\.\d+|(?:\d{3}){0,3})"
_TIMES = lazy_regex(rf"{_TIMESTAMP}|(?<![\d.]){_EPOCH}(?!\d)")

# These are searched for in the name that a value has, or in the few words in front of it.
_ID_NAME = lazy_regex(r"(?:(?<![a-z])(?i:ids?|uuid|nonce)|Ids?|IDs?)\W*$|[a-z][-_]$")
_MEASURED_NAME = lazy_regex(
    r"duration|elapsed|latency|took|timing|ttft|run_?time|time.?(?:taken|to.first)"
    r"|(?:response|execution|processing|wall|cpu).?(?:time|ms)",
    re.IGNORECASE,
)
_TIME_NAME = lazy_regex(r"time|second|secs?\b|[_ ]m?s\b|[a-z]Ms\b|start|end|stop", re.IGNORECASE)
_SETTING_NAME = lazy_regex(
    r"\b(?:wait|sleep|pause|delay|retry|again|back ?off|time ?out|ttl|interval|every|limit|budget|threshold"
    r"|target|estimated?|expected|planned|default|expires?|will|max(?:imum)? (?:duration|time|run ?time))\b"
)
_LEADS_TO_MEASUREMENT = lazy_regex(r"(?:\b(?:in|after|(?:\w+ed|ran|thought) for) |[(\[|] ?)$|time|total")
_LONG_UNITS = {"minute|mins": 60, "hour|hr": 3600, "day|night|week|month|year": 86_400}
_PROCESS_NAME = lazy_regex(r"(?:\b|_)pid\W*$|(?:127\.0\.0\.1|localhost|\[::1\]):$", re.IGNORECASE)
_UNIT = lazy_regex(r" ?(ms|milliseconds?|s|secs?|seconds?)\b", re.IGNORECASE)

_TAG_KEYS = ("value", "fields", "root", "extra", "private", "attributes", "entries")
_CONTEXT_LENGTH = 24
_SECONDS_PER_DAY = 86_400
_CLOCK_SLACK = 2.0
_UNRECORDED_TIME = 60.0
"""How long a recording may have taken outside its calls, which is all that a cassette times."""


class Traffic(NamedTuple):
    """One call whose values an output may quote."""

    kind: Kind
    request: Request | None
    reply: Reply | None
    reading: Reading | None


@dataclass(frozen=True)
class Times:
    """When the recording and this run began, and how many seconds each took."""

    recorded_at: datetime
    recorded_for: float
    started_at: datetime
    elapsed: float
    uptime: float
    """The monotonic clock at the end of this run."""


class _Place(NamedTuple):
    """Where a value is: its path in the plain output, and the text on each side of it."""

    path: Path
    before: str = ""
    after: str = ""


class OutputAligner:
    """Swaps the values that differ by themselves between a stored output and this run's."""

    def __init__(self, times: Times, rules: Rules, traffic: Callable[[], Iterable[Traffic]]) -> None:
        self._times = times
        self._rules = rules
        self._traffic = traffic
        self._new_ids: dict[str, str] = {}
        self._old_ids: dict[str, str] = {}

    def stored_today(self, stored: Json, output: Json) -> Json:
        """Return the stored output with this run's ids and times. Any other difference remains."""
        return self._align(stored, output, (), self._is_excused)

    def output_as_stored(self, output: Json, stored: Json) -> Json:
        """Return this run's output with the stored ids and times, so that storing it changes no more."""
        return self._align(output, stored, (), lambda new, old, place: self._is_excused(old, new, place))

    def _align(
        self, mine: Json, other: Json, path: Path, excused: Callable[[str, str, _Place], bool]
    ) -> Json:
        if mine == other:
            return mine
        if isinstance(mine, dict) and isinstance(other, dict):
            # A dictionary may be keyed by new ids.
            pairs = zip(
                (key for key in mine if key not in other),
                (key for key in other if key not in mine),
                strict=False,
            )
            keys = {key: self._align_text(key, other_key, path, excused) for key, other_key in pairs}
            aligned = {}
            for own_key, item in mine.items():
                key: str = keys.get(own_key) or own_key
                inner = path if "$type" in mine and key in _TAG_KEYS else (*path, key)
                aligned[key] = self._align(item, other[key], inner, excused) if key in other else item
            return aligned
        if isinstance(mine, list) and isinstance(other, list):
            shared = enumerate(zip(mine, other, strict=False))
            return [self._align(*pair, (*path, at), excused) for at, pair in shared] + mine[len(other) :]
        if isinstance(mine, str) and isinstance(other, str):
            return self._align_text(mine, other, path, excused)
        if type(mine) in (int, float) and type(other) in (int, float):
            return other if excused(repr(mine), repr(other), _Place(path, _name_at(path))) else mine
        return mine

    def _align_text(
        self, mine: str, other: str, path: Path, excused: Callable[[str, str, _Place], bool]
    ) -> str:
        if self._rules.covers(path) and excused(mine, other, _Place(path)):
            return other
        if self._rules.machine:
            mine = self._rules.machine.aligned(mine, other)
        pieces, other_pieces = self._split(mine), self._split(other)
        shared = min(len(pieces), len(other_pieces))
        # If the texts have different shapes, their beginnings and their ends can still be lined up.
        forwards = [(at, at) for at in range(1, shared, 2)]
        backwards = [(len(pieces) - at, len(other_pieces) - at) for at in range(2, shared, 2)]
        for at, other_at in forwards if len(pieces) == len(other_pieces) else forwards + backwards:
            if pieces[at] != other_pieces[other_at]:
                before = "".join(pieces[max(at - 5, 0) : at]) or _name_at(path)
                place = _Place(path, before[-_CONTEXT_LENGTH:], "".join(pieces[at + 1 : at + 3])[:20])
                if excused(pieces[at], other_pieces[other_at], place):
                    pieces[at] = other_pieces[other_at]
        return "".join(pieces)

    def _split(self, text: str) -> list[str]:
        """Split a text so that the pieces at odd positions are those that may differ by themselves."""
        pieces, position = [], 0
        for start, end, slot in Finder(self._rules).find(text) if self._rules.has_user_rules else ():
            if slot.kind not in ("port", "secret"):
                pieces += [*_TOKEN.split(text[position:start]), _Listed(text[start:end])]
                position = end
        return pieces + _TOKEN.split(text[position:])

    def _is_excused(self, old: str, new: str, place: _Place) -> bool:
        if (isinstance(old, _Listed) and isinstance(new, _Listed)) or self._rules.covers(place.path):
            # A short value, or the time, may be in a reply by chance.
            if len(old) < 6 or _moment(old) is not None or _day(old) is not None:
                return True
            return not self._is_quoted(old)
        if _both(_SET, old, new):
            return sorted(old[1:-1].split(", ")) == sorted(new[1:-1].split(", "))
        if _both(_TEMPORARY, old, new) or _both("0x[0-9a-fA-F]{6,16}", old, new):
            return (not old.startswith("0x") or place.before.endswith(" at ")) and not self._is_quoted(old)
        if _are_random_ids(old, new, place):
            # Equal ids must stay equal, and different ones different.
            is_consistent = (
                self._new_ids.setdefault(old, new) == new and self._old_ids.setdefault(new, old) == old
            )
            return is_consistent and not self._is_quoted(old)
        if _both(r"\d+", old, new) and _PROCESS_NAME.search(place.before):
            return not self._has_number(old)
        return self._are_clock_readings(old, new) or self._are_measurements(old, new, place)

    def _are_clock_readings(self, old: str, new: str) -> bool:
        """Return whether each value is the time of its own run, or is equally far from that time."""
        times = self._times
        began, shift = times.started_at.timestamp(), (times.started_at - times.recorded_at).total_seconds()
        offsets = (0.0, _utc_offset(times.started_at))
        if _both(_CLOCK, old, new):
            hours, minutes, seconds = map(float, new.replace(",", ".").split(":"))
            since = (hours * 3600 + minutes * 60 + seconds - began - offset for offset in offsets)
            is_now = any((gap + _CLOCK_SLACK) % _SECONDS_PER_DAY <= self._window for gap in since)
            return is_now and old not in self._content
        if (old_day := _day(old)) is not None and (new_day := _day(new)) is not None:
            today = {datetime.fromtimestamp(began + offset, UTC).toordinal() for offset in offsets}
            recorded = {datetime.fromtimestamp(began - shift + offset, UTC).toordinal() for offset in offsets}
            has_moved_along = any(new_day - old_day == now - then for now in today for then in recorded)
            return has_moved_along and old not in self._content
        old_moment, new_moment = _moment(old), _moment(new)
        if old_moment is None or new_moment is None or round(old_moment, 5) in self._quoted_moments:
            return False
        rounding = 60 if re.fullmatch(r".{11}\d\d:\d\d(?:Z|[+-].+)?", new) else 0
        is_now = any(
            0 <= new_moment - offset - began + _CLOCK_SLACK + rounding <= self._window + rounding
            for offset in offsets
        )
        if is_now:  # The recording may be from any time zone.
            return old_moment >= began - shift - _SECONDS_PER_DAY
        return (
            shift > 0 and abs(new_moment - old_moment - shift) <= self._window + times.recorded_for + rounding
        )

    def _are_measurements(self, old: str, new: str, place: _Place) -> bool:
        """Return whether both values are named like a measured time, and fit into their runs."""
        if not _both(_NUMBER, old, new):
            return False
        is_timedelta = re.search(r"P0DT$|timedelta\((?:\w+=\d+, )?(?:micro)?seconds=$", place.before)
        # An earlier value's name says nothing about this one, unless it names a whole table of timings.
        label = re.split(r"[,;]|[.!?]\s|(?<=\d)\s", place.before)[-1]
        unit = _UNIT.match(place.after)
        name = _MEASURED_NAME.search(place.before if "timing" in place.before else label)
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label).lower()
        is_precise = any(re.search(r"\.\d{4}|e-", number) for number in (old, new))
        has_fraction = "." in old + new
        if not is_precise and _SETTING_NAME.search(words):
            return False
        if name and name[0].lower() == "took" and not unit and re.match(r" [a-z]+\b(?![=:])", place.after):
            return False  # As in "took 2 tablets".
        if is_precise and _TIME_NAME.search(place.before):
            if 0 <= self._times.uptime - float(new) <= self._window:
                return not self._has_number(old)
        elif not (name or is_timedelta or (unit and _reads_as_measured(old, new, unit[1], words))):
            return False
        context = f"{place.before} {unit[1] if unit else ''}"
        if not (unit or is_timedelta) and (seconds := _long_unit(words, place.after)):
            scale = 1 / seconds
        elif re.search(r"(?<![a-z])ns\b|nano", context):
            scale = 1e9
        elif re.search(r"(?<![a-z])us\b|micro", context):
            scale = 1e6
        elif re.search(r"(?<![a-z])ms\b|Ms\b|[mM]illi", context) or (
            name and not unit and not re.search(r"(?<![a-z])Duration|duration", label)
        ):
            scale = 1e3
        else:
            scale = 1
            if not has_fraction and not unit:  # Whole units of an unknown kind, such as a stay of 3 nights.
                return False
        longest_recording = self._times.recorded_for + self._times.elapsed + _UNRECORDED_TIME
        if float(new) / scale > self._times.elapsed + 0.5 or float(old) / scale > longest_recording:
            return False
        # A short number is in most replies by chance, so it counts only together with its name or its unit.
        labels = [name[0] if name else "", f"{old}{unit[0]}" if unit else ""]
        is_distinct = len(old) > 3 or any(label and label in self._content for label in labels)
        return not (is_distinct and self._has_number(old))

    @property
    def _window(self) -> float:
        return self._times.elapsed + 2 * _CLOCK_SLACK

    def _is_quoted(self, value: str) -> bool:
        return _folded(value) in self._everything

    def _has_number(self, number: str) -> bool:
        return re.search(rf"(?<![\w.]){re.escape(number)}0*(?!\.?\d)", self._content) is not None

    @cached_property
    def _content(self) -> str:
        """The tools' traffic and what the model said.

        The rest of a reply is left out, since its time of day is also that of the agent's own clock.
        """
        return "\n".join(text for call in self._traffic() for text in _content_of(call))

    @cached_property
    def _everything(self) -> str:
        texts = [self._content]
        for call in self._traffic():
            if isinstance(call.reply, HttpReply):
                texts += [
                    call.reply.body.decode(errors="replace"),
                    *(value for _, value in call.reply.headers),
                ]
        return _folded("\n".join(texts))

    @cached_property
    def _quoted_moments(self) -> set[float]:
        moments = map(_moment, set(_TIMES.findall(self._content)))
        return {round(moment, 5) for moment in moments if moment is not None}


class _Listed(str):
    """A piece of text that the `volatile` option covers."""


def _content_of(call: Traffic) -> Iterator[str]:
    request, reply = call.request, call.reply
    if isinstance(request, FunctionRequest):
        yield _as_text(request.arguments)
    elif request is not None:
        yield from (request.url, _as_text(request.body))
    if call.kind == "model" and call.reading is not None:
        yield from (call.reading.text, *(_as_text(tool.arguments) for tool in call.reading.tool_calls))
    elif isinstance(reply, HttpReply):
        yield reply.body.decode(errors="replace")
    elif reply is not None:
        yield _as_text([reply.value, reply.items, reply.error and reply.error.message])


def _as_text(value: Json) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _folded(text: str) -> str:
    return text.lower().replace("-", "")


def _both(pattern: str, old: str, new: str) -> bool:
    return bool(re.fullmatch(pattern, old) and re.fullmatch(pattern, new))


def _name_at(path: Path) -> str:
    """Return the last two names in a path, since the outer one may say what the inner one holds."""
    return " ".join([step for step in path if isinstance(step, str)][-2:])


def _reads_as_measured(old: str, new: str, unit: str, words: str) -> bool:
    """Return whether a time with a unit but no name was measured, as in "Done in 0.5s" or "Step: 0.52s"."""
    if "." not in old + new and not unit.lower().startswith("m"):
        return False
    is_fine = _both(r"\d+\.\d{2,}", old, new) and not re.search(r"[a-z] $", words)
    return is_fine or _both(r"\d+\.\d{3,}", old, new) or _LEADS_TO_MEASUREMENT.search(words) is not None


def _long_unit(words: str, after: str) -> int | None:
    """Return the least number of seconds in a unit such as days, if the name or the next word is one."""
    next_word = re.match(r" ?[a-z]*", after)
    text = f"{words} {next_word[0] if next_word else ''}"
    units = (seconds for names, seconds in _LONG_UNITS.items() if re.search(rf"\b(?:{names})s?\b", text))
    return next(units, None)


def _are_random_ids(old: str, new: str, place: _Place) -> bool:
    if len(old) != len(new):
        return False
    if _both(f"(?i:{_UUID})", old, new):
        return True
    is_hex = _both("[0-9a-f]{8,}|[0-9A-F]{8,}", old, new) and not (old + new).isdigit()
    is_mixed = _both(r"(?=.*[A-Za-z])[0-9A-Za-z]{16,}", old, new) and re.search(r"\d", old + new) is not None
    return (is_hex or is_mixed) and _ID_NAME.search(place.before) is not None


def _moment(text: str) -> float | None:
    """Return a timestamp as seconds since 1970, or None. One without a time zone is read as UTC."""
    try:
        if re.fullmatch(_EPOCH, text):
            return float(text) / 10.0 ** (len(text.partition(".")[0]) - 10)
        if re.fullmatch(_TIMESTAMP, text):
            moment = datetime.fromisoformat(text)
        elif re.fullmatch(_DATETIME_REPR, text):
            year, month, day, hour, minute, second, micro = [*map(int, re.findall(r"\d+", text)), 0, 0][:7]
            moment = datetime(year, month, day, hour, minute, second, micro)
        else:
            return None
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _day(text: str) -> float | None:
    """Return a date as a number of days, or None."""
    if not re.fullmatch(_DATE, text):
        return None
    slots = (slot for _, _, slot in Finder(Rules(["date"])).find(text) if is_time(slot))
    return next(map(parse_time, slots), None)


def _utc_offset(moment: datetime) -> float:
    offset = moment.astimezone().utcoffset()
    return offset.total_seconds() if offset else 0.0
