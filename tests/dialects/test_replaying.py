"""A real SDK's agent, recorded from a loopback provider and replayed, in each dialect."""

import json
import secrets
import uuid
from decimal import Decimal

import pytest

from harness.core.conversation import Returned
from harness.core.usage import ToolCall, Usage
from harness.dialects import eventstream, recognise
from harness.store.cassettes import load
from tests.dialects import speakers as s
from tests.dialects.sdks import answer_of, request_of

PRICES = {name: {"input": 1, "output": 10} for name in ("gemini-3-scripted", "scripted-v1:0")}
PRICES |= {f"{maker}-scripted-v1:0": PRICES["scripted-v1:0"] for maker in ("amazon.nova", "meta.llama")}
CALL_COST = Decimal("0.0003")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def provider(seen):
    """Calls the tool if there is one, and then says what it returned. With no tool, it repeats the prompt."""
    request = request_of(seen)
    dialect, usage = recognise(request), Usage("gemini-3-scripted", 100, 20)
    entries = dialect.conversation(request).entries
    if isinstance(entries[-1], Returned) or "A3" not in entries[0].content or "prompt" in seen.json:
        return answer_of(
            dialect.write(request, text=f"So: {entries[-1].content}", finish="stop", usage=usage)
        )
    call = ToolCall(f"call_{secrets.token_hex(6)}", "get_order", '{"order_id": "A3"}')
    return answer_of(dialect.write(request, tool_calls=[call], finish="tool_calls", usage=usage))


def get_order(order_id):
    return f"{order_id} has shipped"


def agent(talk):
    while (received := talk.ask()).calls:
        for call in received.calls:
            try:
                talk.tell(call, get_order(**json.loads(call[2])))
            except TimeoutError:
                talk.tell(call, "The look-up timed out.")
    return received.text


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("speaker", [*s.SPEAKERS, s.ChainedResponses])
def test_round_trip(tape, serve, speaker, stream):
    server = serve(provider)
    options = {"reads": [get_order], "prices": PRICES}
    recorded = tape.record(lambda: agent(speaker(server.url, stream)), **options)
    calls = len(server.seen)
    run = tape.replay(lambda: agent(speaker(server.url, stream)), **options)
    assert run.output == recorded.output == ("So: A3 has shipped" if calls == 2 else "So: Where is A3?")
    assert (run.spend, run.billed, len(server.seen)) == (calls * CALL_COST, 0, calls)


@pytest.mark.parametrize(
    ("speaker", "call", "result"),
    [
        (
            s.Responses,
            lambda id: {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"},
            lambda id: {"type": "function_call_output", "call_id": id, "output": "ok"},
        ),
        (
            s.Gemini,
            lambda id: {"role": "model", "parts": [{"function_call": {"id": id, "name": "f", "args": {}}}]},
            lambda id: {"parts": [{"function_response": {"id": id, "name": "f", "response": {"a": 1}}}]},
        ),
        (
            s.Converse,
            lambda id: {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": id, "name": "f", "input": {}}}],
            },
            lambda id: {"role": "user", "content": [{"toolResult": {"toolUseId": id, "content": []}}]},
        ),
    ],
    ids=["responses", "gemini", "converse"],
)
def test_an_agents_own_call_ids_are_renamed_but_must_still_pair_up(tape, serve, speaker, call, result):
    server = serve(provider)

    def task(called, answered):
        talk = speaker(server.url, False)
        talk.history += [call(called), result(answered)]
        return talk.ask().text

    recorded = tape.record(lambda: task("first", "first"))
    assert tape.replay(lambda: task("second", "second")).output == recorded.output
    assert tape.miss(lambda: task("second", "third"))


@pytest.mark.parametrize("speaker", [s.Converse, s.ClaudeOnBedrock])
def test_secrets_and_volatile_values_inside_an_event_stream(tape, serve, speaker, monkeypatch):
    server = serve(provider)
    secret = "sk-proj-" + secrets.token_hex(20)
    monkeypatch.setenv("SHOP_API_KEY", secret)

    def task():
        prompt = f"Ticket {uuid.uuid4()} has the key {secret} in it"
        assert speaker(server.url, True, prompt).ask().text == f"So: {prompt}"

    tape.round_trip(task, volatile=["uuid"])
    (exchange,) = load(tape.path).trunk
    kept = recognise(exchange.request).read(exchange.request, exchange.reply)
    assert eventstream.is_stream(exchange.reply.body)
    assert kept.terminated and kept.text.endswith(" in it") and secret[8:16] not in kept.text
