"""A replay repeats neither commits nor new secrets, and nobody reads what it left instead without a word."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest

import harness
from tests.support.cli import Project
from tests.support.provider import say
from tests.workspace.parts import runs, sh, shell, using
from tests.workspace.test_faults import AGENT
from tests.workspace.test_user_files import COMMIT, KEY, OTHER

START = "git init -qb main; mkdir src; echo 0 > src/f;" + COMMIT.format("start")
COMMITS = "echo 1 > src/f;" + COMMIT.format("fix")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports every reader of a file")


def read_in_python(folder):
    """Read a branch as dulwich and GitPython do."""
    return (folder / ".git/refs/heads/main").read_text()


def read_natively(folder):
    """Read the current branch as libgit2 does, which Python does not see."""
    os.close(ctypes.CDLL(None).open(os.fsencode(folder / ".git/HEAD"), os.O_RDONLY))


def read_in_a_script(folder):
    return sh('program=git; "$program" log', folder)


READERS = [
    read_in_python,
    *(pytest.param(read, marks=on_linux) for read in (read_natively, read_in_a_script)),
]


@pytest.mark.parametrize("read", READERS)
def test_a_test_cannot_read_the_old_history(read, tape, new_folder):
    tape.record(runs(COMMITS), **using(new_folder(START)))
    folder, elsewhere = new_folder(START), new_folder(START)
    with harness.Replay(tape.path, **using(elsewhere)) as replay:
        replay.run(runs(COMMITS))
        read(folder)
    with (
        pytest.raises(harness.Inconclusive, match="Step 0 changed the commits"),
        harness.Replay(tape.path, **using(folder)) as replay,
    ):
        replay.run(runs(COMMITS))
        read(folder)
    read(folder)


@pytest.mark.parametrize("read", READERS)
def test_nor_can_the_agent_once_a_tool_has_committed(read, tape, new_folder):
    def agent(reads_after):
        read(Path(os.environ["WORKSPACE"]))
        shell(COMMITS)
        try:
            if reads_after:
                read(Path(os.environ["WORKSPACE"]))
        except Exception:
            return

    tape.record(lambda: agent(True), **using(new_folder(START)))
    tape.replay(lambda: agent(False), **using(new_folder(START)))
    with pytest.raises(harness.CheckFailed, match="Step 0 changed the commits"):
        tape.replay(lambda: agent(True), **using(new_folder(START)))


@on_linux
@pytest.mark.slow
def test_nor_can_an_agent_that_is_a_command(tmp_path, serve):
    project = Project(tmp_path, serve(lambda seen: say(seen, calls=[("shell", {"command": COMMITS})])))
    project.write("agent.py", AGENT + "subprocess.run(['git', 'log'], cwd='repo', capture_output=True)")
    words = ["fix", "--watch", "repo", "--", sys.executable, "agent.py"]
    project.write("repo/code.txt", "text")
    sh(START, project / "repo")
    project.harness("record", *words, key=True).exits(0)
    sh("git reset -q --hard HEAD~", project / "repo")
    failed = project.harness("replay", *words)
    assert failed.code != 0 and "Something has read that repository" in failed.err


@pytest.mark.slow
def test_faults_and_new_calls_work_if_nothing_reads_the_history(tape, new_folder):
    tape.record(runs(COMMITS), **using(new_folder(START)))
    tape.replay(runs(COMMITS, "echo > new"), **using(new_folder(START), record="missing", allow_effects=True))
    run = tape.replay(
        runs(COMMITS, "echo > new"), **using(new_folder(START), faults=["crash:applied@shell#2"])
    )
    run.expect.called("shell", times=2)


@pytest.mark.parametrize("layout", ["worktree", "subfolder"])
def test_the_repository_may_be_outside_the_folder(layout, tape, new_folder, monkeypatch):
    def checkout():
        top = new_folder(START)
        if layout == "worktree":
            sh("git worktree add -q tree", top)
        folder = top / ("tree" if layout == "worktree" else "src")
        monkeypatch.setenv("WORKSPACE", str(folder))
        return folder

    agent = runs("echo 1 > new;" + COMMIT.format("fix"))
    tape.record(agent, **using(checkout()))
    with harness.Replay(tape.path, **using(folder := checkout())) as replay:
        replay.run(agent)
        with pytest.raises(harness.Inconclusive, match="Step 0 changed the commits"):
            sh("git log", folder)


def test_staged_changes_cannot_be_read_either_but_the_history_can(tape, new_folder):
    agent = runs("touch src/f; git status", "echo 1 > src/f; git add .")
    tape.record(agent, **using(new_folder(START)))
    with harness.Replay(tape.path, **using(folder := new_folder(START))) as replay:
        replay.run(agent)
        assert "start" in sh("git log", folder)
        with pytest.raises(harness.Inconclusive, match="Step 1 changed the staged files"):
            sh("git diff --cached", folder)


def test_a_test_may_watch_git_and_put_the_folder_back(tape, new_folder, capsys):
    def options(folder):
        return using(folder, watch=[folder, "cmd:sh -c 'git -C \"$WORKSPACE\" branch'"])

    tape.record(runs(COMMITS, "true"), **options(new_folder(START)))
    with harness.Replay(tape.path, **options(folder := new_folder(START))) as replay:
        for _ in range(2):
            replay.run(runs(COMMITS, "true"))
            sh("git reset -q --hard", folder)
    assert capsys.readouterr().err.count("a replay does not repeat that") == 2


def test_a_test_may_copy_pack_search_or_replace_the_repository(tape, new_folder, tmp_path):
    tape.record(runs(COMMITS), **using(new_folder(START)))
    with harness.Replay(tape.path, **using(folder := new_folder(START))) as replay:
        replay.run(runs(COMMITS))
        shutil.copytree(folder, tmp_path / "copy")
        shutil.make_archive(tmp_path / "packed", "tar", folder)
        sh("cp -r . ../other; grep -r 1 .", folder)
        shutil.rmtree(folder / ".git")
        assert "No commits yet" in sh("git init -q; git status", folder)
        for read in (read_in_python, lambda copy: sh("git log", copy)):
            with pytest.raises(harness.Inconclusive, match="Step 0 changed the commits"):
                read(tmp_path / "copy")


@on_linux
def test_a_copy_does_not_hide_a_reader(tape, new_folder):
    tape.record(runs(COMMITS), **using(new_folder(START)))
    with (
        pytest.raises(harness.Inconclusive, match="Something has read"),
        harness.Replay(tape.path, **using(folder := new_folder(START))) as replay,
    ):
        replay.run(runs(COMMITS))
        sh("cp -r . ../other", folder)
        read_natively(folder)


def test_a_later_runs_watched_command_is_no_reader(tape, new_folder):
    folder = new_folder(START)
    options = using(folder, watch=[folder, f"cmd:git -C {folder} branch"])
    tape.record(runs(COMMITS), **options)
    sh("git reset -q --hard HEAD~", folder)
    with harness.Replay(tape.path, **options) as replay:
        for _ in range(2):
            (folder / "src/f").write_text("0\n")
            replay.run(runs(COMMITS))
    assert (folder / "src/f").read_text() == "1\n"


@pytest.mark.parametrize(
    ("commands", "named"),
    [
        ([f"echo API_KEY={KEY} > f"], "f"),
        ([f"echo API_KEY={KEY} > f", "mv f g; echo plain > h"], "g"),
        (["cat ../key > f"], "f"),
        ([r"(printf '\0'; cat ../key) > f"], "f"),
        (["gzip < ../key > f"], "f"),
        (["echo $GONE_TOKEN > f"], "f"),
        (["cat ../key > f", "rm f"], None),
        (["echo $SHOP_TOKEN > f"], None),
        (["grep KEY .env > f"], None),
    ],
)
def test_a_replay_names_the_files_whose_secrets_it_made_up(
    commands, named, tape, new_folder, tmp_path, monkeypatch, capsys
):
    start = f"echo a=1 > .env; echo API_KEY={OTHER} >> .env"
    (tmp_path / "key").write_text(KEY)
    monkeypatch.setenv("SHOP_TOKEN", "Zq81hT0pLm44xV")
    monkeypatch.setenv("GONE_TOKEN", "Xw27kR5nBc90yU")
    tape.record(runs(*commands), **using(new_folder(start)))
    assert "secret" not in capsys.readouterr().err
    monkeypatch.delenv("GONE_TOKEN")
    tape.replay(runs(*commands), **using(new_folder(start)))
    said = capsys.readouterr().err
    assert f"wrote a secret to {named}, " in said if named else said == ""
