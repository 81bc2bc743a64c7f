"""Files that a release has stored open, whole, in every later one."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

import harness
from harness.state import snapshots
from harness.state.revert import RevertScope, revert
from harness.store import cassettes, formats, runs
from tests.cli.conftest import cli, model, project  # noqa: F401
from tests.formats import agents
from tests.formats.accounts import FORMAT_1, PROMISE, account_of, assert_whole, files_in, lines_of
from tests.support.inspected import inspected

FILES = files_in(FORMAT_1)
ONE_OF_EACH = ["cassettes/shop.jsonl", "journals/crash.jsonl", "snapshots/reverted.jsonl"]
NOWHERE = "http://127.0.0.1:9"


@pytest.fixture
def stored(tmp_path):
    agents.RAN.clear()
    return shutil.copytree(FORMAT_1, tmp_path / "stored")


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("name", FILES)
def test_it_opens_whole(name):
    assert_whole(FORMAT_1, FORMAT_1, name)


def test_the_fixtures_hold_every_kind_of_line():
    def types(kind):
        return {line["type"] for path in (FORMAT_1 / kind).glob("*.jsonl") for line in lines_of(path)}

    assert len(FILES) == 15
    assert types("cassettes") == {"cassette", "model", "http", "function", "mcp", "branch", "outcome"}
    assert len(types("journals")) == 17
    assert types("snapshots") == {"snapshot", "change", "ended", "reverting", "reverted"}
    text = "".join(path.read_text("utf-8") for path in (FORMAT_1 / "cassettes").iterdir())
    marks = ("$same", "$text", "$items", "$literal", "$type", "chunks", "base64", "parent", "state", "fork")
    assert [mark for mark in marks if f'"{mark}":' not in text] == []


@pytest.mark.parametrize("name", ["shop", "everything", "values", "fork"])
def test_a_cassette_that_is_saved_again_loses_nothing(stored, name):
    path = stored / f"cassettes/{name}.jsonl"
    cassettes.save(path, cassettes.load(path))
    assert_whole(FORMAT_1, stored, f"cassettes/{name}.jsonl")


def replayed(stored, name, agent, **options):
    with inspected(stored / f"cassettes/{name}.jsonl", **agents.OPTIONS) as replay:
        run = replay.run(agent, **options)
    assert (run.evidence, run.billed, agents.RAN) == ("recorded", 0, [])
    return run


def settle():
    return agents.settle(NOWHERE)


def test_every_kind_of_exchange_replays(stored):
    run = replayed(stored, "everything", lambda: agents.everything(NOWHERE))
    run.expect.clean()
    assert run.output == lines_of(stored / "cassettes/everything.jsonl")[-1]["output"]
    assert {exchange.kind for exchange in run.exchanges} == {"model", "http", "function", "mcp"}


def test_the_stored_prices_and_state_still_judge_a_run(stored, tmp_path):
    def agent():
        said = settle()
        agents.file_report(tmp_path)
        return said

    agents.set_up(tmp_path)
    run = replayed(stored, "shop", agent, watch=agents.watched(tmp_path))
    run.expect.clean().no_residue()
    assert (run.output, run.spend, len(run.changes)) == ("Refunded A3", Decimal("0.006"), 4)


def test_python_values_come_back_as_their_own_types(stored):
    run = replayed(stored, "values", agents.values)
    run.expect.clean()
    *others, values = run.output
    assert others == ["page 0", "declined with 51", 51, 201, {"ok": True}]
    assert [(type(value), value) for value in values] == [(type(value), value) for value in agents.typed()]


def test_a_branch_replays(stored):
    assert "did not answer" in replayed(stored, "shop", settle, faults=["timeout@refund"]).output


def test_a_fork_replays(stored):
    assert replayed(stored, "fork", settle).output == "Done"


def test_a_recording_goes_on_from_a_draft(stored):
    assert replayed(stored, "unfinished", settle, record="missing").output == "Refunded A3"
    assert len(cassettes.load(stored / "cassettes/unfinished.jsonl").trunk) == 6


def test_the_commands_read_the_files(cli, stored):  # noqa: F811
    cli("verify", stored / "cassettes", stored / "journals").exits(0)
    cli("view", stored / "cassettes", stored / "journals", "-o", "page.html").exits(0)
    cli("diff", stored / "cassettes/shop.jsonl", stored / "journals/crash.jsonl").exits(0)
    assert runs.state_of(stored / "journals/stop.jsonl").status == "stopped"


def relocate_snapshot(path, folder):
    """Rewrite a snapshot to its state before the revert, with this folder and this user as the owner."""

    def here(text):
        owner = f'"owner":[{os.getuid()},{os.getgid()}]'
        return text.replace("/project", str(folder)).replace('"owner":[0,0]', owner)

    lines = [json.loads(here(line)) for line in path.read_text().splitlines() if '"type":"revert' not in line]
    for watch in lines[0]["watches"]:
        things = here((path.parent / "contents" / watch["things"]).read_text()).encode()
        watch["things"] = hashlib.sha256(things).hexdigest()
        (path.parent / "contents" / watch["things"]).write_bytes(things)
    write_lines(path, lines)
    agents.set_up(folder)
    agents.file_report(folder)


def assert_reverts(path, folder):
    assert [
        undo.skip_reason for undo in revert(snapshots.load(path), RevertScope()).undos if undo.skip_reason
    ] == []
    files = {file.name: file.read_text() for file in (folder / "out").iterdir()}
    assert files == {"report.txt": "draft\n", "stale.txt": "old\n"}
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        assert db.execute("select * from orders").fetchall() == [(3, "open", agents.PNG)]


def test_the_snapshot_reverts(stored, tmp_path):
    relocate_snapshot(stored / "snapshots/reverted.jsonl", tmp_path)
    assert_reverts(stored / "snapshots/reverted.jsonl", tmp_path)


@pytest.fixture
def to_format_0(monkeypatch):
    """A made-up earlier format, in which each line is wrapped, and its migration."""

    def unwrapped(lines):
        return ((number, line["wrapped"]) for number, line in lines)

    def rewrite(path):
        lines = lines_of(path)
        wrapped = [{"wrapped": line} for line in lines]
        wrapped[0] |= {"type": lines[0]["type"], "version": 0}
        lines[0]["version"] = 0
        write_lines(path, wrapped)
        with pytest.raises(harness.FileError, match="no release has written"):
            account_of(path)
        monkeypatch.setitem(formats.MIGRATIONS, (lines[0]["type"], 0), unwrapped)
        return path

    return rewrite


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_an_earlier_format_is_migrated_as_it_is_read(stored, to_format_0, name):
    before = to_format_0(stored / name).read_bytes()
    assert_whole(FORMAT_1, stored, name)
    assert (stored / name).read_bytes() == before


def test_those_that_read_a_part_of_a_file_migrate_it_too(stored, to_format_0):
    cassette, journal = stored / "cassettes/shop.jsonl", stored / "journals/crash.jsonl"
    before = cassettes.peek(cassette), runs.state_of(journal)
    assert before[0] is not None and before[1].steps == 8
    assert (cassettes.peek(to_format_0(cassette)), runs.state_of(to_format_0(journal))) == before
    assert replayed(stored, "shop", settle).output == "Refunded A3"


def test_a_revert_adds_no_new_lines_to_an_earlier_format(stored, to_format_0, tmp_path):
    path = stored / "snapshots/reverted.jsonl"
    relocate_snapshot(path, tmp_path)
    assert_reverts(to_format_0(path), tmp_path)
    assert [record.type for record in snapshots.load(path).records].count("reverted") == 4


@pytest.mark.parametrize("kind", formats.VERSIONS)
def test_each_format_has_fixtures_and_each_earlier_one_a_migration(kind):
    versions = range(1, formats.VERSIONS[kind] + 1)
    assert all(FORMAT_1.with_name(str(version)).joinpath(f"{kind}s").is_dir() for version in versions)
    assert all((kind, version) in formats.MIGRATIONS for version in versions[:-1]), PROMISE


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("version", "words"),
    [(99, "Upgrade replay-harness"), *((odd, "no release") for odd in (None, "1", True, -1))],
)
def test_an_unknown_version_is_refused(stored, name, version, words):
    header, *rest = lines_of(stored / name)
    write_lines(stored / name, [{**header, "version": version}, *rest])
    with pytest.raises(harness.FileError, match=f"line 1: .*{words}"):
        account_of(stored / name)


def test_an_import_does_not_replace_a_cassette_that_it_cannot_read(cli, stored):  # noqa: F811
    path = stored / "cassettes/shop.jsonl"
    cli("export", path, "-o", "shop.yaml").exits(0)
    path.write_bytes(newer := path.read_bytes().replace(b'"version":1', b'"version":99'))
    cli("import", "shop.yaml", "-o", path).refuses("--force")
    assert path.read_bytes() == newer


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("line", [0, 1])
def test_an_unknown_field_is_ignored_only_in_a_journal(stored, name, line):
    lines = lines_of(stored / name)
    lines[line]["novel"] = 1
    write_lines(stored / name, lines)
    if name.startswith("journals"):
        assert_whole(FORMAT_1, stored, name)
    else:
        with pytest.raises(harness.FileError, match=rf"line {line + 1}: .*novel: .*no such field.*upgrade"):
            account_of(stored / name)
