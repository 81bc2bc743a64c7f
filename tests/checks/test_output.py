"""Checks on how a run ended and what it gave back."""

import io
import threading
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel, PrivateAttr, SecretStr

from harness import CheckFailed, UsageError


def ping():
    return "pong"


@pytest.fixture
def gives(tape):
    """The checks of a replayed run that returns `output`."""
    tape.record(ping, reads=[ping])
    given = {"reads": [ping], "waive": {"clean": "one recording serves every output"}}
    return lambda output, **options: tape.replay(lambda: ping() and output, **given, **options).expect


def test_completed_catches_an_agent_that_reports_failure_by_returning(gives):
    def outcome(output):
        return "completed" if output["ok"] else "failed"

    gives({"ok": True}, outcome=outcome).completed()
    with pytest.raises(CheckFailed, match="The run ended as failed: `outcome` calls its output failed"):
        gives({"ok": False}, outcome=outcome).completed()


@pytest.mark.parametrize(
    ("target", "holds", "lacks"),
    [
        ("A3", "Refunded A3.", "Refunded A30, XA3, A3-1, B-A3, A3.5 and a3"),
        ("A3", {"orders": [{"id": "A3"}]}, {"orders": []}),
        ("A3", '{"note": "one\\nA3"}', None),
        (250, "250 cents", "1,250 or 250.5 or 0.250 or 250,000"),
        (250, [250], [2500, 250.5]),
        ("north cape", "the north cape, closed", "the north capes"),
        ("C++", "in C++.", "in C"),
        ("generator", "a generator", (word for word in ["other"])),
    ],
    ids=["prose", "nested", "json text", "amount", "number", "words", "symbols", "not data"],
)
def test_found_matches_whole_tokens(gives, target, holds, lacks):
    gives(holds).found([target])
    with pytest.raises(CheckFailed, match=r"Found 0 of 1 targets\. Missing: "):
        gives(lacks).found([target])


def test_found_with_a_minimum_recall_names_what_is_missing(gives):
    targets = [f"T{number}" for number in range(10)]
    gives(targets[:7]).found(targets, min_recall=0.7)
    with pytest.raises(
        CheckFailed, match=r"6 of 10 targets, under the minimum recall of 70%\. Missing: T6, "
    ):
        gives(targets[:6] * 2).found(targets + targets[:6], min_recall=0.7)


@pytest.mark.parametrize(
    ("targets", "sound", "padded", "extra"),
    [
        (["A3", "B7"], ["B7", "A3"], ["A3", "B7", "other"], "other"),
        (["A3", "B7"], "Refund A3 and B7.", "Refund A3, A4 and B7.", "A4"),
        (["A3"], {"orders": [{"id": "A3"}]}, {"orders": [{"id": "A3"}, {"id": "AB12"}]}, "AB12"),
        (["oak", "pine"], "- oak\n- pine", "oak, pine, elm", "elm"),
    ],
    ids=["list", "prose", "nested", "words"],
)
def test_found_exactly_catches_an_agent_that_lists_everything(gives, targets, sound, padded, extra):
    gives(sound).found(targets, exactly=True)
    with pytest.raises(CheckFailed, match=f"Found items that are not targets: {extra}\\."):
        gives(padded).found(targets).found(targets, exactly=True)


def test_found_looks_only_in_what_of_picks(gives):
    expect = gives({"done": ["A3"], "skipped": ["A4"]})
    expect.found("A3", of=lambda run: run.output["done"])
    with pytest.raises(CheckFailed, match="Missing: A4"):
        expect.found("A4", of=lambda run: run.output["done"])


@pytest.mark.parametrize(("targets", "recall"), [([], 1), ([" "], 1), (["A3"], 0), (["A3"], 90)])
def test_found_refuses_what_would_prove_nothing(gives, targets, recall):
    with pytest.raises(UsageError):
        gives("A3").found(targets, min_recall=recall)


class Receipt(BaseModel):
    order: str
    cents: int


@dataclass
class Slip:
    order: str
    cents: int


@pytest.mark.parametrize("schema", [Receipt, Receipt.model_json_schema()], ids=["model", "schema"])
def test_output_matches_a_model_or_a_schema(gives, schema):
    for sound in (Receipt(order="A3", cents=5), Slip("A3", 5), '{"order": "A3", "cents": 5}\n'):
        gives(sound).output_matches(schema)
    with pytest.raises(CheckFailed, match=r"at \$\.cents: "):
        gives({"order": "A3", "cents": "lots"}).output_matches(schema)
    for broken in (None, "Sorry", '{"order": "A3", "cents": 5', {"order": "A3"}, []):
        with pytest.raises(CheckFailed, match="does not fit the schema"):
            gives(broken).output_matches(schema)


@pytest.mark.parametrize("schema", [{"type": "strng"}, {"$ref": "#/$defs/gone"}, Slip, None])
def test_output_matches_refuses_a_bad_schema(gives, schema):
    with pytest.raises(UsageError, match="output_matches"):
        gives({}).output_matches(schema)


@pytest.mark.parametrize(
    ("expected", "same", "other", "words"),
    [
        ({"order": "A3", "cents": 5}, Slip("A3", 5), Slip("A3", 6), "at $['cents']: [-5-]{+6+}"),
        ({"on": date(2025, 3, 1)}, '{"on": "2025-03-01"}', "{}", '[-"2025-03-01"-]'),
        ("Refunded A3", "Refunded A3", "Refunded A4", "Refunded [-A3-]{+A4+}"),
        ([1, 2], (1, 2), [2, 1], "at $[0]"),
        ([1], [1], [True], "[-1-]{+true+}"),
        ({"__id": 1}, {"__id": 1}, {"__id": 2}, "[-1-]{+2+}"),
    ],
)
def test_output_equals_shows_where_it_differs(gives, expected, same, other, words):
    gives(same).output_equals(expected)
    with pytest.raises(CheckFailed) as caught:
        gives(other).output_equals(expected)
    assert words in str(caught.value)


def test_output_equals_can_ignore_order_and_paths_but_not_repeats(gives):
    expect = gives({"orders": ["B", "A"], "took": 3, "log": iter([])})
    expect.output_equals({"orders": ["A", "B"]}, ignore_order=True, exclude=["root['took']", "root['log']"])
    with pytest.raises(CheckFailed, match="a different number of times"):
        gives(["A", "B", "A"]).output_equals(["A", "B"], ignore_order=True)


class Money:
    def __init__(self, cents):
        self.currency, self._cents, self._lock = "EUR", cents, threading.Lock()


class Bill(BaseModel):
    currency: str = "EUR"
    _cents: int = PrivateAttr()
    _Cache: object = PrivateAttr()

    def __init__(self, cents):
        super().__init__()
        self._cents, self._Cache = cents, id(self)
        vars(self)["_request_id"] = id(self)


@pytest.mark.parametrize("make", [Money, Bill])
def test_output_equals_compares_the_private_attributes_of_an_expected_object(gives, make):
    expect = gives({"paid": [make(1250)]})
    expect.output_equals({"paid": [make(1250)]}).output_equals({"paid": [{"currency": "EUR"}]})
    expect.output_equals({"paid": [make(12)]}, exclude="root['paid'][0]['_cents']")
    with pytest.raises(CheckFailed, match=r"\['_cents'\]: \[-12-\]\{\+1250\+\}"):
        expect.output_equals({"paid": [make(12)]})


NOT_DATA = {
    "generator": lambda text: (letter for letter in text),
    "function": lambda text: lambda: text,
    "file": lambda text: io.BufferedReader(io.BytesIO(text.encode())),
    "object": lambda text: object(),
    "secret": SecretStr,
}


@pytest.mark.parametrize("make", NOT_DATA.values(), ids=NOT_DATA)
def test_what_is_not_data_equals_nothing_and_fits_no_schema(gives, make):
    nested = [
        lambda: gives({"all": [make("a")]}).output_equals({"all": [make("b")]}),
        lambda: gives([1, make("a")]).output_equals([make("b"), 1], ignore_order=True),
    ]
    bare = [
        lambda: gives(make("a")).output_equals(make("b")),
        lambda: gives(make("a")).output_matches({"type": "string"}),
    ]
    for check in nested if make is NOT_DATA["generator"] else nested + bare:  # The run reads a bare one.
        with pytest.raises(CheckFailed, match="is not data, so its content cannot be checked"):
            check()
