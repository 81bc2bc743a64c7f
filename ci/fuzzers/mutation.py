"""Changes one value in the JSON that an input holds, so that the input gets past the parser."""

import copy
import json
import re

ODD = (
    *(None, True, False, 0, 1, -1, 2, 0.5, -0.0, 1e18, 1e308, 2**53, 10**30, -(10**30), 10**400),
    *(float("nan"), float("inf"), "NaN", "Infinity", "-1", "1e999999", "9" * 5000),
    *("", " ", "\0", "\ud800", "é\u2028", "\r\n", "{", "[", "http://[", "a:b", "__SECRET_1__", "\u0661"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "2026-01-01T00:00:00"),
    *([], [None], [[]], [{}], [1, 2], ["a"], {}, {"": None}, {"type": []}),
    *({"$same": True}, {"$items": [0, 1]}, {"$text": [1, "a"]}, {"$literal": {}}),
    *({"$type": "tuple"}, {"$type": 1}, {"$type": "dict", "entries": [1]}, {"$type": "a:b", "fields": 1}),
)
DEPTHS = (90, 140, 190, 400, 900)
_DEEP = re.compile(r'"deep (list|dict) (\d{1,3})"')
_JSON_START = re.compile(r"[\[{]")


def mutated(data, chance):
    text = data.decode(errors="surrogateescape")
    for _ in range(chance.choice((1, 1, 1, 2))):
        try:
            text = _in_text(text, chance)
        except RecursionError:
            break
    return text.encode(errors="backslashreplace")


def _in_text(text, chance):
    lines = text.split("\n")
    at = chance.randrange(len(lines))
    start = _JSON_START.search(lines[at])
    if start is None or (len(lines) > 1 and chance.random() < 0.1):
        name, colon, _ = lines[at].partition(":")
        odd = f"{name}{colon} {json.dumps(chance.choice(ODD))}"
        lines[at : at + 1] = chance.choice(([], [lines[at]] * 2, [chance.choice(lines)], [odd], [odd]))
        return "\n".join(lines)
    try:
        root = [json.loads(lines[at][start.start() :])]
    except ValueError:
        return text[: chance.randrange(len(text))]
    _change(root, chance)
    new = _DEEP.sub(_nested, json.dumps(root[0] if root else None, separators=(",", ":")))
    lines[at] = lines[at][: start.start()] + new
    return "\n".join(lines)


def _change(root, chance):
    places = list(_places(root))
    holder, key = chance.choice(places)
    other_holder, other_key = chance.choice(places)
    value, other, way = holder[key], copy.deepcopy(other_holder[other_key]), chance.random()
    if isinstance(value, str) and _JSON_START.search(value) and way < 0.7:
        holder[key] = _in_text(value, chance)  # A tool's arguments, or a frame of a stream.
    elif way < 0.1:
        del holder[key]
    elif way < 0.2:
        holder[key] = other
    elif way < 0.3 and isinstance(holder, dict):
        holder[str(other_key)] = other
    elif way < 0.35:
        holder[key] = [value, value] if isinstance(holder, dict) else {"value": value}
    elif way < 0.4:
        holder[key] = f"deep {chance.choice(('list', 'dict'))} {chance.choice(DEPTHS)}"
    elif way < 0.7:  # A value of the same type gets past validation, to what uses it.
        holder[key] = chance.choice([one for one in ODD if type(one) is type(value)])
    else:
        holder[key] = chance.choice(ODD)


def _places(root):
    holders = [root]
    for holder in holders:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                holders.append(holder[key])


def _nested(found):
    opening, closing = ("[", "]") if found[1] == "list" else ('{"a":', "}")
    return opening * int(found[2]) + "1" + closing * int(found[2])
