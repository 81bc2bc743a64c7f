"""Judges from two names whether one is the other renamed, and gives a cassette the new names.

Two names are related if one only adds or drops words, as `refund` and `issue_refund` do. An unrelated name
could belong to another tool, so it needs one update to confirm it. It is never a rename if the old function
still exists, or if only one of the names is negative, as with `cancel_refund` and `refund`. The functions'
bodies are not compared.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json
from harness.core.lazy import lazy_regex
from harness.core.tools import short_name

_WORDS = lazy_regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_is_filler = lazy_regex(
    r"get|fetch|lookup|look|up|find|load|read|retrieve|do|make|issue|run|process|handle|impl|tool|by|id|v|\d+"
    r"|info|details?|data|record|result|response|model|error|exception|client|service"
).fullmatch
_is_negative = lazy_regex(
    r"no|not|un(?!i[tqov])\w+|dis(?:approv|abl|allow)\w*|den(?:y|ied|ial)|invalid|missing|remove|delete"
    r"|(?:reject|declin|refus|cancel|revers|revert|void|revok|fail|block|abort|rollback)\w*"
).fullmatch


class Successor(NamedTuple):
    """The function or class that has taken the place of one which is gone."""

    name: str
    is_certain: bool
    """False if it may be something else, so that the user has to confirm it."""


def successor(old: str, candidates: Collection[str]) -> Successor | None:
    """Return the candidate whose name is most like the old one, unless several are equally so."""
    moved = [new for new in candidates if short_name(new) == short_name(old)]
    related = moved or [new for new in candidates if are_related(old, new)]
    similar = related or [new for new in candidates if words_of(old) & words_of(new)] or list(candidates)
    if len(similar) != 1:
        return None
    # There is no way to tell whether something that was defined inside a function is gone.
    return Successor(similar[0], is_certain=bool(related) and "<locals>" not in old)


def are_related(old: str, new: str) -> bool:
    """Return whether one name only adds words to the other, as `issue_refund` does to `refund`."""
    parts = zip(reversed(short_name(old).split(".")), reversed(short_name(new).split(".")), strict=False)
    for old_part, new_part in parts:
        fewer, more = sorted((words_of(old_part), words_of(new_part)), key=len)
        if old_part != new_part and not (fewer and fewer <= more):
            return False
    return not are_opposed(old, new)


def are_opposed(old: str, new: str) -> bool:
    """Return whether only one of the names says no, as with `Approved` and `Rejected`."""
    return any(map(_is_negative, words_of(old))) != any(map(_is_negative, words_of(new)))


def words_of(name: str) -> set[str]:
    """Return the words of a name that say what it is about."""
    words = (word.lower() for word in _WORDS.findall(short_name(name)))
    return {word for word in words if not _is_filler(word)}


def with_names(cassette: Cassette, names: Mapping[str, str]) -> Cassette:
    """Return the cassette with its functions and classes renamed. `names` maps stored names to new ones."""
    if not names:
        return cassette
    branches = tuple(
        replace(branch, exchanges=tuple(_renamed(exchange, names) for exchange in branch.exchanges))
        for branch in cassette.branches
    )
    outcome = cassette.outcome and replace(cassette.outcome, output=_retagged(cassette.outcome.output, names))
    trunk = tuple(_renamed(exchange, names) for exchange in cassette.trunk)
    return replace(cassette, trunk=trunk, branches=branches, outcome=outcome)


def _renamed(exchange: Exchange, names: Mapping[str, str]) -> Exchange:
    request, reply = exchange.request, exchange.reply
    if exchange.kind != "function" or not isinstance(request, FunctionRequest):
        return exchange
    name = names.get(request.name, request.name)
    request = replace(request, name=name, arguments=_retagged(request.arguments, names))
    if isinstance(reply, FunctionReply):
        error = reply.error and replace(
            reply.error,
            type=names.get(reply.error.type, reply.error.type),
            state=_retagged(reply.error.state, names),
        )
        items = reply.items and tuple(_retagged(item, names) for item in reply.items)
        reply = FunctionReply(_retagged(reply.value, names), error, items)
    return replace(exchange, request=request, reply=reply)


def _retagged(value: Json, names: Mapping[str, str]) -> Json:
    if isinstance(value, list):
        return [_retagged(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {name: _retagged(item, names) for name, item in value.items()}
    if isinstance(tag := fields.get("$type"), str):
        fields["$type"] = names.get(tag, tag)
    return fields
