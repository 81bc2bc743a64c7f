"""Every dialect against real traffic."""

from dataclasses import replace
from decimal import Decimal

import pytest

from harness.core.conversation import Called, Returned
from harness.core.exchange import Chunk
from harness.dialects import recognise, sse
from harness.dialects.reasoning import without_reasoning_in_reply
from tests.dialects.corpus import exchanges

READABLE = {
    "openai_chat": "openai_chat",
    "openai_chat_compat": "openai_chat",
    "anthropic_messages": "anthropic_messages",
    "openai_responses": "openai_responses",
    "openai_responses_get": "openai_responses",
    "openai_completions": "openai_completions",
    "embeddings": "embeddings",
    "gemini": "gemini",
    "bedrock_converse": "bedrock_converse",
    "bedrock_invoke": "bedrock_invoke",
}
COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "reasoning_tokens")


def counts(usage):
    return {name: getattr(usage, name) for name in ("model", *COUNTS)}


def test_model_calls_are_told_from_everything_else():
    found, expected = {}, {}
    for row, request, _ in exchanges():
        dialect = recognise(request)
        found[row["file"], row["index"]] = dialect and dialect.name
        is_model = row["dialect"] not in ("http", "mcp", "count_tokens")
        expected[row["file"], row["index"]] = READABLE.get(row["dialect"], "unread") if is_model else None
        if request.url.endswith(("/api/chat", "/api/generate")):
            expected[row["file"], row["index"]] = "ollama"
    assert len(found) >= 348
    assert found == expected


def test_usage_and_tool_calls_are_as_expected():
    for row, request, reply in exchanges(*READABLE):
        reading = recognise(request).read(request, reply)
        expected = {name: row[name] for name in ("model", *COUNTS)}
        if row["input_tokens"] and (row["dialect"] == "embeddings" or b'"embedding"' in reply.body[:20]):
            expected["output_tokens"] = 0  # It is known to have none, so it can be priced.
        assert counts(reading.usage) == expected, row
        assert [call.name for call in reading.tool_calls] == (row["tool_calls"] or []), row
        assert [counts(usage) for usage in reading.sub_calls] == [
            {"model": side["model"] or row["model"], **{name: side[name] for name in COUNTS}}
            for side in row["side_usage"] or []
        ], row
        assert bool(reading.error) == (
            row["status"] >= 400 or row["note"] == "error inside a 2xx response"
        ), row
        has_no_end_mark = row["host"] == "api.writer.com" and row["streamed"]
        assert reading.terminated or has_no_end_mark or row["note"] == "empty or unreadable body", row
        assert reading.usage.service_tier is None, row


def test_a_format_with_no_dialect_has_unknown_usage():
    for row, request, reply in exchanges():
        if (dialect := recognise(request)) and dialect.name == "unread":
            reading = dialect.read(request, reply)
            assert (reading.usage.input_tokens, reading.usage.output_tokens) == (None, None), row
            assert reading.error or row["status"] < 400, row


@pytest.mark.parametrize(
    ("name", "cost"),
    [
        ("test_openrouter_cache_instructions_gemini_real_api", "0.0004970133333333333"),
        ("openrouter_stream_error", "0"),
    ],
)
def test_a_hosts_own_cost_is_read(name, cost):
    _, request, reply = next(item for item in exchanges(*READABLE) if name in item[0]["file"])
    assert recognise(request).read(request, reply).reported_cost == Decimal(cost)


def test_no_cut_stream_reports_a_smaller_output_as_its_total():
    for row, request, reply in exchanges(*READABLE):
        dialect = recognise(request)
        events = sse.events(reply.body)
        for event in events[:3] + events[-5:]:
            reading = dialect.read(request, replace(reply, chunks=(Chunk(0, reply.body[: event.start]),)))
            assert reading.usage.output_tokens in (None, row["output_tokens"]), row
            assert not reading.terminated, row


def test_blanking_reasoning_keeps_all_else():
    blanked = set()
    for row, request, reply in exchanges():
        after = without_reasoning_in_reply(reply)
        assert without_reasoning_in_reply(after) == after, row
        if dialect := recognise(request):
            assert dialect.read(request, after) == dialect.read(request, reply), row
        if after != reply:
            blanked.add(row["dialect"])
    assert blanked >= {"openai_chat_compat", "anthropic_messages", "openai_responses"}
    assert not blanked & {"http", "mcp", "embeddings", "count_tokens", "openai_chat"}


def test_histories_that_a_provider_accepted_raise_no_alarm():
    results = 0
    for row, request, _ in exchanges(*READABLE):
        if row["status"] == 200:
            dialect = recognise(request)
            assert dialect.history_errors(request) == [], row
            entries = dialect.conversation(request).entries
            returned = sorted(entry.id for entry in entries if isinstance(entry, Returned))
            assert returned == sorted(entry.id for entry in entries if isinstance(entry, Called)), row
            results += len(returned)
    assert results > 20


def test_call_ids_are_replaced_and_nothing_else():
    for row, request, reply in exchanges(*READABLE):
        dialect = recognise(request)
        before = dialect.read(request, reply)
        ids = {call.id: f"new_{call.id}" for call in before.tool_calls}
        calls = tuple(replace(call, id=ids[call.id]) for call in before.tool_calls)
        assert dialect.read(request, dialect.with_call_ids(reply, ids)) == replace(
            before, tool_calls=calls
        ), row


def test_a_file_whose_requests_and_headers_were_filtered_out_reads_the_same():
    for row, request, reply in exchanges("bedrock_invoke", "openai_responses", "embeddings", "gemini"):
        bare = replace(request, form="none", body=None, headers=())
        if row["status"] != 200 or row["host"] == "api.deepseek.com":  # Its route has no version.
            continue
        whole, filtered = (recognise(variant).read(variant, reply) for variant in (request, bare))
        assert (filtered.usage, filtered.tool_calls) == (whole.usage, whole.tool_calls), row
        if not any(maker in row["model"] for maker in ("cohere", "ai21", "mistral")):  # Only headers count.
            usage = recognise(request).read(request, replace(reply, headers=())).usage
            assert (usage.input_tokens, usage.output_tokens) == (
                whole.usage.input_tokens,
                whole.usage.output_tokens,
            ), row
