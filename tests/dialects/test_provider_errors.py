"""Injected errors, as each provider's own SDK sees them."""

import pytest

from harness.core.exchange import HttpReply, header
from harness.core.usage import Usage
from harness.dialects import recognise
from tests.dialects import speakers as s
from tests.dialects.sdks import answer_of, request_of


def get_order(order_id):
    """The speakers offer this tool. Declaring it saves a search for it."""


def raised_by(fault, speaker, stream, tape, serve):
    """Record one call, replay it with the fault, and return the SDK's exception and the journal's entry."""

    def respond(seen):
        request = request_of(seen)
        text = "The order was shipped on Monday, and arrives on Friday."
        return answer_of(recognise(request).write(request, text=text, finish="stop", usage=Usage("m", 9, 9)))

    url, errors = serve(respond).url, []

    def agent():
        try:
            speaker(url, stream).ask()
        except Exception as error:
            errors.append(error)

    tape.record(agent, reads=[get_order], prices={"m": {"input": 1, "output": 1}})
    run = tape.replay(
        agent,
        reads=[get_order],
        faults=[f"{fault}@model"],
        outcome=lambda output: "escalated" if errors else "completed",
    )
    return errors[0], run.exchanges[0]


@pytest.mark.parametrize(
    ("speaker", "code", "status", "words"),
    [
        (s.Gemini, 401, 400, "API_KEY_INVALID"),
        (s.Gemini, 429, 429, "retryDelay"),
        (s.Vertex, 401, 401, "UNAUTHENTICATED"),
        (s.ClaudeOnVertex, 429, 429, "Resource exhausted"),
        (s.Converse, 401, 403, "UnrecognizedClientException"),
        (s.Converse, 429, 429, "ThrottlingException"),
    ],
)
def test_google_and_aws_have_their_own_statuses_and_no_retry_after(tape, serve, speaker, code, status, words):
    error, entry = raised_by(f"status:{code}", speaker, False, tape, serve)
    assert words in str(error)
    assert isinstance(entry.received, HttpReply) and entry.received.status == status
    assert header(entry.received.headers, "retry-after") is None


@pytest.mark.parametrize(
    ("fault", "stream", "raised", "code"),
    [
        ("stream_error", True, "APIError", "server_error"),
        ("status:context_overflow", True, "APIError", "context_length_exceeded"),
        ("status:context_overflow", False, "BadRequestError", "context_length_exceeded"),
    ],
)
def test_the_openai_sdk_raises_on_a_responses_error(tape, serve, fault, stream, raised, code):
    error, entry = raised_by(fault, s.Responses, stream, tape, serve)
    assert (type(error).__name__, error.code) == (raised, code)
    assert (entry.cost == 0) == (fault != "stream_error")
