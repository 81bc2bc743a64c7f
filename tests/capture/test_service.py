"""Concurrent requests to a real uvicorn, each of which must get a cassette of its own."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import harness
from harness.store import cassettes
from tests.capture import service
from tests.support.cli import shout


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="passes a socket to the server")
def test_200_concurrent_requests_give_200_separate_cassettes_that_replay(serve, tmp_path, monkeypatch):
    model = serve(shout)
    monkeypatch.setenv("MODEL_URL", model.url)
    monkeypatch.setenv("CAPTURED", str(tmp_path / "captured"))
    paths = [f"/{list(service.ROUTES)[n % 3]}/customer{n:03}" for n in range(200)]

    async def send_all(port):
        limits = httpx.Limits(max_connections=200)
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=200, limits=limits
        ) as client:
            return await asyncio.gather(*map(client.get, paths))

    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        fd = listener.fileno()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            "tests.capture.service:app",
            f"--fd={fd}",
            "--no-access-log",
        ]
        with subprocess.Popen(command, pass_fds=[fd], cwd=Path(__file__).parents[2]) as server:
            try:
                replies = asyncio.run(send_all(listener.getsockname()[1]))
            finally:
                server.terminate()
    assert {reply.status_code for reply in replies} == {200}

    files = {cassettes.peek(file).task: file for file in (tmp_path / "captured").iterdir()}
    assert sorted(files) == sorted(paths)
    agents = {
        "tasks": lambda who: asyncio.run(service.in_tasks(who)),
        "pool": service.in_pool,
        "stream": lambda who: "".join(service.streamed(who)),
    }
    monkeypatch.chdir(tmp_path)
    for path in paths:
        assert set(re.findall(r"customer\d+", files[path].read_text().lower())) == {path.split("/")[2]}
        assert [step.ending for step in cassettes.load(files[path]).trunk] == ["complete"] * 2
    for path, reply in zip(paths[::34], replies[::34], strict=True):  # Two of each route.
        _, route, who = path.split("/")
        with harness.Replay(files[path]) as replay:
            assert replay.run(lambda: agents[route](who)).output == reply.text  # noqa: B023
    assert len(model.seen) == 400
