"""Whatever is stored as a delta comes back exactly, and a growing history is stored once."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from harness.store.deltas import Deltas, expand, shrink
from harness.store.lines import to_line

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=120, suppress_health_check=list(HealthCheck)
)

# Few ingredients, so that values resemble each other, and the marks, often.
LONG = ["x" * 210, "é" * 199 + "\U0001f600", "y" * 205 + "\ud83d"]
texts = st.builds(str.__add__, st.sampled_from(["", *LONG]), st.sampled_from(["", "a", "ab", "\ude00", "\n"]))
names = st.sampled_from(["a", "b", "c", "$same", "$text", "$items", "$literal"])
leaves = st.sampled_from([None, True, False, 0, 1, 1.0, -0.0, [0, 1], {"$items": [0, 1]}, {"$same": True}])
values = st.recursive(
    leaves | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=4),
    max_leaves=8,
)


@st.composite
def histories(draw):
    """Lists as agents resend them: grown, windowed, edited and reordered, sharing their items."""
    history, sent = [], []
    for _ in range(draw(st.integers(2, 6))):
        start, stop = sorted(draw(st.tuples(*[st.integers(0, len(history))] * 2)))
        added = draw(st.lists(values, max_size=2))
        history = draw(
            st.sampled_from(
                [
                    history + added,
                    history[start:] + added,
                    history[:start] + added + history[stop:],
                    history[::-1] + added,
                    sent[0] + added if sent else added,
                ]
            )
        )
        sent.append(history)
    return sent


def through_a_file(value):
    return json.loads(to_line(value))


def exactly(value):
    """Unlike ==, it tells 1 from 1.0 and true, and sees the order of keys."""
    return to_line(through_a_file(value))


def round_trip(requests):
    deltas, read, size = Deltas(), [], 0
    for index, request in enumerate(requests):
        base, stored = deltas.shrink("group", index, request)
        read.append(expand(through_a_file(stored), *([] if base is None else [read[base]])))
        size += len(to_line(stored))
    assert list(map(exactly, read)) == list(map(exactly, requests))
    return size


@seeded
@given(values, values)
def test_any_value_comes_back_against_any_base(value, base):
    for earlier in (base, value, through_a_file(value)):
        assert exactly(expand(through_a_file(shrink(value, earlier)), through_a_file(earlier))) == exactly(
            value
        )


@seeded
@given(histories())
def test_any_series_of_histories_comes_back(sent):
    round_trip([{"messages": history} for history in sent])
    round_trip([through_a_file({"messages": history}) for history in sent])


@pytest.mark.parametrize("base", [*LONG, *(text + "\ude00" for text in LONG)], ids=range(2 * len(LONG)))
def test_a_text_may_part_from_its_base_inside_a_surrogate_pair(base):
    for end in ("", "z", "\ude00", "\ude01z"):
        round_trip([base, base + end, base[:-1] + end])


def message(who, number):
    return {"role": "user", "content": f"{who} {number} " + "words " * 50}


SHAPES = {
    "growing": lambda turn: [message("a", at) for at in range(turn + 1)],
    "sliding": lambda turn: [message("a", at) for at in range(max(0, turn - 10), turn + 1)],
    "interleaved": lambda turn: [message(turn % 3, at) for at in range(turn // 3 + 1)],
    "one text": lambda turn: [{"content": "".join(message("a", at)["content"] for at in range(turn + 1))}],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_message_is_stored_about_once(shape):
    requests = [{"model": "m", "messages": SHAPES[shape](turn)} for turn in range(90)]
    assert round_trip(requests) < 1.3 * 90 * len(to_line(message("a", 0)))


@pytest.mark.parametrize(
    ("stored", "base"),
    [
        ({"a": {"$same": True}}, {}),
        ({"$text": [4, ""]}, "abc"),
        ({"$text": [-1, ""]}, "abc"),
        ({"$text": [0, ""]}, []),
        ([{"$items": [0, 3]}], [1, 2]),
        ([{"$items": [2, 1]}], [1, 2]),
        ({"$items": [0, 1]}, [1, 2]),
    ],
)
def test_a_mark_that_does_not_fit_is_refused(stored, base):
    with pytest.raises(ValueError, match="the earlier request does not have"):
        expand(stored, base)
