"""Reduces the differences between two requests to their causes, and says which ones a model would read."""

from collections.abc import Sequence
from hashlib import blake2b

from harness.core.changes import ChangeCause, Remedy
from harness.core.exchange import HttpRequest, Kind, Request
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.core.tools import target_of
from harness.engine.matching.differences import ABSENT, Difference
from harness.engine.matching.keys import Extracted, KeyBuilder
from harness.engine.matching.volatile import Rules
from harness.engine.tool_registry import ToolRegistry

_CHANGED_WORDS = lazy_regex(r"\[-.*?-\]|\{\+.*?\+\}")
_INDEXES = lazy_regex(r"\[\d+\]")
_PORT = lazy_regex(r":\d+(?=/|$)")
_MAY_BE_AN_ID = lazy_regex(
    r"(?i)(?=[\w-]*\d)(?=[\w-]*[a-z])[\w-]{12,}|\b(?=\d*[a-f])[0-9a-f]{8,}\b|\d\d?:\d\d:\d\d[\d.]*"
)
# Any field whose name has one of these words is taken to shape the reply, in every provider's format.
_SHAPES_THE_REPLY = lazy_regex(
    r"(?i)message|content|input|prompt|instruction|system|tool|function|model|text|document|preamble|history"
    r"|quer|image|audio|file|previous|conversation|context|container|mcp|search|format|schema|grammar|guided"
    r"|template|suffix|prefix|prediction|config|setting|(?<!stream_)options|temperature|top_?[pk]|min_p"
    r"|token|stop|seed|penalty|logit|logprob|think|reason|effort|verbosity|modalit|dimension|truncat|^n$"
)
_CACHE_FIELDS = frozenset({"cache_control", "cachePoint", "prompt_cache_key", "prompt_cache_retention"})
_USER_DATA = frozenset(
    {"parameters", "parametersJsonSchema", "input_schema", "inputSchema", "schema", "responseSchema"}
    | {"input", "args", "arguments", "response", "json", "variables"}
)
_PROVIDER_DEFAULTS = {
    "n": 1,
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "logprobs": False,
    "strict": False,
    "is_error": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
}


def cause_of(kind: Kind, request: Request, differences: Sequence[Difference]) -> ChangeCause:
    """Return the single cause that some differences of one request add up to."""
    rules = [volatile_rule(difference) for difference in differences]
    remedy: Remedy = "record" if kind == "model" else "check"
    if all(rules) or (kind == "model" and all(map(_may_be_volatile, differences))):
        remedy = "volatile"
    elif all(is_harmless(kind, difference) for difference in differences):
        remedy = "accept"
    subject = _subject(kind, request)
    lines = [f"at {difference.place}: {difference.show()}" for difference in differences]
    parts = {_INDEXES.sub("[]", difference.place) for difference in differences}
    if remedy == "record":  # Other values differ from eval to eval, although the cause is the same.
        parts.update(changed_words(difference.show()) for difference in differences)
    key = cause_key(subject, remedy, *sorted(parts))
    return ChangeCause(key, subject, "\n".join(lines), remedy, rules[0] if all(rules) else None)


def cause_key(*parts: str) -> str:
    """Return a short digest that is the same in every process."""
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def changed_words(diff: str) -> str:
    """Return a word diff without the unchanged text, which may differ from eval to eval."""
    return "".join(_CHANGED_WORDS.findall(diff))


def sides_of(diff: str) -> tuple[str, str]:
    """Return the text that a word diff removes, and the text that it adds."""
    pieces = _CHANGED_WORDS.findall(diff)
    removed, added = (" ".join(piece[2:-2] for piece in pieces if piece[0] == mark) for mark in "[{")
    return removed, added


def shows_only_ids(diff: str) -> bool:
    """Return whether all that a word diff changes looks like random ids or times of day."""
    removed, added = sides_of(diff)
    return removed != added and _MAY_BE_AN_ID.sub("", removed) == _MAY_BE_AN_ID.sub("", added)


def is_harmless(kind: Kind, difference: Difference) -> bool:
    """Return whether the recorded reply is as good an answer to the new request as to the old one.

    For a tool, only a new header qualifies. For a model, anything does that it neither reads nor is steered
    by.
    """
    if kind != "model":
        return difference.part == "headers" and difference.recorded is ABSENT
    path = difference.path
    if difference.part == "route" or not path:
        return False
    if difference.part != "body":
        return "model" not in str(path[0]).lower()
    if path[0] == "stream":
        return not any(value is not ABSENT and value for value in (difference.recorded, difference.sent))
    if not _SHAPES_THE_REPLY.search(str(path[0])):
        return True
    if not _USER_DATA.isdisjoint(path[1:]):
        return False
    return not _CACHE_FIELDS.isdisjoint(path) or _only_spells_out_a_default(difference)


def volatile_rule(difference: Difference) -> str | None:
    """Return the built-in volatile rule that would make the two values match, if there is one."""
    values = difference.recorded, difference.sent
    if not all(isinstance(value, str) for value in values) or difference.path == ("model",):
        return None
    for rule in ("uuid", "date", "timestamp"):
        key_builder, extracted = KeyBuilder(Rules([rule]), ToolRegistry()), Extracted(is_model=False)
        recorded, sent = (key_builder.normalise(value, None, extracted) for value in values)
        # Ten digits that look like a Unix time could just as well be an amount or an account number.
        if recorded == sent and all(slot.kind != "epoch" for slot in extracted.slots):
            return rule
    return None


def _may_be_volatile(difference: Difference) -> bool:
    """Return whether two texts differ only in what looks like random ids or times of day."""
    old, new = difference.masked or (difference.recorded, difference.sent)
    if not isinstance(old, str) or not isinstance(new, str) or "model" in str(difference.path[-1:]).lower():
        return False
    return _MAY_BE_AN_ID.sub("", old) == _MAY_BE_AN_ID.sub("", new) or volatile_rule(difference) is not None


def _only_spells_out_a_default(difference: Difference) -> bool:
    name, values = difference.path[-1], (difference.recorded, difference.sent)
    defaults: tuple[object, ...] = (ABSENT, None, [], _PROVIDER_DEFAULTS.get(str(name)))
    return isinstance(name, str) and all(value in defaults for value in values)


def _subject(kind: Kind, request: Request) -> str:
    if kind == "model":
        return "the model request"
    if isinstance(request, HttpRequest):
        return f"the {request.method} to {clip(_PORT.sub('', ''.join(request.url.split('/')[2:3])))}"
    return f"the call of {clip(target_of(kind, request))}"
