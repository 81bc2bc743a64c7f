"""Once a run knows a secret, the journals of the cassette's earlier runs and their hidden copies lose it."""

import json
import os

import pytest

from harness.store import journals
from tests.store.test_cassette_copies import KEY, TOOLS, chat, copies, prose
from tests.support.provider import say


@pytest.fixture
def model(serve):
    return serve(lambda seen: say(seen, f"{prose(1)} {KEY}", piece=9000))


def agent(model, *, sends_key=False, **options):
    return chat(model, headers=lambda step: {"x-api-key": KEY if sends_key and step else "k" * 20}, **options)


def holders(run):
    return [path.name for path in run.journal_path.parent.iterdir() if KEY in path.read_text()]


def assert_whole_and_redacted(run):
    journal = journals.load(run.journal_path)
    assert len(journal.entries) == 12 and journal.ended.status == "completed"
    for call in journal.model_calls:
        assert call.received_reading.text.startswith(f"{prose(1)} __SECRET_")


@pytest.mark.parametrize("known", ["from the start", "late"])
@pytest.mark.parametrize("then", ["record", "replay", "delete and record", "edit and replay"])
def test_no_file_keeps_the_secret(tape, model, monkeypatch, known, then):
    earlier = [tape.record(agent(model), **TOOLS), tape.replay(agent(model), **TOOLS)]
    assert len(holders(earlier[0])) == 2
    if known == "from the start":
        monkeypatch.setenv("SHOP_API_KEY", KEY)
    if then.startswith("delete"):
        tape.path.unlink()
    if then.startswith("edit"):
        tape.path.write_text(tape.path.read_text().replace(KEY, "__SECRET_77__"))
    run = getattr(tape, then.split()[-1])(agent(model, sends_key=known == "late"), **TOOLS)
    assert holders(run) == []
    tape.path.unlink()
    for run in earlier:
        assert_whole_and_redacted(run)


def test_nor_one_that_a_stream_has_in_pieces(tape, serve):
    model = serve(lambda seen: say(seen, f"{prose(1)} {KEY}", piece=len(prose(1)) + 9))
    earlier = [tape.round_trip(agent(model, stream=True), **TOOLS) for _ in range(2)]
    run = tape.record(agent(model, stream=True), redact=[KEY], **TOOLS)
    assert copies(run) == []
    for run in earlier:
        assert_whole_and_redacted(run)


def test_nor_the_journal_of_a_recording_that_was_never_replayed(tape, model):
    earlier = tape.record(agent(model), **TOOLS)
    assert holders(tape.record(agent(model), redact=[KEY], **TOOLS)) == []
    assert_whole_and_redacted(earlier)


def test_files_without_the_secret_are_left_as_they_are(tape, model):
    earlier = tape.round_trip(agent(model), **TOOLS)
    files = {path: path.read_bytes() for path in earlier.journal_path.parent.iterdir()}
    tape.round_trip(agent(model), redact=["another-value-77c1d09e5ab3"], **TOOLS)
    assert {path: path.read_bytes() for path in files} == files


def test_a_journal_that_is_being_written_waits_until_its_run_has_died(tape, model):
    path = tape.round_trip(agent(model), **TOOLS).journal_path
    header, *lines = path.read_text().splitlines(keepends=True)[:8]
    assert json.loads(header)["pid"] == os.getpid()
    path.write_text("".join([header, *lines]))
    run = tape.record(agent(model), redact=[KEY], **TOOLS)
    assert path.read_text() == "".join([header, *lines]) and len(copies(run)) == 1
    os.utime(path, (0, 0))  # Its process is now one that began after the last write.
    assert holders(tape.replay(agent(model), redact=[KEY], **TOOLS)) == []
    assert journals.load(path).model_calls
