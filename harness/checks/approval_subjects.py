"""Decides whether an approval was asked for the same arguments as an effect.

Parameters with one name must be equal. The others are compared by value, since the approval may have other
names for them, or may ask its question in a sentence. It need not mention every argument.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from harness.checks.tokens import whole_tokens
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry
from harness.core.lazy import lazy_regex
from harness.core.plain import NotData
from harness.dialects.values import parse

_IS_MECHANICS = lazy_regex(r"(?i)self|cls|\$.*|.*(?:idempoten|timeout|deadline|retries|attempt).*").fullmatch
_NUMBER = lazy_regex(r"(?<![\w.-])-?\d+(?:,\d{3})*(?:\.\d+)?(?![\w-])")
_UNITS = (1, 100, 0.01)
"""One tool may count in cents, and the other in dollars."""
_IN_PATH = "path "


@dataclass(frozen=True)
class Subject:
    """What a call is about: its values, by the name of the innermost field that holds them."""

    values: dict[str, set[str]]
    defaults: frozenset[str]
    """The parameters that the caller left as they were."""
    tool_words: frozenset[str]

    def apart_from(self, names: set[str]) -> set[str]:
        """Return the values that the caller gave for the other parameters, without flags."""
        others = self.values.keys() - names - self.defaults
        return {value for name in others for value in self.values[name]} - {"True", "False", ""}


def subject_of(call: Entry, key: str | None) -> Subject:
    """Return what a call is about. `key` names the idempotency key, which is left out."""
    return _subject(call, _arguments(call), key)


def subjects_of(call: Entry, key: str | None) -> Iterator[Subject]:
    """Yield what an approval is about: all its arguments, and also each item of a list among them."""
    arguments = _arguments(call)
    yield _subject(call, arguments, key)
    for name, items in arguments.items():
        if isinstance(items, list) and len(items) > 1:
            yield from (_subject(call, arguments | {name: item}, key) for item in items)


def is_same_subject(approval: Subject, effect: Subject) -> bool:
    """Return whether an approval was asked for these arguments of an effect."""
    shared = {name for name in approval.values.keys() & effect.values.keys() if not name.startswith(_IN_PATH)}
    if any(approval.values[name] != effect.values[name] for name in shared):
        return False
    done = effect.apart_from(shared)
    asked = {
        value
        for value in approval.apart_from(shared)
        if not effect.tool_words.issuperset(_words(value))  # As in action="refund".
    }
    question = "\n".join(sorted(asked))

    amounts, offers = _numbers(*filter(_NUMBER.fullmatch, done)), _numbers(question)
    known = _numbers(*effect.apart_from(set()))
    if not _all_among(amounts, offers) and not _all_among(offers, known):
        return False
    if any(name.lower().endswith("id") or not _is_numeric(effect.values[name]) for name in shared):
        return True
    names = [value for value in done if not _NUMBER.fullmatch(value)]
    if names and not _is_numeric(asked):
        ids = [value for value in names if re.fullmatch(r"\S*[\d@]\S*", value)]
        return any(whole_tokens(value, question) for value in ids or names)
    return bool(shared) or not asked or not done or any(_all_among({amount}, offers) for amount in amounts)


def _subject(call: Entry, arguments: dict[str, Json], key: str | None) -> Subject:
    values: dict[str, set[str]] = {}
    for name, value in _fields(arguments, "", key):
        values.setdefault(name, set()).add(value)
    defaults = call.request.defaults if isinstance(call.request, FunctionRequest) else ()
    return Subject(values, frozenset(defaults), frozenset(_words(call.target)))


def _arguments(call: Entry) -> dict[str, Json]:
    """Return a call's arguments. Those of an HTTP call include its query and the ids in its path."""
    request, arguments = call.request, call.arguments
    if isinstance(request, FunctionRequest):
        return dict(arguments)
    url = urlsplit(request.url)
    ids = [part for part in url.path.split("/") if not re.fullmatch(r"\D*|v\d+", part)]
    in_url = {f"{_IN_PATH}{place}": part for place, part in enumerate(ids)} | dict(parse_qsl(url.query))
    return in_url | (arguments if isinstance(arguments, dict) else {"body": arguments})


def _fields(value: Json, name: str, key: str | None) -> Iterator[tuple[str, str]]:
    if isinstance(value, str) and value.startswith("{"):
        value = parse(value, otherwise=value)
    if isinstance(value, dict):
        for inner, item in value.items():
            if inner != key and not _IS_MECHANICS(inner):
                yield from _fields(item, inner, key)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, name, key)
    elif isinstance(value, float) and value.is_integer():
        yield name, str(int(value))
    elif value is not None and not isinstance(value, NotData):
        yield name, str(value)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def _numbers(*texts: str) -> set[float]:
    return {float(number.replace(",", "")) for text in texts for number in _NUMBER.findall(text)}


def _is_numeric(values: set[str]) -> bool:
    return all(map(_NUMBER.fullmatch, values))


def _all_among(numbers: set[float], others: set[float]) -> bool:
    return numbers <= {round(other * unit, 6) for other in others for unit in _UNITS}
