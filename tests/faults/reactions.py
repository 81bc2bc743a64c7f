"""Makes one call for each case with a real SDK, each under a path of its own, and says what came of it."""

import importlib
import json
import sys

SCHEMA = {
    "type": "object",
    "properties": {"order_id": {"type": "string"}, "cents": {"type": "integer"}},
    "required": ["order_id", "cents"],
}


def ask_openai(client, messages, stream):
    tools = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]
    reply = client.chat.completions.create(model="scripted", messages=messages, tools=tools, stream=stream)
    if stream:
        choices = [chunk.choices[0] for chunk in reply if chunk.choices]
        calls = [call.function for choice in choices for call in choice.delta.tool_calls or ()]
        text = "".join(choice.delta.content or "" for choice in choices)
        return [
            choices[-1].finish_reason if choices else None,
            text or "".join(call.arguments for call in calls),
        ]
    if isinstance(reply, str) or not reply.choices:
        return type(reply).__name__
    message = reply.choices[0].message
    call = message.tool_calls and message.tool_calls[0].function
    said = f"{call.name} {call.arguments}" if call else message.refusal or message.content
    return [reply.choices[0].finish_reason, said]


def ask_anthropic(client, messages, stream):
    tools = [{"name": "refund", "input_schema": SCHEMA}]
    reply = client.messages.create(
        model="scripted", messages=messages, tools=tools, max_tokens=99, stream=stream
    )
    if stream:
        deltas = [event.delta for event in reply if event.type.endswith("_delta")]
        text = "".join(getattr(delta, "text", "") or getattr(delta, "partial_json", "") for delta in deltas)
        return [getattr(deltas[-1], "stop_reason", None) if deltas else None, text]
    if isinstance(reply, str) or not reply.content:
        return type(reply).__name__
    block = reply.content[-1]
    return [
        reply.stop_reason,
        block.text if block.type == "text" else f"{block.name} {json.dumps(block.input)}",
    ]


def react(sdk, url, cases):
    module = importlib.import_module(sdk)
    first = (module.OpenAI if sdk == "openai" else module.Anthropic)(api_key="dummy", base_url=url)
    ask = ask_openai if sdk == "openai" else ask_anthropic
    results = []
    for number, (prompt, stream) in enumerate(cases):
        client = first.with_options(base_url=f"{url}/case{number}")
        try:
            if prompt == "tool":
                results.append(client.post("/things", cast_to=object, body={"name": "one"}))
            else:
                results.append(ask(client, [{"role": "user", "content": prompt}], stream))
        except Exception as error:
            results.append(type(error).__name__)
    return results


if __name__ == "__main__":
    print(json.dumps(react(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))))
