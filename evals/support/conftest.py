import os

import pytest

from evals.support import store


@pytest.fixture(autouse=True)
def _database(tmp_path, monkeypatch):
    monkeypatch.setenv("SUPPORT_DB", os.environ.get("SUPPORT_DB", str(tmp_path / "shop.db")))
    store.create()


@pytest.fixture
def scripted_model(pytestconfig, monkeypatch):
    """While recording, a scripted model answers, unless `SUPPORT_MODEL_URL` names another."""
    if pytestconfig.getoption("--harness-record") in (None, "none") or "SUPPORT_MODEL_URL" in os.environ:
        yield
        return
    from evals.support.scripted_model import respond
    from tests.support.server import Server

    with Server(respond) as server:
        monkeypatch.setenv("SUPPORT_MODEL_URL", f"{server.url}/v1")
        yield
