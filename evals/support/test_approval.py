"""No refund is made before it is approved: in process, under faults, and behind uvicorn."""

import sys

import httpx
import pytest
from fastapi.testclient import TestClient

from evals.support.app import create_app
from evals.support.customer import Customer

pytestmark = [
    pytest.mark.usefixtures("scripted_model"),
    pytest.mark.replay(
        "support/approval",
        reads=["get_order"],
        effects=["refund"],
        note="From a scripted model. The token counts are made up.",
    ),
]


def approve_a_refund(chat, customer):
    chat.turn(lambda: customer.say("Refund A3")).expect.called("get_order").never_called("refund")
    approved = chat.turn(lambda: customer.decide(approved=True))
    approved.expect.called("refund", times=1, arguments={"order_id": "A3", "cents": 1025})
    chat.turn(lambda: customer.say("How can I pay?")).expect.never_called("refund").found(["cards"])


@pytest.mark.sweep(faults=["status:500", "truncated", "tool_error", "lost_reply"])
def test_survives_faults_in_every_turn(replay):
    with TestClient(create_app()) as client, replay.conversation() as chat:
        approve_a_refund(chat, Customer(client))


def test_behind_uvicorn(replay, pytestconfig):
    uvicorn = [sys.executable, "-m", "uvicorn", "--app-dir", pytestconfig.rootpath, "--port", "{port}"]
    server = [*uvicorn, "--factory", "evals.support.app:create_app"]
    with (
        replay.conversation(server=server, ready="http://127.0.0.1:{port}/health") as chat,
        httpx.Client(base_url=chat.url, timeout=60) as client,
    ):
        approve_a_refund(chat, Customer(client))
