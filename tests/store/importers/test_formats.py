"""Every container and vocabulary gives the same run, and what cannot be trusted is refused."""

import gzip
import json
from pathlib import Path

import pytest

from harness import FileError
from harness.core import limits
from harness.core.conversation import Called, Returned, Said
from harness.core.trace import HIDDEN, TracedFailure
from harness.dialects.traced.exchanges import from_exchange
from harness.store import cassettes, importers
from harness.store.importers.replies import read_usage
from tests.store.importers.conftest import convert, saved
from tests.store.importers.exports import (
    EXPORTS,
    MESSAGES,
    REPLIES,
    genai,
    openinference,
    openllmetry,
    otlp,
    otlp_protobuf,
    span,
)

HISTORY = (
    Said("system", "You run the café."),
    Said("user", "Where is A1?"),
    Called("call_1", "look_up", {"order": "A1"}),
    Returned("call_1", "shipped"),
)


def steps(path):
    cassettes.save(Path("imported.jsonl"), importers.load(path))
    return [from_exchange(exchange) for exchange in cassettes.load(Path("imported.jsonl")).trunk]


def assert_is_the_run(path, tokens=(10, 2)):
    first, run, last = steps(path)
    assert (first.request.entries, last.request.entries) == (HISTORY[:2], HISTORY)
    assert [call.name for call in first.reply.tool_calls] == ["look_up"]
    assert (run.name, run.arguments, run.result) == ("look_up", {"order": "A1"}, "shipped")
    assert last.reply.text == "It has shipped."
    assert (last.reply.usage.input_tokens, last.reply.usage.output_tokens) == tokens


@pytest.mark.parametrize("name", EXPORTS)
def test_each_format_gives_the_same_run(name):
    assert_is_the_run(saved(EXPORTS[name]), (None, None) if "messages" in name else (10, 2))


def test_protobuf():
    pytest.importorskip("opentelemetry.proto")
    Path("trace.pb").write_bytes(data := otlp_protobuf(EXPORTS["otlp"]))
    assert_is_the_run(Path("trace.pb"))
    Path("trace.pb").write_bytes(data[:-5])
    with pytest.raises(FileError, match="damaged or cut off"):
        steps(Path("trace.pb"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_as_people_save_them(encoding, pack):
    text = "\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in EXPORTS["dump"])
    Path("spans.txt").write_bytes(pack(f"\n{text}".replace("\n", "\r\n").encode(encoding)))
    assert_is_the_run(Path("spans.txt"))


def test_records_that_span_several_reads(monkeypatch):
    path = saved([{"id": number, "messages": MESSAGES} for number in range(5)])
    monkeypatch.setattr(limits, "MIB", 50)
    assert [cassette.header.trace.id for cassette in convert(path)] == list("01234")


def test_a_field_is_held_not_sent_or_unknown():
    whole, partial = (steps(saved(EXPORTS[name]))[0].request for name in ("langsmith", "otlp"))
    assert (whole.state("temperature"), whole.state("seed")) == ("held", "not_sent")
    assert (partial.state("seed"), partial.tools) == ("unknown", None)


def without(attributes, prefix):
    return {name: value for name, value in attributes.items() if not name.startswith(prefix)}


@pytest.mark.parametrize(
    ("broken", "remedy"),
    [
        (span(4, without(genai(4), ("gen_ai.input", "gen_ai.output"))), "GENAI_CAPTURE_MESSAGE_CONTENT"),
        (span(4, without(genai(4), "gen_ai.input")), "GENAI_CAPTURE_MESSAGE_CONTENT"),
        (span(4, without(genai(4), "gen_ai.output")), "has no reply"),
        (span(4, genai(4) | {"gen_ai.input.messages": '[{"role": "us'}), "VALUE_LENGTH_LIMIT"),
        (span(4, openinference(4) | {"output.value": '{"id": "reply-4", "cho'}), "VALUE_LENGTH_LIMIT"),
        (span(4, openllmetry(4), droppedAttributesCount=3), "ATTRIBUTE_COUNT_LIMIT"),
        (span(4, without(openllmetry(4), "gen_ai.prompt.0")), "ATTRIBUTE_COUNT_LIMIT"),
        (span(4, openinference(4) | {"output.value": "__REDACTED__"}), "OPENINFERENCE_HIDE_OUTPUTS"),
        (span(4, {"gen_ai.operation.name": "invoke_agent"}), "only agent and tool spans"),
    ],
)
def test_a_refusal_names_the_setting(broken, remedy):
    with pytest.raises(FileError, match=remedy):
        importers.load(saved(otlp(broken)))


def test_values_of_one_greatest_length_get_a_warning():
    cut = {"gen_ai.prompt.0.content": "s" * 70, "gen_ai.prompt.1.content": "u" * 70}
    [warning] = importers.load(saved(otlp(span(2, openllmetry(2) | cut)))).header.trace.warnings
    assert "70 characters" in warning
    assert not importers.load(saved(EXPORTS["tempo"])).header.trace.warnings


def test_a_hidden_result_is_taken_from_the_next_request():
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "look_up"}
    spans = [span(2, genai(2)), span(3, tool | {"gen_ai.tool.call.result": "[Scrubbed due to 'session']"})]
    assert steps(saved(otlp(*spans)))[1].result == HIDDEN
    assert_is_the_run(saved(otlp(*spans, span(4, genai(4)))))


def test_a_failed_call_keeps_its_status():
    failed = span(2, without(genai(2), "gen_ai.output"), status={"code": 2, "message": "Error code: 429"})
    assert steps(saved(otlp(failed)))[0].failure == TracedFailure("Error code: 429", 429)


@pytest.mark.parametrize("place", ["inside", "beside", "in another trace"])
def test_a_call_that_was_traced_twice_counts_once(place):
    def copy(at):
        fields = {"spanId": f"{at + 100:016x}"}
        if place == "inside":
            fields["parentSpanId"] = f"{at:016x}"
        if place == "in another trace":
            fields |= {"traceId": f"{at:032x}", "parentSpanId": ""}
        return span(at, openinference(at)) | fields

    assert_is_the_run(saved(EXPORTS["otlp"], otlp(*map(copy, REPLIES), scope="another tracer")))


def test_parallel_samples_stay_apart():
    assert len(steps(saved(otlp(span(2, genai(2)), span(2, genai(2), spanId="b" * 16))))) == 2


def test_calls_without_a_root_join_only_their_own_run():
    def calls(call_id, offset):
        for at in REPLIES:
            text = json.dumps(span(at, genai(at), f"{at + offset:032x}", parentSpanId=""))
            yield json.loads(text.replace("call_1", call_id))

    found = convert(saved(otlp(*calls("call_a", 0), *calls("call_b", 10))))
    assert [cassette.trunk[1].detail for cassette in found] == ["call_a", "call_b"]
    assert "call_b" not in repr(found[0].trunk)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 5},
        {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}, "completion_tokens": 5},
        {"input": 6, "input_cache_read": 4, "output": 3, "output_reasoning": 2, "total": 15},
        {"input": 10, "input_cache_read": 4, "output": 5, "output_reasoning": 2, "total": 15},
        {"promptTokenCount": 10, "candidatesTokenCount": 3, "thoughtsTokenCount": 2},
    ],
)
def test_input_includes_the_cache_and_output_includes_reasoning(usage):
    found = read_usage(usage, is_from_provider=True)
    assert (found.input_tokens, found.output_tokens) == (10, 5)


@pytest.mark.parametrize("limit", ["TRACE", "TRACE_MESSAGES"])
def test_a_trace_past_a_limit_is_refused(monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(FileError, match="limit"):
        importers.load(saved(MESSAGES))


@pytest.mark.parametrize(
    ("record", "message"),
    [([*MESSAGES, {"role": "bot", "content": "Bye"}], "the role 'bot'"), ({"steps": []}, "no known format")],
)
def test_what_is_not_understood_is_not_left_out_silently(record, message):
    with pytest.raises(FileError, match=message):
        importers.load(saved(record))
