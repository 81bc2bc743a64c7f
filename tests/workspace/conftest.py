import itertools

import httpx
import pytest

from tests.support.cli import shout
from tests.workspace.parts import STARTED, sh


@pytest.fixture
def new_folder(tmp_path, monkeypatch):
    """Makes a folder at a new path, fills it with a script, and points the `shell` tool at it."""
    numbers = itertools.count()
    STARTED.clear()

    def new_folder(script=""):
        folder = tmp_path / f"checkout-{next(numbers)}"
        folder.mkdir()
        sh(script, folder)
        monkeypatch.setenv("WORKSPACE", str(folder))
        return folder

    return new_folder


@pytest.fixture
def ask(serve):
    server = serve(shout)
    with httpx.Client(verify=False) as client:

        def ask(text):
            body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
            reply = client.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
            return reply.json()["choices"][0]["message"]["content"]

        yield ask
