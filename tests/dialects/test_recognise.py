import pytest

from harness.core.exchange import HttpRequest
from harness.core.usage import Usage
from harness.dialects import recognise

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
VERTEX = "/v1/projects/p/locations/l/publishers/anthropic/models"


@pytest.mark.parametrize(
    ("call", "body", "name"),
    [
        ("POST /openai/deployments/d/chat/completions/?api-version=1", {"messages": []}, "openai_chat"),
        ("POST /v1/chat/completions", None, "openai_chat"),
        ("POST /gateway/anthropic/v1/messages", CHAT, "anthropic_messages"),
        (f"POST {VERTEX}/claude%40x:streamRawPredict", {"anthropic_version": "v"}, "anthropic_messages"),
        ("POST /v1/messages/batches", {"requests": []}, "unread"),
        ("POST /v1/batches", {"input_file_id": "f"}, "unread"),
        ("POST /v1/audio/transcriptions", None, "unread"),
        ("POST /v1/images/generations", {"prompt": "A cat"}, "unread"),
        ("POST /v1/threads/t/runs", {"assistant_id": "a"}, "unread"),
        ("POST /model/arn%3Aaws%3Aprofile%2Fabc/converse", {}, "bedrock_converse"),
        ("POST /v2/rerank", {"model": "m", "query": "q", "documents": ["d"]}, "unread"),
        ("POST /generate", {"inputs": "Hi", "parameters": {"max_new_tokens": 9}}, "unread"),
        ("POST /v1/agents/completions", {"agent_id": "a", "messages": []}, "unread"),
        ("POST /v1/conversations", {"agent_id": "a", "inputs": "Hi"}, "unread"),
        ("POST /v1/conversations", {"subject": "Hi"}, None),
        ("POST /v1/chat", {"message": "Hi"}, None),
        ("POST /our/own/route", CHAT, "unread"),
        (f"POST {VERTEX}/count-tokens:rawPredict", {"anthropic_version": "v", **CHAT}, None),
        ("POST /v1/messages/count_tokens", CHAT, None),
        ("POST /tokenize", CHAT, None),
        ("POST /v1/moderations", {"model": "m", "input": "Hi"}, None),
        ("GET /v1/models", None, None),
        ("GET /v1/chat/completions", None, None),
        ("POST /api/show", {"model": "m"}, None),
        ("POST /v1/messages", {"channel": "c", "text": "Hi"}, None),
        ("POST /v1/messages", {"to": "u", "messages": [{"type": "text", "text": "Hi"}]}, None),
        ("POST /surveys/7/responses", {"answers": []}, None),
        ("POST /courses/7/completions", {"student": 1}, None),
        ("POST /cars", {"make": "Volvo", "model": "240"}, None),
        ("GET /v1/predictions/7", None, None),
    ],
)
def test_path_and_body_decide(call, body, name):
    method, path = call.split()
    dialect = recognise(HttpRequest(method, "https://any.example" + path, (), "json", body))
    assert (dialect and dialect.name) == name


@pytest.mark.parametrize(
    ("path", "model"),
    [("/v1beta/models/gemini-x:generateContent", "gemini-x"), ("/model/nova-v1%3A0/invoke", "nova-v1:0")],
)
def test_an_unread_call_names_its_model_and_no_usage(path, model):
    request = HttpRequest("POST", "https://any.example" + path)
    assert recognise(request).read(request, None).usage == Usage(model)


def test_a_call_to_a_hosts_default_model_is_no_tool():
    request = HttpRequest("POST", "https://api.cohere.com/v1/chat", (), "json", {"message": "Hi"})
    assert recognise(request).name == "unread"
