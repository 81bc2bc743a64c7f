"""Every kind of run leaves a journal that opens as the run had it, whatever then happens to the cassette."""

import errno
import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

import harness
from harness.core import limits
from harness.core.exchange import HttpReply
from harness.runner.storage import RunStorage
from harness.store import cassettes, journals, vcrpy
from tests.store.test_cassette_copies import TOOLS, chat, copies, prose
from tests.support.inspected import inspected
from tests.support.provider import say
from tests.trace_replay import desk

PRICES = {"scripted": {"input": 1, "output": 5}, "small-model": {"input": 1, "output": 5}}


@pytest.fixture
def model(serve):
    return serve(lambda seen: say(seen, prose(len(seen.json["messages"]) + 100), piece=200))


@pytest.fixture
def written(monkeypatch):
    """Maps each journal's file to the journal that its run had in memory."""
    by_path, add = {}, RunStorage.add

    def note_and_add(storage, event, journal):
        by_path[storage.journal_file.path] = journal
        add(storage, event, journal)

    monkeypatch.setattr(RunStorage, "add", note_and_add)
    return by_path


def without_times(journal):
    def comparable(value):
        return (value.status, value.headers, value.body) if isinstance(value, HttpReply) else value

    return [
        {field.name: comparable(getattr(event, field.name)) for field in fields(event) if field.name != "at"}
        for event in journal.events
    ]


def two_steps(model, **changes):
    return chat(model, **{"order": range(2), "stream": True} | changes)


def ask_twice(url):
    """The same agent, in a form that a crash scenario can send to another process."""
    return two_steps(SimpleNamespace(url=url))()


def miss(tape, model):
    tape.miss(two_steps(model, order=[0, 3]), **TOOLS)


def with_fault(fault):
    def run(tape, model):
        with suppress(harness.CheckFailed, httpx2.HTTPError):
            tape.replay(partial(ask_twice, model.url), faults=[fault], **TOOLS)

    return run


def refresh(tape, model):
    tape.replay(two_steps(model, order=[0]), record="missing", **TOOLS)
    tape.replay(two_steps(model, order=[0]), **TOOLS)


def fork(tape, model):
    with inspected(tape.path, prices=PRICES, **TOOLS) as replay:
        replay.fork(two_steps(model), at=4, to=tape.path.with_name("fork.jsonl"))
    with inspected(tape.path.with_name("fork.jsonl"), **TOOLS) as replay:
        replay.run(two_steps(model))


def judge(tape, model):
    body = {"model": "scripted", "messages": [{"role": "user", "content": prose("rubric")}]}
    for record in ("all", "none"):
        with inspected(tape.path, record=record, **TOOLS) as replay:
            replay.run(two_steps(model))
            with replay.judging():
                httpx2.post(f"{model.url}/v1/chat/completions", json=body, verify=False)


def trace(tape, model):
    desk.save(tape.path)
    tape.replay(desk.chat, reads=[desk.look_up], effects=[desk.pay_back], prices=PRICES)


def vcrpy_file(tape, model):
    tape.record(two_steps(model))
    text = vcrpy.export(cassettes.load(tape.path), "yaml").text
    tape.path = tape.path.with_suffix(".yaml")
    tape.path.write_text(text)
    tape.replay(two_steps(model))


def saved_as(encoding="utf-8", newline="\n", version=2):
    def run(tape, model):
        text = tape.path.read_text("utf-8").replace('"version":2', f'"version":{version}', 1)
        tape.path.write_text(text, encoding, newline=newline)
        tape.replay(two_steps(model), **TOOLS)

    return run


KINDS = {
    "miss": miss,
    "failed call": with_fault("tool_error@store"),
    "changed reply": with_fault("cut_stream@model"),
    "crash": with_fault("crash@store"),
    "refresh": refresh,
    "fork": fork,
    "judge": judge,
    "trace": trace,
    "vcrpy": vcrpy_file,
    "version 1": saved_as(version=1),
    "CRLF with a BOM": saved_as("utf-8-sig", "\r\n"),
    "UTF-16": saved_as("utf-16", "\r\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_as_the_run_had_it(tape, model, written, kind):
    tape.record(two_steps(model), **TOOLS)
    KINDS[kind](tape, model)
    assert "from_cassette" in max(written).read_text("utf-8")
    with tape.path.open("r+b") as file:
        file.write(b"x" * 9000)
    for file in tape.path.parent.glob("*.*"):
        if file.is_file():
            file.unlink()
    for copy in max(written).parent.glob(".cassette-*"):
        os.utime(copy, (0, 0))
    journals.remove_old(max(written).parent)
    for path, journal in written.items():
        assert without_times(journals.load(path)) == without_times(journal)


def test_a_running_journal_keeps_its_copy(tape, model, tmp_path):
    folder = tape.record(two_steps(model), **TOOLS).journal_path.parent

    def agent():
        for copy in folder.glob(".cassette-*"):
            os.utime(copy, (0, 0))
        journals.remove_old(folder)
        return two_steps(model)()

    assert len(copies(tape.replay(agent, **TOOLS))) == 1


@pytest.mark.parametrize("cause", ["its task is long", "it was saved as UTF-16"])
def test_a_journal_keeps_its_copy_although(tape, model, monkeypatch, cause):
    run = tape.round_trip(two_steps(model), **TOOLS)
    if cause == "its task is long":
        monkeypatch.setattr(limits, "HEAD", 100)
    else:
        run.journal_path.write_text(run.journal_path.read_text("utf-8"), "utf-16")
    [copy] = copies(run)
    os.utime(copy, (0, 0))
    journals.remove_old(copy.parent)
    assert copy.exists()


def test_a_replay_passes_if_there_is_no_room_for_the_copy(tape, model, monkeypatch):
    tape.record(two_steps(model), **TOOLS)
    write_bytes = Path.write_bytes

    def fill_the_disk(path, data):
        write_bytes(path, data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    run = tape.replay(two_steps(model), **TOOLS)
    tape.path.unlink()
    assert copies(run) == []
    assert journals.load(run.journal_path).ended.output == run.output


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_the_copy(tape, model, tmp_path):
    assert copies(tape.round_trip(two_steps(model), **TOOLS))
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    assert (
        subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path) == b"c.jsonl\n"
    )
