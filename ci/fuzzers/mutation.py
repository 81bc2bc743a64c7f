"""A mutator that changes one value inside an input's JSON, so that the input still gets past the parser."""

import copy
import json
import re

EDGE_VALUES = (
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


def mutate_json(data, rng):
    """Return the input with one or two random changes."""
    text = data.decode(errors="surrogateescape")
    for _ in range(rng.choice((1, 1, 1, 2))):
        try:
            text = _mutate_text(text, rng)
        except RecursionError:
            break
    return text.encode(errors="backslashreplace")


def _mutate_text(text, rng):
    lines = text.split("\n")
    index = rng.randrange(len(lines))
    start = _JSON_START.search(lines[index])
    if start is None or (len(lines) > 1 and rng.random() < 0.1):
        name, colon, _ = lines[index].partition(":")
        odd = f"{name}{colon} {json.dumps(rng.choice(EDGE_VALUES))}"
        lines[index : index + 1] = rng.choice(([], [lines[index]] * 2, [rng.choice(lines)], [odd], [odd]))
        return "\n".join(lines)
    try:
        root = [json.loads(lines[index][start.start() :])]
    except ValueError:
        return text[: rng.randrange(len(text))]
    _mutate_value(root, rng)
    new = _DEEP.sub(_nested, json.dumps(root[0] if root else None, separators=(",", ":")))
    lines[index] = lines[index][: start.start()] + new
    return "\n".join(lines)


def _mutate_value(root, rng):
    slots = list(_slots(root))
    container, key = rng.choice(slots)
    other_container, other_key = rng.choice(slots)
    value, other, roll = container[key], copy.deepcopy(other_container[other_key]), rng.random()
    if isinstance(value, str) and _JSON_START.search(value) and roll < 0.7:
        container[key] = _mutate_text(value, rng)  # Nested JSON, such as tool arguments or a stream event.
    elif roll < 0.1:
        del container[key]
    elif roll < 0.2:
        container[key] = other
    elif roll < 0.3 and isinstance(container, dict):
        container[str(other_key)] = other
    elif roll < 0.35:
        container[key] = [value, value] if isinstance(container, dict) else {"value": value}
    elif roll < 0.4:
        container[key] = f"deep {rng.choice(('list', 'dict'))} {rng.choice(DEPTHS)}"
    elif roll < 0.7:  # A value of the same type passes validation and reaches the code behind it.
        container[key] = rng.choice([odd for odd in EDGE_VALUES if type(odd) is type(value)])
    else:
        container[key] = rng.choice(EDGE_VALUES)


def _slots(root):
    """Yield (container, key) for every value nested in `root`."""
    containers = [root]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                containers.append(container[key])


def _nested(found):
    """Expand a placeholder such as "deep list 90" into JSON that is nested to that depth."""
    opening, closing = ("[", "]") if found[1] == "list" else ('{"a":', "}")
    return opening * int(found[2]) + "1" + closing * int(found[2])
