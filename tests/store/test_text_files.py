"""The one function that decodes a saved file."""

import subprocess
import sys

import pytest

from harness.core.errors import FileError
from harness.store.text_files import decode

TEXT = "first\ncafé 😀"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_with_or_without_a_bom(encoding):
    assert decode(TEXT.encode(encoding), "a.toml") == TEXT


@pytest.mark.parametrize(
    ("data", "line"),
    [
        (TEXT.encode("utf-16"), 1),
        (TEXT.encode("cp1252", "replace"), 2),
        (b"\xef\xbb\xbfa\n\xff\n\n\n", 2),
        (TEXT.encode()[:-1], 2),
    ],
    ids=["utf-16", "cp1252", "after a bom", "cut off"],
)
def test_anything_else_names_the_file_the_line_and_the_next_step(data, line):
    with pytest.raises(FileError, match=rf"^a\.toml, line {line}: this is not UTF-8 text\. Save it as UTF-8"):
        decode(data, "a.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_recording_may_be_utf_16_and_may_be_cut_inside_a_character(encoding):
    data = TEXT.encode(encoding)
    assert decode(data, "a.jsonl", allow_utf16=True) == TEXT
    for missing in (1, 2, 3):
        assert decode(data[:-missing], "a.jsonl", allow_utf16=True, may_be_cut=True) == TEXT[:-1]


def test_damage_before_the_end_is_refused_in_a_file_that_may_be_cut():
    with pytest.raises(FileError, match="line 1: this is not UTF-8"):
        decode(b"caf\xc3\nmore", "a.jsonl", may_be_cut=True)


def test_importing_it_loads_no_other_part_of_the_store():
    code = "import sys, harness.store.text_files; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert [name for name in loaded if name.startswith("harness.store.")] == ["harness.store.text_files"]
    assert "pydantic" not in loaded
