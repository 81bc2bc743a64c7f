import pytest

from harness.core.conversation import Called, Conversation, Returned, Said
from harness.core.exchange import HttpRequest
from harness.dialects import recognise

USER = {"role": "user", "content": "Go on"}
SCHEMA = {"type": "object", "required": ["order_id"]}
MARK = {"cache_control": {"type": "ephemeral"}}


def asking(path, messages, **body):
    request = HttpRequest(
        "POST", f"https://host/v1/{path}", (), "json", {"model": "m", "messages": messages, **body}
    )
    return recognise(request), request


def text(words):
    return {"type": "text", "text": words}


def test_an_openai_conversation():
    tools = [{"type": "function", "function": {"name": "get_order", "parameters": SCHEMA}}]
    calls = [
        {"id": "1", "function": {"name": "get_order", "arguments": '{"order_id": "A3"}'}},
        {"id": "2", "function": {"name": "get_order", "arguments": '{"order_id'}},
    ]
    messages = [
        {"role": "system", "content": [text("Be brief") | MARK]},
        {
            "role": "user",
            "name": "buyer",
            "content": [text("Look"), {"type": "image_url", "image_url": {}} | MARK],
        },
        {"role": "assistant", "name": "clerk", "content": "", "refusal": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "name": "get_order", "content": [text("A3"), text("0 left")]},
        {"role": "tool", "tool_call_id": "2", "content": None},
        {"role": "assistant", "refusal": "No"},
    ]
    dialect, request = asking("chat/completions", messages, tools=tools)
    assert dialect.conversation(request) == Conversation(
        {"model": "m", "tools": tools},
        {"get_order": SCHEMA},
        (
            Said("system", "Be brief"),
            Said("user", {"name": "buyer"}),
            Said("user", "Look"),
            Said("user", {"type": "image_url", "image_url": {}}),
            Called("1", "get_order", {"order_id": "A3"}),
            Called("2", "get_order", '{"order_id'),
            Returned("1", "A3\n0 left"),
            Returned("2", ""),
            Said("assistant", {"refusal": "No"}),
        ),
    )


def test_an_anthropic_conversation():
    tools = [{"name": "get_order", "input_schema": SCHEMA}]
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    call = {"type": "tool_use", "id": "1", "name": "get_order", "input": {"cache_control": 1}}
    result = {
        "type": "tool_result",
        "tool_use_id": "1",
        "is_error": True,
        "content": [text("See") | MARK, {"type": "image"}],
    }
    messages = [
        USER,
        {"role": "assistant", "content": [text(""), search, call | MARK]},
        {"role": "user", "content": [result, text("Go on")]},
    ]
    dialect, request = asking("messages", messages, tools=tools, system="Be brief")
    assert dialect.conversation(request) == Conversation(
        {"model": "m", "tools": tools, "system": "Be brief"},
        {"get_order": SCHEMA},
        (
            Said("user", "Go on"),
            Said("assistant", search),
            Called("1", "get_order", {"cache_control": 1}),
            Returned("1", ["See", {"type": "image"}], is_error=True),
            Said("user", "Go on"),
        ),
    )


def openai_message(step):
    if step[0] == "call":
        return [{"role": "assistant", "tool_calls": [{"id": i, "function": {"name": "f"}} for i in step[1:]]}]
    return [{"role": "tool", "tool_call_id": i, "content": "ok"} for i in step[1:]]


def anthropic_message(step):
    if step[0] == "call":
        return [
            {"role": "assistant", "content": [{"type": "tool_use", "id": i, "name": "f"} for i in step[1:]]}
        ]
    return [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": i} for i in step[1:]]}]


@pytest.mark.parametrize(
    ("path", "write"), [("chat/completions", openai_message), ("messages", anthropic_message)]
)
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([("call", "a", "b"), ("result", "b"), ("result", "a"), USER], []),
        ([("call", "", ""), ("result", "", ""), ("call", ""), ("result", "")], []),
        ([("call", "a")], ["messages[1] calls f (id 'a')"]),
        ([("call", "a", "a"), ("result", "a"), USER], ["messages[1] calls f (id 'a')"]),
        ([("result", "a")], ["messages[1] holds a result for 'a'"]),
        ([("call", "a"), ("result", "a", "a")], ["holds a result for 'a'"]),
        ([("call", "a"), USER, ("result", "a")], ["calls f (id 'a')", "messages[3] holds a result for 'a'"]),
        ([("call", "a", "b"), ("result", "a"), ("call", "c"), ("result", "c", "b")], ["(id 'b')", "for 'b'"]),
    ],
)
def test_calls_and_results_must_pair_up(path, write, steps, expected):
    messages = [message for step in [USER, *steps] for message in ([step] if step is USER else write(step))]
    dialect, request = asking(path, messages)
    unpaired = [error for error in dialect.history_errors(request) if "must be unique" not in error]
    for error, words in zip(unpaired, expected, strict=True):
        assert words in error


def test_only_anthropic_joins_neighbouring_assistant_messages():
    steps = [("call", "a"), ("call", "b"), ("result", "a", "b")]
    dialect, request = asking("messages", [m for step in steps for m in anthropic_message(step)])
    assert dialect.history_errors(request) == []
    dialect, request = asking("chat/completions", [m for step in steps for m in openai_message(step)])
    assert len(dialect.history_errors(request)) == 2


def test_anthropic_refuses_an_id_that_an_earlier_call_used():
    steps = [("call", "a"), ("result", "a"), ("call", "a"), ("result", "a")]
    dialect, request = asking("messages", [m for step in steps for m in anthropic_message(step)])
    (error,) = dialect.history_errors(request)
    assert "messages[2] uses the id 'a' again" in error


def gemini_request(*results):
    calls = {"role": "model", "parts": [{"functionCall": {"name": name}} for name in "ab"]}
    turns = [{"role": "user", "parts": [{"functionResponse": {"name": n}} for n in turn]} for turn in results]
    url = "https://host/v1beta/models/m:generateContent"
    return HttpRequest("POST", url, (), "json", {"contents": [calls, *turns]})


def bedrock_request(*results):
    calls = {"role": "assistant", "content": [{"toolUse": {"toolUseId": i, "name": "f"}} for i in "ab"]}
    turns = [
        {"role": "user", "content": [{"toolResult": {"toolUseId": i}} for i in turn]} for turn in results
    ]
    return HttpRequest("POST", "https://host/model/m/converse", (), "json", {"messages": [calls, *turns]})


@pytest.mark.parametrize("build", [gemini_request, bedrock_request])
def test_parallel_results_must_share_one_message(build):
    together, apart = build("ab"), build("a", "b")
    assert recognise(together).history_errors(together) == []
    assert "(id 'b'), but no result for it follows" in recognise(apart).history_errors(apart)[0]
