"""Which two requests are the same, and which are not."""

import pytest

from harness.engine.matching.keys import is_call_id
from tests.engine.matching.bench import U1, U2, U3, U4, Bench, call, chat, mcp, post

URL = "https://shop.example/a"


def turn(asked, told=None):
    return {"tool_calls": [{"id": asked, "function": {}}]}, {"tool_call_id": told or asked}


def with_id(**fields):
    return chat({"id": "a", **fields}), chat({"id": "b", **fields})


SAME = {
    "key order": (post({"a": 1, "b": [{"c": 1}], "d": [{}]}), post({"d": [{}], "b": [{"c": 1}], "a": 1})),
    "query order": (post(url=f"{URL}?a=1&b=2"), post(url=f"{URL}?b=2&a=1")),
    "no body": (post(form="none"), post()),
    "noise in headers": (post(traceparent="1"), post(traceparent="2")),
    "an idempotency key": (call("pay", key="a"), call("pay", key="b")),
    "a function that moved": (call("look"), call("store:look")),
    "a port": (post(url="http://localhost:1/"), post(url="http://localhost:2/")),
    "an escaped port": (post('["\\u006cocalhost:1"]'), post('["\\u006cocalhost:2"]')),
    "the halves of a surrogate pair": (post("\U0001f600"), post("\ud83d\ude00")),
    "Bedrock's": (chat({"toolResult": {"toolUseId": "a"}}), chat({"toolResult": {"toolUseId": "b"}})),
    "a cache key": (chat(prompt_cache_key="a"), chat(prompt_cache_key=["b"])),
    "tool-call ids": (chat(*turn("a"), *turn("b")), chat(*turn("c"), *turn("a"))),
    "Anthropic's": with_id(type="tool_use"),
    "Gemini's call": with_id(name="f", args={}),
    "Gemini's result": with_id(name="f", response={}),
    "one under a data field's name": (
        chat({"input": [{"call_id": "a"}]}),
        chat({"input": [{"call_id": "b"}]}),
    ),
    "a history of all sorts": (chat({"a": [1, "b"]}, "c", 2), chat({"a": [1, "b"]}, "c", 2)),
    "a path in a history": (chat({"a": 1}), chat({"a": 2}), "$.messages[0].a"),
    "a uuid as a name": (post({U1: 1, "b": 2}), post({U3: 1, "b": 2}), "uuid"),
    "an epoch as a number": (post([1_750_000_000, 1.75e9]), post([1_750_000_001, 1.75e9 + 1]), "timestamp"),
    "the lowest such number": (post(10**9), post(10**9 + 1), r"\d{10}"),
    "a path": (post({"a": [{"b": 1}, {"b": 2}]}), post({"a": [{"b": 1}, {"b": 3}]}), "$.a[1].b"),
    "a path to a list": (post({"a": [{"b": 1}]}), post({"a": [{}, {}]}), "$.a"),
    "a path in a plain list": (post({"a": ["x", "y"]}), post({"a": ["x", "z"]}), "$.a[1]"),
    "a path in a form": (post({"a": "1"}, form="form"), post({"a": "2"}, form="form"), "$.a"),
    "a body that is text": (post("a", form="text"), post("b", form="text"), "$.text"),
    "an echo in a history that sorts first": (
        post({"id": "abcdef", "a": [{"t": "abcdef"}]}),
        post({"id": "uvwxyz", "a": [{"t": "uvwxyz"}]}),
        "$.id",
    ),
    "its echo": (
        post({"id": "abcdef", "m": [{"t": "abcdef"}]}),
        post({"id": "uvwxyz", "m": [{"t": "uvwxyz"}]}),
        "$.id",
    ),
}
DIFFERENT = {
    "the method's URL": (post(), post(url=URL + "b")),
    "a blank field": (post(url=f"{URL}?a="), post()),
    "bytes in a query": (post(url=f"{URL}?a=%ff"), post(url=f"{URL}?a=%fe")),
    "a form and JSON": (post({"a": "1"}, form="form"), post({"a": "1"})),
    "text and base64": (post("YQ==", form="text"), post("YQ==", form="base64")),
    "true and 1": (post([True]), post([1])),
    "nan and null": (post([float("nan")]), post([None])),
    "a table and a list": (post({"a": {"b": 1}}), post({"a": ["b", 1]})),
    "a field's name": (post({"a": 1}), post({"b": 1})),
    "a history's name": (post({"a": [{}]}), post({"b": [{}]})),
    "its first item": (chat({"a": 1}, {}), chat({"a": 2}, {})),
    "its order": (chat({"a": 1}, {}), chat({}, {"a": 1})),
    "what is beside it": (chat({}, n=1), chat({}, n=2)),
    "an MCP server": (mcp("send"), mcp("send", server="other")),
    "its params": (mcp("send", a=1), mcp("send", a=2)),
    "a tool named like a method": (mcp("ping"), mcp("ping", "ping")),
    "a tool's cache key": (post({"prompt_cache_key": "a"}), post({"prompt_cache_key": "b"})),
    "a wrong pairing": (chat(*turn("a"), *turn("b")), chat(*turn("a"), *turn("b", "a"))),
    "content beside an id": (chat({"call_id": "a", "n": 1}), chat({"call_id": "a", "n": 2})),
    "an id and no id": (chat({"call_id": "a", "b": 1}), chat({"call_id": None, "b": 1})),
    "ids that are no text": (chat({"call_id": 1}), chat({"call_id": 2})),
    "nor here": (chat({"id": 1, "function": {}}), chat({"id": 2, "function": {}})),
    "a plain id": with_id(),
    "with a name": with_id(name="f"),
    "with no name": with_id(args={}),
    "an id among a tool's arguments": (chat({"input": {"call_id": "a"}}), chat({"input": {"call_id": "b"}})),
    "an id sent to a tool": (post({"call_id": "a"}), post({"call_id": "b"})),
    "in a history sent to a tool": (post({"m": [{"call_id": "a"}]}), post({"m": [{"call_id": "b"}]})),
    "an id and none at all": (chat({"call_id": "a"}, {}), chat({"tool_call_id": "a"}, {})),
    "the order of a history's text": (chat({}, "ab"), chat({}, "ba")),
    "text before a uuid": (post(f"a {U1} {U2}"), post(f"b {U1} {U2}"), "uuid"),
    "text after it": (post(f"{U1} a"), post(f"{U1} b"), "uuid"),
    "its place": (post(f"{U1} "), post(f" {U1}"), "uuid"),
    "text that imitates its mark": (post(U1), post("\0uuid\0"), "uuid"),
    "an epoch and its text": (post(1_750_000_000), post(["1750000000"]), "timestamp"),
    "a number too small for a time": (post(10**9 - 1), post(10**9 - 2), r"\d+"),
    "one too large": (post(3 * 10**12), post(3 * 10**12 - 1), r"\d+"),
    "two uuids become one": (post([U1, U2]), post([U3, U3]), "uuid"),
    "one becomes two": (chat({"a": U1}, {"a": U1}), chat({"a": U3}, {"a": U4}), "uuid"),
    "beside a history": (chat({}, user=[U1, U2]), chat({}, user=[U3, U3]), "uuid"),
    "as names": (post({U1: U1}), post({U3: U4}), "uuid"),
    "in a tool's arguments": (
        chat({"input": {"a": U1, "b": U1}}),
        chat({"input": {"a": U3, "b": U4}}),
        "uuid",
    ),
    "at a path": (post({"a": 1, "b": 1}), post({"a": 2, "b": 3}), "$.a", "$.b"),
    "beside a path": (post({"a": [{"b": 1}, {"b": 2}]}), post({"a": [{"b": 3}, {"b": 2}]}), "$.a[1].b"),
    "a cache key has no echo": (
        chat({"t": "abcdef"}, prompt_cache_key="abcdef"),
        chat({"t": "uvwxyz"}, prompt_cache_key="uvwxyz"),
        "$.id",
    ),
}


@pytest.mark.parametrize("idle", [[], ["never-there"]], ids=["quick", "slow"])
@pytest.mark.parametrize("name", [*SAME, *DIFFERENT])
def test_two_requests(name, idle):
    """Any rule at all takes a history off the quick road."""
    recorded, sent, *volatile = SAME.get(name) or DIFFERENT[name]
    bench = Bench(recorded, volatile=[*volatile, *idle])
    assert bench.take(sent) == (0 if name in SAME else None)
    assert name in SAME or bench.take(recorded) == 0


@pytest.mark.parametrize("filtered", [False, True])
def test_what_vcrpy_may_have_filtered_counts_only_in_our_own_cassettes(filtered):
    bench = Bench(post({"a": 1}), call("look", n=1), filtered=filtered)
    assert bench.take(post({"a": 2})) is None
    assert bench.take(call("look", n=1, api_key="__SECRET_1__")) is None
    taken = bench.take(post({"a": 1, "api_key": "__SECRET_1__"})), bench.take(call("look", n=1.0))
    assert taken == ((0, 1) if filtered else (None, None))


@pytest.mark.parametrize(
    "makes", [[chat], [lambda *all: chat(*all, user=U2)], [chat, lambda *all: post({"messages": [*all]})]]
)
def test_a_key_does_not_depend_on_the_requests_that_came_before(makes):
    (a, told_a), (b, told_b), (c, told_c) = turn("a"), turn("b"), turn("c")
    last, secret = {"t": U1}, {"t": "__SECRET_1__"}
    histories = [
        [a], [a, told_a], [a, told_a, b, told_b], [a, told_a, c, told_c], [a, told_a, c, told_b], [b, told_a],
        [a, told_a], [last], [last, last], [a, last], [b, a, last], [secret, a], [secret, last], [last, a],
        [last, secret],
    ]  # fmt: skip
    shared = Bench(volatile=["uuid"])
    for history in histories:
        for request in (make(*history) for make in makes):
            warm, cold = (side.sent(request).key for side in (shared, Bench(volatile=["uuid"])))
            assert (warm.digest, warm.slots_hash) == (cold.digest, cold.slots_hash)
            assert [link.has_secret for link in warm.chains] == [False, secret in history]


def test_one_history_means_one_thing_to_a_model_and_another_to_a_tool():
    first, second = ({"messages": [{"call_id": name}]} for name in "ab")
    bench = Bench(post(first, chat().url), post(first))
    assert [bench.take(post(second, chat().url)), bench.take(post(second))] == [0, None]


def test_a_value_that_was_matched_as_text_stays_text():
    bench = Bench(post("abcdef"), post({"id": "abcdef"}), post("abcdef"), volatile=["$.id"])
    assert [bench.take(request) for request in (post("abcdef"), post({"id": "uvwxyz"}), post("abcdef"))] == [
        0,
        1,
        2,
    ]


@pytest.mark.parametrize(
    "make",
    [
        post,
        lambda value: chat({"t": value}, {}),
        lambda value: chat({"t": value}, {"t": U4}),
        lambda value: chat({}, user=value),
    ],
)
def test_of_two_requests_that_differ_in_volatile_values_the_one_with_equal_values_is_served(make):
    assert Bench(make(U1), make(U2), volatile=["uuid"]).take(make(U2)) == 1


def test_text_stays_text_though_a_regex_finds_it_later_by_its_context():
    bench = Bench(post("abcdef"), post("id=abcdef"), post(["abcdef"]), volatile=[r"id=(\w+)"])
    assert [bench.take(request) for request in (post("abcdef"), post("id=uvwxyz"), post(["abcdef"]))] == [
        0,
        1,
        2,
    ]


def test_only_a_calls_id_is_taken_for_one():
    call = {"id": "a", "type": "function", "function": {}}
    assert [name for name in call if is_call_id(call, name)] == ["id"]
