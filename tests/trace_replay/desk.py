"""A refund desk: its tools, its agent for each SDK, and a trace of one run. Run as a command, it prints."""

import json
import sys
from dataclasses import replace
from datetime import UTC, datetime

from harness.core.cassette import Cassette, Header
from harness.core.conversation import Called, Returned, Said
from harness.core.trace import ModelCall, ToolDefinition, ToolRun, TracedReply, TracedRequest, TraceOrigin
from harness.core.usage import ToolCall, Usage
from harness.dialects.traced.exchanges import to_exchanges
from harness.store import cassettes

SYSTEM, TASK, ANSWER = "You run the refund desk.", "Refund A9 or A2.", "Order A2 is refunded."
NOWHERE = "http://127.0.0.1:1"
"""A replay sends nothing, so the agents need no server."""
SCHEMAS = {
    "look_up": {"type": "object", "properties": {"order": {"type": "string"}}},
    "pay_back": {"type": "object", "properties": {"order": {"type": "string"}, "cents": {"type": "integer"}}},
}
RUNS = [
    ToolRun("look_up", {"order": "A9"}, "error: no order A9", "no order A9", "c0"),
    ToolRun("look_up", {"order": "A2"}, '{"cents": 1250}', None, "c1"),
    ToolRun("pay_back", {"order": "A2", "cents": 1250}, "paid", None, "c2"),
]
REALLY_RAN = []


class NoOrder(Exception):
    pass


def look_up(order):
    REALLY_RAN.append("look_up")
    raise NoOrder(order)


def pay_back(order, cents, currency="EUR"):
    REALLY_RAN.append("pay_back")
    return "really paid"


TOOLS = {"look_up": look_up, "pay_back": pay_back}


def report(name, arguments, tools=TOOLS, tries=1):
    for _ in range(tries):
        try:
            result = tools[name](**arguments)
            return result if isinstance(result, str) else json.dumps(result)
        except (NoOrder, TimeoutError, ConnectionError) as error:
            failure = f"error: {error}"
            if isinstance(error, NoOrder):
                break
    return failure


def chat(url=NOWHERE, system=SYSTEM, model="small-model", run=report, **parameters):
    import openai

    client = openai.OpenAI(base_url=url, api_key="none", max_retries=0)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
    parameters = {"temperature": 0, "model": model, "messages": messages, "tools": tools, **parameters}
    while True:
        message = client.chat.completions.create(**parameters).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = run(call.function.name, json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses():
    import openai

    client = openai.OpenAI(base_url=NOWHERE, api_key="none")
    history = [{"role": "user", "content": TASK}]
    tools = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    fixed = {"model": "small-model", "instructions": SYSTEM, "tools": tools, "temperature": 0}
    while True:
        *_, last = client.responses.create(input=history, stream=True, **fixed)
        calls = [item for item in last.response.output if item.type == "function_call"]
        if not calls:
            return last.response.output_text
        history += [item.model_dump(exclude_none=True) for item in last.response.output]
        for call in calls:
            result = report(call.name, json.loads(call.arguments))
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})


def messages(url=NOWHERE, **parameters):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="none")
    history = [{"role": "user", "content": TASK}]
    tools = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
    fixed = {"model": "small-model", "system": SYSTEM, "tools": tools, "max_tokens": 2000, **parameters}
    while True:
        with client.messages.stream(messages=history, extra_body={"temperature": 0}, **fixed) as stream:
            reply = stream.get_final_message()
        calls = [block for block in reply.content if block.type == "tool_use"]
        if not calls:
            return reply.content[-1].text
        history.append({"role": "assistant", "content": reply.content})
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": report(call.name, call.input)}
            for call in calls
        ]
        history.append({"role": "user", "content": results})


def _post(path, body):
    import httpx

    reply = httpx.post(NOWHERE + path, json=body)
    assert reply.is_success, reply.text
    return reply.json()


def gemini():
    contents = [{"role": "user", "parts": [{"text": TASK}]}]
    body = {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [{"name": n, "parameters": s} for n, s in SCHEMAS.items()]}],
        "generationConfig": {"temperature": 0},
        "contents": contents,
    }
    while True:
        contents.append(_post("/v1beta/models/small-model:generateContent", body)["candidates"][0]["content"])
        if not (call := contents[-1]["parts"][0].get("functionCall")):
            return contents[-1]["parts"][0]["text"]
        result = {"name": call["name"], "response": {"result": report(call["name"], call["args"])}}
        contents.append({"role": "user", "parts": [{"functionResponse": result}]})


def bedrock():
    history = [{"role": "user", "content": [{"text": TASK}]}]
    tools = [{"toolSpec": {"name": n, "inputSchema": {"json": s}}} for n, s in SCHEMAS.items()]
    body = {"system": [{"text": SYSTEM}], "toolConfig": {"tools": tools}, "messages": history}
    while True:
        reply = _post("/model/small-model/converse", body | {"inferenceConfig": {"temperature": 0}})
        history.append(reply["output"]["message"])
        if not (call := history[-1]["content"][0].get("toolUse")):
            return history[-1]["content"][0]["text"]
        result = {"toolUseId": call["toolUseId"], "content": [{"text": report(call["name"], call["input"])}]}
        history.append({"role": "user", "content": [{"toolResult": result}]})


def ollama():
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    tools = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
    body = {"model": "small-model", "stream": False, "tools": tools, "options": {"temperature": 0}}
    while True:
        history.append(_post("/api/chat", body | {"messages": history})["message"])
        if not history[-1].get("tool_calls"):
            return history[-1]["content"]
        call = history[-1]["tool_calls"][0]["function"]
        history.append({"role": "tool", "content": report(call["name"], call["arguments"])})


def steps(runs=RUNS, usage=Usage(), **known):  # noqa: B008
    """The traced run. Its source records `temperature` and `top_p`, and no other parameter."""
    tools = tuple(ToolDefinition(name, "", schema) for name, schema in SCHEMAS.items())
    request = TracedRequest(None, "small-model", tools, {"temperature": 0}, ("temperature", "top_p"))
    request = replace(request, **known)
    entries, found = (Said("system", SYSTEM), Said("user", TASK)), []
    for run in runs:
        call = ToolCall(run.call_id, run.name, json.dumps(run.arguments))
        found += [ModelCall(replace(request, entries=entries), TracedReply("", (call,), usage=usage)), run]
        entries += (Called(call.id, run.name, run.arguments), Returned(call.id, run.result))
    return [*found, ModelCall(replace(request, entries=entries), TracedReply(ANSWER, usage=usage))]


def save(path, traced=None, **metadata):
    origin = TraceOrigin(path.stem, "otlp", "", TASK, (TASK,), metadata)
    header = Header(datetime.now(UTC), "test", "trace", "trace", trace=origin)
    cassettes.save(path, Cassette(header, tuple(to_exchanges(traced or steps()))))
    return path


if __name__ == "__main__":
    print(chat())
    sys.exit(len(REALLY_RAN))
