"""An edit is either caught or named as not compared, wherever a trace holds only a part of the run."""

import enum
import json
from dataclasses import replace
from datetime import date
from decimal import Decimal

import pydantic
import pytest

import harness
from harness.core.trace import ModelCall, TracedReply
from harness.core.usage import ToolCall
from harness.dialects.traced.exchanges import from_exchange
from harness.report.spend import uncompared_lines
from harness.store import importers
from tests.store.importers.conftest import saved
from tests.store.importers.exports import openllmetry, otlp, span
from tests.trace_replay import desk

ANSWER = {"order": "A2", "paid": {"cents": 1250}, "on": "2026-03-01"}


class Order(enum.Enum):
    SECOND = "A2"


class Receipt(pydantic.BaseModel):
    order: Order
    paid: dict[str, Decimal]
    on: date


def ending_with(reply, **known):
    first = desk.steps(**known)[0]
    return [replace(first, reply=reply)]


def test_a_structured_output_is_held_to_the_last_reply(run, trace):
    desk.save(trace, ending_with(TracedReply(json.dumps(ANSWER))))
    assert run().uncompared == ()
    assert run(lambda: Receipt.model_validate_json(desk.chat())).uncompared == ()
    assert run(lambda: {"order": json.loads(desk.chat())["order"]}).uncompared == ("output",)
    for edited in (
        lambda: json.loads(desk.chat()) | {"order": "A9"},
        lambda: desk.chat().replace("1250", "-1250"),
        lambda: Receipt.model_validate_json(desk.chat().replace("1250", "1250.5")),
    ):
        with pytest.raises(harness.CheckFailed, match="output differs"):
            run(edited)
    run(edited, update=True)
    assert run(edited).evidence == "recorded"


def test_an_answer_given_as_a_tool_call_counts_too(run, trace):
    desk.save(trace, ending_with(TracedReply("", (ToolCall("c", "final", json.dumps(ANSWER)),)), tools=None))

    def agent(**edit):
        messages = [{"role": "system", "content": desk.SYSTEM}, {"role": "user", "content": desk.TASK}]
        body = {"model": "small-model", "messages": messages, "temperature": 0, "tool_choice": "required"}
        body["tools"] = [{"type": "function", "function": {"name": "final", "parameters": {}}}]
        [call] = desk._post("/v1/chat/completions", body)["choices"][0]["message"]["tool_calls"]
        return json.loads(call["function"]["arguments"]) | edit

    assert run(agent).output == ANSWER
    with pytest.raises(harness.CheckFailed, match="output differs"):
        run(lambda: agent(order="A9"))


def test_an_argument_that_the_agent_adds_is_named(run):
    def in_dollars(name, arguments):
        return desk.report(name, arguments | ({"currency": "USD"} if name == "pay_back" else {}))

    assert run(lambda: desk.chat(run=in_dollars)).uncompared == ("pay_back(currency)",)


def test_a_result_lost_with_the_inputs_is_explained(run, trace):
    calls = [step for step in desk.steps() if isinstance(step, ModelCall)]
    desk.save(trace, [replace(call, request=replace(call.request, entries=None)) for call in calls])
    with pytest.raises(harness.Mismatch, match="OPENINFERENCE_HIDE_INPUTS"):
        run()
    assert desk.REALLY_RAN == []


def test_prompts_that_were_not_compared_get_a_warning(run, trace):
    [call] = ending_with(TracedReply(desk.ANSWER))
    desk.save(trace, [replace(call, request=replace(call.request, entries=None))])
    names = run(lambda: desk.chat(system="Other.")).uncompared
    assert "an edit to them still passes" in uncompared_lines([{"uncompared": names}])[-1]
    assert len(uncompared_lines([{"uncompared": ["seed"]}])) == 1


def test_a_response_schema_is_compared(run, trace):
    schema = Receipt.model_json_schema()
    attributes = openllmetry(2) | {"gen_ai.request.structured_output_schema": json.dumps(schema)}
    spans = saved(otlp(span(2, attributes)), name=trace.with_name("spans.json"))
    held = from_exchange(importers.load(spans).trunk[0]).request.parameters
    parameters = {"temperature": 0, "response_schema": held["response_schema"]}
    desk.save(trace, ending_with(TracedReply(desk.ANSWER), parameters=parameters))

    def asking_for(schema):
        response_format = {"type": "json_schema", "json_schema": {"name": "receipt", "schema": schema}}
        return lambda: desk.chat(response_format=response_format)

    strict = schema | {"additionalProperties": False}
    assert run(asking_for(schema)).output == run(asking_for(strict)).output == desk.ANSWER
    for edited in (desk.chat, asking_for(schema | {"required": []}), asking_for(strict | {"properties": {}})):
        with pytest.raises(harness.Mismatch, match="response_schema"):
            run(edited)


def test_an_unknown_file_is_not_blamed_on_vcrpy(tmp_path):
    (path := tmp_path / "odd.json").write_text('{"steps": []}')
    with pytest.raises(harness.FileError, match=r"^\S*odd\.json is in no known format"):
        importers.load(path)
