import hashlib
import json
import os

import pytest

from harness.core.errors import FileError, HarnessError
from harness.core.watch import Folder
from harness.state import snapshots
from harness.state.revert import remaining, revert
from harness.state.revert_plan import RevertScope
from tests.state.parts import take


@pytest.mark.slow
def test_a_second_snapshot_of_10000_unchanged_files_reads_none(tmp_path, work, monkeypatch):
    for number in range(10_000):
        (work / str(number)).write_bytes(b"%d" % (number % 10))
    opened, real = [], os.open

    def counting(path, *args, **kwargs):
        opened.extend([os.path.basename(path)] if str(path).startswith(str(work)) else [])
        return real(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", counting)
    first = take(tmp_path, work)
    assert len(opened) == 10_000
    opened.clear()
    assert take(tmp_path, work).initial_items == first.initial_items
    assert opened == []
    times = os.stat(work / "7")
    (work / "7").write_bytes(b"x")  # The same size, and then the same mtime.
    os.utime(work / "7", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert [history.name for history in remaining(first)] == ["7"] == opened


def test_links_pipes_and_excluded_names_are_not_entered(tmp_path, work):
    (work / "link").symlink_to(tmp_path)
    os.mkfifo(work / "pipe")
    for name in (".git", "build", "deep/cache", "deep/kept"):
        (work / name).mkdir(parents=True)
    [items] = take(tmp_path, Folder(work, exclude=["build/", "deep/c*"])).initial_items
    assert set(items) == {".", "link", "pipe", "deep", "deep/kept"}


@pytest.mark.parametrize(
    ("watch", "words"),
    [
        ("wrok", "no such folder"),
        ("shop.db", "sqlite:PATH"),
        ("sqlite:nowhere/shop.db", "no such folder"),
        ("cmd:no-such-program", "Check the command"),
        ("cmd:ls --no-such-flag", "which fails"),
        ("cmd:", "empty command"),
        ("cmd:echo 'open", "quotation"),
        ("mysql://user:secret@host/db", "cannot open a mysql URL"),
        ("db:no_such_module:connect", "no_such_module"),
        ("", "not a path"),
        (7, "cannot watch"),
    ],
)
def test_a_watch_that_could_see_nothing_is_refused(watch, words, tmp_path):
    with pytest.raises(HarnessError, match=words):
        take(tmp_path, watch)


@pytest.fixture
def format_1(tmp_path, work):
    """Spelled out, so that a change to the format fails here. Later releases must still open it."""

    def stored(data):
        digest = hashlib.sha256(data).hexdigest()
        (folder / "contents" / digest).write_bytes(data)
        return digest

    def file(data):
        return {"kind": "file", "sha256": stored(data), "size": len(data), "mode": 0o640, "owner": owner}

    folder = tmp_path / "state"
    (folder / "contents").mkdir(parents=True)
    (path := work / "notes").write_bytes(b"run")
    path.chmod(0o640)
    owner = [path.stat().st_uid, path.stat().st_gid]
    spec = {"label": "notes", "path": str(path.resolve()), "exclude": [], "max_copy": 99, "skip": []}
    watch = {"kind": "folder", "spec": spec, "things": stored(json.dumps({".": file(b"first")}).encode())}
    lines = [
        {"type": "snapshot", "version": 1, "taken_at": "2026-01-01T00:00:00Z", "pid": 1, "watches": [watch]},
        {
            "type": "change",
            "watch": 0,
            "name": ".",
            "before": file(b"first"),
            "after": file(b"run"),
            "by": "run",
        },
        {"type": "ended"},
    ]
    (folder / "old.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "old.jsonl"


@pytest.mark.parametrize("tail", ["", '{"type":"rever'], ids=["whole", "cut off by a kill"])
def test_format_1_opens_and_reverts(tail, format_1, work):
    format_1.write_text(format_1.read_text() + tail)
    revert(snapshots.load(format_1), RevertScope())
    assert (work / "notes").read_bytes() == b"first"
    assert remaining(snapshots.load(format_1)) == []


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 3', "Upgrade"),
        ('"watch": 0', '"watch": 3', "line 2.*take a new snapshot"),
        ('"by": "run"', '"by"', "line 2.*take a new snapshot"),
    ],
)
def test_a_bad_snapshot_says_what_is_wrong(old, new, words, format_1):
    format_1.write_text(format_1.read_text().replace(old, new))
    with pytest.raises(FileError, match=words):
        snapshots.load(format_1)
