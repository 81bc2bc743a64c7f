"""The support agent's score on a data set. The model and the judge are scripted."""

import pytest
from fastapi.testclient import TestClient

from evals.support.agent import model_client
from evals.support.app import create_app
from evals.support.customer import Customer

PRICE = {"input": 0.10, "output": 0.40}

pytestmark = [
    pytest.mark.usefixtures("scripted_model"),
    pytest.mark.replay(
        "support/case",
        reads=["get_order"],
        effects=["refund"],
        prices={"scripted": PRICE, "scripted-mini": PRICE, "scripted-judge": PRICE},
        note="From a scripted model and judge. The token counts and prices are made up.",
    ),
]


def ask_judge(prompt):
    messages = [{"role": "user", "content": prompt}]
    reply = model_client().chat.completions.create(model="scripted-judge", messages=messages)
    return reply.choices[0].message.content


@pytest.mark.dataset("cases.csv", min_score=0.9, by="topic")
def test_case(replay, case):
    customer = Customer(TestClient(create_app()))
    with replay.conversation() as chat:
        turn = chat.turn(lambda: customer.say(case["input"]))
        turn.expect.never_called("refund")
        if case["approve"]:
            turn = chat.turn(lambda: customer.decide(approved=case["approve"] == "yes"))
            turn.expect.called("refund", times=int(case["approve"] == "yes"))
        turn.expect.found([case["target"]]).judged(case["rubric"], ask=ask_judge)
