"""Conversations with an app that the harness starts."""

import subprocess
import sys
import urllib.request
from pathlib import Path

import httpx
import psutil
import pytest

import harness

HERE = str(Path(__file__).parent)
UVICORN = [sys.executable, "-m", "uvicorn", "desk:app", "--app-dir", HERE, "--port", "{port}"]
READY = "http://127.0.0.1:{port}/health"
POST = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1], b'').read().decode())"
PLAIN = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", "{port}"]


@pytest.fixture
def conversation(tape, ledger):
    def begin(server=UVICORN, ready=READY, ready_timeout=60, **options):
        replay = harness.Replay(tape.path, **options)
        return replay.conversation(server=server, ready=ready, ready_timeout=ready_timeout)

    earlier = set(psutil.Process().children(recursive=True))
    yield begin
    assert set(psutil.Process().children(recursive=True)) <= earlier


def approve(chat):
    """Each turn uses a different kind of client."""
    url = f"{chat.url}/chat/ann?text="
    chat.turn(lambda: httpx.post(f"{url}Refund A3", timeout=60)).expect.never_called("refund_order")
    second = chat.turn(lambda: urllib.request.urlopen(f"{url}Yes", b"").read().decode())
    second.expect.called("refund_order", times=1).found(["Refunded"])
    chat.turn(lambda: subprocess.check_output([sys.executable, "-c", POST, f"{url}Thanks"], text=True))


@pytest.mark.slow
def test_the_app_really_runs_in_a_replay_but_its_tools_do_not(conversation, model, ledger, monkeypatch):
    for record in ("all", "none"):
        with conversation(record=record) as chat:
            approve(chat)
        assert [exchange.kind for exchange in chat.run.exchanges] == ["model", "function", "model", "model"]
    monkeypatch.setenv("DESK_SUFFIX", "!")
    with pytest.raises(harness.CheckFailed, match="output differs"), conversation() as chat:
        approve(chat)
    with conversation(faults=["timeout@model#1"]) as chat:
        turn = chat.turn(
            lambda: httpx.post(f"{chat.url}/chat/ann?text=Refund A3", timeout=60).raise_for_status()
        )
    assert turn.error.response.status_code == 500
    assert (len(model.seen), ledger()) == (3, ["A3"])


@pytest.mark.slow
def test_a_background_task_counts_for_its_turn_and_an_exit_is_reported(conversation):
    failure = pytest.raises(harness.AgentFailed, match="exited with status 3 in turn 3")
    with failure, conversation(record="all") as chat:
        chat.turn(lambda: httpx.post(f"{chat.url}/chat/ann?text=Thanks", timeout=60))
        chat.turn(lambda: httpx.post(f"{chat.url}/later")).expect.called("refund_order")
        chat.turn(lambda: httpx.post(f"{chat.url}/exit"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"server": [sys.executable, "-c", "import absent", "{port}"]}, "(?s)before it was ready.*'absent'"),
        ({"server": PLAIN}, "answers GET /health with 404"),
        ({"server": ["sh", "-c", "sleep 60 # {port}"], "ready_timeout": 0.1}, "listens on no port"),
    ],
)
def test_an_app_that_does_not_start_fails_with_the_cause(conversation, tape, arguments, message):
    with pytest.raises(harness.AgentFailed, match=message), conversation(record="all", **arguments):
        pytest.fail("The block must not run.")
    assert not tape.path.exists()


def test_another_server_on_the_port_is_left_alone(conversation, serve):
    other = serve(lambda seen: "ok")
    begun = conversation([*PLAIN[:-1], str(other.port)], other.url, record="all")
    with pytest.raises(harness.UsageError, match=f"port {other.port} is taken by another server"), begun:
        pytest.fail("The block must not run.")
    assert other.seen == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"server": "uvicorn app:app"}, "list of words"),
        ({"server": None}, "`ready` needs `server`"),
        ({"ready": None}, "`server` needs `ready`"),
        ({"ready": "/health?{port}"}, "http URL on this machine"),
        ({"server": PLAIN[:-1]}, "in both"),
    ],
)
def test_bad_arguments_are_explained(conversation, arguments, message):
    with pytest.raises(harness.UsageError, match=message):
        conversation(**arguments)
