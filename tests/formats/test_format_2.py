"""Files of format 2 keep the tools that a recording discovered, and encrypt watched state."""

from pathlib import Path

from harness.state import snapshots
from harness.store import cassettes, journals
from tests.discovery import shop

FORMAT_2 = Path(__file__).with_name("2")


def test_the_cassette_and_the_journal_say_how_each_tool_reached_outside():
    stored = cassettes.load(FORMAT_2 / "cassettes/discovered.jsonl").header.tools
    assert [(tool.name, tool.touches) for tool in stored] == [("get_order", None), ("refund", "wrote a file")]
    assert set(journals.load(FORMAT_2 / "journals/discovered.jsonl").tools_found.tools) == set(stored)


def test_the_cassette_replays_without_running_its_effect(tape, tmp_path, monkeypatch):
    monkeypatch.setenv("LEDGER", str(tmp_path / "ledger"))
    tape.path.write_bytes((FORMAT_2 / "cassettes/discovered.jsonl").read_bytes())
    tape.replay(lambda: shop.ask("http://127.0.0.1:9")).expect.called("refund", times=1)
    assert not shop.ledger().exists()


def test_the_snapshot_opens_with_its_key(tmp_path, monkeypatch):
    (tmp_path / "replay-harness").mkdir()
    (tmp_path / "replay-harness/state.key").write_bytes(bytes(32))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    snapshot = snapshots.load(FORMAT_2 / "snapshots/reverted.jsonl")
    assert [record.type for record in snapshot.records] == ["change", "ended", "reverting", "reverted"]
    change = snapshot.records[0]
    assert change.before == snapshot.initial_items[0]["report.txt"]
    contents = [b"".join(snapshot.copies.read(item["sha256"])) for item in (change.before, change.after)]
    assert contents == [b"draft\n", b"final\n"]
