"""Replies that the corpus of real traffic lacks: cut, nonsensical or rare."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.exchange import Chunk, HttpReply, HttpRequest
from harness.core.usage import Reading, ToolCall, Usage
from harness.dialects import DIALECTS, recognise, sse
from harness.dialects.reasoning import without_reasoning_in_reply, without_reasoning_in_request

OPENAI = HttpRequest("POST", "https://host/v1/chat/completions", (), "json", {"model": "m", "messages": []})
ANTHROPIC = HttpRequest("POST", "https://host/v1/messages", (), "json", {"model": "m", "messages": []})
# Many dialects differ only in their routes and errors.
READERS = {type(dialect).read: dialect for dialect in DIALECTS}.values()


def read(request, body, status=200):
    if isinstance(body, list):
        body = b"".join(sse.frame(item if isinstance(item, str) else json.dumps(item)) for item in body)
    elif isinstance(body, dict):
        body = json.dumps(body).encode()
    return recognise(request).read(request, HttpReply(status, (), (Chunk(0.0, body),)))


def chunk(finish=None, usage=None, index=0, **delta):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}], "usage": usage}


def tokens(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion}


@pytest.mark.parametrize("bad", [-1, "20", True, 1.5, None, [], {}, float("nan"), 10**30])
def test_a_nonsensical_count_is_unknown(bad):
    assert read(OPENAI, {"usage": tokens(9, bad) | {"total_tokens": 29}}).usage == Usage("m", 9)
    assert read(OPENAI, {"usage": tokens(bad, 9)}).usage == Usage("m", None, 9)
    assert read(ANTHROPIC, {"usage": {"input_tokens": bad, "output_tokens": bad}}).usage == Usage("m")


def test_a_nonsensical_cache_count_makes_anthropics_input_unknown():
    usage = {"input_tokens": 4, "cache_read_input_tokens": "9000", "output_tokens": 2}
    assert read(ANTHROPIC, {"usage": usage}).usage == Usage("m", None, 2)


@pytest.mark.parametrize("request_", [OPENAI, ANTHROPIC])
def test_empty_or_all_zero_usage_is_unknown(request_):
    assert read(request_, {"usage": {}}).usage == Usage("m")
    assert read(request_, {"usage": tokens(0, 0) | {"input_tokens": 0, "output_tokens": 0}}).usage == Usage(
        "m"
    )
    assert recognise(request_).read(request_, None) == Reading(Usage("m"))


@pytest.mark.parametrize("request_", [OPENAI, ANTHROPIC])
def test_an_error_page(request_):
    assert read(request_, b"<html>Bad gateway</html>", 502) == Reading(Usage("m"), error="HTTP 502")


def test_a_running_count_is_not_the_total():
    running = [chunk(content="a", usage=tokens(9, 1) | {"cost": 0.1}), chunk(content="b", usage=tokens(9, 2))]
    assert read(OPENAI, running[:1]) == Reading(Usage("m", 9), text="a")
    assert read(OPENAI, [*running, {"error": {"message": "Lost"}}, "[DONE]"]).usage == Usage("m", 9)
    assert read(OPENAI, [*running, chunk("stop", tokens(9, 3), index=1)]).usage == Usage("m", 9)
    assert read(OPENAI, [*running, chunk("stop", tokens(9, 3))]).usage == Usage("m", 9, 3)


def test_anthropics_opening_count_is_not_the_total():
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}
    end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    stop = {"type": "message_stop"}
    assert read(ANTHROPIC, [start]).usage == Usage("m", 9)
    assert read(ANTHROPIC, [start, end, stop]).usage == Usage("m", 9)
    counted = end | {"usage": {"input_tokens": None, "output_tokens": 7}}
    assert read(ANTHROPIC, [start, counted]) == Reading(Usage("m", 9, 7), finish="stop")


def test_an_end_mark_without_its_blank_line():
    assert read(OPENAI, sse.frame(json.dumps(chunk("stop"))) + b"data: [DONE]\n").terminated


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"id": "a"}, {"id": "b"}),
        ({"id": "a", "index": 0}, {"id": "b", "index": 0}),
        ({"id": ""}, {"id": ""}),
    ],
)
def test_calls_that_are_not_numbered_apart(first, second):
    frames = [
        chunk(tool_calls=[call | {"function": {"name": "f", "arguments": "{}"}}]) for call in (first, second)
    ]
    reading = read(OPENAI, [*frames, chunk("stop")])
    assert reading.tool_calls == (ToolCall(first["id"], "f", "{}"), ToolCall(second["id"], "f", "{}"))
    assert reading.finish == "tool_calls"


def test_interleaved_calls_and_a_second_choice():
    def part(index, **function):
        return chunk(tool_calls=[{"index": index, "function": function}])

    frames = [part(0, name="f"), part(1, name="g"), part(0, arguments="[1"), part(1, arguments="[]")]
    reading = read(OPENAI, [*frames, chunk("length", index=1, content="other"), part(0, arguments="]")])
    assert reading == Reading(Usage("m"), tool_calls=(ToolCall("", "f", "[1]"), ToolCall("", "g", "[]")))


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, Decimal("2.1")),
        ({"cost": 0, "is_byok": True}, None),
        ({"cost": {"total_cost": 0.006}}, Decimal("0.006")),
        ({"cost_in_usd_ticks": 15_000_000}, Decimal("0.0015")),
        ({"cost": -1}, None),
        ({"cost": False}, None),
    ],
)
def test_a_hosts_own_cost(usage, cost):
    assert read(OPENAI, {"usage": usage}).reported_cost == cost


def test_a_model_that_declined_before_a_fallback_is_a_sub_call():
    served = {"input_tokens": 9, "output_tokens": 7}
    iterations = [
        {"type": "message", "model": "m", "input_tokens": 8, "output_tokens": 2},
        {"type": "fallback_message", "model": "other", **served},
    ]
    reading = read(ANTHROPIC, {"usage": served | {"iterations": iterations}})
    assert (reading.usage, reading.sub_calls) == (Usage("other", 9, 7), (Usage("m", 8, 2),))


SAMPLES = [
    {
        "model": "m",
        "service_tier": "flex",
        "error": {"message": "Lost"},
        "usage": tokens(9, 2) | {"prompt_tokens_details": {"cached_tokens": 1}, "cost": 1},
        "choices": [
            {
                "index": 0,
                "finish_reason": "stop",
                "delta": {
                    "content": "a",
                    "reasoning": "r",
                    "tool_calls": [{"id": "a", "index": 0, "function": {"name": "f"}}],
                },
            }
        ],
    },
    {"type": "message_start", "message": {"content": [{"type": "thinking"}], "usage": {"input_tokens": 1}}},
    {
        "type": "content_block_start",
        "index": 0,
        "content_block": {"type": "tool_use", "id": "a", "name": "f"},
    },
    {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": "{"}},
    {
        "type": "message_delta",
        "delta": {"stop_reason": "x"},
        "usage": {"iterations": [{"type": "x", "model": "n"}]},
    },
    {
        "tools": [{"name": "f", "input_schema": {}, "function": {"name": "f", "parameters": {}}}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}], "tool_calls": [{"id": "a"}]},
            {
                "role": "tool",
                "tool_call_id": "a",
                "content": [{"type": "tool_result", "content": [{"type": "text"}]}],
            },
        ],
    },
]


def spoiled(value):
    """Copies of the value, each with one part replaced by something of another type."""
    yield from (None, True, -1, "x", [], [[]], [{}], {}, {"x": []})
    if isinstance(value, dict):
        yield from (value | {key: part} for key in value for part in spoiled(value[key]))
    if isinstance(value, list):
        yield from (
            [*value[:n], part, *value[n + 1 :]] for n in range(len(value)) for part in spoiled(value[n])
        )


def assert_survives(body):
    reply = HttpReply(200, (), (Chunk(0.0, body),))
    assert without_reasoning_in_reply(reply).status == 200
    for dialect in READERS:
        reading = dialect.read(OPENAI, reply)
        assert isinstance(reading.text, str)
        assert reading.usage.output_tokens is None or reading.usage.output_tokens >= 0
        assert dialect.with_call_ids(reply, {"unused": "b"}) == reply


@pytest.mark.slow
def test_any_field_may_have_any_type():
    opening = sse.frame(json.dumps(SAMPLES[2]))
    for value in (value for sample in SAMPLES for value in spoiled(sample)):
        assert_survives(json.dumps(value).encode())
        assert_survives(opening + sse.frame(json.dumps(value)))
        request = HttpRequest("POST", "https://host/", (), "json", without_reasoning_in_request(value))
        for dialect in DIALECTS:
            assert dialect.read(request, None).usage.input_tokens is None
            assert all(isinstance(name, str) for name in dialect.conversation(request).tools)
            assert all(isinstance(error, str) for error in dialect.history_errors(request))


def test_json_that_is_nested_about_as_deeply_as_python_allows():
    for depth in (*range(900, 1000, 2), 100_000):
        nest = b"[" * depth + b"]" * depth
        assert_survives(b'{"error":%s,"choices":[{"message":{"reasoning":%s}}]}' % (nest, nest))
        assert_survives(b'{"content":[{"type":"tool_use","input":%s}]}' % nest)
        assert_survives(b'data: {"type":"error","error":%s}\n\n' % nest)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from([b"", b"data: ", b"{", b'data: {"usage":']), st.binary())
def test_any_bytes(start, rest):
    assert_survives(start + rest + b"\n\n")
