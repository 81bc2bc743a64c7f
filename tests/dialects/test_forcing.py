"""A stand-in does not answer in words where no provider could."""

import httpx
import pytest

from harness import Inconclusive
from harness.core.exchange import HttpRequest
from harness.dialects.histories import forces_tool_call
from harness.engine.model_calls import conversation_of
from tests.faults import till

CHAT, GEMINI, CONVERSE = "/v1/chat/completions", "/v1beta/models/m:generateContent", "/model/m/converse"


@pytest.mark.parametrize(
    ("path", "body", "is_forced"),
    [
        (CHAT, {}, False),
        (CHAT, {"tool_choice": "auto"}, False),
        (CHAT, {"tool_choice": "required"}, True),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, True),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}}, False),
        (CHAT, {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required"}}}, True),
        ("/v1/responses", {"input": [], "tool_choice": {"type": "allowed_tools", "mode": "required"}}, True),
        ("/v1/messages", {"tool_choice": {"type": "auto"}}, False),
        ("/v1/messages", {"tool_choice": {"type": "any"}}, True),
        (GEMINI, {"contents": [], "toolConfig": {"functionCallingConfig": {"mode": "ANY"}}}, True),
        (CONVERSE, {"toolConfig": {"toolChoice": {"auto": {}}}}, False),
        (CONVERSE, {"toolConfig": {"toolChoice": {"any": {}}}}, True),
    ],
)
def test_forced_tool_choice_in_each_dialect(path, body, is_forced):
    body = {"model": "m", "messages": [], "max_tokens": 1, **body}
    request = HttpRequest("POST", f"https://model.example{path}", (), "json", body)
    assert forces_tool_call(conversation_of("model", request).settings) == is_forced


def test_retry_asks_again_but_cannot_give_up(tape, serve, monkeypatch):
    post, task = httpx.Client.post, till.agent(serve(till.model).url)
    monkeypatch.setattr(
        httpx.Client,
        "post",
        lambda self, url, json: post(self, url, json={**json, "tool_choice": "required"}),
    )
    tape.record(task, **till.OPTIONS)
    assert tape.replay(task, **till.OPTIONS, faults="timeout@get_order", then="retry").output == till.DONE
    with pytest.raises(Inconclusive, match="left the recording"):
        tape.replay(task, **till.OPTIONS, faults="timeout@get_order+", then="retry")
