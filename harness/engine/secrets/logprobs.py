"""Blanks the tokens in `logprobs` that spell out a secret."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, count
from typing import NamedTuple

from harness.core.exchange import HttpReply, Json
from harness.dialects import editing
from harness.engine.rewrite import Finder

_ALTERNATIVES = ("top_logprobs", "topCandidates", "top_candidates")
_BLANKS: dict[str, Json] = {"token": "", "bytes": [], "tokenId": 0, "token_id": 0, "top_logprobs": []}


class _Token(NamedTuple):
    choice: object
    text: str
    blank: Callable[[], None]


def without_spelled_secrets(reply: HttpReply, find: Finder) -> HttpReply:
    """Return the reply with those tokens blanked in which the finder finds something once they are joined."""
    if not _may_have_tokens(reply.body.decode("latin-1")):
        return reply
    tokens: list[_Token] = []
    editing.edit(reply, lambda document: tokens.extend(_tokens(document)))
    secret, numbers = _secret_positions(tokens, find), count()

    def blank(document: Json) -> None:
        for token in list(_tokens(document)):
            if next(numbers) in secret:
                token.blank()

    return editing.edit(reply, blank) if secret else reply


def json_without_spelled_secrets(value: Json, written: str, find: Finder) -> Json:
    """Do the same for a JSON value, whose text is `written`. An unchanged value keeps its identity."""
    if not _may_have_tokens(written) or not (secret := _secret_positions(list(_tokens(value)), find)):
        return value
    value = copy.deepcopy(value)
    tokens = list(_tokens(value))
    for position in secret:
        tokens[position].blank()
    return value


def _may_have_tokens(text: str) -> bool:
    return "ogprob" in text and ('"token"' in text or '"tokens"' in text)


def _secret_positions(tokens: list[_Token], find: Finder) -> set[int]:
    choices: defaultdict[object, list[int]] = defaultdict(list)
    for position, token in enumerate(tokens):
        choices[token.choice].append(position)
    secret: set[int] = set()
    for positions in choices.values():
        texts = [tokens[position].text for position in positions]
        starts = [0, *accumulate(map(len, texts))]
        for start, end, _ in find("".join(texts)):
            secret.update(at for i, at in enumerate(positions) if starts[i] < end and start < starts[i + 1])
    return secret


def _tokens(value: Json, choice: object = 0) -> Iterator[_Token]:
    """Yield the chosen tokens of a document, in the layouts of OpenAI, Gemini and Ollama."""
    if isinstance(value, list):
        for item in value:
            yield from _tokens(item, choice)
    elif isinstance(value, dict):
        if isinstance(value.get("index"), int):
            choice = value["index"]
        for name, items in value.items():
            if name in _ALTERNATIVES:
                continue
            if not isinstance(items, list):
                yield from _tokens(items, choice)
                continue
            for position, item in enumerate(items):
                text = item.get("token") if isinstance(item, dict) else name == "tokens" and item
                if isinstance(text, str):
                    yield _Token(choice, text, partial(_blank, value, items, position))
                else:
                    yield from _tokens(item, choice)


def _blank(parent: dict[str, Json], items: list[Json], position: int) -> None:
    item = items[position]
    items[position] = item | {k: _BLANKS[k] for k in _BLANKS.keys() & item} if isinstance(item, dict) else ""
    for name in _ALTERNATIVES:
        if isinstance(alternatives := parent.get(name), list) and position < len(alternatives):
            alternatives[position] = {}
