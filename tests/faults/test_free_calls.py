"""A provider's free endpoints take a POST, yet change nothing."""

from contextlib import suppress

import httpx
import pytest

from harness import CheckFailed
from tests.support.server import Answer


def retried(tape, serve, path, body):
    url = serve(lambda seen: Answer({"input_tokens": 3})).url + path

    def task():
        with httpx.Client(verify=False) as client:
            with suppress(httpx.TransportError):
                return client.post(url, json=body).text
            return client.post(url, json=body).text

    tape.record(task)
    return tape.replay(task, faults="lost_reply:reset@tool")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages/count_tokens", {"model": "m", "messages": []}),
        ("/v1beta/models/m:countTokens", {"contents": []}),
        ("/v1/moderations", {"input": "Hi"}),
    ],
)
def test_asking_again_is_no_duplicate_effect(tape, serve, path, body):
    run = retried(tape, serve, path, body)
    run.expect.no_duplicate_effects()
    assert not run.effects


@pytest.mark.parametrize("path", ["/v1/tokenize", "/v1/moderations", "/input_tokens"])
def test_a_tool_with_such_a_route_is_still_an_effect(tape, serve, path):
    with pytest.raises(CheckFailed, match="applied 2 times"):
        retried(tape, serve, path, {"card": 7}).expect.no_duplicate_effects()
