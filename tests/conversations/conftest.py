import pytest

from tests.conversations import desk
from tests.support.provider import last_user_text, say, tool_results


def scripted(seen):
    if last_user_text(seen) == "Thanks":
        return say(seen, "You are welcome.")
    if tool_results(seen):
        return say(seen, "Refunded A3.")
    return say(seen, calls=[("refund_order", {"order_id": "A3"})])


@pytest.fixture
def model(serve, monkeypatch):
    server = serve(scripted)
    monkeypatch.setenv("DESK_MODEL", f"{server.url}/v1")
    return server


@pytest.fixture
def ledger(model, tmp_path, monkeypatch):
    """Returns the refunds that have really been made."""
    path = tmp_path / "ledger"
    path.touch()
    monkeypatch.setenv("DESK_LEDGER", str(path))
    monkeypatch.setattr(desk, "desks", {})
    return lambda: path.read_text().split()
