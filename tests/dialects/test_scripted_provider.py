"""The scripted provider that other tests rely on, checked by the real SDKs and by the dialects."""

import json

import pytest

from harness.core.usage import Usage
from harness.dialects import recognise
from tests.dialects.sdks import FORMS, PROVIDERS, ask, reply_of, request_of
from tests.support.provider import last_user_text, say, tool_results
from tests.support.server import Seen

CALLS = [("get_order", {"order_id": "A1"}), ("get_order", {"order_id": "Å2"})]
PATHS = ["/v1/chat/completions", "/v1/messages?beta=true"]


def seen(path, **body):
    return Seen("POST", path, {}, json.dumps({"model": "scripted", "messages": [], **body}).encode())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_sdk_and_the_dialect_read_the_same(server, provider, form):
    answers = []
    server.respond = lambda seen: answers.append(say(seen, "Looking…", CALLS, 120, 30)) or answers[-1]
    received = ask(provider, form, server)
    assert (received.text, received.tokens) == ("Looking…", (120, 30))
    assert [(name, json.loads(arguments)) for _, name, arguments in received.calls] == CALLS
    assert len({call[0] for call in received.calls}) == 2

    request = request_of(server.seen[0])
    reading = recognise(request).read(request, reply_of(answers[0]))
    assert (reading.text, reading.finish, reading.terminated) == ("Looking…", "tool_calls", True)
    assert reading.usage == Usage("scripted", 120, 30)
    assert [(call.name, json.loads(call.arguments)) for call in reading.tool_calls] == CALLS
    assert [call.id for call in reading.tool_calls] == [call[0] for call in received.calls]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_usage_can_be_left_out(path, stream):
    asked = seen(path, stream=stream, stream_options={"include_usage": True})
    request = request_of(asked)
    assert recognise(request).read(request, reply_of(say(asked, "Hi", usage=False))).usage == Usage(
        "scripted"
    )


def test_an_openai_stream_has_usage_only_on_request():
    assert b"usage" not in b"".join(say(seen(PATHS[0], stream=True), "Hi").stream)


def test_pauses_fall_between_frames():
    stream = say(seen(PATHS[0], stream=True), "abcdef", piece=2, pause=0.5).stream
    assert stream[1::2] == [0.5] * 5
    assert b'"cd"' in stream[4]


@pytest.mark.parametrize(
    "result",
    [
        {"role": "tool", "tool_call_id": "1", "content": "paid"},
        {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "paid"}]}]},
    ],
)
def test_a_script_can_read_the_request(result):
    user = {"role": "user", "content": [{"type": "text", "text": "Refund A3"}]}
    asked = seen("/", messages=[{"role": "user", "content": "Hi"}, user, {"role": "assistant"}, result])
    assert (tool_results(asked), last_user_text(asked)) == (["paid"], "Refund A3")
