"""Files of format 2 open whole, and its fixtures hold every field that the format has."""

import json
import os
import runpy
import shutil
from dataclasses import fields
from typing import get_args

import pytest

from harness.core.events import Event, Started
from harness.state import snapshots
from harness.store import cassettes, journals
from harness.store.json_schema import json_schema
from tests.cli.conftest import cli, model, project  # noqa: F401
from tests.discovery import shop
from tests.formats import coder
from tests.formats.accounts import FORMAT_2, assert_whole, files_in, lines_of
from tests.trace_replay import desk

FILES = files_in(FORMAT_2)
NOWHERE = "http://127.0.0.1:9"
NEEDS_A_NEW_FORMAT = "No fixture has these. A new field needs a new format: see harness/store/formats.py."


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the fixtures, on a machine that has the snapshot's key."""
    (tmp_path / "replay-harness").mkdir()
    (tmp_path / "replay-harness/state.key").write_bytes(bytes(32))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return shutil.copytree(FORMAT_2, tmp_path / "stored")


@pytest.mark.parametrize("name", FILES)
def test_it_opens_whole(stored, name):
    assert_whole(FORMAT_2, stored, name)


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("cassettes/")])
def test_a_cassette_that_is_saved_again_loses_nothing(stored, name):
    cassettes.save(stored / name, cassettes.load(stored / name))
    assert_whole(FORMAT_2, stored, name)


def keys_in(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys_in, value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def lines_in(kind):
    return [line for name in FILES if name.startswith(kind) for line in lines_of(FORMAT_2 / name)]


def test_the_cassettes_hold_every_field():
    wanted = {name for record in json_schema()["$defs"].values() for name in record.get("properties", ())}
    assert wanted - keys_in(lines_in("cassettes")) == set(), NEEDS_A_NEW_FORMAT


def test_the_journals_hold_every_field_of_every_event():
    def type_name(kind):
        return "journal" if kind is Started else kind.__name__.lower()

    wanted = {(type_name(kind), field.name) for kind in get_args(Event) for field in fields(kind)}
    held = {(line["type"], name) for line in lines_in("journals") for name in line}
    assert wanted - held == set(), NEEDS_A_NEW_FORMAT


def test_a_replays_journal_opens_without_its_cassette(stored):
    shutil.rmtree(stored / "cassettes")
    assert "cassette_copy" in lines_of(stored / "journals/workspace.jsonl")[0]
    last = journals.load(stored / "journals/workspace.jsonl").model_calls[-1]
    assert json.loads(last.reply.body)["choices"][0]["message"]["content"] == "Fixed add."


def test_discovered_tools_replay_without_their_effect(tape, tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    shutil.copy(FORMAT_2 / "cassettes/discovered.jsonl", tape.path)
    tape.replay(lambda: shop.ask(NOWHERE)).expect.called("refund", times=1)
    assert not shop.ledger().exists()


def test_a_workspace_replays_in_another_folder(tape, tmp_path):
    folder = coder.set_up(tmp_path / "elsewhere")
    shutil.copy(FORMAT_2 / "cassettes/workspace.jsonl", tape.path)
    run = tape.replay(lambda: coder.solve(NOWHERE, folder), watch=[folder])
    run.expect.no_residue().confined("shell", to=[folder])
    assert coder.RAN == []
    assert sorted(os.listdir(folder)) == ["calc.py", "data.bin", "docs", "link"]
    assert runpy.run_path(folder / "calc.py")["add"](2, 3) == 5
    assert os.access(folder / "calc.py", os.X_OK)
    assert (folder / "link").read_text() == "add is wrong\n"
    assert (folder / "data.bin").read_bytes() == b"\x00\xff"


def test_a_trace_replays(tape):
    desk.REALLY_RAN.clear()
    shutil.copy(FORMAT_2 / "cassettes/trace.jsonl", tape.path)
    run = tape.replay(desk.chat, reads=[desk.look_up], effects=[desk.pay_back])
    assert (run.output, run.evidence, desk.REALLY_RAN) == (desk.ANSWER, "trace", [])


def test_the_commands_read_the_files(cli, stored):  # noqa: F811
    cli("verify", stored / "cassettes", stored / "journals").exits(0)
    cli("view", stored / "cassettes", stored / "journals", "-o", "page.html").exits(0)


def test_the_snapshot_opens_with_its_key(stored):
    snapshot = snapshots.load(stored / "snapshots/reverted.jsonl")
    assert [record.type for record in snapshot.records] == ["change", "ended", "reverting", "reverted"]
    change = snapshot.records[0]
    assert change.before == snapshot.initial_items[0]["report.txt"]
    contents = [b"".join(snapshot.copies.read(item["sha256"])) for item in (change.before, change.after)]
    assert contents == [b"draft\n", b"final\n"]
