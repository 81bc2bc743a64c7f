"""Measure what a user waits for at the command line, and print a Markdown table.

Each figure is the CPU time of a whole process tree, start-up included. The commands take turns, and each is
compared with the same agent talking to a loopback server with no harness.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from statistics import median

import workload

ORDERS = 3
SCENARIOS = 100
"""A sample of about half of the sweep. The start-up of the command is shared among them."""
ALONE = "The agent alone, against a loopback server"
SWEEP = "One scenario of `harness sweep`, on average"
UNDER_VCRPY = """
import sys
import vcr
import agent
with vcr.use_cassette("orders.yaml", record_mode=sys.argv[2], match_on=["method", "uri", "body"]):
    agent.main()
"""
DEPENDENCIES = "import asyncio, ssl, click, h11, psutil, pydantic_core, trustme; trustme.CA()"
REPLAY_TEST = """
import sys
sys.argv[1:] = ["{url}"]
import agent

def test_agent(replay):
    replay.run(agent.main)
"""


class Handler(BaseHTTPRequestHandler):
    """The scripted model, which asks for each order in turn, and the shop that has the orders."""

    def do_GET(self) -> None:
        self._send({"order": self.path.rpartition("/")[2], "status": "shipped"})

    def do_POST(self) -> None:
        step = self.rfile.read(int(self.headers["content-length"])).count(b'"tool_call_id"')
        message: dict[str, object] = {"role": "assistant", "content": "All three have shipped."}
        if step < ORDERS:
            function = {"name": "get_order", "arguments": json.dumps({"order": f"A{step}"})}
            call = {"id": f"call_{step:08}", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if step < ORDERS else "stop"}
        usage = {"prompt_tokens": 50, "completion_tokens": 20, "total_tokens": 70}
        head = {"id": f"chatcmpl-{step}", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
        self._send({**head, "choices": [choice], "usage": usage})

    def _send(self, value: object) -> None:
        body = json.dumps(value).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def run(command: list[str], *, check: bool = True) -> tuple[float, subprocess.CompletedProcess[str]]:
    """Run a command, and return the CPU time of its process tree with its result."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if check and result.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout}{result.stderr}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, result


def set_up_vcrpy(python: str, url: str) -> list[str]:
    """Record the agent with vcrpy, and return the command that replays it. cassetter does not see urllib."""
    Path("under_vcrpy.py").write_text(UNDER_VCRPY)
    run([python, "under_vcrpy.py", url, "all"])
    return [python, "under_vcrpy.py", url, "none"]


def set_up_pytest(url: str) -> list[str]:
    """Write and record the tests in projects of their own, and return the command that runs pytest."""
    Path("tests").mkdir()
    Path("tests/pyproject.toml").write_text("[tool.pytest.ini_options]")
    Path("empty").mkdir()
    Path("empty/pyproject.toml").write_text("[tool.pytest.ini_options]")
    Path("empty/test_empty.py").write_text("def test_empty(): pass")
    Path("tests/test_agent.py").write_text(REPLAY_TEST.format(url=url))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Other plugins are not ours to measure.
    pytest = [sys.executable, "-m", "pytest", "-p", "harness.pytest_plugin"]
    run([*pytest, "--harness-record=all", "tests/test_agent.py"])
    return pytest


def measure(url: str, peers: str, rounds: int) -> dict[str, float]:
    """Return the median CPU time of each command, run in the working directory."""
    shutil.copy(Path(__file__).with_name("command_agent.py"), "agent.py")
    harness = str(Path(sys.executable).with_name("harness"))
    agent = [sys.executable, "agent.py", url]
    on_agent = ["orders", "--", *agent]
    run([harness, "record", *on_agent])
    pytest = set_up_pytest(url)
    commands = {
        ALONE: agent,
        "`harness replay`": [harness, "replay", *on_agent],
        "The libraries of the command and its proxy, with no work": [sys.executable, "-c", DEPENDENCIES],
        "The agent under vcrpy, in one process": set_up_vcrpy(peers, url),
        "`harness --help`": [harness, "--help"],
        "`harness show`": [harness, "show", "orders"],
        "`harness verify`": [harness, "verify", "orders"],
        "pytest, with one empty test": [*pytest, "empty/test_empty.py"],
        "pytest, with one test that replays the agent": [*pytest, "tests/test_agent.py"],
    }
    for command in commands.values():
        run(command)  # The first run fills caches, such as Python's bytecode.
    times = [{name: run(command)[0] for name, command in commands.items()} for _ in range(rounds)]
    medians = {name: median(row[name] for row in times) for name in commands}
    seconds, result = run(
        [harness, "sweep", "--json", "-j1", f"--budget={SCENARIOS}", *on_agent], check=False
    )
    return medians | {SWEEP: seconds / len(json.loads(result.stdout)["scenarios"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", default=sys.executable, help="an interpreter with vcrpy")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peers = os.path.abspath(arguments.peers)
    with tempfile.TemporaryDirectory() as folder, chdir(folder), workload.serving(Handler) as url:
        times = measure(url, peers, arguments.rounds)
    print("| Command | CPU, ms | Ratio |\n|---|--:|--:|")
    for name, seconds in times.items():
        print(f"| {name} | {seconds * 1000:.0f} | {seconds / times[ALONE]:.2f} |")


if __name__ == "__main__":
    main()
