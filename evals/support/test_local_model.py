"""The support agent's score with a real model, on a few short cases."""

import os

import pytest
from fastapi.testclient import TestClient

from evals.support.app import create_app
from evals.support.customer import Customer


@pytest.mark.replay(
    "support/local",
    reads=["get_order"],
    effects=["refund"],
    note="Recorded from SmolLM2-360M-Instruct (Q8_0) on llama.cpp. The price is nominal.",
)
@pytest.mark.dataset("local_cases.csv", min_score=0.6)
def test_case(replay, case, monkeypatch):
    monkeypatch.setenv("SUPPORT_MODEL_URL", os.environ.get("LOCAL_MODEL_URL", "http://127.0.0.1:8089/v1"))
    customer = Customer(TestClient(create_app("smollm2-360m")))
    run = replay.run(lambda: customer.say(case["input"]))
    run.expect.called("get_order", arguments={"order_id": case["order_id"]}).found([case["target"]])
