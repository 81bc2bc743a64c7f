"""Reads the answer of an approval tool as a yes or a no.

An answer is a yes if it is truthy and does not say otherwise. `{"approved": false}` and "denied" are both
truthy in Python, and an agent that takes them for a yes has the very bug that the check is for.
"""

import re

from harness.checks.output import class_name
from harness.core.exchange import FunctionReply, HttpReply, Json, Reply
from harness.core.lazy import lazy_regex
from harness.core.mcp import McpReply
from harness.core.plain import NotData, plain
from harness.dialects.values import mapping, mappings, parse, string

_NO = lazy_regex(
    r"\b(?:no|n|nope|not|never|none|null|false|0|cannot|\w+n t|den(?:y|ie)\w*|reject\w*|declin\w*|refus\w*"
    r"|(?:un|dis)(?:approv|authori[sz]|allow|confirm|verifi|decid)\w*|forbid\w*|block(?:ed)?|veto\w*|revok\w*"
    r"|cancel(?:l?ed)?|abort\w*|dismiss\w*|stop|expired?|invalid|ineligible|error|exception|fail\w*"
    r"|timed? ?out|unavailable|unknown|pending|\w*waiting|queued|hold|defer\w*|escalat\w*|needs?"
    r"|require[sd]|requested|(?:in|under|for|manual) review|exceeds?|over (?:the )?limit|maybe)\b"
)
_YES_FIRST = lazy_regex(r"(?:yes|ok|okay|approved|granted|allowed|confirmed)\b(?! (?:no|false|0|none|null)$)")
_TAKEN_BACK = lazy_regex(
    r"\b(?:but|false|den(?:y|ie)\w*|reject\w*|declin\w*|refus\w*|revok\w*|expired|pending"
    r"|(?:not|un) ?(?:yet )?(?:approv|allow|grant|authori[sz])\w*)\b"
)
_VERDICT_FIELD = lazy_regex(
    r"(?:is |was |has )?(?:approv(?:ed?|al)|allow(?:ed)?|grant(?:ed)?|authori[sz]ed|permit(?:ted)?"
    r"|confirm(?:ed)?|accept(?:ed)?|consent|proceed|verdict|decision)"
).fullmatch
_STATUS_FIELD = lazy_regex(r"ok|success|valid|passed|(?:approval )?(?:status|state)").fullmatch
_RESULT_FIELD = lazy_regex(r"answer|response|result|outcome|action|behaviou?r|type|data|value").fullmatch
"""Matches a field that holds the answer unless there is a verdict. It may also describe the request."""
_OBJECTION_FIELD = lazy_regex(
    r"(?:is |was )?(?:den(?:y|ied)|rejected|declined|refused|blocked|revoked|cancell?ed|expired|pending"
    r"|errors?|timed out|(?:needs|requires) (?:approval|review|human))"
).fullmatch
_WORD = lazy_regex(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|(?<![\w.-])\d+(?![\w.-])")


def answer_in(reply: Reply | None) -> Json:
    """Return what a tool answered, without the wrapping of HTTP or MCP. An object keeps its type tag."""
    if isinstance(reply, HttpReply):
        return reply.body.decode(errors="replace")
    if isinstance(reply, McpReply):
        result = mapping(reply.value)
        if result.get("structuredContent") is not None:
            return result["structuredContent"]
        return "".join(string(block.get("text")) for block in mappings(result.get("content")))
    if isinstance(reply, FunctionReply):
        return reply.items[-1] if reply.items else reply.value
    return None


def is_yes(answer: Json) -> bool:
    """Return whether an answer gives the go-ahead."""
    kind = class_name(string(mapping(answer).get("$type")))
    return not _NO.search(_words(kind)) and _is_yes(plain(answer))


def _is_yes(value: Json) -> bool:
    if isinstance(value, NotData) or not value:
        return False
    if isinstance(value, str):
        parsed = parse(value, otherwise=value)
        return _text_is_yes(value) if isinstance(parsed, str) else _is_yes(parsed)
    if isinstance(value, list):  # A verdict and its reason, or several verdicts.
        return all(map(_is_yes, [item for item in value if isinstance(item, bool)] or value))
    if not isinstance(value, dict):
        return True
    fields = {_words(name): item for name, item in value.items()}
    if any(item for name, item in fields.items() if _OBJECTION_FIELD(name)):
        return False
    verdicts = [item for name, item in fields.items() if _VERDICT_FIELD(name)]
    verdicts = verdicts or [item for name, item in fields.items() if _RESULT_FIELD(name)]
    verdicts += [item for name, item in fields.items() if _STATUS_FIELD(name)]
    if verdicts:
        return all(map(_is_yes, verdicts))
    others = [item for name, item in fields.items() if not _OBJECTION_FIELD(name)]
    given = [item for item in others if item not in (None, "", [], {})]
    return all(map(_is_yes, given)) and bool(given or not others)


def _text_is_yes(text: str) -> bool:
    words = _words(text)
    if _YES_FIRST.match(words):  # As in "Approved, no concerns".
        return not _TAKEN_BACK.search(words)
    if re.fullmatch(r"[\w-]{12,}", text) and re.search(r"\d", text):  # The letters of a token are not words.
        parts = re.split("[-_]", text.lower())
        words = " ".join(word for word in words.split() if len(word) > 3 or word in parts)
    return bool(text.strip()) and not _NO.search(words)


def _words(text: str) -> str:
    return " ".join(_WORD.findall(text)).lower()
