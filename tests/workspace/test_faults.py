"""Faults, restarts, refreshes, forks and sweeps change the workspace as they would for real."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import harness
from harness.report import traces
from harness.report.comparison import compare
from harness.store import cassettes
from tests.state.parts import tree
from tests.support.cli import Project
from tests.support.provider import say
from tests.workspace.parts import STARTED, runs, shell, using

START = "echo 0 > f"


def carries_on(*commands, tries=1):
    def agent():
        for command in commands:
            for _ in range(tries):
                with suppress(Exception):
                    shell(command)
                    break

    return agent


@pytest.mark.parametrize(
    ("fault", "tries", "expected"),
    [
        ("lost_reply", 1, "1\n"),
        ("tool_error", 1, "0\n"),
        ("timeout", 1, "0\n"),
        ("denied", 1, "0\n"),
        ("tool_error", 2, "1\n"),
        ("lost_reply", 2, "1\n"),
    ],
)
def test_the_files_change_if_the_call_arrives(fault, tries, expected, tape, new_folder):
    agent = carries_on("echo 1 > f", tries=tries)
    tape.record(agent, **using(new_folder(START)))
    folder = new_folder(START)
    tape.replay(agent, **using(folder, faults=[f"{fault}@shell#1"])).expect.no_residue()
    assert (folder / "f").read_text() == expected


def test_a_repeated_append_is_not_called_clean(tape, new_folder):
    agent = carries_on("echo 1 >> f", tries=2)
    tape.record(agent, **using(new_folder(START)))
    run = tape.replay(agent, **using(new_folder(START), faults=["lost_reply@shell#1"]))
    with pytest.raises(harness.CheckFailed, match="what a second call does"):
        run.expect.no_residue()


def test_an_edit_that_rests_on_a_failed_one_leaves_the_recording(tape, new_folder):
    agent = carries_on("echo 1 > f", "echo 2 >> f")
    tape.record(agent, **using(new_folder(START)))
    folder = new_folder(START)
    with pytest.raises(harness.Inconclusive, match="f is not as it was then"):
        tape.replay(agent, **using(folder, faults=["tool_error@shell#1"]))
    assert (folder / "f").read_text() == "0\n"


@pytest.mark.parametrize("tidies_up", [True, False])
def test_a_tools_leftover_is_residue(tidies_up, tape, new_folder, ask):
    def agent():
        shell("cp f f.bak")
        try:
            ask("go on")
        except Exception:
            if tidies_up:
                shell("rm f.bak")
            raise
        shell("rm f.bak")

    tape.record(agent, **using(new_folder(START)))
    run = tape.replay(agent, **using(new_folder(START), faults=["status:500@model"]))
    if tidies_up:
        run.expect.no_residue()
    else:
        with pytest.raises(harness.CheckFailed, match=r"f\.bak created.*in step 0"):
            run.expect.no_residue()


def resumable():
    folder = Path(os.environ["WORKSPACE"])
    for name in ("a", "b"):
        if not (folder / name).exists():
            shell(f"echo {name} > {name}; echo {name} >> f")


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "applied"])
def test_a_resumed_agent_finds_what_it_had_done(when, tape, new_folder):
    recorded = new_folder(START)
    tape.record(resumable, **using(recorded))
    folder = new_folder(START)
    run = tape.replay(resumable, **using(folder, resume=resumable, faults=[f"crash:{when}@shell#2"]))
    assert tree(folder) == tree(recorded)
    run.expect.no_residue().no_duplicate_effects()


def test_a_refresh_runs_new_commands_on_the_replayed_tree(tape, new_folder):
    tape.record(runs("echo 1 >> f"), **using(new_folder(START)))
    longer = runs("echo 1 >> f", "cat f; echo 2 >> f")
    STARTED.clear()
    run = tape.replay(longer, **using(new_folder(START), record="missing", allow_effects=True))
    assert run.output[1] == "0\n1\n" and STARTED == ["cat f; echo 2 >> f"]
    folder = new_folder(START)
    tape.replay(longer, **using(folder)).expect.no_residue()
    assert (folder / "f").read_text() == "0\n1\n2\n"
    assert "f differs" in tape.miss(longer, **using(new_folder("echo 9 > f")))


def test_a_draft_keeps_the_changes_of_a_failed_recording(tape, new_folder):
    with pytest.raises(ZeroDivisionError):
        tape.record(lambda: shell("echo 1 >> f") + str(1 / 0), **using(new_folder(START)))
    folder = new_folder(START)
    tape.replay(runs("echo 1 >> f"), **using(folder, record="missing"))
    assert (folder / "f").read_text() == "0\n1\n" and len(STARTED) == 1


def test_a_fork_and_its_replay_have_the_changes(tape, new_folder, ask):
    def agent():
        shell("echo 1 >> f")
        return ask("done?")

    tape.record(agent, **using(new_folder(START)))
    forked = new_folder(START)
    with harness.Replay(tape.path, **using(forked)) as replay:
        replay.fork(agent, at=1, to=tape.path.with_name("fork.jsonl"))
    replayed = new_folder(START)
    with harness.Replay(tape.path.with_name("fork.jsonl"), **using(replayed)) as replay:
        replay.run(agent)
    assert (forked / "f").read_text() == (replayed / "f").read_text() == "0\n1\n" and len(STARTED) == 1


def test_each_trial_gets_the_starting_tree(tape, new_folder, ask):
    def agent():
        ask("fix it")
        shell("echo 1 >> f")
        seen.append((Path(os.environ["WORKSPACE"]) / "f").read_text())

    seen = []
    tape.record(agent, **using(new_folder(START)))
    with harness.Replay(tape.path, **using(new_folder(START))) as replay:
        replay.trials(agent, n=2, max_spend=1, prices={"scripted": {"input": 1, "output": 1}})
    assert seen == ["0\n1\n"] * 3


def test_a_scenario_that_is_recorded_first_gets_the_starting_tree(tape, new_folder):
    folder = new_folder(START)
    tape.record(carries_on("echo 1 > f"), **using(folder, faults=["tool_error@shell"]))
    assert (folder / "f").read_text() == "0\n" and len(STARTED) == 1


AGENT = """
import json, os, subprocess, urllib.request

def shell(command):
    subprocess.run(command, shell=True, cwd="repo", check=True)

tools = [{"type": "function", "function": {"name": "shell", "parameters": {"properties": {"command": {}}}}}]
body = {"model": "scripted", "messages": [{"role": "user", "content": "Fix it."}], "tools": tools}
url, headers = os.environ["MODEL_URL"] + "/v1/chat/completions", {"content-type": "application/json"}
with urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
    [call] = json.load(reply)["choices"][0]["message"]["tool_calls"]
shell(**json.loads(call["function"]["arguments"]))
print(open("repo/code.txt").read())
"""
FIX = "echo started >> ../trace; sed -i s/bug/fix/ code.txt; mkdir new; echo > new/file"


@pytest.mark.slow
def test_a_command_is_replayed_shown_reverted_and_swept(tmp_path, serve):
    project = Project(tmp_path, serve(lambda seen: say(seen, calls=[("shell", {"command": FIX})])))
    project.write("agent.py", AGENT)
    code = project.write("repo/code.txt", "a bug\n")
    words = ["fix", "--watch", "repo", "--", sys.executable, "agent.py"]
    project.harness("record", *words, key=True).exits(0)
    missed = project.harness("replay", *words)
    assert missed.code == 3 and "code.txt differs" in missed.err and "--record=missing" not in missed.err
    [recording, _] = project.journals()
    assert f"harness state revert {recording.stem} --likely" in missed.err and "Traceback" not in missed.err
    project.harness("state", "revert", recording.stem, "--likely").exits(0)
    start = tree(project / "repo")

    project.harness("replay", *words).exits(0)
    assert code.read_text() == "a fix\n"
    assert "  -a bug\n  +a fix\n" in project.harness("show", "fix", "--at", "1").exits(0).out
    project.harness("state", "revert").exits(0)
    assert tree(project / "repo") == start

    done = project.harness("sweep", "--fault", "lost_reply@shell", "--json", *words)
    assert len(json.loads(done.out)["scenarios"]) > 1 and "does not start" not in done.out + done.err
    assert tree(project / "repo") == start and (project / "trace").read_text() == "started\n"


SERVER = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    with open("repo/f", "a") as file:
        file.write(request["method"] + "\\n")
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": {"content": []}}), flush=True)
"""
CLIENT = """
import json, subprocess, sys
command = ["harness", "mcp", "--", sys.executable, "server.py"]
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
    for number, method in enumerate(["initialize", "tools/call"]):
        request = {"jsonrpc": "2.0", "id": number, "method": method, "params": {"name": "write"}}
        print(json.dumps(request), file=server.stdin, flush=True)
        server.stdout.readline()
"""


@pytest.mark.slow
def test_an_mcp_servers_changes_are_replayed(tmp_path):
    project = Project(tmp_path)
    project.write("agent.py", CLIENT)
    for command, server in (("record", SERVER), ("replay", "raise SystemExit(1)")):
        project.write("server.py", server)
        file = project.write("repo/f", "start\n")
        project.harness(
            command, "mcp", "--watch", "repo", "--allow-no-model", "--", sys.executable, "agent.py"
        ).exits(0)
        assert file.read_text() == "start\ninitialize\ntools/call\n"


def test_a_diff_names_the_files_that_two_recordings_changed_differently(tape, new_folder, monkeypatch):
    def recording(value):
        monkeypatch.setenv("VALUE", value)
        tape.record(runs("echo $VALUE > f; pwd > where"), **using(new_folder(START)))
        return traces.from_cassette(cassettes.load(tape.path), {})

    [change] = compare(recording("one"), recording("two")).changes
    assert change.text.startswith("file f: ") and "[-one-]{+two+}" in change.text
