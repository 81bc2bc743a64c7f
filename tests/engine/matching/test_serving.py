"""Which exchange is served, what it is served as, and what is left over."""

from dataclasses import replace

import pytest

from harness.core.exchange import Chunk, HttpReply
from harness.engine.matching.misses import explain_miss
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Live, Miss, ReplaySource, miss_for, take_match
from tests.engine.matching.bench import U1, U2, U3, U4, Bench, answered, call, chat, mcp, post, text_reply

LOOK, LIST = call("look"), mcp("tools/list", "tools/list")


def scrubber():
    return Scrubber(Redactor({}), "/scratch")


def test_equal_requests_are_served_once_each_and_in_order():
    bench = Bench(LOOK, LOOK, LOOK)
    assert bench.take(LOOK, allowed=lambda exchange: exchange.index > 0) == 1
    assert bench.take(LOOK) == 0
    bench.matcher.unserve(1)
    assert [exchange.index for exchange in bench.matcher.unserved()] == [1, 2]
    assert [bench.take(LOOK) for _ in range(3)] == [1, 2, None]
    bench.matcher.restart()
    assert not bench.matcher.served and bench.take(LOOK) == 0
    bench.matcher.restart()
    assert bench.take(LOOK) == 0


def test_a_retry_gets_the_latest_exchange_unless_one_never_arrived():
    bench = Bench(LOOK, LOOK, LOOK)
    assert (bench.take(LOOK), bench.take(LOOK), bench.again(LOOK)) == (0, 1, 1)
    assert bench.again(LOOK, lambda exchange: exchange.index != 1) == 0
    bench.matcher.unserve(0)
    assert (bench.again(LOOK), bench.take(LOOK)) == (0, 2)


def test_a_retry_goes_to_the_exchange_whose_values_it_has():
    bench = Bench(post(U1), post(U2), volatile=["uuid"])
    assert (bench.take(post(U3)), bench.take(post(U4))) == (0, 1)
    assert bench.again(post(U3)) == 0


def test_functions_with_one_name_are_told_apart():
    assert Bench(call("a:find"), call("b:find")).take(call("b:find")) == 1


def test_parts_of_two_requests_match_and_bind_their_values():
    match_parts = Bench(volatile=["uuid"]).matcher.match_parts
    assert match_parts({"call_id": "a", "t": U1}, {"call_id": "b", "t": U2}, 0)
    assert not match_parts([U1], [U3], 0) and not match_parts(["a"], ["b"], 0)


SECRET = "__SECRET_1__"


@pytest.mark.parametrize(
    ("recorded", "sent", "dummies"),
    [
        (
            post({"a": [1, f"k={SECRET}&__SECRET_2__."]}),
            post({"a": [1, "k=xy&z."]}),
            {SECRET: "xy", "__SECRET_2__": "z"},
        ),
        (chat({"t": SECRET}, {}), chat({"t": "x"}, {}), {SECRET: "x"}),
        (post(f"k={SECRET}"), post("j=x"), None),
        (post(SECRET), post("two words"), None),
        (post(SECRET), post(5), None),
        (post([SECRET, 5]), post(["x", "5"]), None),
        (post([SECRET, "a"]), post(["x", "b"]), None),
    ],
)
def test_a_dummy_may_stand_for_a_secret_and_for_nothing_else(recorded, sent, dummies):
    bench = Bench(recorded)
    assert bench.matcher.take_with_dummies(bench.sent(sent), lambda _: False) is None
    assert bench.matcher.take_with_dummies(bench.sent(sent)) == (dummies and (bench.trunk[0], dummies))
    assert bench.matcher.take_with_dummies(bench.sent(sent)) is None


def test_a_reply_gets_the_dummy_back_though_a_nearer_exchange_does_not_fit():
    bench, run_scrubber = Bench(post([SECRET, SECRET, "a"]), post(["x", "x", f"{SECRET}!"])), scrubber()
    assert take_match(bench.matcher, bench.sent(post(["x", "x", "a"])), run_scrubber).index == 0
    assert run_scrubber._dummies == {SECRET: "x"}


OTHER_HOST, OTHER_PATH = post(url="https://other.example/a"), post(url="https://shop.example/b")


@pytest.mark.parametrize(
    ("recorded", "sent", "nearest", "is_served"),
    [
        ([post([1, 1]), post([2, 1])], post([2, 2]), 1, True),
        ([replace(OTHER_PATH, body=[2, 2, 2]), post([1, 1, 1])], post([2, 2, 2]), 1, True),
        ([OTHER_HOST, OTHER_PATH], post(), 1, False),
        ([post(url=f"https://shop.example/{path}") for path in ("b", "ab")], post(), 1, False),
        ([OTHER_HOST, LOOK], post(), None, False),
        ([call("other")], LOOK, None, False),
        ([call("look", n=1)], LOOK, 0, True),
        ([post(url="https://a.model.example/")], post(url="https://b.model.example/"), 0, False),
        ([post()], chat(), None, False),
        ([chat(stream=True)], chat(stream=False), 0, False),
        ([chat({"call_id": "a", "n": 1}), chat({"call_id": "b", "n": 1})], chat({"call_id": "b"}), 0, True),
        ([post({"call_id": "a", "n": 1}), post({"call_id": "b", "n": 1})], post({"call_id": "b"}), 1, True),
    ],
)
def test_the_nearest_exchange_and_whether_relaxed_matching_serves_it(recorded, sent, nearest, is_served):
    bench = Bench(*recorded)
    near = bench.matcher.nearest(bench.sent(sent))
    assert (near and near.exchange.index) == nearest
    assert isinstance(
        ReplaySource(bench.matcher, scrubber(), relaxed=False).find(0, bench.sent(sent), False), Miss
    )
    answer = ReplaySource(bench.matcher, scrubber(), relaxed=True).find(0, bench.sent(sent), False)
    assert getattr(answer, "evidence", None) == ("stale" if is_served else None)
    assert bench.matcher.served == ({nearest} if is_served else set())


def test_a_miss_says_whether_it_is_a_repeat_a_conflict_or_a_change():
    bench = Bench(post([U1]), post([U1, 1]), post([U1, 2, 3]), volatile=["uuid"])
    assert bench.take(post([U2])) == 0

    def nearest(body):
        near = bench.matcher.nearest(bench.sent(post(body)))
        return near.exchange.index, len(near.differences), "stay equal" in (near.conflict or "")

    assert (nearest([U2]), nearest([U3]), nearest([U3, 1])) == ((0, 0, False), (1, 1, False), (1, 0, True))
    assert nearest([U3, 2]) == (1, 1, False)
    bench.take(post([U2, 1])), bench.take(post([U2, 2, 3]))
    assert nearest([U2, 2, 4]) == (2, 1, False)


HERE, THERE = post(url="http://localhost:1111/"), post(url="http://localhost:2222/")


@pytest.mark.parametrize(
    "make",
    [
        lambda port: text_reply(f"localhost:{port}"),
        lambda port: text_reply("", ("location", f"localhost:{port}"), ("x", "\ud800")),
        lambda port: answered(LOOK, f"localhost:{port}").reply,
        lambda port: None,
    ],
)
def test_a_reply_carries_todays_port(make):
    bench = Bench(HERE)
    assert bench.take(THERE) == 0 and bench.matcher.reply_today(make(1111)) == make(2222)


def test_a_stream_that_splits_a_port_between_events_carries_todays_port():
    events = (
        f'data: {{"choices":[{{"delta":{{"content":"{text}"}}}}]}}\n\n' for text in ("localhost:11", "11")
    )
    reply = HttpReply(
        200,
        (("content-type", "text/event-stream"),),
        tuple(Chunk(0, event.encode()) for event in events),
        True,
    )
    bench = Bench(HERE)
    assert bench.take(THERE) == 0 and b"22" in bench.matcher.reply_today(reply).body


@pytest.mark.parametrize(
    "make", [lambda id: call("look", n=id), lambda id: post(id, f"https://shop.example/{id}", id=id)]
)
def test_a_whole_exchange_is_renamed_either_way(make):
    was, now = answered(make(U1), U1), answered(make(U2), U2)
    bench = Bench(was, post(U3), volatile=["uuid"])
    assert (
        ReplaySource(bench.matcher, scrubber(), relaxed=False)
        .find(0, bench.sent(now.request), False)
        .exchange.reply
        == now.reply
    )
    assert bench.take(post(U3)) == 1
    assert (bench.matcher.exchange_today(was), bench.matcher.exchange_as_recorded(now)) == (now, was)
    assert bench.matcher.exchange_today(replace(was, reply=None)).reply is None


def test_a_skipped_function_brings_its_children_and_a_live_one_does_not():
    family = (
        LOOK,
        answered(call("inner"), parent=0),
        answered(post(), parent=0),
        answered(post(1), parent=1),
        post(2),
    )
    bench = Bench(*family)
    source = ReplaySource(bench.matcher, scrubber(), relaxed=False)
    assert bench.take(post()) is None and bench.take(post(1)) is None
    found = source.find(0, bench.sent(LOOK), False)
    assert (found.recorded.index, [child.index for child in found.children]) == (0, [1, 2, 3])
    assert replace(found, exchange=replace(found.exchange, index=-1)).recorded is None
    assert bench.take(post(2)) == 4 and source.left_over(2) is None
    bench = Bench(*family, live=["shop:look"])
    assert ReplaySource(bench.matcher, scrubber(), relaxed=False).find(0, bench.sent(LOOK), True) == Live(
        bench.trunk[0]
    )
    assert bench.take(post()) == 2


@pytest.mark.parametrize(
    ("recorded", "expected"),
    [
        ([post()], "shop.example"),
        ([LOOK], "look"),
        ([call("pay"), OTHER_PATH, LIST], None),
        ([call("undeclared")], "Declare it"),
        ([call("undeclared"), answered(OTHER_PATH, parent=0)], None),
    ],
)
def test_what_is_left_over(recorded, expected):
    bench = Bench(*recorded, live=["shop:pay", "POST */b"])
    message = ReplaySource(bench.matcher, scrubber(), relaxed=False).left_over(0)
    assert message is None if expected is None else expected in message
    assert ("Declare it" in (message or "")) == (expected == "Declare it")


def test_only_mcp_housekeeping_may_be_asked_for_again():
    bench = Bench(LIST, LOOK)
    taken = [
        take_match(bench.matcher, bench.sent(request), scrubber()) for request in (LIST, LIST, LOOK, LOOK)
    ]
    assert [exchange and exchange.index for exchange in taken] == [0, 0, 1, None]
    assert take_match(bench.matcher, bench.sent(LIST), scrubber(), lambda _: False) is None


def test_a_retry_is_rebound_only_if_no_exchange_fits_as_it_is():
    bench = Bench(post(SECRET), post("__SECRET_2__"))
    assert (bench.take(post(SECRET)), bench.take(post("__SECRET_3__")), bench.again(post(SECRET))) == (
        0,
        1,
        0,
    )


def test_dummies_reach_past_many_exchanges_that_were_served():
    bench = Bench(*[post([SECRET, 1])] * 25, post([SECRET, 2]))
    for exchange in bench.trunk[:25]:
        bench.matcher.serve(exchange)
    assert bench.matcher.take_with_dummies(bench.sent(post(["x", 2])))


def test_a_repeat_is_named_before_an_exchange_that_was_held_back():
    bench = Bench(LOOK, LOOK)
    assert bench.take(LOOK, allowed=lambda exchange: exchange.index) == 1
    assert bench.matcher.nearest(bench.sent(LOOK)).exchange.index == 1


@pytest.mark.parametrize("history", [[], [{}], [{}, {}, {}]])
def test_a_near_match_binds_what_it_can_whatever_the_length_of_the_history(history):
    bench = Bench(chat({}, {}, user=U1), volatile=["uuid"])
    assert bench.matcher.take_nearest(bench.sent(chat(*history, user=U2)))
    assert bench.matcher.json_today([U1]) == [U2]


def test_a_value_is_renamed_behind_its_escapes():
    bench = Bench(post(U1), volatile=["uuid"])
    reply = text_reply(f'["\\u0061{U1[1:]}"]', ("content-type", "application/json"))
    assert bench.take(post(U2)) == 0 and U2.encode() in bench.matcher.reply_today(reply).body


def test_a_miss_is_explained_by_whether_its_nearest_exchange_was_served():
    bench = Bench(post("a"))
    sent = bench.sent(post("b"))
    for was_served in (False, True):
        message = explain_miss(0, sent, bench.matcher.nearest(sent), was_served)
        assert miss_for(bench.matcher, 0, sent).message == message
        bench.take(post("a"))
