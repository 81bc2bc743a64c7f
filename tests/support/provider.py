"""A scripted model provider's answers, for tests/support/server.py.

It shares no code with harness.dialects, so that each is a check on the other.
"""

import json
import secrets

from tests.support.server import Answer


def say(seen, text="", calls=(), input_tokens=100, output_tokens=20, usage=True, piece=4, pause=0):
    """Answers in the dialect, model and form that the request used.

    `calls` holds (name, arguments) pairs, and arguments given as a string are sent as they are.
    A stream carries `piece` characters in each delta, and waits `pause` seconds between frames.
    """
    request = seen.json
    tokens = (input_tokens, output_tokens) if usage else None
    prefix = "toolu_" if _is_anthropic(seen) else "call_"
    calls = [
        (
            prefix + secrets.token_hex(12),
            name,
            arguments if isinstance(arguments, str) else json.dumps(arguments),
        )
        for name, arguments in calls
    ]
    if not request.get("stream"):
        return Answer((_message if _is_anthropic(seen) else _completion)(request, text, calls, tokens))
    frames = (_message_frames if _is_anthropic(seen) else _completion_frames)(
        request, text, calls, tokens, piece
    )
    stream = []
    for frame in frames:
        stream += [pause, frame.encode()] if pause and stream else [frame.encode()]
    return Answer(stream=stream)


def tool_results(seen):
    """The text of every tool result in the request, oldest first."""
    results = []
    for message in seen.json["messages"]:
        content = message.get("content")
        if message["role"] == "tool":
            results.append(_text(content))
        elif isinstance(content, list):
            results += [_text(block.get("content")) for block in content if block["type"] == "tool_result"]
    return results


def last_user_text(seen):
    """What the user last said. A message that holds only tool results says nothing."""
    texts = [_text(message["content"]) for message in seen.json["messages"] if message["role"] == "user"]
    return next((text for text in reversed(texts) if text), "")


def _is_anthropic(seen):
    return seen.path.partition("?")[0].endswith("/messages")


def _text(content):
    if isinstance(content, list):
        return "".join(block["text"] for block in content if block["type"] == "text")
    return content or ""


def _split(text, piece):
    return [text[start : start + piece] for start in range(0, len(text), piece)]


def _completion_head(request, kind):
    name = "chatcmpl-" + secrets.token_hex(12)
    return {"id": name, "object": kind, "created": 1750000000, "model": request["model"]}


def _completion_usage(tokens):
    return {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}


def _function_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _completion(request, text, calls, tokens):
    message = {"role": "assistant", "content": None if calls and not text else text}
    if calls:
        message["tool_calls"] = [_function_call(*call) for call in calls]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    body = {**_completion_head(request, "chat.completion"), "choices": [choice]}
    return {**body, "usage": _completion_usage(tokens)} if tokens else body


def _completion_frames(request, text, calls, tokens, piece):
    head = _completion_head(request, "chat.completion.chunk")

    def chunk(delta, finish_reason=None):
        return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    chunks = [chunk({"role": "assistant", "content": None if calls and not text else ""})]
    chunks += [chunk({"content": part}) for part in _split(text, piece)]
    for index, (call_id, name, arguments) in enumerate(calls):
        chunks.append(chunk({"tool_calls": [{"index": index, **_function_call(call_id, name, "")}]}))
        for part in _split(arguments, piece):
            chunks.append(chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]}))
    chunks.append(chunk({}, "tool_calls" if calls else "stop"))
    if tokens and (request.get("stream_options") or {}).get("include_usage"):
        chunks.append({**head, "choices": [], "usage": _completion_usage(tokens)})
    return [f"data: {json.dumps(item)}\n\n" for item in chunks] + ["data: [DONE]\n\n"]


def _message(request, text, calls, tokens):
    content = [{"type": "text", "text": text}] if text else []
    for call_id, name, arguments in calls:
        content.append({"type": "tool_use", "id": call_id, "name": name, "input": json.loads(arguments)})
    return {
        "id": "msg_" + secrets.token_hex(12),
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": tokens[0], "output_tokens": tokens[1]} if tokens else {},
    }


def _message_frames(request, text, calls, tokens, piece):
    blocks = []
    if text:
        deltas = [{"type": "text_delta", "text": part} for part in _split(text, piece)]
        blocks.append(({"type": "text", "text": ""}, deltas))
    for call_id, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in _split(arguments, piece)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    opening = {**_message(request, "", [], tokens and (tokens[0], 1)), "stop_reason": None}
    events = [{"type": "message_start", "message": opening}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    events.append(
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": tokens[1]} if tokens else {}}
    )
    events.append({"type": "message_stop"})
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
