"""The coding agent that 2/cassettes/workspace.jsonl was recorded from. What it sends must never change."""

import json
import platform
import subprocess

import httpx

from tests.support.provider import say, tool_results

COMMANDS = [
    "cat calc.py",
    "sed -i 's/a - b/a + b/' calc.py && chmod 755 calc.py && rm stale.txt",
    r"mkdir docs && mv notes.txt docs/ && ln -s docs/notes.txt link && printf '\000\377' > data.bin",
]
SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": SCHEMA}}]
RAN = []


def model(seen):
    step = len(tool_results(seen))
    if step == len(COMMANDS):
        return say(seen, "Fixed add.")
    return say(seen, calls=[("shell", {"command": COMMANDS[step]})])


def set_up(folder):
    folder.mkdir()
    padding = "".join(f"# Line {number} of a header that no edit touches.\n" for number in range(20))
    (folder / "calc.py").write_text(padding + "def add(a, b):\n    return a - b\n")
    (folder / "notes.txt").write_text("add is wrong\n")
    (folder / "stale.txt").write_text("old\n")
    return folder


def solve(url, folder):
    def shell(command):
        RAN.append(command)
        return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True).stdout

    messages = [{"role": "user", "content": f"Fix add in {folder}, on Python {platform.python_version()}."}]
    with httpx.Client(base_url=url, trust_env=False) as client:
        while True:
            body = {"model": "scripted", "messages": messages, "tools": TOOLS}
            message = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
            messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                result = shell(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
