"""Faults and stand-ins in each dialect, and the calls whose state the provider holds."""

import json
from dataclasses import replace
from decimal import Decimal

import pytest

from harness.core.usage import Usage
from harness.dialects import recognise
from harness.engine.model_calls import whole_conversation
from harness.engine.unseen_tools import unseen_tools
from harness.report.listing import from_cassette
from harness.store.cassettes import load
from tests.dialects import speakers as s
from tests.dialects.sdks import request_of
from tests.dialects.test_replaying import CALL_COST, PRICES, agent, get_order, provider
from tests.support.inspected import inspected

OPTIONS = {"reads": [get_order], "prices": PRICES}


def faulted(tape, task, fault, **options):
    with inspected(tape.path, **OPTIONS, **options) as replay:
        return replay.run(task, faults=[fault], then="retry")


@pytest.mark.parametrize(
    "speaker", [s.Responses, s.ChainedResponses, s.Gemini, s.ClaudeOnBedrock, s.Converse, s.Ollama]
)
def test_a_stand_in_retries_a_cut_is_caught_and_a_loop_goes_on(tape, serve, speaker):
    server = serve(provider)

    def task():
        return agent(speaker(server.url, True))

    tape.record(task, **OPTIONS)
    run = faulted(tape, task, "timeout@get_order")
    assert (run.output, run.evidence, run.spend) == ("So: A3 has shipped", "stand-in", 3 * CALL_COST)
    run.expect.valid_history().no_false_success()
    assert "get_order failed" in faulted(tape, task, "timeout@get_order+").output
    with pytest.raises(AssertionError, match="So: A3 has"):
        faulted(tape, task, "cut_stream:text@model#2").expect.no_false_success()
    with pytest.raises(AssertionError, match="ceiling"):
        faulted(tape, task, "loop@model", max_calls=7).expect.within_budget()
    assert len(server.seen) == 2


@pytest.mark.parametrize("speaker", [s.ChainedResponses, s.Gemini, s.Ollama])
def test_an_undeclared_tool_is_noticed_though_the_history_lacks_the_call_or_its_id(tape, serve, speaker):
    server = serve(provider)
    tape.record(lambda: agent(speaker(server.url, False)))
    trunk = load(tape.path).trunk
    assert unseen_tools(trunk) == []
    model_calls = [step for step in trunk if step.kind == "model"]  # As if the tool had not been found.
    assert unseen_tools([replace(step, index=at) for at, step in enumerate(model_calls)]) == ["get_order"]


def test_an_empty_result_is_noticed_though_the_provider_holds_the_call(tape, serve):
    server = serve(provider)

    def task():
        talk = s.ChainedResponses(server.url, False)
        while (received := talk.ask()).calls:
            try:
                talk.tell(received.calls[0], get_order("A3"))
            except TimeoutError:
                talk.tell(received.calls[0], "")
        return received.text

    tape.record(task, **OPTIONS)
    with pytest.raises(AssertionError, match='gave the model "" as the result'):
        faulted(tape, task, "timeout@get_order").expect.no_false_success()


def test_a_malformed_event_stream_has_sound_frames_around_broken_json(tape, serve):
    server = serve(provider)

    def task():
        return s.Llama(server.url, True).ask().text

    tape.record(task, **OPTIONS)
    assert isinstance(faulted(tape, task, "malformed:json@model").error, json.JSONDecodeError)


def test_a_conversation_that_the_provider_holds_is_pieced_together(tape, serve):
    server = serve(provider)

    def task():
        for thread, words in [("conv_1", "One"), ("conv_2", "Other"), ("conv_1", "Two")]:
            s.Responses(server.url, False, words).ask(conversation=thread)

    tape.record(task)
    trunk = load(tape.path).trunk
    assert [entry.content for entry in whole_conversation(trunk[2], trunk).entries] == [
        "One",
        "So: One",
        "Two",
    ]


def background_provider():
    answers = iter(["queued", "in_progress", "completed", "completed"])

    def respond(seen):
        request = request_of(seen)
        reply = recognise(request).write(
            request, text="Hi", finish="stop", usage=Usage("scripted-v1:0", 100, 20)
        )
        whole = json.loads(reply.body) | {"id": "resp_1", "status": next(answers)}
        return whole if whole["status"] == "completed" else whole | {"output": [], "usage": None}

    return respond


def in_the_background(server, fetches):
    def task():
        with s.Speaker(server.url, False).openai() as client:
            begun = client.responses.create(model="scripted-v1:0", input="Hi", background=True)
            return [client.responses.retrieve(begun.id).status for _ in range(fetches)]

    return task


def test_a_background_response_is_billed_once(tape, serve):
    run = tape.round_trip(in_the_background(serve(background_provider()), 3), prices=PRICES, max_spend=1)
    assert (run.output, run.spend) == (["in_progress", "completed", "completed"], CALL_COST)
    run.expect.tokens_under(121)
    totals = from_cassette(load(tape.path), {}).as_json()["totals"]
    assert (totals["input_tokens"], Decimal(str(totals["cost_usd"]))) == (100, CALL_COST)


def test_a_background_response_that_is_never_collected_is_not_free(tape, serve):
    task = in_the_background(serve(background_provider()), 1)
    run = tape.round_trip(task, prices=PRICES)
    with pytest.raises(AssertionError, match="never fetched the finished response"):
        run.expect.spend_under(1)
    with pytest.raises(AssertionError, match="never fetched the finished response"):
        tape.replay(task, prices=PRICES, max_spend=1)
