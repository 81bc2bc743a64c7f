"""Small agents on real clients, and the scripted models that answer them."""

import json
import ssl
import urllib.error
import urllib.request
from functools import cache

import httpx
import pytest

from tests.support.provider import last_user_text, say, tool_results

PRICES = {"scripted": {"input": 10, "output": 50}}
"""With the scripted usage of 100 and 20 tokens, a call costs $0.002."""
MODEL_PATH = "/v1/chat/completions"


@cache
def trust():
    """Loading the system's certificates for each client would take most of these tests' time."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def by_httpx(url, body=None, headers=None, method=None):
    """Tapped in this process."""
    content, headers = _encoded(body, headers)
    with httpx.Client(verify=trust()) as client:
        reply = client.request(
            method or ("GET" if body is None else "POST"), url, content=content, headers=headers
        )
    return reply.content


def by_urllib(url, body=None, headers=None, method=None):
    """Goes through the proxy."""
    opener = urllib.request.build_opener(urllib.request.HTTPSHandler(context=trust()))
    try:
        with opener.open(urllib.request.Request(url, *_encoded(body, headers), method=method)) as reply:
            return reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.read()


def _encoded(body, headers):
    if body is None or isinstance(body, bytes):
        return body, headers or {}
    return json.dumps(body).encode(), {"content-type": "application/json", **(headers or {})}


both_ways = pytest.mark.parametrize("send", [by_httpx, by_urllib], ids=["in_process", "proxy"])
both_sdks = pytest.mark.parametrize("sdk", ["openai", "anthropic"])


def prompt(text, **settings):
    return {"model": "scripted", "messages": [{"role": "user", "content": text}], **settings}


def chat(server, text, send=by_httpx, **settings):
    """The model's words, or None if the call was refused."""
    reply = json.loads(send(server.url + MODEL_PATH, prompt(text, **settings)))
    return reply["choices"][0]["message"]["content"] if "choices" in reply else None


def parrot(seen):
    return say(seen, f"You said: {last_user_text(seen)}", piece=1)


def mirror(seen):
    return seen.body or seen.path


def calls_once(name, arguments):
    """A model that calls a tool with `arguments(prompt)` and then repeats its result."""

    def respond(seen):
        if results := tool_results(seen):
            return say(seen, f"Done: {results[-1]}", piece=1)
        return say(seen, calls=[(name, arguments(last_user_text(seen)))], piece=1)

    return respond


def client_of(sdk, server, **options):
    module = __import__(sdk)
    options["http_client"] = module.DefaultHttpxClient(verify=trust())
    if sdk == "openai":
        return module.OpenAI(base_url=server.url + "/v1", **options)
    return module.Anthropic(base_url=server.url, **options)


def tool_loop(sdk, server, text, tools=(), stream=False, **options):
    """Runs the tools that the model asks for, until it answers in words."""
    messages = [{"role": "user", "content": text}]
    turn = _openai_turn if sdk == "openai" else _anthropic_turn
    with client_of(sdk, server, **{"api_key": "unused", **options}) as client:
        while (answer := turn(client, messages, {tool.__name__: tool for tool in tools}, stream)) is None:
            pass
    return answer


def _openai_turn(client, messages, tools, stream):
    request = {"model": "scripted", "messages": messages}
    if tools:
        request["tools"] = [{"type": "function", "function": {"name": name}} for name in tools]
    if stream:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            message = events.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(**request).choices[0].message
    if not message.tool_calls:
        return message.content
    messages.append(message.model_dump(exclude_none=True))
    for call in message.tool_calls:
        result = tools[call.function.name](**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})


def _anthropic_turn(client, messages, tools, stream):
    request = {"model": "scripted", "max_tokens": 100, "messages": messages}
    if tools:
        request["tools"] = [{"name": name, "input_schema": {"type": "object"}} for name in tools]
    if stream:
        with client.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = client.messages.create(**request)
    calls = [block for block in message.content if block.type == "tool_use"]
    if not calls:
        return message.content[-1].text
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": str(tools[call.name](**call.input))}
        for call in calls
    ]
    messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
