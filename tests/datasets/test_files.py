"""Data sets as people and spreadsheets save them."""

import json
import re

import pytest

from harness.core.errors import FileError
from harness.store import datasets

CASES = [{"input": 'Refund "A3", please', "target": "A3"}, {"input": "Où;\nquand?", "target": "no"}]
CSV = 'input,target\n"Refund ""A3"", please",A3\n"Où;\nquand?",no\n'
SEMICOLONS = 'input;target\n"Refund ""A3"", please";A3\n"Où;\nquand?";no\n'
JSONL = "".join(json.dumps(case) + "\n" for case in CASES)
YAML = '- input: Refund "A3", please\n  target: A3\n- target: no\n  input: |-\n    Où;\n    quand?\n'


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return datasets.load(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("c.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("c.csv", SEMICOLONS),
        ("c.csv", f"sep=;\n{SEMICOLONS}"),
        ("c.csv", f"Support cases;\n;\n{SEMICOLONS};\n\n"),
        ("c.csv", f"```csv\n{CSV}```\n"),
        ("c.csv", CSV.replace("input,target", " Input , TARGET,,notes")),
        ("c.tsv", 'input\ttarget\nRefund "A3", please\tA3\n"Où;\nquand?"\tno\n'.encode("utf-16")),
        ("c.json", json.dumps(CASES, indent=1)),
        ("c.json", json.dumps({"name": "support", "tags": ["a"], "examples": CASES})),
        ("c.json", JSONL),
        ("c.jsonl", f"\n{JSONL}\n"),
        ("c.jsonl", json.dumps(CASES, indent=1)),
        ("c.yaml", YAML),
        ("c.yml", f"# Cases\ncases:\n{YAML}"),
    ],
)
def test_every_form_gives_the_same_cases_and_ids(load, name, content):
    cases = load(name, content)
    assert [{field: case[field] for field in ("input", "target")} for case in cases] == CASES
    assert [case.id for case in cases] == [case.id for case in load("plain.csv", CSV)]


def test_inserting_a_row_renames_nothing(load):
    before = [case.id for case in load("c.csv", CSV)]
    assert [case.id for case in load("c.csv", CSV.replace("target\n", "target\nHi,Ho\n"))][1:] == before


def test_a_label_is_safe_whatever_the_id(load):
    ids = ["a", "A", 7, "a b", "a/b", "../a", "a::b[0]", "日本", "中国", "x" * 300, "x" * 301, "-k"]
    cases = load("c.json", json.dumps([{"id": name, "input": "Hi"} for name in ids]))
    assert [case.id for case in cases] == list(map(str, ids))
    assert all(re.fullmatch(r"\w[\w-]{0,59}", case.label, re.ASCII) for case in cases)


def test_yaml_keeps_what_was_typed(load):
    (case,) = load("c.yaml", "- {a: 010, b: 12:30, c: 12.50, d: 2025-03-01, e: off, f: 3, g: 0.5, h: true}")
    assert list(case.values()) == ["010", "12:30", "12.50", "2025-03-01", "off", 3, 0.5, True]


def test_one_column_and_cases_by_id(load):
    assert load("c.csv", 'input\nHello there\n"Yes, please"\n') == [
        {"input": "Hello there"},
        {"input": "Yes, please"},
    ]
    assert load("c.yaml", "first:\n  input: Hi\n") == [{"id": "first", "input": "Hi"}]


def test_groups_ignore_capitals_and_spaces(load):
    cases = load("c.json", json.dumps([{"n": n, "t": topic} for n, topic in enumerate(["A ", "a", None, 3])]))
    assert datasets.groups(cases, "t") == ["a", "a", "", "3"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "", "has no cases"),
        ("c.csv", "input,target\n", "has no cases"),
        ("c.csv", "input,target\nHi,Ho\nHi,Ho\n", "line 2 and line 3 have the same content"),
        ("c.csv", "input,target\nYes, please,Ho\n", "line 2: 'Ho' lies beyond the 2 columns"),
        ("c.csv", 'input,target\nA,B\n"Hi,Ho\nC,D\n', "line 3: unexpected end of data"),
        ("c.csv", "input,input\nHi,Ho\n", "two columns are called 'input'"),
        ("c.csv", "id,input\na,Hi\nExported today\n", "line 3: this case has no content"),
        ("c.csv", CSV.encode("cp1252"), "line 3: this is not UTF-8"),
        ("c.json", '[{"id": 1, "a": 1}, {"id": "1", "a": 2}]', "case 1 and case 2 have the id '1'"),
        ("c.json", '["Hi"]', "case 1: a case has named fields"),
        ("c.json", '{"input": "Hi"}', "holds no list of cases"),
        ("c.jsonl", f"{JSONL}{{", "line 3: this is not JSON"),
        ("c.yaml", "- input: Hi\n  input: Ho\n", "line 2: this YAML cannot be read: 'input' comes twice"),
        ("c.yaml", "- !!python/name:os.getcwd ''", "this YAML cannot be read"),
        ("c.xlsx", b"PK", "Save or export it"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused(load, name, content, message):
    with pytest.raises(FileError, match=re.escape(message)):
        load(name, content)
