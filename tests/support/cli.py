"""A user's project in a folder of its own, and real processes that run in it."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.provider import last_user_text, say

PATIENCE = 300
KEY = "sk-" + "made" + "0up1" * 8
PRICED = '[tool.harness.prices]\n"scripted" = { input = 10, output = 50 }\n'
"""At this price a scripted call, of 100 tokens in and 20 out, costs $0.002."""

CLIENT = """
import json, os, urllib.request

def ask(text, model="scripted"):
    body = {"model": model, "messages": [{"role": "user", "content": text}]}
    request = urllib.request.Request(
        os.environ["MODEL_URL"] + "/v1/chat/completions",
        json.dumps(body).encode(),
        {"content-type": "application/json", "authorization": "Bearer " + os.environ["OPENAI_API_KEY"]},
    )
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]
"""
AGENT = """
import sys, time, urllib.error
from client import ask

for word in sys.argv[1:]:
    if word == "fail":
        sys.exit(7)
    if word == "wait":
        time.sleep(100)
    try:
        print(ask(word), flush=True)
    except urllib.error.HTTPError:
        print("swallowed", flush=True)
"""


def shout(seen):
    """The scripted model: it says what it was told, in capitals."""
    return say(seen, last_user_text(seen).upper())


def agent(*words):
    """A command that asks the model each word, exits with 7 at `fail`, and sleeps at `wait`."""
    return [sys.executable, "agent.py", *words]


def prompts(server):
    return [last_user_text(seen) for seen in server.seen]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@dataclass
class Done:
    code: int
    out: str
    err: str

    def exits(self, code):
        assert self.code == code, f"exit {self.code}\n{self.out}\n{self.err}"
        assert "Traceback (most recent call last)" not in self.err, self.err
        return self

    def refuses(self, *words):
        """Exit 2, with one line that holds these words."""
        self.exits(2)
        assert self.out == ""
        assert len(self.err.splitlines()) == 1, self.err
        assert all(word in self.err for word in words), self.err
        return self


class Project:
    """Its processes get no key, no proxy and no pytest setting from whoever runs the tests."""

    def __init__(self, root, server=None, pyproject=PRICED, python=sys.executable):
        self.root = Path(root)
        self.python = Path(python)
        self.env = {
            name: os.environ[name]
            for name in ("HOME", "TMPDIR", "LANG", "PYTHONPATH", "XDG_STATE_HOME")
            if name in os.environ
        }
        self.env["PATH"] = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        if server is not None:
            self.env["MODEL_URL"] = server.url
        self.write("pyproject.toml", pyproject)
        self.write("client.py", CLIENT)
        self.write("agent.py", AGENT)

    def __truediv__(self, name):
        return self.root / name

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # A test may rewrite a file within the second by which Python tells a stale .pyc.
        for stale in path.parent.glob(f"__pycache__/{path.stem}.*"):
            stale.unlink()
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def lines(self, name):
        return [json.loads(line) for line in (self.root / name).read_bytes().splitlines()]

    def cassettes(self):
        return sorted(path.name for path in (self.root / "cassettes").glob("[!.]*"))

    def journals(self):
        return sorted((self.root / ".harness" / "runs").glob("*.jsonl"))

    def holds(self, text):
        """The files that hold this text."""
        return [one for one in self.root.rglob("*") if one.is_file() and text.encode() in one.read_bytes()]

    def start(self, *command, key=False, env=None, cwd=".", **popen):
        keys = {"OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY} if key else {}
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.root / cwd,
            env={**self.env, **keys, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            **popen,
        )

    def run(self, *command, **how):
        return finish(self.start(*command, **how))

    def harness(self, *words, **how):
        return self.run("harness", *words, **how)

    def record(self, cassette, command, *flags, **how):
        return self.harness("record", cassette, *flags, "--", *command, key=True, **how)

    def replay(self, cassette, command, *flags, **how):
        return self.harness("replay", cassette, *flags, "--", *command, **how)

    def shown(self, file):
        return json.loads(self.harness("show", file, "--json").exits(0).out)

    def pytest(self, *words, plugins=(), env=None, **how):
        """With only our plugin and those named, which starts far sooner. `plugins=None` loads them all."""
        env = {"COLUMNS": "160", **(env or {})}
        if plugins is not None:
            env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
            words = (*(word for name in ("harness", *plugins) for word in ("-p", name)), *words)
        return self.run(self.python, "-m", "pytest", *words, env=env, **how)


def finish(process):
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return Done(process.returncode, out, err)
