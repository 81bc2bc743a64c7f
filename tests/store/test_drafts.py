"""Drafts and the replacing of files, when the process or the disk fails part-way."""

import errno
import os
import subprocess
import sys
from datetime import UTC, datetime

import psutil
import pytest

from harness.core.cassette import Header
from harness.core.errors import FileError
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest
from harness.store import cassettes, journals, lines
from harness.store.drafts import Draft, drafts_of, promote
from harness.store.lines import Appender, replace_file

HEADER = Header(datetime(2025, 1, 1, tzinfo=UTC), "0.1", "task")


def exchange(index):
    request = FunctionRequest("shop:look_up", {"text": "é\u2028\U0001f600" * index})
    return Exchange(index, "function", request, FunctionReply(index))


def draft_of(cassette, *indexes):
    draft = Draft(cassette, HEADER)
    for index in indexes:
        draft.add(exchange(index))
    draft.close()
    return draft.path


def test_a_draft_that_is_cut_at_any_byte_keeps_its_whole_lines(tmp_path):
    finished = [2, 0, 1]
    path = draft_of(tmp_path / "c.jsonl", *finished)
    data = path.read_bytes()
    for cut in range(data.index(b"\n"), len(data) + 1):
        path.write_bytes(data[:cut])
        whole = data[: cut + 1].count(b"\n") - 1
        assert cassettes.load(path, draft=True).trunk == tuple(map(exchange, sorted(finished[:whole])))


def test_each_attempt_has_a_draft_of_its_own(tmp_path):
    cassette = tmp_path / "c[1].jsonl"
    paths = [draft_of(cassette, 0) for _ in range(11)]
    (tmp_path / "c[1].jsonl.draft-notes").write_text("mine")
    assert drafts_of(cassette) == paths[::-1]
    promote(paths[-1], cassette)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c[1].jsonl", "c[1].jsonl.draft-notes"]


def test_a_write_that_fails_part_way_leaves_the_file_as_it_was(tmp_path):
    def failing():
        yield b"new\n"
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "c.jsonl"
    path.write_text("old\n")
    with pytest.raises(FileError, match=r"c\.jsonl: No space left on device\. Make room"):
        replace_file(path, failing())
    assert [(file, file.read_text()) for file in tmp_path.iterdir()] == [(path, "old\n")]


def test_the_next_recording_removes_what_a_kill_during_the_last_write_left(tmp_path):
    code = (
        "import os, sys, pathlib, harness.store.lines as l; "
        "l.replace_file(pathlib.Path(sys.argv[1]), map(os._exit, [9]))"
    )
    for name in ("c.jsonl", "other.jsonl"):
        assert subprocess.run([sys.executable, "-c", code, tmp_path / name]).returncode == 9
    assert len(list(tmp_path.glob(".harness-*"))) == 2
    draft_of(tmp_path / "c.jsonl", 0)
    assert len(list(tmp_path.glob(".harness-*"))) == 1  # Another recorder may be writing that one.


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_file_that_fills_the_disk_is_closed(tmp_path):
    (tmp_path / "full").symlink_to("/dev/full")
    before = psutil.Process().num_fds()
    with pytest.raises(FileError, match="No space left"):
        Appender(tmp_path / "full").append({})
    assert psutil.Process().num_fds() <= before


def look_up():
    return "found"


def test_the_journal_on_disk_says_that_the_draft_failed(tape, tmp_path, monkeypatch):
    def add(*_):
        raise FileError("Cannot write the draft.")

    monkeypatch.setattr(Draft, "add", add)
    with pytest.raises(FileError, match="Cannot write the draft"):
        tape.record(lambda: look_up(), reads=[look_up])
    (journal,) = tmp_path.glob(".harness/runs/*")
    assert [problem.kind for problem in journals.load(journal).problems] == ["storage"]


def test_a_cassette_keeps_its_link_and_its_permissions(tmp_path):
    real, link = tmp_path / "real.jsonl", tmp_path / "c.jsonl"
    real.touch(mode=0o600)
    link.symlink_to(real)
    promote(draft_of(link, 0), link)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o600
    assert cassettes.load(real, draft=True).trunk == (exchange(0),)


def step(number, history):
    return number


@pytest.mark.parametrize("kind", ["function", "answered", "delivered"])
def test_an_interrupt_while_a_line_is_made_loses_no_exchange(tape, tmp_path, monkeypatch, kind):
    to_line = lines.to_line

    def interrupted(record):
        if (record["type"], record.get("index")) == (kind, 1):
            monkeypatch.setattr(lines, "to_line", to_line)
            raise KeyboardInterrupt
        return to_line(record)

    def agent():
        try:
            return [step(number, "x" * 300) for number in range(2)]
        finally:
            step(2, "x" * 300)

    monkeypatch.setattr(lines, "to_line", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tape.record(agent, reads=[step])
    [draft], [path] = drafts_of(tape.path), tmp_path.glob(".harness/runs/*")
    assert [stored.reply.value for stored in cassettes.load(draft, draft=True).trunk] == [0, 1, 2]
    journal = journals.load(path)
    assert ([entry.reply.value for entry in journal.entries], journal.ended.status) == ([0, 1, 2], "stopped")


def test_half_a_line_that_an_interrupt_left_does_not_spoil_the_next(tmp_path, monkeypatch):
    file, write = Appender(tmp_path / "file"), os.write

    def interrupted(descriptor, data):
        write(descriptor, data[:2])
        raise KeyboardInterrupt

    file.append("one")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "write", interrupted)
        file.append("two")
    file.append("three")
    file.close()
    assert file.path.read_text() == '"one"\n"three"\n'
