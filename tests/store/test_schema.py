"""The published JSON Schema."""

import json
import re
from pathlib import Path

import httpx
import pytest

from harness.core.errors import FileError
from harness.core.prices import RATES
from harness.store import cassettes
from harness.store.json_schema import json_schema
from harness.store.records import RatesRecord

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = ROOT / "docs/cassette.schema.json"
SHIPPED = sorted((ROOT / "cassettes").rglob("*.jsonl"))


@pytest.fixture(scope="module")
def validator():
    from jsonschema import Draft202012Validator

    schema = json.loads(PUBLISHED.read_bytes())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_it_is_what_the_records_say():
    assert json.loads(PUBLISHED.read_bytes()) == json_schema(), (
        "The records have changed. Run: harness schema > docs/cassette.schema.json"
    )


def test_the_shipped_cassettes_and_the_manuals_example_are_valid(validator, tmp_path):
    example = tmp_path / "example.jsonl"
    example.write_text(re.search(r"```json\n(.*?)```", (ROOT / "docs/cassettes.md").read_text(), re.S)[1])
    assert SHIPPED
    for path in (*SHIPPED, example):
        assert cassettes.load(path).trunk
        for line in path.read_bytes().splitlines():
            validator.validate(json.loads(line))


@pytest.mark.parametrize(
    "line",
    [
        {"type": "note"},
        {"type": "outcome"},
        {"type": "outcome", "exchanges": 1, "status": "fine"},
        {"type": "outcome", "exchanges": 1, "more": 1},
        {"type": "http", "index": -1, "request": {"method": "GET", "url": "/"}},
        {"type": "http", "index": 0, "request": {"function": "a:b", "arguments": {}}},
    ],
)
def test_it_refuses_a_bad_line(validator, line):
    assert not validator.is_valid(line)


def edited(folder, name, kind, edit):
    """A fixture in which the first line of that kind is changed, and that line."""
    stored = (ROOT / f"tests/formats/1/cassettes/{name}.jsonl").read_bytes()
    lines = list(map(json.loads, stored.splitlines()))
    edit(line := next(record for record in lines if record["type"] == kind))
    (folder / "c.jsonl").write_text("".join(json.dumps(record) + "\n" for record in lines))
    return folder / "c.jsonl", line


BOTH_REFUSE = {
    "index": ("model", lambda line: line.update(index="0")),
    "duration": ("model", lambda line: line.update(duration=True)),
    "status": ("model", lambda line: line["reply"].update(status="200")),
    "recorded_at": ("cassette", lambda line: line.update(recorded_at="2025-01-01T00:00:00")),
    "its zone": ("cassette", lambda line: line.update(recorded_at=1700000000)),
    "novel": ("cassette", lambda line: line.update(prices={"m": {"input": "1", "novel": "1"}})),
    "no such field": ("cassette", lambda line: line["fork"].update(novel=1)),
    "whole numbers": ("cassette", lambda line: line["fork"].update(at="1")),
}


@pytest.mark.parametrize("cause", BOTH_REFUSE)
def test_the_reader_and_the_schema_refuse_alike(validator, tmp_path, cause):
    path, line = edited(tmp_path, "fork", *BOTH_REFUSE[cause])
    assert not validator.is_valid(line)
    with pytest.raises(FileError, match=f"line .*{cause}"):
        cassettes.load(path)


@pytest.mark.parametrize(
    ("kind", "edit", "cause"),
    [
        ("branch", lambda line: line.update(prefix=999), "starts after 999 exchanges"),
        ("model", lambda line: line["request"].update(form="base64"), "must be a string"),
        ("model", lambda line: line["request"].pop("form"), "must be absent"),
    ],
)
def test_the_reader_refuses_parts_that_do_not_agree(tmp_path, kind, edit, cause):
    with pytest.raises(FileError, match=cause):
        cassettes.load(edited(tmp_path, "shop", kind, edit)[0])


def test_the_format_has_a_field_for_each_rate():
    assert tuple(RatesRecord.__annotations__) == RATES


def test_a_number_too_large_for_a_float_is_written_as_json(tape, serve, tmp_path):
    site, body = serve(lambda seen: "ok"), rb'{"a":[1e999,-1e999],"b":"\\\"Infinity\\"}'
    tape.round_trip(lambda: httpx.post(site.url, content=body, verify=False).text)
    assert cassettes.load(tape.path).trunk[0].request.body == json.loads(body)
    for path in tmp_path.rglob("*.jsonl"):
        for line in path.read_bytes().splitlines():
            json.loads(line, parse_constant=pytest.fail)
