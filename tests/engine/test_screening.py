"""Screening may skip the full search for secrets only where that search would change nothing."""

import json
import random
import re
from itertools import pairwise

import pytest

from harness.core.exchange import Chunk, HttpReply
from harness.engine.bodies import BodyReader
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber

RANDOM = "a1B2c3D4e5" * 3
SCRATCH = "/tmp/harness-abc"
NAMES = ["text", "Api Key", "password", "x-shop-token", "cookies", "total_tokens", "design", "ssn", "tokens"]
SECRETS = [
    *(f"sk-{RANDOM}", f"Bearer {RANDOM}", f"token={RANDOM}", f"token\t: {RANDOM}", f"code={RANDOM}"),
    *(f"https://u:{RANDOM}@h/", f"https://h/?appid={RANDOM}", f"'secret' : '{RANDOM}'", "ssn: 12-34-56-78"),
    *(f"-----BEGIN PRIVATE KEY-----\n{'QUJD' * 30}", "hunter2-hunter2", '"odd\tone"/12345', "123456789012"),
    SCRATCH,
]
FILLER = [
    "",
    " ",
    "\n",
    "\f",
    "é",
    '"',
    "\\",
    "/",
    "a design",
    "the key point",
    "x = 1",
    "me@h",
    RANDOM,
    ": ",
]
ENVIRONMENTS = [{}, {"A_KEY": "hunter2-hunter2", "B_TOKEN": "123456789012"}, {"C_SECRET": '"odd\tone"/12345'}]


class Thorough(Redactor):
    def is_plainly_clean(self, written):
        return False


def text(rng):
    secret = rng.choice(SECRETS) if rng.random() < 0.4 else ""
    return rng.choice(FILLER) + secret + rng.choice(FILLER)


def value(rng, depth=2):
    kind = rng.randrange(6 if depth else 3)
    if kind < 3:
        return text(rng) if kind else rng.choice([123456789012, 7, None])
    inner = value(rng, depth - 1)
    fields = {rng.choice(NAMES): inner}
    return [fields, [inner], json.dumps(fields, ensure_ascii=rng.random() < 0.5)][kind - 3]


def stream(rng):
    """Two texts in pieces, which take turns, told apart by an index or by their position."""
    parts = []
    for whole in (text(rng), text(rng)):
        cuts = sorted(rng.choices(range(len(whole) + 1), k=3))
        parts.append([whole[a:b] for a, b in pairwise([0, *cuts, None])])
    name = rng.choice(["index", "outputIndex", None])
    if name is None:
        return [
            {"choices": [{"text": first}, {"text": second}]} for first, second in zip(*parts, strict=True)
        ]
    turns = [(number, part) for pair in zip(*parts, strict=True) for number, part in enumerate(pair)]
    frames = [{"choices": [{"text": part, name: number}]} for number, part in turns]
    if rng.random() < 0.5:
        del frames[0]["choices"][0][name]
    return frames


def replies(rng):
    frames = [f"data: {json.dumps(frame, ensure_ascii=False)}\n\n" for frame in stream(rng)]
    document = json.dumps({"result": value(rng)}, ensure_ascii=rng.random() < 0.3)
    for parts, is_streamed in ((frames, True), ([document], False)):
        yield HttpReply(200, (), tuple(Chunk(0, part.encode()) for part in parts), is_streamed)


def results(kind, seed):
    rng = random.Random(seed)
    environment, extra = rng.choice(ENVIRONMENTS), rng.choice([[], [], ["ssn"], ["$.tokens"]])

    def scrubber():
        return Scrubber(kind(environment, extra), SCRATCH)

    reader, history = BodyReader(scrubber()), [{"content": "x" * 1024}]
    reader.read(json.dumps({"messages": history}).encode(), "")
    grown = json.dumps({"messages": [*history, {"content": value(rng)}]}, ensure_ascii=rng.random() < 0.3)
    return [
        scrubber().json([value(rng)]),
        reader.read(grown.encode(), ""),
        *(scrubber().reply(reply) for reply in replies(rng)),
    ]


@pytest.mark.slow
def test_screening_changes_no_result():
    redacted = 0
    for seed in range(1500):
        expected = results(Thorough, seed)
        assert results(Redactor, seed) == expected, seed
        redacted += "__SECRET_" in repr(expected)
    assert 500 < redacted < 1400


@pytest.mark.parametrize("prose", ["The design is key, me@h said", "x = 1, and we pass on the author's sign"])
def test_ordinary_prose_skips_the_full_search(prose):
    document = {"content": prose, "usage": {"total_tokens": 3, "prompt_tokens_details": None}}
    assert Redactor({}).is_plainly_clean(json.dumps(document))


@pytest.mark.parametrize("name", ['config["db_password"]', '"secret" ', 'a["api_key"]["', "token\\"])
def test_a_name_may_hold_quotes(name):
    stored = Scrubber(Redactor({}), SCRATCH).json({name: RANDOM})
    assert re.fullmatch(r"__SECRET_(1|ID_[0-9a-f]{8})__", stored.pop(name)) and not stored
