"""What a run without faults must share with its recording: the order of its effects, and its output."""

import pytest

from harness.checks import output_comparison
from harness.checks.clean import clean as clean_check
from harness.checks.clean import is_reordered
from harness.core.events import Delivered
from harness.core.plain import MASK, PAST_LIMIT
from tests.checks.tables.journals import LOOK, MAIL, PAY, PAY_B7, RETURNED, clean, mcp, read, run, table

BOTH, LATER_READ = clean(PAY, MAIL), read("check", 3)

test_order = table(
    clean_check,
    {
        "as recorded": ("pass", run(BOTH, LOOK, PAY, MAIL)),
        "two effects": ("fail: (step 0) came before pay", run(BOTH, MAIL, PAY)),
        "the first two calls": ("fail: came before", run(clean(PAY(recorded=0)), LOOK, PAY(recorded=0))),
        "an effect before its read": ("fail: came before", run(clean(PAY), PAY, LOOK)),
        "a read before its effect": ("fail: came before", run(clean(PAY), LATER_READ, PAY)),
        "two reads": ("pass", run(clean(PAY_B7), LATER_READ, LOOK, PAY_B7)),
        "overlapping in the recording": ("pass", run(clean(PAY, MAIL, overlaps=1), MAIL, PAY)),
        "a read that overlapped": ("pass", run(clean(PAY), PAY, LOOK(overlaps=1))),
        "overlapping now": ("pass", run(BOTH, MAIL, PAY(wait=-0.5))),
        "only the later call is out of order": (
            "fail: (step 1) came before",
            run(clean(PAY, MAIL, PAY_B7, overlaps=1), MAIL, PAY_B7, PAY),
        ),
        "racing threads": ("pass", run(clean(PAY, MAIL, racing=((0, 1), (1, 2))), MAIL, PAY)),
        "one thread": ("fail: came before", run(clean(PAY, MAIL, racing=((0, 1), (1, 1))), MAIL, PAY)),
        "a thread and the task": ("fail: came before", run(clean(PAY, MAIL, racing=((0, 1),)), MAIL, PAY)),
        "a call of a branch": ("pass", run(clean(PAY), read("check", 20), PAY)),
        "after one that is not recorded": ("fail: came before", run(BOTH, read("check"), MAIL, PAY)),
        "a listing of tools": ("pass", run(clean(PAY), PAY, mcp("list", "tools/list")(recorded=1))),
    },
)


def test_only_a_run_with_a_baseline_can_be_reordered():
    assert is_reordered(run(BOTH, MAIL, PAY))
    assert not is_reordered(run(BOTH, PAY, MAIL)) and not is_reordered(run(MAIL, PAY))


def test_a_call_that_changes_nothing_now_is_ordered_like_a_read():
    assert not is_reordered(run(clean(PAY), LATER_READ, PAY(change=None)))


ONCE = clean(PAY)

test_unawaited = table(
    clean_check,
    {
        "awaited": ("pass", run(ONCE, PAY, RETURNED)),
        "begun after the return": ("fail: without waiting", run(ONCE, RETURNED, PAY(delivery=None))),
        "delivered after it": (
            "fail: without waiting",
            run(ONCE, PAY(delivery=None), RETURNED, Delivered(2, 0, "complete")),
        ),
        "cancelled": ("fail: without waiting", run(ONCE, PAY(delivery="stalled"))),
        "cancelled in the recording too": ("pass", run(clean(), PAY(ending="stalled", delivery="stalled"))),
        "live": ("pass", run(clean(), RETURNED, PAY(recorded=None, evidence="live"))),
        "held up by a fault": ("pass", run(clean(), RETURNED, PAY.struck("delay", spoils=False))),
    },
)


def outputs(stored, now):
    return clean_check(run(clean(output=stored), output=now))


def thing(kind="shop:Money", **parts):
    return {"$type": kind, **parts}


PARTS = ("fields", "extra", "private", "attributes")
VALUES = ("value", "root", "base64", "message", "state", "entries")
RESULT = "langgraph.types:Result"

test_outputs = table(
    outputs,
    {
        "True is not 1": ("fail: [-[1]-]\n  {+[true]+}", [1], [True]),
        "the order of keys": ("pass", {"b": 1, "a": 2}, {"b": 1, "a": 2}),
        "another order of keys": ("pass", {"a": 2, "b": 1}, {"b": 1, "a": 2}),
        "a tuple for a list": ("pass", {"a": [thing("tuple", value=[1])]}, {"a": [[1]]}),
        "a mapping": ("fail", thing("dict", entries=[[1, 2]]), thing("dict", entries=[[1, 3]])),
        "another class": ("fail: Other", thing(fields={"n": 1}), thing("shop:Other", fields={"n": 1})),
        "a moved class": ("pass", thing(fields={"n": 1}), thing("till:Money", fields={"n": 1})),
        "a cycle": ("pass", [1, thing("cycle", value=1)], [1, thing("cycle", value=2)]),
        "a cycle is shown": ('fail: "<cycle>"', [1, thing("cycle", value=1)], [1]),
        "a moved function": (
            "pass",
            [1, thing("callable", value="a:f")],
            [1, thing("callable", value="b:f")],
        ),
        "another function": (
            'fail: "value": "g"',
            *(thing("callable", value=name) for name in ("a:f", "a:g")),
        ),
        **{
            f"other {part}": (
                "fail: differs",
                *(thing(**{"fields": {"a": 0}, part: {"n": n}}) for n in (1, 2)),
            )
            for part in PARTS
        },
        "fields beside attributes": ("fail", *(thing(fields={"n": n}, attributes={"a": 0}) for n in (1, 2))),
        **{
            f"another {part}": ("fail: differs", thing(**{part: "a"}), thing(**{part: "b"}))
            for part in VALUES
        },
        "an unset field": ("fail", thing(fields={"n": 1}), thing(fields={"n": 1, "new": None})),
        "a framework's unset field": (
            "pass",
            thing(RESULT, fields={"n": 1}),
            thing(RESULT, fields={"n": 1, "new": None}),
        ),
        **{
            f"a framework's {part}": (
                "fail" if part in PARTS[:2] else "pass",
                *(thing(RESULT, **{"fields": {"a": 0}, part: {"n": n}}) for n in (1, 2)),
            )
            for part in PARTS
        },
    },
)

GENERATOR, LOCK = thing("builtins:generator"), thing("_thread:lock")

test_what_cannot_be_compared = table(
    lambda output: outputs(output, output),
    {
        "no output": ("pass", None),
        "too large": ("inconclusive: too large", [1, thing(PAST_LIMIT)]),
        "no data": ("inconclusive: Nothing in the output", {"a": [LOCK, None]}),
        "a generator": ("inconclusive: A part of the output", {"a": 1, "b": [GENERATOR]}),
        "one in an object": ("inconclusive: A part", thing(fields={"a": 1, "$type": "x", "b": GENERATOR})),
        "one in an attribute": ("inconclusive: A part", thing(fields={"a": 1}, attributes={"b": GENERATOR})),
        "one in a tuple": ("inconclusive: A part", thing("tuple", value=[1, GENERATOR])),
        "one called fields": ("inconclusive: A part", {"a": 1, "fields": GENERATOR}),
        "a field called $type": ("pass", thing("dict", fields={"$type": "order"})),
        "one of a framework": ("pass", thing(RESULT, fields={"a": 1, "b": GENERATOR})),
        "a lock": ("pass", [1, LOCK]),
        "a secret": ("pass", [1, thing("pydantic:SecretStr", value=MASK)]),
    },
)

test_outcomes = table(
    clean_check,
    {
        "another status": ("fail: ended as failed", run(clean(), status="failed")),
        "none is stored": ("pass", run(clean(status=None), status="failed", output=GENERATOR)),
        "a missing effect": ("fail: did not apply pay as recorded", run(ONCE)),
    },
)


@pytest.mark.parametrize(
    ("stored", "now", "first_advice"),
    [
        ("Sent.", "Kept.", "If the change is intended"),
        ("At 09:30:01", "At 10:41:17", "If that value changes"),
    ],
)
def test_the_likelier_advice_comes_first(stored, now, first_advice):
    lines = outputs(stored, now).message.splitlines()
    assert lines[0].startswith("The output differs") and lines[-2].startswith(first_advice)


def diff(stored, now):
    return output_comparison.describe_diff(run(clean(output=stored), output=now)).split("\n  ")


def test_a_long_output_is_shown_by_its_first_differences():
    text = "x" * 98
    assert diff(text, 1) == ["([-clean-]{+now+}):", f'[-"{text}"-]', "{+1+}"]
    assert diff(text + "x", 1)[1].startswith("at $") and diff(1, text + "x")[1].startswith("at $")
    assert len(diff([text, *range(6)], [text, *range(10, 16)])) == 5


def test_a_run_that_has_not_ended_has_no_output_to_compare():
    journal = run(clean(), status=None)
    assert not output_comparison.has_clean_output(journal)
    assert output_comparison.incomparable_output(journal) is None
