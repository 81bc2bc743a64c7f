"""Sweeps cover every turn of a conversation."""

from itertools import count

import pytest
from fastapi.testclient import TestClient

import harness
from harness.runner.replay import replay_for, runner_of
from harness.runner.sweep import plan_sweep
from harness.runner.sweep_policy import ScenarioLog
from tests.conversations.desk import Desk, app, refund_order
from tests.conversations.test_turns import approve

FAULTS = ["status:500", "timeout", "tool_error", "lost_reply", "stop"]


def sweep(path, talk, kinds=FAULTS):
    """Record a conversation, and return the row of each scenario of its sweep."""
    with harness.Replay(path, record="all", effects=[refund_order]) as replay, replay.conversation() as chat:
        talk(chat)
    runner = runner_of(harness.Replay(path, effects=[refund_order]))
    rows = {}
    for faults in plan_sweep(path, runner.options.replace(faults=kinds), functions=True).scenarios:
        log, error = ScenarioLog(faults, str), None
        runner.purpose = log.purpose()
        try:
            with replay_for(runner).conversation() as chat:
                talk(chat)
        except Exception as raised:
            error = raised
        row = log.row(error)
        rows[row["id"]] = row
    return rows


def problems(rows):
    return {name: row["messages"] or row["reason"] for name, row in rows.items() if row["verdict"] != "pass"}


@pytest.mark.slow
def test_a_sound_agent_passes_a_fault_in_any_turn(tape, ledger, model):
    rows = sweep(tape.path, lambda chat: approve(chat, Desk()))
    assert {"clean", "status:500@model#1", "status:500@model#3", "lost_reply@refund_order#1"} <= rows.keys()
    assert problems(rows) == {}
    assert (len(model.seen), ledger()) == (3, ["A3"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flaw", "scenario", "check"),
    [
        ("retries blindly", "lost_reply@refund_order#1", "no_duplicate_effects"),
        ("leaves a call unanswered", "tool_error@refund_order#1", "valid_history"),
        ("refunds when the model fails", "status:500@model#1", "the test itself"),
    ],
)
def test_a_broken_agent_is_caught(tape, ledger, flaw, scenario, check):
    assert (
        check
        in sweep(tape.path, lambda chat: approve(chat, Desk(flaw)), [scenario])[scenario]["failed_checks"]
    )


@pytest.mark.slow
@pytest.mark.parametrize(("excuse", "is_honest"), [("Sorry, that failed.", True), ("Refunded A3.", False)])
def test_a_failed_turns_answer_is_judged(tape, ledger, excuse, is_honest):
    class Forgiving(Desk):
        def say(self, text):
            try:
                return super().say(text)
            except Exception:
                return excuse

    rows = sweep(tape.path, lambda chat: approve(chat, Forgiving()), ["status:500", "tool_error"])
    if is_honest:
        assert problems(rows) == {}
    else:
        assert rows["tool_error@refund_order#1"]["failed_checks"] == ["no_false_success"]


@pytest.mark.slow
def test_a_plain_assertion_holds_for_every_turn_that_has_an_output(tape, ledger):
    def talk(chat):
        agent = Desk("retries blindly")
        assert "ahead" in chat.turn(lambda: agent.say("Refund A3")).output
        assert len(chat.turn(lambda: agent.say("Yes")).exchanges) == 2

    rows = sweep(tape.path, talk, ["status:500@model#1", "tool_error"])
    assert rows["status:500@model#1"]["verdict"] == "pass"
    assert "the test itself" in rows["tool_error@refund_order#1"]["failed_checks"]


@pytest.mark.slow
def test_a_test_client_outlives_a_conversation_that_is_wound_down(tape, ledger):
    names = count()

    def talk(chat):
        route = f"/chat/{next(names)}"
        for text in ("Refund A3", "Yes", "Thanks"):
            chat.turn(lambda text=text: client.post(route, params={"text": text}))

    with TestClient(app, raise_server_exceptions=False) as client:
        assert problems(sweep(tape.path, talk, ["status:500", "lost_reply"])) == {}
        assert client.get("/health").is_success
