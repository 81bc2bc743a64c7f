"""Traces from real instrumentors and from public projects, which are kept outside this repository."""

import json
from pathlib import Path

import pytest

from harness.core.conversation import Said
from harness.core.trace import DATED_MODEL, TEXT_BESIDE_CALLS, ModelCall
from harness.dialects.traced.exchanges import from_exchange
from harness.dialects.traced.requests import read_body
from harness.store.importers import Refused
from tests.dialects.corpus import SHARED
from tests.store.importers.conftest import convert

TRACES = SHARED / "traces"
REFUSED = {
    "mlflow.messages.stream": "no model call",
    "trap.openllmetry-old-long": "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT",
    "trap.openllmetry-old-truncated": "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
    "trap.otel-default": "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT",
    "trap.otel-truncated": "OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT",
    "beeai-2025-08-01.trace.json": "one event of a call",
    "claude-agent-2025-12-22.trace.json": "Each block of one reply",
    "autogen_live_spans.json": "only agent and tool spans",
    "claude_live_spans.json": "only agent and tool spans",
}

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRACES.is_dir(), reason="../shared/traces is missing")]


def lines(path):
    return list(map(json.loads, path.read_text("utf-8").splitlines())) if path.exists() else []


def answered_calls(results, name, expected):
    """Check the refusal or the totals, and return the calls that have a reply."""
    if name in REFUSED:
        assert all(REFUSED[name] in result.reason for result in results)
        return []
    assert all(result.is_unrelated for result in results if isinstance(result, Refused))
    steps = [from_exchange(call) for result in results for call in getattr(result, "trunk", ())]
    calls = [step for step in steps if isinstance(step, ModelCall) and step.reply]
    assert len(calls) == expected.get("answered_calls", expected.get("model_calls"))
    assert [made.name for call in calls for made in call.reply.tool_calls] == expected["tool_calls"]
    for count in ("input_tokens", "output_tokens"):
        assert (sum(getattr(call.reply.usage, count) or 0 for call in calls) or None) == expected[count]
    return calls


@pytest.mark.parametrize("expected", lines(TRACES / "public/expected.jsonl"), ids=lambda row: row["file"])
def test_public_files(expected):
    results = convert(TRACES / "public" / expected["file"])
    assert len(results) == expected["traces"]
    answered_calls(results, Path(expected["file"]).name, expected)


@pytest.mark.parametrize("expected", lines(TRACES / "made/expected.jsonl"), ids=lambda row: row["folder"])
def test_made_traces_agree_with_the_wire(expected):
    folder = TRACES / "made" / expected["folder"]
    [result] = convert(*(path for path in folder.glob("*.*.jsonl") if "exporter" not in path.name))
    sent = [read_body(call["request"]) for call in lines(folder / "wire.jsonl") if call["status"] == 200]
    for call, wire in zip(answered_calls([result], folder.name, expected), sent, strict=False):
        held = call.request
        assert held.model == wire.model or DATED_MODEL in held.unknown
        for name in {*held.parameters, *wire.parameters} - held.defaults.keys():
            assert held.state(name) == "unknown" or held.parameters.get(name) == wire.parameters.get(name)
        if held.tools is not None:
            assert [tool.schema for tool in held.tools] == [tool.schema for tool in wire.tools]
        if held.entries is not None and TEXT_BESIDE_CALLS not in held.unknown:
            assert outline(held.entries) == outline(wire.entries)


def outline(entries):
    return [entry if isinstance(entry, Said) else getattr(entry, "arguments", "result") for entry in entries]


@pytest.mark.parametrize("source", ["otel.messages.stream", "otel-events.chat.plain", "otelv2.chat.plain"])
def test_protobuf_gives_what_json_gives(source):
    pytest.importorskip("opentelemetry.proto")
    folder = TRACES / "made" / source
    assert convert(*folder.glob("*.pb")) == convert(*folder.glob("*.otlp.jsonl"))
