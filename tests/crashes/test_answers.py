"""The three ways to answer a call that only recovery makes."""

import os
from pathlib import Path

import httpx
import pytest

from harness import Effect, Inconclusive
from tests.support.server import Answer

client = httpx.Client(verify=False)


def begun():
    """Whether an earlier attempt got this far."""
    mark = Path(os.environ["HARNESS_SCRATCH"], "begun")
    was_there = mark.exists()
    mark.touch()
    return was_there


def over_http():
    url = os.environ["BANK_URL"]
    if not (begun() and client.get(f"{url}/payments?order=A3").json()["paid"]):
        client.post(f"{url}/payments", json={"order": "A3"}).raise_for_status()
    return "paid"


@pytest.fixture
def bank(serve, tape, monkeypatch):
    server = serve(lambda seen: {"paid": True} if seen.method == "GET" else Answer({}, 201))
    monkeypatch.setenv("BANK_URL", server.url)
    tape.record(over_http)
    server.seen.clear()
    return server


def crashed(tape, fault="crash@POST */payments", **options):
    return tape.replay(over_http, faults=[fault], resume=over_http, **options)


def test_with_no_answer_the_run_is_inconclusive_and_says_how_to_get_one(tape, bank):
    with pytest.raises(Inconclusive, match=r'(?s)GET .*/payments\?order=A3 has no answer.*record="branches"'):
        crashed(tape)
    assert not bank.seen


@pytest.mark.parametrize(("fault", "posts"), [("crash", 1), ("crash:before", 2)])
def test_a_function_answers_from_the_effects_that_stand(tape, bank, fault, posts):
    def paid(order, effects):
        return {"paid": any(effect.arguments["order"] == order for effect in effects)}

    run = crashed(tape, f"{fault}@POST */payments", answers={"GET */payments": paid})
    run.expect.recovers().reconciled().exactly_once("POST */payments")
    assert (len(run.effects), run.evidence, bank.seen) == (posts, "stand-in", [])


def test_a_branch_is_recorded_once_and_then_answers(tape, bank):
    assert crashed(tape, record="branches").output == "paid"
    assert [seen.method for seen in bank.seen] == ["GET"]
    bank.close()
    run = crashed(tape)
    run.expect.recovers().reconciled().exactly_once()
    assert run.evidence == "recorded"


def pay(order):
    with open(Path(os.environ["HARNESS_SCRATCH"], "ledger"), "a") as ledger:
        print(order, file=ledger)


def is_paid(order):
    ledger = Path(os.environ["HARNESS_SCRATCH"], "ledger")
    return ledger.exists() and order in ledger.read_text()


def in_a_sandbox():
    if not (begun() and is_paid("A3")):
        pay("A3")
    return Path(os.environ["HARNESS_SCRATCH"], "ledger").read_text()


@pytest.mark.parametrize("when", ["before", "applied", "after"])
def test_a_live_sandbox_answers_from_what_really_happened(tape, when):
    options = {"reads": [is_paid], "effects": [Effect(pay)], "live": [pay, is_paid]}
    tape.record(in_a_sandbox, **options)
    run = tape.replay(in_a_sandbox, faults=[f"crash:{when}@pay"], resume=in_a_sandbox, **options)
    assert run.output == "A3\n"
    assert [exchange.reply.value for exchange in run.exchanges if exchange.target == "is_paid"] == [
        when != "before"
    ]
    run.expect.recovers().reconciled().exactly_once(pay)
