"""Edge cases of the checks on outputs."""

import pytest
from pydantic import BaseModel, Field

from harness import UsageError
from harness.checks import output
from harness.core.plain import NotData
from tests.checks.tables.journals import run, table

test_completed = table(
    output.completed,
    {
        "completed": ("pass", run()),
        "degraded": ("fail: ended as degraded", run(status="degraded")),
        "not ended": ("fail: never ended", run(status=None)),
    },
)


@pytest.mark.parametrize(
    ("target", "holds", "lacks"),
    [
        (
            "A3",
            ["-A3-x", "1.A3", "1,A3", "A3,000", {"A3": 0}, ' ["\\u00413"]', "{A3"],
            ["xA3", "x-A3", "A3x", "A3-1", "A3.5"],
        ),
        ("+5", ["1+5"], ["+50"]),
        ("5%", ["5%x", "5%.5"], ["15%", "0.5%"]),
        ("25", ["1,25,3", "25,0000"], ["25,000", "1,25", "25,00"]),
        ("250", [250], ["1,250"]),
        ("2500", ["1,2500", "2500,000"], []),
        ("true", [True], [NotData("true")]),
        ("null", ["null"], [None]),
        ("n", ["{\\ n"], ['{"a": "\\n"}']),
        ("a", ['"\\na" a'], ['"\\u0061"']),
        ("é", ["é"], []),
    ],
)
def test_a_target_is_a_whole_token(target, holds, lacks):
    assert [value for value in [*holds, *lacks] if output.targets_found(value, [target])] == holds


def exactly(value, *targets):
    return output.found(value, targets, True, 1)


test_found_exactly = table(
    exactly,
    {
        "a flat list": ("fail: not targets: no more.", ["A3", "no more"], "A3"),
        "a nested one": ("pass", [["A3", "no more"]], "A3"),
        "spelt alike": ("fail: not targets: AB-cd12.", "A-b3, AB-cd12, a-b3, A-B3, A.b3", "A-b3"),
        "words": ("fail: not targets: FOX, elm, fir.", "* oak.; elm\t\n- fir\r, FOX,", "oak"),
        "one is missing": ("fail: Missing: B7.", "A3", "A3", "B7"),
    },
)

test_found = table(
    output.found,
    {
        "more is allowed": ("pass", "A3 A4", ["A3"], False, 1),
        "just enough": ("pass", list("abcdefg"), list("abcdefghijklmnopqrstuvwxy"), False, 0.28),
        "too few": ("fail: 1 of 3", "a", list("abc"), False, 0.5),
        "the place is shown": ('fail: Missing: b.\nLooked in: "a"', "a", ["b"], False, 1),
    },
)

OPAQUE = {"$type": "builtins:generator"}


def equals(got, expected, ignore_order=False, exclude=()):
    return output.output_equals(run(output=got), expected, ignore_order, exclude)


def thing(kind="shop:Money", **more):
    return {"$type": kind, "fields": {"unit": "EUR"}, **more}


test_output_equals = table(
    equals,
    {
        "JSON text": ("pass", "[1]", [1]),
        "text against text": ("pass", "[1]", "[1]"),
        "a field more and less": ("fail: at $['a']: [-1-]\n  at $['b']: {+2+}", {"b": 2}, {"a": 1}),
        "the whole": ('fail: at $: [-"a"-]{+1+}', 1, "a"),
        "text for a number": ('fail: [-1-]{+"a"+}', "a", 1),
        "words": ("fail: a [-b-]{+c+}", "a c", "a b"),
        "a dunder field": ("fail", {"__a": 1}, {"__a": 2}),
        "another order": ("pass", [1, 2], [2, 1], True),
        "a repeat": ("fail: number of times", [1, 1], [1], True),
        "left out": ("pass", {"a": 1}, {"a": 2}, False, ["root['a']"]),
        "not data": ("fail: is not data", {"a": [OPAQUE]}, {"a": [OPAQUE]}),
        "a private attribute": (
            "fail: _n",
            [{"a": thing(private={"_n": 1})}],
            [{"a": thing(private={"_n": 2})}],
        ),
        "another attribute": ("fail: _n", thing(attributes={"_n": 1}), thing(attributes={"_n": 2})),
        "of another class": ("fail: [-Other-]{+Money+}", thing(), thing("shop:Other")),
        "deep inside": ("fail: [-Other-]{+Money+}", {"a": [thing()]}, {"a": [thing("shop:Other")]}),
        "a field is named": (
            "fail: at $['unit']: [-USD-]{+EUR+}",
            thing(),
            thing(fields={"unit": "USD"}),
        ),
        "data beside an object of another shape": (
            "pass",
            [thing(), {"n": 1}],
            [{"unit": "EUR"}, thing(fields={"n": 1})],
        ),
        "an exception for its text": ("fail", {"$type": "ValueError", "message": "no"}, "no"),
        "another message": (
            "fail: at $['value']: [-yes-]{+no+}",
            *({"$type": "ValueError", "message": text} for text in ("no", "yes")),
        ),
        "data with a message": ("pass", {"message": "no"}, {"message": "no"}),
        "a generator for another": ("fail: at $: <builtins:generator> is not data", OPAQUE, OPAQUE),
        "of a class that is not expected": ("pass", thing(attributes={"_n": 1}), {"unit": "EUR"}),
        "those that are no content": (
            "pass",
            thing(attributes={"_Cache": 1, "_request_id": 1, "_l": OPAQUE}),
            thing(),
        ),
        "of what has no fields": (
            "pass",
            *[{"$type": "shop:Items", "value": [], "attributes": {"_n": 1}}] * 2,
        ),
    },
)


def test_a_run_that_has_not_ended_has_no_output():
    journal = run(status=None)
    assert output.output_of(journal) is None and output.output_equals(journal, 1, False, ()).result == "fail"


def test_changes_respect_order_by_default():
    assert output.changes_between([1, 2], [2, 1])


class Receipt(BaseModel):
    cents: int = Field(alias="amount")


def fits(got, schema):
    return output.output_matches(run(output=got), schema)


test_output_matches = table(
    fits,
    {
        "a model": ("pass", {"cents": 5}, Receipt),
        "as text": ("pass", '{"cents": 5}', Receipt),
        "not so": ("fail: at $.cents", {"cents": "x"}, Receipt),
        "JSON text": ("pass", "[]", {"type": "array"}),
        "text that is wanted as text": ("pass", "[]", {"type": "string"}),
        "a format": ("fail: at $[0]", ["soon"], {"items": {"format": "date"}}),
        "not data": ("fail: is not data", {"a": [OPAQUE]}, {}),
        "not data as a key": ("fail: is not data", {"$type": "dict", "entries": [[OPAQUE, 1]]}, {}),
    },
)


@pytest.mark.parametrize(
    "schema", [{"type": "strng"}, 5, {"id": "string"}, {"type": "object", "requird": []}]
)
def test_an_invalid_schema_is_refused(schema):
    with pytest.raises(UsageError, match="output_matches"):
        fits({}, schema)
