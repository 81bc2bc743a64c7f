"""Once a run knows a secret, the journals of the cassette's earlier runs and their hidden copies lose it."""

import json
import os
import shutil
from pathlib import Path

import pytest

from harness.core.events import Rejected
from harness.engine.secrets.redaction import Redactor
from harness.runner.earlier_runs import redact_journals
from harness.store import journals
from tests.store.test_cassette_copies import KEY, TOOLS, chat, copies, prose
from tests.support.provider import say

FORMAT_1 = Path(__file__).parents[1] / "formats/1/journals"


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


def damage(text):
    header, rest = text.split("\n", 1)
    return f"{header}\n<<<<<<<\n{rest}"


@pytest.mark.parametrize("spoil", [damage, lambda text: text.replace('"version":2', '"version":99', 1)])
def test_a_journal_that_does_not_open_is_kept_and_named(tape, model, spoil, capsys):
    paths = [run(agent(model), **TOOLS).journal_path for run in (tape.record, tape.replay)]
    texts = {path: spoil(path.read_text()) for path in paths}
    for path, text in texts.items():
        path.write_text(text)
    run = tape.record(agent(model), redact=[KEY], **TOOLS)
    assert {path: path.read_text() for path in paths} == texts and len(copies(run)) == 1
    said = capsys.readouterr().err
    assert "A secret is still in 2 earlier journals" in said and all(path.name in said for path in paths)


@pytest.mark.parametrize("secret", ["model", "completed", "T"])
def test_a_secret_that_is_a_common_word_spoils_no_journal(tape, model, secret):
    run = tape.round_trip(agent(model), **TOOLS)
    before, redactor = journals.load(run.journal_path), Redactor({"PIN": secret}, ["PIN", KEY, "0"])
    redact_journals(journals.headers_of(tape.path, run.journal_path.parent), redactor, is_recording=True)
    after = journals.load(run.journal_path)
    assert (after.started, after.ended.status) == (before.started, "completed")
    assert len(after.model_calls) == len(before.model_calls)


def test_an_event_that_another_process_adds_meanwhile_is_kept(tape, model):
    run = tape.round_trip(agent(model), **TOOLS)
    event = Rejected(1.0, "fail", "The test failed.", None, None)

    def change(journal):
        journals.append(run.journal_path, event)
        return journal

    assert journals.rewrite(run.journal_path, change, is_needed=True)
    assert journals.load(run.journal_path).events[-1] == event


@pytest.mark.parametrize("old", sorted(FORMAT_1.iterdir()), ids=lambda path: path.stem)
def test_a_journal_of_format_1_loses_nothing(old, tmp_path):
    path = shutil.copy2(old, tmp_path / old.name)
    assert journals.rewrite(path, lambda journal: journal, is_needed=True)
    before, after = journals.load(old), journals.load(path)
    assert (after.started, after.events) == (before.started, before.events)
    assert path.stat().st_mtime == old.stat().st_mtime
