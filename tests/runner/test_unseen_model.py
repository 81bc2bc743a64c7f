"""A run that only calls the user's web app tests nothing, so it fails."""

import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import httpx
import pytest

import harness
from tests.runner import web_app
from tests.support.cli import shout

CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
def model(serve):
    return serve(shout)


@contextmanager
def in_a_thread(model, names_itself=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = web_app.create_server(model.url, names_itself=names_itself)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_a_process(model, names_itself=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, number = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, web_app.__file__, model.url, str(number), str(names_itself)]
        process = subprocess.Popen(command, pass_fds=[number])
    try:
        yield url
    finally:
        process.kill()
        process.wait()


def chat(url):
    return httpx.post(f"{url}/chat", timeout=120).text


@pytest.mark.slow
@pytest.mark.parametrize("names_itself", [True, False])
@pytest.mark.parametrize("start", [in_a_thread, in_a_process])
def test_a_run_that_only_calls_the_app_fails(tape, model, start, names_itself):
    with start(model, names_itself) as url:
        with pytest.raises(harness.CheckFailed, match=r"(?s)no model call was seen.*in-process client"):
            tape.record(lambda: chat(url))
        assert not tape.path.exists()
        tape.record(lambda: chat(url), allow_no_model=True)
        with pytest.raises(harness.CheckFailed, match="no model call was seen"):
            tape.replay(lambda: chat(url))


@pytest.mark.slow
def test_a_live_app_in_another_process_would_pay_unseen(tape, model):
    with in_a_process(model) as url, pytest.raises(harness.CheckFailed, match="no model call was seen"):
        tape.record(lambda: chat(url), live=[url.removeprefix("http://")])


def test_a_run_may_be_meant_to_have_no_model(tape, model):
    with in_a_thread(model) as url:
        run = tape.round_trip(lambda: httpx.get(f"{url}/stock", timeout=120).text, allow_no_model=True)
    assert run.output == "3"


def test_an_agent_may_use_a_local_app_as_a_tool(tape, model):
    def agent():
        httpx.get(f"{url}/stock", timeout=120)
        return httpx.post(f"{model.url}/v1/chat/completions", json=CHAT).status_code

    with in_a_thread(model) as url:
        tape.round_trip(agent)


def test_the_in_process_client_is_a_remedy(tape, model):
    async def agent():
        transport = httpx.ASGITransport(web_app.create_app(model.url))
        async with httpx.AsyncClient(transport=transport) as client:
            return (await client.post("http://app/chat")).text

    assert tape.round_trip(agent).output == "HELLO"
    assert len(model.seen) == 1


@pytest.mark.slow
@pytest.mark.parametrize("start", [in_a_thread, in_a_process])
def test_starting_the_server_inside_the_run_is_a_remedy(tape, model, start):
    def agent():
        with start(model) as url:
            return chat(url)

    # The server's port differs from run to run. The model shares its host, so the route is what is live.
    options = {"live": ["POST */chat"]}
    assert tape.record(agent, **options).output == tape.replay(agent, **options).output == "HELLO"
    assert len(model.seen) == 1
