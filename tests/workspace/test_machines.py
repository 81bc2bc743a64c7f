"""A cassette replays for another user on another machine, and matches nothing else more loosely."""

import getpass
import json
import os
import platform
import socket
from pathlib import Path

import pytest

from tests.workspace.parts import shell, using


@pytest.fixture
def become(tmp_path, monkeypatch):
    def become(user, host, release):
        folder = tmp_path / f"{host}-disk" / "checkout"
        folder.mkdir(parents=True)
        monkeypatch.chdir(folder)
        monkeypatch.setenv("LOGNAME", user)
        monkeypatch.setenv("HOME", f"/home/{user}")
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        uname = platform.uname_result("Linux", host, release, f"#1 SMP {release}", f"cpu_{len(host)}")
        monkeypatch.setattr(platform, "uname", lambda: uname)

    return become


def facts():
    login = f"{getpass.getuser()}@{socket.gethostname()}:{Path.cwd()}"
    return f"{login} {Path.home()}/.config {platform.uname()[:5]}"


def note(text):
    return "noted"


def test_prompts_arguments_and_output_may_name_the_machine(tape, become, ask):
    def agent():
        ask(f"Run the test suite as root. {facts()}")
        note(facts())
        note(getpass.getuser())
        return facts()

    become("test", "alpha", "6.1.0")
    tape.record(agent, effects=[note])
    become("root", "ci-7.example.com", "5.15.0-generic")
    tape.replay(agent, effects=[note]).expect.called("note", times=2)


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        ("user: test", "user: somebody"),
        ("Delete the test folder", "Delete the root folder"),
        ("open test.py", "open root.py"),
        ("rm -r src/test", "rm -r src/root"),
        ("on alpha", "on root"),
        ("role: root", "role: test"),
        ("deploy to beta", "deploy to alpha"),
        ("kernel 6.1.0", "kernel 6.1.1"),
        ("/home/test/a", "/home/root/b"),
        ("/home/tester", "/home/rooter"),
    ],
)
def test_nothing_else_matches(recorded, sent, tape, become, ask):
    become("test", "alpha", "6.1.0")
    tape.record(lambda: ask(f"{facts()} {recorded}") and None)
    become("root", "beta", "5.15.0")
    assert "Miss at step 0" in tape.miss(lambda: ask(f"{facts()} {sent}") and None)


def test_a_reply_keeps_its_words_but_names_todays_folder(tape, become, new_folder):
    def agent():
        return shell("echo test; pwd")

    become("test", "alpha", "6.1.0")
    tape.record(agent, **using(new_folder()))
    become("root", "beta", "5.15.0")
    folder = new_folder()
    assert tape.replay(agent, **using(folder)).output == f"test\n{folder}\n"


class Editor:
    def __init__(self):
        self.root = os.environ["WORKSPACE"]

    def write(self, name):
        Path(self.root, name).write_text("text")


def test_a_tools_object_may_hold_the_folder(tape, new_folder):
    for record in ("all", "none"):
        folder = new_folder()
        tape.replay(lambda: Editor().write("f"), **using(folder, effects=[Editor.write], record=record))
        assert (folder / "f").read_text() == "text"


def test_a_cassette_stores_only_the_facts_that_it_holds(tape, become, ask):
    become("someone", "alpha", "6.1.0")
    tape.record(lambda: ask("on alpha"))
    assert json.loads(tape.path.read_text().splitlines()[0])["machine"] == {"host": "alpha"}
