"""Conversations with an agent in the test's process."""

import asyncio

import openai
import pytest
from fastapi.testclient import TestClient

import harness
from tests.conversations import desk
from tests.conversations.desk import Desk, refund_order


@pytest.fixture
def conversation(tape, ledger):
    def begin(**options):
        options.setdefault("effects", [refund_order])
        return harness.Replay(tape.path, **options).conversation()

    return begin


def approve(chat, agent, tool=refund_order):
    first = chat.turn(lambda: agent.say("Refund A3"))
    first.expect.never_called(tool).found(["ahead"]).calls_under(2)
    second = chat.turn(lambda: agent.say("Yes"))
    second.expect.called(tool, times=1, arguments={"order_id": "A3"}).completed()
    chat.turn(lambda: agent.say("Thanks")).expect.never_called(tool)
    return second


@pytest.fixture
def recorded(conversation):
    with conversation(record="all") as chat:
        approve(chat, Desk())


@pytest.mark.parametrize("options", [{}, pytest.param({"effects": []}, marks=pytest.mark.slow)])
def test_a_conversation_is_one_run_with_checks_on_each_turn(conversation, model, ledger, options):
    for record in ("all", "none"):
        with conversation(record=record, **options) as chat:
            second = approve(chat, Desk(), "refund_order")
        assert second.output == "Refunded A3."
        assert [exchange.kind for exchange in second.exchanges] == ["function", "model"]
        assert chat.run.output == ["Shall I go ahead?", "Refunded A3.", "You are welcome."]
        chat.run.expect.called("refund_order", times=1)
    assert (len(model.seen), ledger(), chat.run.evidence) == (3, ["A3"], "recorded")


def test_a_check_names_its_turn(conversation):
    failure = pytest.raises(
        harness.CheckFailed, match=r"(?s)never_called: refund_order was called.*in turn 1"
    )
    with failure, conversation(record="all") as chat:
        approve(chat, Desk("skips approval"))


def test_the_output_of_an_early_turn_is_compared(conversation, recorded):
    agent = Desk()
    with pytest.raises(harness.CheckFailed, match="output differs"), conversation() as chat:
        chat.turn(lambda: agent.say("Refund A3") + " Really?")
        chat.turn(lambda: agent.say("Yes"))
        chat.turn(lambda: agent.say("Thanks"))


def test_a_miss_ends_the_conversation_at_its_turn(conversation, recorded, model):
    reached = []
    with pytest.raises(harness.Mismatch, match="A4"), conversation() as chat:
        reached.append(chat.turn(lambda: Desk().say("Refund A4")))
    assert (reached, len(model.seen)) == ([], 3)


def test_a_turn_that_is_left_out_fails(conversation, recorded):
    with pytest.raises(harness.Mismatch), conversation() as chat:
        chat.turn(lambda: Desk().say("Refund A3"))


def test_a_failed_assertion_is_not_hidden_by_the_turns_that_it_leaves_out(conversation, recorded):
    with pytest.raises(AssertionError, match="mine"), conversation() as chat:
        assert chat.turn(lambda: Desk().say("Refund A3")).output == "", "mine"


def test_a_failed_assertion_does_not_replace_the_cassette(conversation, recorded, tape):
    before = tape.path.read_bytes()
    with pytest.raises(AssertionError, match="mine"), conversation(record="all") as chat:
        assert chat.turn(lambda: Desk().say("Refund A3")).output == "", "mine"
    assert tape.path.read_bytes() == before


def test_a_call_between_turns_is_replayed_and_counts_for_the_turn_before(conversation, recorded, ledger):
    agent = Desk()
    with pytest.raises(harness.CheckFailed, match="more calls followed"), conversation() as chat:
        chat.turn(lambda: agent.say("Refund A3")).expect.never_called(refund_order)
        agent.say("Yes")
        chat.turn(lambda: agent.say("Thanks"))
    assert ledger() == ["A3"]


def test_an_output_is_stored_as_it_was_when_its_turn_ended(conversation):
    def talk(chat, first):
        said = [first]
        chat.turn(lambda: said)
        said[0] = "later"
        chat.turn(lambda: Desk().say("Thanks"))

    with conversation(record="all") as chat:
        talk(chat, "one")
    with pytest.raises(harness.CheckFailed, match="output differs"), conversation() as chat:
        talk(chat, "two")


def test_outcome_is_given_each_turns_output(conversation, recorded):
    with conversation(outcome=lambda text: "completed" if text.strip() else "failed") as chat:
        approve(chat, Desk())
    assert chat.run.status == "completed"


def async_agent(model, loops):
    client = openai.AsyncOpenAI(base_url=f"{model.url}/v1", api_key="none")

    async def thank():
        loops.add(asyncio.get_running_loop())
        messages = [{"role": "user", "content": "Thanks"}]
        async for chunk in await client.chat.completions.create(
            model="small", messages=messages, stream=True
        ):
            yield chunk.choices[0].delta.content or "" if chunk.choices else ""

    return thank


@pytest.mark.parametrize("is_async_test", [False, True])
def test_async_turns_share_one_event_loop(conversation, model, is_async_test):
    async def in_async_test(record, thank):
        async with conversation(record=record) as chat:
            return [await chat.aturn(thank), await chat.aturn(thank)]

    for record in ("all", "none"):
        loops = set()
        thank = async_agent(model, loops)
        if is_async_test:
            turns = asyncio.run(in_async_test(record, thank))
        else:
            with conversation(record=record) as chat:
                turns = [chat.turn(thank), chat.turn(thank)]
        assert ["".join(turn.output) for turn in turns] == ["You are welcome."] * 2
        assert len(loops) == 1
    assert len(model.seen) == 2


def test_an_app_is_called_through_test_client(conversation, model, ledger):
    def stream(text):
        with client.stream("POST", f"/stream/{record}", params={"text": text}) as response:
            yield from response.iter_lines()

    for record in ("all", "none"):
        with TestClient(desk.app) as client, conversation(record=record) as chat:
            first = chat.turn(lambda name=record: client.post(f"/chat/{name}", params={"text": "Refund A3"}))
            first.expect.never_called(refund_order).found(["ahead"])
            second = chat.turn(lambda: stream("Yes"))
            second.expect.called(refund_order, times=1)
        assert (first.output.status_code, second.output) == (200, ["Refunded", "A3."])
    assert (len(model.seen), ledger()) == (2, ["A3"])


def test_with_a_chosen_fault_the_test_scripts_what_follows(conversation, recorded):
    agent = Desk()
    with conversation(faults=["status:500@model#1"]) as chat:
        first = chat.turn(lambda: agent.say("Refund A3"))
        assert first.faulted and isinstance(first.error, openai.InternalServerError)
        with pytest.raises(harness.CheckFailed, match="completed"):
            first.expect.completed()
        agent.history.clear()
        assert not approve(chat, agent).faulted


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda chat: None, "took no turn"),
        (lambda chat: chat.turn("Yes"), "takes a callable"),
        (lambda chat: chat.run, "has not ended"),
        (lambda chat: chat.url, "starts no app"),
        (lambda chat: chat.turn(lambda: chat.turn(str)), "has not ended"),
        (lambda chat: chat.turn(str).expect.clean(), r"chat.run.expect.clean\(\)"),
        (lambda chat: chat.turn(lambda: Desk().say("Refund A3")).expect.never_called("refnud"), "spelling"),
    ],
)
def test_a_misuse_is_explained(conversation, recorded, body, message):
    with pytest.raises(harness.UsageError, match=message), conversation() as chat:
        body(chat)


@pytest.mark.parametrize(
    "fault", ["crash@model#1", " crash:after@model", harness.faults.crash(), harness.faults.redeliver()]
)
def test_a_crash_is_refused(conversation, recorded, fault):
    with pytest.raises(harness.UsageError, match=r"replay\.run"), conversation(faults=[fault]):
        pass


def test_a_turn_is_judged_when_the_conversation_ends(conversation, model):
    asked = []

    def ask(prompt):
        asked.append(prompt)
        return '{"reason": "It is curt.", "pass": false}'

    agent = Desk()
    with (
        pytest.raises(harness.CheckFailed, match=r"(?s)It is curt.*in turn 1"),
        conversation(record="all") as chat,
    ):
        chat.turn(lambda: agent.say("Refund A3")).expect.judged("It is polite.", ask=ask)
        chat.turn(lambda: agent.say("Yes"))
    assert "go ahead" in asked[0] and "Refunded" not in asked[0]
