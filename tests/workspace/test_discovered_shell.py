"""A recording fails alike for a shell that nobody has declared, if no replay could repeat its changes."""

import json
import os
import subprocess

import httpx
import pytest

import harness
from tests.support.cli import wait_until
from tests.support.provider import say

TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"properties": {"command": {}}}}}]


def bash(command):
    subprocess.run(["bash", "-c", command], cwd=os.environ["WORKSPACE"], check=True)


@pytest.fixture
def agent_for(serve):
    def agent_for(command):
        server = serve(lambda seen: say(seen, calls=[("bash", {"command": command})]))

        def agent():
            body = {"model": "scripted", "messages": [{"role": "user", "content": "Go."}], "tools": TOOLS}
            reply = httpx.post(f"{server.url}/v1/chat/completions", json=body, verify=False).json()
            [call] = reply["choices"][0]["message"]["tool_calls"]
            bash(**json.loads(call["function"]["arguments"]))

        return agent

    return agent_for


def test_a_file_that_cannot_be_stored(agent_for, tape, new_folder):
    with pytest.raises(harness.CheckFailed, match="pipe, which a cassette cannot store"):
        tape.record(agent_for("mkfifo pipe"), watch=[new_folder()])
    tape.record(agent_for("mkfifo pipe"), watch=[new_folder()], live=["bash"])


@pytest.mark.slow
def test_a_write_after_the_last_call(agent_for, tape, new_folder, tmp_path):
    start, folder = agent_for("(read < ../go; echo x > late) &>/dev/null &"), new_folder()

    def agent():
        start()
        (tmp_path / "go").write_text("\n")
        wait_until((folder / "late").exists)

    os.mkfifo(tmp_path / "go")
    with pytest.raises(harness.CheckFailed, match="late changed after the last tool call"):
        tape.record(agent, watch=[folder])
