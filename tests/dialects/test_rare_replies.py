"""Parts of the newer dialects that neither the corpus nor our own writers produce."""

import json

import pytest

from harness.core.conversation import Called, Returned
from harness.core.exchange import Chunk, HttpReply, HttpRequest
from harness.core.usage import ToolCall, Usage
from harness.dialects import eventstream, recognise
from tests.dialects.test_reading import read


def post(path, **body):
    return HttpRequest("POST", "https://any.example" + path, (), "json", body)


RESPONSES = post("/v1/responses", model="m", input="Hi")
GEMINI = post("/v1/models/m:streamGenerateContent?alt=sse")


def parts(*parts, **candidate):
    return {"candidates": [{"content": {"parts": list(parts)}, **candidate}]}


def test_hosted_tools_are_billed_and_are_not_the_agents_to_run():
    output = [
        {"type": "web_search_call", "action": {"type": "search"}},
        {"type": "web_search_call", "action": {"type": "open_page"}},
        {"type": "file_search_call"},
        {"type": "shell_call", "call_id": "a", "environment": {"type": "container_reference"}},
        {"type": "computer_call", "id": "cu_1", "call_id": "b", "action": {"type": "screenshot"}},
    ]
    reading = read(RESPONSES, {"status": "completed", "output": output})
    assert (reading.usage.web_searches, reading.sub_calls) == (
        1,
        (Usage("file_search", 0, 0), Usage("shell", 0, 0)),
    )
    assert reading.tool_calls == (ToolCall("b", "computer_call", '{"action":{"type":"screenshot"}}'),)


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_call_is_written_as_the_request_declared_it(stream):
    tools = [
        {"type": "custom", "name": "sql"},
        {"type": "namespace", "name": "shop", "tools": [{"name": "f"}]},
    ]
    request = post("/v1/responses", model="m", tools=tools, stream=stream)
    calls = (
        ToolCall("a", "sql", "SELECT 1"),
        ToolCall("b", "f", "{}"),
        ToolCall("c", "shell_call", '{"x":1}'),
    )
    reply = recognise(request).write(request, tool_calls=calls, finish="tool_calls", usage=Usage())
    assert recognise(request).read(request, reply).tool_calls == calls
    assert b'"custom_tool_call"' in reply.body and b'"namespace":"shop"' in reply.body


def test_a_failed_response_is_an_error():
    failed = {"type": "response.failed", "response": {"status": "failed", "error": {"message": "No"}}}
    reading = read(RESPONSES, [failed])
    assert (reading.error, reading.finish, reading.usage) == ("No", "other", Usage("m"))


@pytest.mark.parametrize(("held", "errors"), [({}, 1), ({"previous_response_id": "resp_1"}, 0)])
def test_a_result_may_answer_a_call_that_the_provider_holds(held, errors):
    result = {"type": "function_call_output", "call_id": "a", "output": "ok"}
    request = post("/v1/responses", model="m", input=[result], **held)
    assert len(recognise(request).history_errors(request)) == errors


def test_a_blocked_prompt_is_a_refusal():
    reading = read(
        GEMINI, [{"promptFeedback": {"blockReason": "OTHER"}, "usageMetadata": {"promptTokenCount": 9}}]
    )
    assert (reading.finish, reading.terminated, reading.usage.output_tokens) == ("refusal", True, 0)


def test_arguments_that_vertex_streams_add_up():
    pieces = [
        ("$.to.city", "stringValue", "Par"),
        ("$.to.city", "stringValue", "is"),
        ("$.n[0]", "numberValue", 2),
    ]
    frames = [parts({"functionCall": {"name": "go", "willContinue": True}})]
    frames += [
        parts({"functionCall": {"partialArgs": [{"jsonPath": at, kind: value}]}})
        for at, kind, value in pieces
    ]
    assert read(GEMINI, frames).tool_calls == (ToolCall("", "go", '{"to":{"city":"Paris"},"n":[2]}'),)


@pytest.mark.parametrize(("model", "searches"), [("gemini-2.5-pro", 1), ("gemini-3-pro", 2)])
def test_grounding_is_counted_as_it_is_billed(model, searches):
    reply = parts(finishReason="STOP", groundingMetadata={"webSearchQueries": ["a", "b"]})
    reply |= {"modelVersion": model, "usageMetadata": {"promptTokenCount": 9}}
    assert read(GEMINI, reply).usage.web_searches == searches


def test_geminis_schemas_and_results_in_either_spelling():
    schema = {"type": "OBJECT", "properties": {"n": {"type": 3, "nullable": True}}}
    calls = [{"function_call": {"name": name}} for name in "fg"]
    results = [
        {"functionResponse": {"name": "g", "response": {"error": "No"}}},
        {"function_response": {"name": "f", "id": "made-up", "response": {"output": 1}}},
    ]
    request = post(
        "/v1/models/m:generateContent",
        tools={"function_declarations": [{"name": "f", "parameters": schema}]},
        contents=[{"role": "model", "parts": calls}, {"role": "function", "parts": results}],
    )
    conversation = recognise(request).conversation(request)
    assert conversation.tools["f"]["properties"]["n"]["type"] == ["integer", "null"]
    assert conversation.entries == (
        Called("f", "f", {}),
        Called("g", "g", {}),
        Returned("g", {"error": "No"}, True),
        Returned("f", 1),
    )
    assert recognise(request).history_errors(request) == []


def test_converse_names_its_tier_its_long_cache_and_the_model_that_a_router_chose():
    usage = {"inputTokens": 1, "outputTokens": 2, "cacheWriteInputTokens": 9}
    reply = {
        "usage": usage | {"cacheDetails": [{"ttl": "1h", "inputTokens": 4}]},
        "serviceTier": {"type": "priority"},
        "trace": {"promptRouter": {"invokedModelId": "arn:aws:bedrock:r:1:inference-profile/us.m"}},
    }
    assert read(post("/model/router/converse"), reply).usage == Usage(
        "us.m", 10, 2, cache_write_tokens=9, cache_write_1h_tokens=4, service_tier="priority"
    )


def test_a_model_that_bedrock_counts_but_we_cannot_read_has_usage():
    request = post("/model/new.maker-v1/invoke-with-response-stream", question="Hi")
    metrics = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 5, "outputTokenCount": 7}}
    reply = HttpReply(200, (), (Chunk(0, eventstream.chunk(json.dumps(metrics).encode())),))
    assert not recognise(request).writable
    assert recognise(request).read(request, reply).usage == Usage("new.maker-v1", 5, 7)


@pytest.mark.parametrize(
    ("path", "reply"),
    [
        ("/v1/embeddings", {"usage": {"total_tokens": 8}}),
        ("/v1/models/m:embedContent", {"usageMetadata": {"promptTokenCount": 8}}),
        (
            "/v1/models/text-embedding:predict",
            {"predictions": [{"embeddings": {"statistics": {"token_count": 4}}}] * 2},
        ),
        ("/api/embed", {"prompt_eval_count": 8}),
    ],
)
def test_embeddings_have_input_only(path, reply):
    request = post(path, model="m", input="Hi")
    model = "text-embedding" if "predict" in path else "m"
    assert (read(request, reply).usage, read(request, {}).usage) == (Usage(model, 8, 0), Usage(model))
