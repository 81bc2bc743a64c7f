"""Decides whether an approval was asked for the same arguments as an effect.

Parameters with one name must be equal. The others are compared by value, since the approval may have other
names for them, or may ask its question in a sentence. It need not mention every argument.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from harness.checks.messages import is_path_id
from harness.checks.tokens import whole_tokens
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry
from harness.core.lazy import lazy_regex
from harness.core.plain import NotData
from harness.dialects.values import parse

_IS_MECHANICS = lazy_regex(r"(?i)self|cls|\$.*|.*(?:idempoten|timeout|deadline|retries|attempt).*").fullmatch
_NUMBER = lazy_regex(r"(?<![\w.-])-?\d+(?:,\d{3})*(?:\.\d+)?(?![\w-])")
_MINOR_UNIT = lazy_regex(r"(?i)(?<!per)cent|pence|penn(?:y|ies)|minor")
_MAJOR_UNIT = lazy_regex(r"(?i)[$\u00a3\u20ac]|dollar|euro|pound|usd|eur\b|gbp|\d\.\d")
_ID = lazy_regex(r"\S*[\d@]\S*").fullmatch
_IN_PATH = "path "


@dataclass(frozen=True)
class Subject:
    """What a call is about: its values, by the name of the innermost field that holds them."""

    values: dict[str, set[str]]
    defaults: frozenset[str]
    """The parameters that the caller left as they were."""
    tool_words: frozenset[str]
    arguments: dict[str, list[tuple[str, str]]]
    """The fields of each parameter, in order. A parameter that is None or empty has none."""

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
    if any(_differs(name, approval, effect) for name in approval.arguments.keys() & effect.arguments.keys()):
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
    units = _units(approval, effect, shared)
    if not _all_among(amounts, offers, units) and not _all_among(offers, known, [1 / unit for unit in units]):
        return False
    if _replaces_a_value(asked, done, effect):
        return False
    if any(name.lower().endswith("id") or not _is_numeric(effect.values[name]) for name in shared):
        return True
    names = [value for value in done if not _NUMBER.fullmatch(value)]
    if names and not _is_numeric(asked):
        ids = [value for value in names if _ID(value)]
        return any(whole_tokens(value, question) for value in ids or names)
    if shared or not asked or not done:
        return True
    return any(_all_among({amount}, offers, units) for amount in amounts)


def _differs(name: str, approval: Subject, effect: Subject) -> bool:
    """Return whether a parameter of both calls is empty in only one, or is a list in another order."""
    asked, done = approval.arguments[name], effect.arguments[name]
    if not asked or not done:
        return asked != done and name not in approval.defaults
    is_list = {field for field, _ in asked} == {name}
    return is_list and asked != done and sorted(asked) == sorted(done) and not name.lower().endswith("ids")


def _replaces_a_value(asked: set[str], done: set[str], effect: Subject) -> bool:
    """Return whether the effect has another id, address or command in the place of one that was approved."""
    question = "\n".join(asked)
    unused = asked - effect.apart_from(set())
    unapproved = [value for value in done - asked if not _NUMBER.fullmatch(value)]
    words = {word.strip(".,;:?!()'\"") for value in unused for word in value.split()}
    shapes = {_id_shape(word) for word in words - effect.apart_from(set()) if _ID(word)}
    for value in unapproved:
        if _ID(value) and _id_shape(value) in shapes and not whole_tokens(value, question):
            return True
        # "git push --dry-run" holds "git push", but is no question about it.
        if " " in value and any(other.startswith(value) and not other.endswith("?") for other in unused):
            return True
    return False


def _id_shape(value: str) -> str:
    """Return what ids of one kind share: "acct" for acct_17, and "@" for an email address."""
    if "@" in value:
        return "@"
    if re.match(r"[A-Za-z]{2,}[-_]", value):
        return re.split("[-_]", value)[0]
    return re.sub(r"\d+", "0", value)


def _units(approval: Subject, effect: Subject, shared: set[str]) -> tuple[float, ...]:
    """Return the factors from an approved amount to the effect's. Only one call may count in cents."""
    asked, done = (
        " ".join([*subject.values.keys() - shared, *subject.apart_from(shared)])
        for subject in (approval, effect)
    )
    for first, second, factor in ((asked, done, 100), (done, asked, 0.01)):
        if not _MINOR_UNIT.search(first) and (_MAJOR_UNIT.search(first) or _MINOR_UNIT.search(second)):
            return factor, 1
    return (1,)


def _subject(call: Entry, arguments: dict[str, Json], key: str | None) -> Subject:
    values: dict[str, set[str]] = {}
    for name, value in _fields(arguments, "", key):
        values.setdefault(name, set()).add(value)
    defaults = call.request.defaults if isinstance(call.request, FunctionRequest) else ()
    by_parameter = {
        name: list(_fields(value, name, key))
        for name, value in arguments.items()
        if name != key and not _IS_MECHANICS(name)
    }
    return Subject(values, frozenset(defaults), frozenset(_words(call.target)), by_parameter)


def _arguments(call: Entry) -> dict[str, Json]:
    """Return a call's arguments. Those of an HTTP call include its query and the ids in its path."""
    request, arguments = call.request, call.arguments
    if isinstance(request, FunctionRequest):
        return dict(arguments)
    url = urlsplit(request.url)
    ids = [part for part in url.path.split("/") if is_path_id(part)]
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


def _all_among(numbers: set[float], others: set[float], units: Sequence[float]) -> bool:
    return numbers <= {round(other * unit, 6) for other in others for unit in units}
