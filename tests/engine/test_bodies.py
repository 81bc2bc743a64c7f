"""Reading a body in parts, and sharing them, gives just what reading it whole does."""

import json
import random

import pytest

from harness.core import limits
from harness.engine.bodies import BodyReader
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber

WORDS = ["plain", "é€😀", '"}]', "\\", "],[", "{}", "\n", "x" * 600]
STYLES = [{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}]


def new_reader():
    return BodyReader(Scrubber(Redactor({}), "/tmp/harness-scratch"))


def value(dice, depth=2):
    kind = dice.randrange(5 if depth else 3)
    if kind < 3:
        return dice.choice(WORDS if kind else [1, 1.0, True, None, "1"])
    items = [value(dice, depth - 1) for _ in range(dice.randrange(3))]
    return items if kind == 3 else {dice.choice(WORDS[:-1]): item for item in items}


def changed(dice, body):
    """Mostly a history that grows, as an agent's does."""
    history, change = list(body["messages"]), dice.randrange(10)
    if change < 5:
        history += [{"content": value(dice)} for _ in range(dice.randrange(1, 3))]
    elif change == 5:
        history[dice.randrange(len(history))] = {"content": value(dice)}
    elif change == 6:
        history = history[: dice.randrange(len(history))] or history
    elif change == 7:
        history.append(value(dice))
    else:
        return {**body, dice.choice(["model", "tools", "later"]): dice.choice([value(dice), history[:2]])}
    return {**body, "messages": history}


def damaged(dice, content):
    at = dice.randrange(max(len(content) - 120, 1), len(content))
    piece = dice.choice([b"", b",", b"]", b"}", b'"', b" ", b'],"messages":[{}', b"NaN", b"\xff"])
    return content[:at] + piece + content[at + dice.randrange(2) :]


def meaning(content):
    try:
        return json.dumps(json.loads(content.decode(), parse_constant=int), sort_keys=True)
    except ValueError:
        return None


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_bodies_reads_as_the_json_parser_reads_each(seed):
    dice, reader, read = random.Random(seed), new_reader(), []
    bodies = [{"model": "m", "messages": [{"content": "x" * 1024}], "tools": [{"name": "look"}]}] * 3
    for _ in range(100):
        which = dice.randrange(3)
        bodies[which] = changed(dice, bodies[which])
        whole = json.dumps(bodies[which], **STYLES[(seed + which) % 4]).encode()
        for content in (damaged(dice, whole), whole, damaged(dice, whole)):
            read.append((content, *reader.read(content, "application/json")))
    for content, form, body in read:  # Only now, in case a later body has changed a shared part.
        assert (json.dumps(body, sort_keys=True) if form == "json" else None) == meaning(content)


def test_a_history_that_is_sent_again_is_shared_and_loses_a_secret_learned_since():
    reader, secret = new_reader(), "c0ffee-0123456789"
    history = [{"content": "x" * 1024}, {"content": f"Use {secret}"}]
    _, first = reader.read(json.dumps({"messages": history}).encode(), "")
    _, second = reader.read(json.dumps({"messages": [*history, {"password": secret}]}).encode(), "")
    assert second["messages"][0] is first["messages"][0]
    assert second["messages"][1:] == [{"content": "Use __SECRET_1__"}, {"password": "__SECRET_1__"}]


@pytest.mark.parametrize("padding", [1, 2000])
def test_the_limit_on_depth_is_the_same_for_a_large_body(padding):
    def body(depth, form='{"p":"%s","m":[%s]}'):
        return (form % ("p" * padding, '{"a":' * (depth - 2) + "1" + "}" * (depth - 2))).encode()

    assert new_reader().read(body(limits.NESTING), "")[0] == "json"
    reader = new_reader()
    reader.read(body(limits.NESTING + 1, '{"p":"%s","m":%s}'), "")  # The same part, one level higher.
    with pytest.raises(limits.PastLimit):
        reader.read(body(limits.NESTING + 1), "")
