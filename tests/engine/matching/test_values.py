"""Which values are volatile, and which of today's may stand for them."""

import re
import time

import pytest

from harness import UsageError
from harness.engine.matching.volatile import Finder, Rules, Slot, parse_time
from tests.engine.matching.bench import RECORDED_AT, U1, U2, U3, U4, U5, Bench, answered, call, chat, post


@pytest.mark.parametrize(
    ("volatile", "text", "values"),
    [
        ([], f"{U1} __SECRET_1__ localhost:80 80 [::1]:81", ["__SECRET_1__", "80", "81"]),
        (["date"], "2025-13-01 2025-03-01 Feb 30, 2025", ["2025-03-01"]),
        (
            ["date", "timestamp"],
            "2025-03-02, 2025-03-01T10:00, 2025-03-03",
            ["2025-03-02", "2025-03-01T10:00", "2025-03-03"],
        ),
        ([re.compile("run"), "uuid"], f"run{U1}", ["run", U1]),
        ([r"id=(\w*)"], "id= id=abcdef abcdef abcdefg", ["abcdef", "abcdef"]),
        ([r"id=(\w+)"], "id=abcde abcde", ["abcde"]),
        ([r"\w+(?=!)", "$.a"], "abcdef! abcdef", ["abcdef"]),
    ],
)
def test_what_is_found(volatile, text, values):
    found = Finder(Rules(volatile)).find(text)
    assert [text[start:end] for start, end, _ in found] == [slot.value for _, _, slot in found] == values


def test_a_value_keeps_the_kind_under_which_it_was_first_found():
    finder = Finder(Rules(["uuid", "$.a"]))
    finder.note_matched(f"x{U1}")
    for slot in (Slot("path", U1), Slot("other", U1), Slot("path", "__SECRET_1__")):
        finder.expect_echo(slot)
    assert [slot.kind for _, _, slot in finder.find(f"{U1} __SECRET_1__ {U2}")] == ["path", "secret", "uuid"]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("epoch", "1750000000", 1_750_000_000),
        ("epoch", "1750000000500", 1_750_000_000.5),
        ("epoch", "1750000000.25", 1_750_000_000.25),
        ("timestamp", "1970-01-01T01:00+01:00", 0),
        ("timestamp", "1970-01-01 00:01", 60),
        ("date", "0001-02-01", 32),
        ("date, month first", "Monday, February 1, 0001", 32),
        ("date, day first", "1 Feb 0001", 32),
    ],
)
def test_parse_time(kind, value, expected):
    assert parse_time(Slot(kind, value)) == expected


@pytest.mark.parametrize(
    ("rule", "covered", "others"),
    [
        ("$.a.b", [("a", "b")], [("a",), ("a", "b", "c"), ("a", "x", "b"), ("b",)]),
        ("$..b", [("b",), ("a", 0, "b")], [("b", "a")]),
        ("$.*", [("a",)], [("a", "b")]),
        ("$.a[1]", [("a", 1)], [("a", 0)]),
        ("$.a[*]['b.c']", [("a", 3, "b.c")], [("a", 3, "b")]),
    ],
)
def test_what_a_path_covers(rule, covered, others):
    assert [path for path in [*covered, *others] if Rules([rule]).covers(path)] == covered


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("$", "JSON path"),
        ("$.a[", "JSON path"),
        ("uid", "no rule called"),
        ("(", "not a valid"),
        ("a*", "empty"),
    ],
)
def test_a_rule_that_means_nothing_is_refused(rule, words):
    with pytest.raises(UsageError, match=words):
        Rules([rule])


NOW, YEAR = RECORDED_AT, 366 * 86_400
RUNS = {
    "dates move together": (["2025-03-01", "Mar 2, 2025"], ["2025-04-01", "Apr 2, 2025"], True),
    "or not at all": (["2025-03-01", "Mar 2, 2025"], ["2025-04-01", "Apr 3, 2025"], False),
    "in one request too": ([["2025-03-01", "2025-03-02"]], [["2025-04-01", "2025-04-03"]], False),
    "dates and times move apart": (["2025-03-01", NOW], ["2025-03-02", NOW + 9000], True),
    "one time may be read twice": ([NOW, NOW], [NOW + 9000, NOW + 9001], True),
    "as late as the slack allows": ([NOW, NOW + 1], [NOW, NOW + 1 + 300 + 30 + 7], True),
    "any later": ([NOW, NOW + 1], [NOW, NOW + 2 + 300 + 30 + 7], False),
    "written times move together too": (
        ["2025-03-01T10:00", "2025-03-01T10:01"],
        ["2025-04-01T10:00", "2025-04-01T11:00"],
        False,
    ),
    "a year before the recording": ([NOW - YEAR], [NOW], True),
    "any earlier is an id": ([NOW - YEAR - 1], [NOW], False),
    "which may be repeated": ([NOW - YEAR - 1], [NOW - YEAR - 1], True),
    "equal stays equal": ([U1, U1], [U3, U3], True),
    "or it is a miss": ([U1, U1], [U3, U4], False),
    "even if unchanged at first": ([U1, U1], [U1, U4], False),
    "different stays different": ([U1, U2], [U3, U3], False),
    "ports too": (["localhost:1", "localhost:2"], ["localhost:3", "localhost:3"], False),
    "and equal ports": (["localhost:1", "localhost:1"], ["localhost:3", "localhost:4"], False),
    "a secret that a reply handed over": (["__SECRET_1__"] * 2, ["__SECRET_2__", "__SECRET_1__"], True),
    "but no third": (["__SECRET_1__"] * 2, ["__SECRET_2__", "__SECRET_3__"], False),
}


@pytest.mark.parametrize(("recorded", "sent", "matches"), RUNS.values(), ids=RUNS)
def test_the_last_request_of_a_run(recorded, sent, matches):
    exchanges = (answered(post([step, item]), started=10, duration=20) for step, item in enumerate(recorded))
    bench = Bench(*exchanges, volatile=["uuid", "date", "timestamp"])
    taken = [bench.take(post([step, item]), at=7) for step, item in enumerate(sent)]
    assert taken == [*range(len(sent) - 1), len(sent) - 1 if matches else None]


@pytest.mark.parametrize(
    ("first", "told", "later", "is_volatile"),
    [
        (post(), U1, U2, False),
        (call("look"), U1, U2, False),
        (call("look"), NOW, NOW + 1, False),
        (call("look"), "localhost:1", "localhost:2", True),
        (call("look"), "__SECRET_1__", "__SECRET_2__", True),
        (call("undeclared"), U1, U2, True),
        (post(url="https://live.example/"), U1, U2, True),
    ],
)
def test_a_value_from_a_replayed_reply_has_to_be_repeated(first, told, later, is_volatile):
    exchanges = answered(post(0), None), answered(first, told), post([told])
    bench = Bench(*exchanges, volatile=["uuid", "timestamp"], live=["* https://live.*"])
    assert bench.take(post([later])) == (2 if is_volatile else None)
    assert is_volatile or bench.take(post([told])) == 2


def test_a_generated_value_cannot_become_one_from_a_reply():
    assert Bench(answered(post(), U1), post([U2]), volatile=["uuid"]).take(post([U1])) is None


@pytest.mark.parametrize(
    "make", [lambda id: chat({"t": id}, {}), lambda id: post(baggage=id), lambda id: call("pay", key=id)]
)
def test_a_value_that_a_reply_only_echoes_is_renamed_in_it(make):
    bench = Bench(answered(make(U1), U1), volatile=["uuid"])
    assert bench.take(make(U3)) == 0
    assert (bench.matcher.json_today([U1]), bench.matcher.json_as_recorded([U3])) == ([U3], [U1])


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        (post(U1, baggage=U1), post(U3, baggage=U4)),
        (post(U1, baggage=U2), post(U3, baggage=U3)),
        (post(U1, baggage=U2), post(U3, baggage="localhost:1")),
        (post(U1, baggage=U5), post(U3, baggage=U4)),
        (post(U1, baggage=U2), post(U3)),
    ],
)
def test_noise_in_a_header_neither_spoils_a_match_nor_renames_what_is_taken(recorded, sent):
    bench = Bench(answered(post(0), U5), recorded, volatile=["uuid"])
    assert bench.take(sent) == 1
    assert bench.matcher.json_today([U1, U2, U5]) == [U3, U2, U5]


def steps(*values):
    return [post([step, value]) for step, value in enumerate(values)]


@pytest.mark.parametrize("values", [(U1, U2, U3, U4), [f"localhost:{port}" for port in range(4)]])
def test_a_restart_lets_each_value_change_once_or_go_back(values):
    was, first, second, third = values
    bench = Bench(*steps(was, was, was, [was, was]), volatile=["uuid"])
    assert bench.take(post([0, first])) == 0
    assert bench.take(post([1, second]), may_rebind=True) is None
    bench.matcher.restart()
    assert bench.take(post([0, second])) is None
    assert bench.take(post([3, [second, first]]), may_rebind=True) is None
    assert bench.take(post([0, second]), may_rebind=True) == 0
    assert bench.take(post([1, third]), may_rebind=True) is None
    assert bench.take(post([1, first])) is None
    assert bench.take(post([1, first]), may_rebind=True) == 1


@pytest.mark.parametrize("values", [(U1, U2, U3), ("localhost:1", "localhost:2", "localhost:3")])
def test_a_value_that_is_sent_again_after_a_restart_is_settled(values):
    was, now, other = values
    history = {"t": now}
    bench = Bench(chat({"t": was}), post(was), volatile=["uuid"])
    assert bench.take(chat(history)) == 0
    bench.matcher.restart()
    assert bench.take(chat(history), may_rebind=True) == 0
    assert bench.take(post(other), may_rebind=True) is None


def test_a_retry_may_bring_new_values_only_for_those_that_its_first_try_bound():
    bench = Bench(*steps(U1, [U1, U2], U2), volatile=["uuid"])
    assert bench.again(post([0, U3])) is None
    assert (bench.take(post([0, U3])), bench.take(post([1, [U3, U4]]))) == (0, 1)
    assert bench.again(post([1, [U5, U4]])) is None
    assert bench.matcher.json_today([U2]) == [U4] and bench.matcher.json_as_recorded([U4]) == [U2]
    assert bench.again(post([1, [U3, U4]])) == 1
    for value in (U5, U1):
        assert bench.again(post([1, [U3, value]])) == 1
    assert bench.matcher.json_as_recorded([U4, U5]) == [U4, U5]
    assert (bench.take(post([2, U5])), bench.take(post([2, U1]))) == (None, 2)


def test_a_history_is_held_to_the_values_of_a_retry():
    old, first = {"t": U1}, {"t": U2}
    bench = Bench(chat(old), chat(old, {}), volatile=["uuid"])
    assert (bench.take(chat(first)), bench.again(chat({"t": U3}))) == (0, 0)
    assert bench.take(chat(first, {})) is None


def test_two_deliveries_that_take_turns_each_get_their_own_values():
    bench = Bench(*[post(U1)] * 3, volatile=["uuid"])
    bench.take(post(U2))
    bench.matcher.restart()
    for value in (U3, U2, U3):
        assert bench.take(post(value), may_rebind=True) is not None
        assert bench.matcher.json_today([U1]) == [value]


def test_after_a_restart_a_retry_may_change_a_value_but_a_near_match_may_not():
    bench = Bench(*steps(U1, U1), volatile=["uuid"])
    assert (bench.take(post([0, U2])), bench.take(post([1, U2]))) == (0, 1)
    bench.matcher.restart()
    assert not bench.matcher.match_parts([U1], [U3], 0)
    assert bench.matcher.take_nearest(bench.sent(post([9, U3]))) and bench.matcher.json_today([U1]) == [U2]
    assert bench.again(post([1, U3])) == 1


def test_each_retry_frees_what_the_one_before_it_bound():
    bench = Bench(post(U1, baggage=U2), volatile=["uuid"])
    assert (bench.take(post(U3)), bench.again(post(U4, baggage=U5)), bench.again(post(U3, baggage=U1))) == (
        0,
        0,
        0,
    )
    assert bench.matcher.json_today([U2]) == [U1]


def test_a_number_that_a_function_returned_has_to_be_repeated():
    bench = Bench(answered(call("look"), 123456), post("123456"), volatile=[r"\d{6}"])
    assert (bench.take(post("654321")), bench.take(post("123456"))) == (None, 1)


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="The time zone cannot be changed here.")
def test_a_time_with_no_zone_is_the_same_on_every_machine(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "EST5")
        time.tzset()
        got = parse_time(Slot("timestamp", "1970-01-01T00:00"))
    time.tzset()
    assert got == 0


def test_our_own_cassettes_are_not_taken_to_be_filtered():
    assert not Rules().filtered


def test_a_value_of_an_earlier_attempt_is_still_stored_under_its_recorded_name():
    bench = Bench(post(U1), volatile=["uuid"])
    assert bench.take(post(U2)) == 0
    bench.matcher.restart()
    assert bench.take(post(U1), may_rebind=True) == 0
    assert bench.matcher.exchange_as_recorded(answered(post(U2))).request.body == U1
