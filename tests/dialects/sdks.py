"""Calls the real SDKs in each of their forms, and reports what they made of the reply in common terms."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

from harness.core.exchange import Chunk, HttpReply, HttpRequest
from tests.support.server import Answer

PROVIDERS = ("openai", "anthropic")
FORMS = ("plain", "raw", "helper")
MESSAGES = [{"role": "user", "content": "Refund A3"}]


@dataclass
class SdkResult:
    text: str = ""
    calls: list = field(default_factory=list)
    """[id, name, arguments as text] for each."""
    stop: str | None = None
    tokens: tuple | None = None
    refusal: str = ""
    message: object = None


def request_of(seen):
    body = ("json", seen.json) if seen.body else ("none", None)
    return HttpRequest(seen.method, "http://host" + seen.path, tuple(seen.headers.items()), *body)


def answer_of(reply):
    if reply.streamed:
        return Answer(status=reply.status, headers=dict(reply.headers), stream=[c.data for c in reply.chunks])
    return Answer(reply.body, reply.status, dict(reply.headers))


def reply_of(answer):
    if answer.stream is None:
        return HttpReply(answer.status, (), (Chunk(0.0, json.dumps(answer.body).encode()),))
    return HttpReply(answer.status, (), tuple(Chunk(0.0, data) for data in answer.stream), streamed=True)


def ask(provider, form, server, messages=MESSAGES):
    # Strict validation makes the SDK check each reply against its own types.
    options = {
        "api_key": "dummy",
        "base_url": server.url,
        "max_retries": 0,
        "_strict_response_validation": True,
    }
    if provider == "openai":
        with openai.OpenAI(**options) as client:
            return ask_openai(client.chat.completions, form, {"model": "scripted", "messages": messages})
    with anthropic.Anthropic(**options) as client:
        return ask_anthropic(
            client.messages, form, {"model": "scripted", "messages": messages, "max_tokens": 99}
        )


def ask_openai(api, form, request):
    usage = {"stream_options": {"include_usage": True}}
    if form == "raw":
        return _add_up_openai(api.create(**request, **usage, stream=True))
    if form == "plain":
        completion = api.create(**request)
    else:
        with api.stream(**request, **usage) as stream:
            completion = stream.get_final_completion()
    message = completion.choices[0].message
    return SdkResult(
        message.content or "",
        [[call.id, call.function.name, call.function.arguments] for call in message.tool_calls or []],
        completion.choices[0].finish_reason,
        completion.usage and (completion.usage.prompt_tokens, completion.usage.completion_tokens),
        message.refusal or "",
        message,
    )


def _add_up_openai(chunks):
    received = SdkResult()
    for chunk in chunks:
        if chunk.usage:
            received.tokens = (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
        for choice in chunk.choices:
            received.text += choice.delta.content or ""
            received.refusal += choice.delta.refusal or ""
            received.stop = choice.finish_reason
            for call in choice.delta.tool_calls or []:
                if call.id:
                    received.calls.append([call.id, call.function.name, ""])
                received.calls[call.index][2] += call.function.arguments
    return received


def ask_anthropic(api, form, request):
    if form == "raw":
        return _add_up_anthropic(api.create(**request, stream=True))
    if form == "plain":
        message = api.create(**request)
    else:
        with api.stream(**request) as stream:
            message = stream.get_final_message()
    return SdkResult(
        "".join(block.text for block in message.content if block.type == "text"),
        [
            [block.id, block.name, json.dumps(block.input)]
            for block in message.content
            if block.type == "tool_use"
        ],
        message.stop_reason,
        (message.usage.input_tokens, message.usage.output_tokens),
        message=message,
    )


def _add_up_anthropic(events):
    received = SdkResult()
    for event in events:
        if event.type == "message_start":
            input_tokens = event.message.usage.input_tokens
        elif event.type == "content_block_start" and event.content_block.type == "tool_use":
            received.calls.append([event.content_block.id, event.content_block.name, ""])
        elif event.type == "content_block_delta" and event.delta.type == "text_delta":
            received.text += event.delta.text
        elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
            received.calls[-1][2] += event.delta.partial_json
        elif event.type == "message_delta":
            received.stop, received.tokens = (
                event.delta.stop_reason,
                (input_tokens, event.usage.output_tokens),
            )
    return received
