"""The published JSON Schema."""

import json
import re
from pathlib import Path

import pytest

from harness.store import cassettes
from harness.store.records import json_schema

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
