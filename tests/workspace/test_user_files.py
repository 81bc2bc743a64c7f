"""A replay notices the user's own edits, never loses them, and does not let git mislead a test."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import harness
from harness.runner import workspace
from harness.runner.replay import Runner
from harness.state.folder_locks import locked
from tests.state.parts import tree
from tests.workspace.parts import runs, sh, shell, using

KEY, OTHER = "sk-proj-made0up1made0up2made0up3made0up4", "sk-proj-other0one1other0one2other0one3long4"
COMMIT = "git add .; git -c user.name=a -c user.email=a@example.com commit -qm {}\n"


@pytest.fixture
def reset(monkeypatch):
    """Returns a function that puts the folders back, as a sweep does after each scenario."""
    finished, report = [], Runner._report
    monkeypatch.setattr(Runner, "_report", lambda self, run: (finished.append(run), report(self, run))[1])
    return lambda: finished[-1].reset_workspace()


@pytest.mark.parametrize(
    "line", ['{{"key": "{key}", "limit": {limit}, "spare": "{key}"}}', "$PWD/a:{limit} localhost:80 $PWD"]
)
def test_text_between_two_ignored_values_counts(line, tape, new_folder):
    def start(key, limit):
        return new_folder(f"cat > f <<END\n{line.format(key=key, limit=limit)}\nEND")

    agent = runs("echo > g")
    tape.record(agent, **using(start(KEY, 5)))
    tape.replay(agent, **using(start(OTHER, 5)))
    assert "f differs" in tape.miss(agent, **using(start(KEY, 9)))


def test_a_volatile_value_in_every_row_stores_little(tape, new_folder):
    def options(day):
        return using(new_folder(f"seq 5000 | sed 's/$/,2024-01-0{day},x/' > f"), volatile=["date"])

    tape.record(runs("sed -i 5s/x/y/ f"), **options(1))
    assert tape.path.stat().st_size < 5000
    tape.replay(runs("sed -i 5s/x/y/ f"), **options(2))


@pytest.mark.parametrize(
    "commands",
    [
        ["cut -d= -f2 conf | sed s/^/API_KEY=/ > .env", "echo gone > conf"],
        ["cat conf >> other"],
        ["sort other conf > both; rm conf"],
    ],
)
def test_a_secret_that_a_tool_copies_is_the_replays_own(commands, tape, new_folder):
    start = "seq 3 > other; printf 'a=1\\nkey={}\\n' > conf"
    tape.record(runs(*commands), **using(new_folder(start.format(KEY))))
    assert "made0up" not in tape.path.read_text()
    expected = new_folder("\n".join([start.format(OTHER), *commands]))
    folder = new_folder(start.format(OTHER))
    tape.replay(runs(*commands), **using(folder))
    assert tree(folder) == tree(expected)


def store_key():
    with closing(sqlite3.connect(Path(os.environ["WORKSPACE"], "data"))) as database, database:
        database.execute("CREATE TABLE keys (value, note)")
        database.execute("INSERT INTO keys VALUES (?, ' kept')", [f" {KEY}"])


def test_a_binary_file_keeps_its_layout_around_a_new_secret(tape, new_folder):
    tape.record(lambda: store_key(), **using(new_folder(), effects=[store_key]))
    folder = new_folder()
    tape.replay(lambda: store_key(), **using(folder, effects=[store_key]))
    with closing(sqlite3.connect(folder / "data")) as database:
        assert database.execute("SELECT * FROM keys").fetchall() == [(" " + "*" * len(KEY), " kept")]


def test_a_secret_is_never_taken_from_outside_the_folder(tape, new_folder):
    start, agent = f"echo key={KEY} > conf", runs("(echo; cat conf) > new")
    tape.record(agent, **using(new_folder(start)))
    lines = [json.loads(line) for line in tape.path.read_text().splitlines()]
    lines[1]["files"][0]["changes"][0]["secrets_from"][0]["path"] = "../conf"
    tape.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(harness.FileError, match="within the watched folder"):
        tape.replay(agent, **using(new_folder(start)))


@pytest.mark.parametrize("command", ["mv p q", "mkdir x; mv p x/q", "rm -r p"])
def test_unwatched_files_follow_their_folder_and_come_back(command, tape, new_folder, reset):
    def options(folder):
        return using(folder, watch=[harness.Folder(folder, exclude=["vendor"])])

    start = "mkdir -p p/vendor p/deep/.git; echo mine > p/vendor/m; echo a > p/deep/a; echo > p/deep/.git/b"
    recorded = new_folder(start)
    tape.record(runs(command), **options(recorded))
    folder = new_folder(start)
    before = sh("find . | sort", folder)
    tape.replay(runs(command), **options(folder))
    assert sh("find . | sort", folder) == sh("find . | sort", recorded)
    reset()
    assert sh("find . | sort", folder) == before and (folder / "p/vendor/m").read_text() == "mine\n"


def test_a_reset_keeps_an_edit_that_the_agent_then_added_to(tape, new_folder, reset):
    def agent(edit):
        shell("echo 1 > g")
        sh(edit, os.environ["WORKSPACE"])
        shell("true")
        with Path(os.environ["WORKSPACE"], "f").open("a") as file:
            file.write("agent\n")

    tape.record(lambda: agent(""), **using(new_folder("echo 0 > f")))
    folder = new_folder("echo 0 > f")
    tape.replay(lambda: agent("echo mine >> f"), **using(folder))
    reset()
    assert os.listdir(folder) == ["f"] and "mine" in (folder / "f").read_text()


def test_a_reset_keeps_an_edit_made_while_a_step_was_replayed(tape, new_folder, reset, monkeypatch):
    def edit_meanwhile(changes):
        sh("echo mine >> f", folder)
        return {}

    tape.record(runs("echo 1 > g"), **using(new_folder("echo 0 > f")))
    folder = new_folder("echo 0 > f")
    monkeypatch.setattr(workspace, "renamed_folders", edit_meanwhile)
    tape.replay(runs("echo 1 > g"), **using(folder))
    reset()
    assert os.listdir(folder) == ["f"] and (folder / "f").read_text() == "0\nmine\n"


def test_a_reset_backs_up_what_changed_during_a_real_call(tape, new_folder, reset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = new_folder("echo 0 > f")
    tape.record(runs("echo whose >> f"), **using(folder))
    reset()
    assert (folder / "f").read_text() == "0\n"
    assert [path.read_text() for path in tmp_path.glob(".harness/state/kept/*/*/f")] == ["0\nwhose\n"]


def test_revert_is_advised_only_for_what_a_run_has_left(tape, new_folder):
    agent, folder = runs("echo 1 >> f"), new_folder("echo 0 > f")
    tape.record(agent, **using(folder))
    assert "harness state revert 2" in tape.miss(agent, **using(folder))
    (folder / "f").write_text("mine\n")
    assert "state revert" not in tape.miss(agent, **using(folder))


def test_a_deletion_through_a_new_link_is_refused(tape, new_folder):
    def agent(swap):
        shell("echo > a")
        sh(swap, os.environ["WORKSPACE"])
        shell("rm d/f")

    outside = new_folder("echo safe > f")
    tape.record(lambda: agent(""), **using(new_folder("mkdir d; echo safe > d/f")))
    options = using(new_folder("mkdir d; echo safe > d/f"))
    assert "through the link d" in tape.miss(lambda: agent(f"mv d old; ln -s {outside} d"), **options)
    assert (outside / "f").exists()


def test_another_process_waits_for_a_locked_folder(tmp_path):
    script = "import fcntl, os; fcntl.flock(os.open('.', os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)"

    def is_free():
        return not subprocess.run(
            [sys.executable, "-ISc", script], cwd=tmp_path, capture_output=True
        ).returncode

    with locked([str(tmp_path), str(tmp_path / "missing")]):
        with locked([str(tmp_path)]):
            pass
        assert not is_free()
    assert is_free()


class TestGit:
    START = "mkdir repo; cd repo; git init -q; echo 0 > f;" + COMMIT.format("start")
    COMMITS = "cd repo; echo 1 > f;" + COMMIT.format("fix")

    def test_a_test_cannot_read_a_history_that_lacks_the_agents_commit(self, tape, new_folder):
        elsewhere = new_folder(self.START)
        tape.record(runs(self.COMMITS), **using(new_folder(self.START)))
        folder = new_folder(self.START)
        with harness.Replay(tape.path, **using(folder)) as replay:
            replay.run(runs(self.COMMITS))
            assert (folder / "repo/f").read_text() == "1\n" and "start" in sh("git log", elsewhere / "repo")
            for command, cwd in (("git log", folder / "repo"), (f"git -C {folder}/repo status", elsewhere)):
                with pytest.raises(harness.Inconclusive, match="Step 0 changed the commits"):
                    sh(command, cwd)
        assert "fix" not in sh("git log", folder / "repo")

    def test_nor_can_the_agents_own_code(self, tape, new_folder):
        def agent():
            shell(self.COMMITS)
            try:
                sh("cd repo; git log", os.environ["WORKSPACE"])
            except Exception:
                return

        tape.record(agent, **using(new_folder(self.START)))
        with pytest.raises(harness.CheckFailed, match="`git log` would not show"):
            tape.replay(agent, **using(new_folder(self.START)))

    def test_git_works_if_the_agent_made_no_commit(self, tape, new_folder):
        agent = runs("cd repo; echo 1 > f; git status; git log")
        tape.record(agent, **using(new_folder(self.START)))
        folder = new_folder(self.START)
        with harness.Replay(tape.path, **using(folder)) as replay:
            replay.run(agent)
            assert "+1" in sh("git diff", folder / "repo")
