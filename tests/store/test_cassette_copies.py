"""A replay's journal refers to a copy of its cassette, and opens whole whatever happens to the cassette."""

import json
import os
import random
import re
import shutil
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import httpx2
import pytest

import harness
from harness.core.events import Answered, Attempted
from harness.core.exchange import HttpReply
from harness.store import cassette_copies, cassettes, journals, vcrpy
from harness.store.cassette_copies import CassetteCopy, CopyReader
from tests.support.provider import say

KEY = "an-unusual-value-4f9a61c07be2"


def prose(seed, words=400):
    return " ".join(random.Random(seed).choices(["café", "depot", "river", "held", "by", "staff"], k=words))


def look_up(number):
    return prose(f"result {number}")


def store(text):
    return "stored"


def write_notes():
    Path(os.environ["WORKSPACE"], "notes.txt").write_text(prose("notes"))


def chat(server, *, stream=False, stamp=lambda: "", order=range(4), headers=lambda step: {}):
    def agent():
        messages = []
        with httpx2.Client(verify=False) as client:
            for step in order:
                messages.append({"role": "user", "content": prose(step) + stamp() + look_up(step)})
                body = {"model": "scripted", "messages": messages, "stream": stream}
                client.post(f"{server.url}/v1/chat/completions", json=body, headers=headers(step))
                store(prose(f"effect {step}"))
        return prose("output")

    return agent


TOOLS = {"reads": [look_up], "effects": [store]}


@pytest.fixture
def model(serve):
    return serve(lambda seen: say(seen, prose(len(seen.json["messages"]) + 100), piece=200))


def copies(run):
    return sorted(run.journal_path.parent.glob(".cassette-*"))


def calls(journal):
    """Return what a journal says of its calls, without the times, which a file rounds."""
    said = []
    for event in journal.events:
        if isinstance(event, Attempted):
            said.append((json.dumps(getattr(event.request, "body", None)), replace(event, at=0)))
        elif isinstance(event, Answered):
            reply = event.reply.body if isinstance(event.reply, HttpReply) else event.reply
            said.append(replace(event, at=0, reply=reply))
    return [*said, journal.ended.output]


def made(run):
    return calls(run._finished.result.journal)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stamp", [lambda: "", lambda: f" {uuid.uuid4()} "], ids=["same", "new ids"])
def test_it_holds_no_body_and_outlives_its_cassette(tape, model, stream, stamp):
    agent = chat(model, stream=stream, stamp=stamp)
    run = tape.round_trip(agent, volatile=["uuid"], **TOOLS)
    assert "river held" in tape.path.read_text()
    assert "river held" not in run.journal_path.read_text()
    with tape.path.open("r+b") as file:
        file.write(b"x" * 9000)
    assert calls(journals.load(run.journal_path)) == made(run)
    tape.path.unlink()
    assert calls(journals.load(run.journal_path)) == made(run)


def test_a_failing_run_keeps_what_differs(tape, model):
    run = tape.record(chat(model), **TOOLS)
    tape.miss(chat(model, stamp=lambda: " something else "), **TOOLS)
    journal = journals.load(max(run.journal_path.parent.iterdir()))
    assert " something else " in journal.model_calls[0].request.body["messages"][0]["content"]


def test_replays_share_one_copy_and_repair_it(tape, model):
    first = tape.round_trip(chat(model), **TOOLS)
    [copy] = copies(first)
    copy.write_bytes(copy.read_bytes().replace(b"river", b"RIVER"))
    stored = tape.path.rename(tape.path.with_suffix(".moved"))
    with pytest.raises(harness.FileError, match="which is damaged"):
        journals.load(first.journal_path)
    stored.rename(tape.path)
    assert copies(tape.replay(chat(model), **TOOLS)) == [copy]
    assert copy.read_bytes() == tape.path.read_bytes()


def test_a_journal_that_is_moved_opens_or_says_what_it_lacks(tape, model, tmp_path, monkeypatch):
    run = tape.round_trip(chat(model), **TOOLS)
    folder = shutil.copytree(run.journal_path.parent, tmp_path / "uploaded")
    alone = Path(shutil.copy(run.journal_path, tmp_path / "alone.jsonl"))
    whole = tmp_path / "whole.jsonl"
    whole.write_text(journals.whole_text(run.journal_path))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(tmp_path / ".harness")
    assert calls(journals.load(alone)) == made(run)  # The cassette is still as it was.
    tape.record(chat(model, order=[1]), **TOOLS)
    for path in (whole, folder / run.journal_path.name):
        assert calls(journals.load(path)) == made(run)
    with pytest.raises(harness.FileError, match=r"\.cassette-\w+, which is not beside it. Copy that file"):
        journals.load(alone)


def test_a_copy_goes_with_the_last_journal_that_needs_it(tape, model, monkeypatch):
    old = tape.round_trip(chat(model), **TOOLS)
    [old_copy] = copies(old)
    os.utime(old_copy, (0, 0))
    new = tape.round_trip(chat(model, order=[1]), **TOOLS)
    folder = new.journal_path.parent
    monkeypatch.setattr(journals, "MAX_JOURNALS", 3)
    journals.remove_old(folder)
    assert old.journal_path.exists() and old_copy in copies(new)
    monkeypatch.setattr(journals, "MAX_JOURNALS", 2)
    journals.remove_old(folder)
    assert len(copies(new)) == 1 and not old_copy.exists()
    for journal in folder.glob("*.jsonl"):
        journal.unlink()
    Path(f"{old_copy}.1234.new").write_text("left by a killed run")
    journals.remove_old(folder)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_run_that_starts_while_its_copy_is_being_removed_keeps_it(tape, model, monkeypatch, is_killed):
    run = tape.round_trip(chat(model), **TOOLS)
    tape.path.unlink()
    [copy], text, rename = copies(run), run.journal_path.read_text(), Path.rename
    run.journal_path.unlink()

    def start_a_run_and_rename(path, target):
        run.journal_path.write_text(text)
        rename(path, target)
        if is_killed:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(Path, "rename", start_a_run_and_rename)
        cassette_copies.remove_unused(copy.parent, [copy.name])
    assert copy.exists() is not is_killed
    assert calls(journals.load(run.journal_path)) == made(run)
    cassette_copies.remove_unused(copy.parent, os.listdir(copy.parent))
    assert copies(run) == [copy]


@pytest.mark.parametrize("known", ["from the start", "late"])
@pytest.mark.parametrize("stream", [False, True])
def test_no_copy_keeps_a_secret_that_only_the_replay_knows(tape, serve, monkeypatch, known, stream):
    model = serve(lambda seen: say(seen, f"{prose(1)} {KEY}", piece=9000))
    recorded = tape.record(chat(model, stream=stream, headers=lambda _: {"x-api-key": "k" * 20}), **TOOLS)
    recorded.journal_path.unlink()
    assert KEY in tape.path.read_text()
    if known == "from the start":
        monkeypatch.setenv("SHOP_API_KEY", KEY)
    agent = chat(model, stream=stream, headers=lambda step: {"x-api-key": KEY if step == 2 else "k" * 20})
    run = tape.replay(agent, **TOOLS)
    assert [path.name for path in run.journal_path.parent.iterdir() if KEY in path.read_text()] == []
    assert len(journals.load(run.journal_path).entries) == 12


def test_the_copy_of_a_vcrpy_file_is_redacted(tape, model, tmp_path):
    def agent():
        body = {"model": "scripted", "messages": [{"role": "user", "content": prose(1)}]}
        httpx2.post(f"{model.url}/v1/chat/completions", json=body, headers={"x-api-key": KEY}, verify=False)

    tape.record(agent)
    text = vcrpy.export(cassettes.load(tape.path), "json").text
    tape.path = tmp_path / "vcrpy.json"
    tape.path.write_text(re.sub(r"__SECRET_\w+__", KEY, text))
    assert KEY in tape.path.read_text()
    run = tape.replay(agent)
    [copy] = copies(run)
    assert KEY not in copy.read_text()
    assert "river held" not in run.journal_path.read_text()
    assert calls(journals.load(run.journal_path)) == made(run)


def test_pieces_join_to_the_text_that_was_split(tmp_path):
    rng = random.Random(1)
    content = "".join(rng.choices("ab é€😀", k=20_000))
    copy = CassetteCopy(content.encode())
    copy.store(tmp_path)
    reader, near = CopyReader(tmp_path / "run.jsonl", copy.name, ""), 0
    for _ in range(300):
        starts = [rng.choice([0, 19_900, rng.randrange(20_000)]) for _ in range(3)]
        added = "".join(rng.choices("aè₭😁", k=rng.choice([0, 1, 30, 900])))
        text = added.join(content[start : start + rng.randrange(60, 3000)] for start in starts)
        pieces, near = copy.split(f'"{text}"'.encode(), near)
        assert reader.values({"value": json.loads(json.dumps(pieces))}) == {"value": text}
        assert sum(len(piece) for piece in pieces if isinstance(piece, str)) <= 2 * len(added) + 400


@pytest.mark.parametrize("stored", [[], {"reply": 1}, {"reply": [[5, 10**9]]}, {"reply": [[-1, 4]]}])
def test_damaged_pieces_name_their_line(tape, model, stored):
    path = tape.round_trip(chat(model, order=[1]), **TOOLS).journal_path
    header = path.read_text().splitlines()[0]
    path.write_text(f"{header}\n{json.dumps({'type': 'answered', 'from_cassette': stored})}\n")
    with pytest.raises(harness.FileError, match="line 2: "):
        journals.load(path)


def test_the_files_that_a_tool_wrote_are_not_copied_either(tape, model, tmp_path, monkeypatch):
    folder = tmp_path / "workspace"
    folder.mkdir()
    monkeypatch.setenv("WORKSPACE", str(folder))

    def agent():
        chat(model, order=[1])()
        write_notes()

    options = {"reads": [look_up], "effects": [store, write_notes], "watch": [folder]}
    tape.record(agent, **options)
    (folder / "notes.txt").unlink()
    run = tape.replay(agent, **options)
    assert (folder / "notes.txt").read_text() == prose("notes")
    assert prose("notes")[500:600] in tape.path.read_text()
    assert prose("notes")[500:600] not in run.journal_path.read_text()
    tape.path.unlink()
    assert calls(journals.load(run.journal_path)) == made(run)
