"""What `found` takes for a whole token, and which schemas `output_matches` accepts."""

import pytest

from harness import UsageError
from harness.checks.output import found
from harness.checks.schemas import schema_errors


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("B7", "已退款B7订单"),
        ("東京", "行き先は東京です"),
        ("B7", "B7을 취소했습니다"),
        ("B7", "คืนเงินB7แล้ว"),
        ("B7", "It was __B7__."),
        ("-40", "It is -40 today"),
        ("40", "- 40 items"),
        ("9,90", "9,90 EUR"),
        ("2", "1,2,3"),
        ("40", "B7,40"),
        ("bo@example.org", "Write to bo@example.org."),
    ],
)
def test_a_whole_token_is_found(target, text):
    assert found(text, [target], False, 1).result == "pass"


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("40", "It is -40 today"),
        ("40", "\u221240"),
        ("40", "-$40"),
        ("$40", "-$40"),
        ("9", "9,90 EUR"),
        ("90", "9,90 EUR"),
        ("1.200", "1.200,50"),
        ("200", "1'200"),
        ("5", "about .5"),
        ("B7", "订单B70"),
        ("B7", "old_B7"),
        ("-40", "A-40"),
        ("50", "1,5 and 12,50"),
        ("250", "at 1,250"),
        ("bo@example.org", "jimbo@example.org"),
        ("bo@example.org", "bo@example.organic"),
        ("bo@example.org", "jim.bo@example.org"),
        ("bo@example.org", "bo@example.org.uk"),
    ],
)
def test_a_part_of_a_token_is_not(target, text):
    assert found(text, [target], False, 1).result == "fail"


def test_exactly_sees_another_id_in_unspaced_text():
    assert "C9" in found("B7 和订单C9已退款", ["B7"], True, 1).message


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2026-03-01T09:30:00Z", "tomorrow"),
        ("date-time", "2026-03-01T09:30:00.5+02:00", "2026-13-01T09:30:00Z"),
        ("time", "09:30:00Z", "25:00:00Z"),
        ("duration", "P1DT2H", "a day"),
        ("uri", "https://example.org/a", "not a link"),
        ("hostname", "shop.example.org", "a b"),
    ],
)
def test_formats_are_checked(name, good, bad):
    schema = {"type": "array", "items": {"format": name}}
    assert [path for path, _ in schema_errors(schema, [good, bad, 5])] == [[1]]


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"requird": ["id"]}, "Did you mean required"),
        ({"anyOf": [{"min_length": 3}]}, "Did you mean minLength"),
        ({"format": "datetime"}, "Did you mean date-time"),
        ({"format": "phone"}, "cannot be checked"),
        ({"format": "zzz"}, 'cannot be checked. Use "pattern" instead.$'),
        ({"type": "object", "cents": {"type": "integer"}}, 'under "properties"'),
    ],
)
def test_a_nested_part_that_checks_nothing_is_refused(part, message):
    with pytest.raises(UsageError, match=message):
        schema_errors({"properties": {"order": part}}, {})


def test_annotations_and_fields_named_like_keywords_are_accepted():
    part = {"type": "integer", "format": "int64", "title": "N", "x-types": 1, "default": {"typ": 1}}
    assert schema_errors({"properties": {"requird": part}}, {"requird": 1}) == []


@pytest.mark.parametrize(
    "part",
    [{"x-required": 1}, {"x-shape": {"type": "a"}}, {"unit": "type"}, {"unit": {"a": 1}}, {"items": True}],
)
def test_an_extension_or_a_note_is_accepted(part):
    assert schema_errors({"properties": {"order": part}}, {}) == []


@pytest.mark.parametrize(
    "schema",
    [
        {"requird": ["id"]},
        {"anyOf": [{"requird": ["id"]}, {"type": "object"}]},
        {"anyOf": [{"type": "object"}, {"requird": ["id"]}]},
    ],
)
def test_a_misspelt_keyword_is_named_wherever_it_is(schema):
    with pytest.raises(UsageError, match="Did you mean required"):
        schema_errors(schema, {})


def test_an_invalid_schema_is_explained_in_one_line():
    with pytest.raises(UsageError, match=r"is invalid: 5 is not of type 'array'$"):
        schema_errors({"required": 5}, {})
