"""Sleeps and misses in agents that are commands, and in an app that a conversation starts."""

import os
import shutil
import signal
import sys

import httpx
import psutil
import pytest

import harness

pytestmark = pytest.mark.slow
needs_node = pytest.mark.skipif(shutil.which("node") is None, reason="needs Node")

HOUR = 3600
PYTHON = """
import datetime, os, time, urllib.request
seconds = float(os.environ["NAP"])
deadline = datetime.datetime.now() + datetime.timedelta(seconds=seconds)
while datetime.datetime.now() < deadline:
    time.sleep(seconds / 3)
print(urllib.request.urlopen(os.environ["URL"], timeout=30).read())
"""
NODE = """
import { pbkdf2 } from "node:crypto";
import { promisify } from "node:util";
const milliseconds = process.env.NAP * 1000;
const timeout = setTimeout(() => process.exit(3), 60_000);
await promisify(pbkdf2)("a", "b", 300_000, 32, "sha256");
clearTimeout(timeout);
const heartbeat = setInterval(() => {}, 60_000);
const deadline = +new Date() + milliseconds;
while (new Date() < deadline) await new Promise((resolve) => setTimeout(resolve, milliseconds / 3.01));
if (!Number.isInteger(Date.now())) process.exit(4);
clearInterval(heartbeat);
console.log(await (await fetch(process.env.URL)).text());
"""
RETRYING = """
import os, pathlib, time, urllib.request
try:
    while True:
        try:
            print(urllib.request.urlopen(os.environ["URL"]).read())
            break
        except Exception:
            time.sleep(600)
finally:
    pathlib.Path(os.environ["CLEANED"]).touch()
"""
APP = """
import asyncio, os, httpx

async def app(scope, receive, send):
    if scope["path"] == "/chat":
        await asyncio.sleep(float(os.environ["NAP"]))
        httpx.get(os.environ["URL"])
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"ok"})
"""


@pytest.fixture(autouse=True)
def _variables(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("URL", url)
    monkeypatch.setenv("NAP", "0")


@pytest.mark.parametrize(
    ("command", "source"),
    [
        pytest.param([sys.executable, "agent.py"], PYTHON, id="Python"),
        pytest.param(["sh", "-c", f'"{sys.executable}" "$0"; true', "agent.py"], PYTHON, id="under a shell"),
        pytest.param(["node", "agent.mjs"], NODE, id="Node", marks=needs_node),
    ],
)
def test_a_commands_sleeps_are_skipped(tape, tmp_path, monkeypatch, command, source):
    (tmp_path / command[-1]).write_text(source)
    tape.record(command)
    monkeypatch.setenv("NAP", str(HOUR))
    assert HOUR <= tape.replay(command)._journal.ended.at < 2 * HOUR


def test_processes_that_run_side_by_side_keep_real_time(tape, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import os, time\nassert any(os.path.exists('done') or time.sleep(0.1) for _ in range(100))" + PYTHON
    )
    command = ["sh", "-c", f'rm -f done; (sleep 0.7; touch done) & "{sys.executable}" agent.py']
    tape.round_trip(command).expect.completed()


@pytest.fixture(params=[signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background job"])
def _sigint(request):
    previous = signal.signal(signal.SIGINT, request.param)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("_sigint")
def test_a_command_that_retries_a_miss_ends_after_its_clean_up(tape, tmp_path, monkeypatch, url):
    monkeypatch.setenv("CLEANED", str(cleaned := tmp_path / "cleaned"))
    command = ["sh", "-c", 'sleep "$NAP" & "$@"', "sh", sys.executable, "-c", RETRYING]
    tape.record(command)
    cleaned.unlink()
    monkeypatch.setenv("URL", f"{url}/changed")
    monkeypatch.setenv("NAP", marker := f"{HOUR}.{os.getpid()}")
    assert tape.miss(command).count("Miss at step") == 1
    assert cleaned.exists()
    sleepers = [each for each in psutil.process_iter(["cmdline"]) if marker in (each.info["cmdline"] or ())]
    assert not psutil.wait_procs(sleepers, 10)[1]


def test_an_app_skips_its_sleeps_while_a_turn_waits_for_it(tape, tmp_path, monkeypatch):
    (tmp_path / "napper.py").write_text(APP)
    server = [sys.executable, "-m", "uvicorn", "napper:app", "--lifespan", "off", "--port", "{port}"]
    for seconds, record in ((0, "all"), (5, "none")):
        monkeypatch.setenv("NAP", str(seconds))
        replay = harness.Replay(tape.path, record=record)
        with replay.conversation(server=server, ready="http://127.0.0.1:{port}/") as chat:
            chat.turn(lambda: httpx.get(f"{chat.url}/chat", timeout=60).text)
    assert chat.run._finished.spec.mode.seconds_skipped > 0
