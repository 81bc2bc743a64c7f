"""The fuzz targets for network data: provider requests and replies, and stream framing."""

import json
from contextlib import suppress
from zlib import crc32

from harness.core.exchange import Chunk, HttpRequest, WireRequest
from harness.core.limits import PastLimit
from harness.core.usage import ToolCall, Usage
from harness.dialects import eventstream, jsonrpc, mcp, recognise, sse
from harness.dialects.values import encode, parse
from harness.engine.intake import Intake, assemble
from harness.engine.meter import Meter
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.faults.kind import Scene
from harness.faults.kinds import BUILT_IN
from harness.report.steps import to_result
from harness.store.lines import parse_json, to_line
from harness.store.payloads import read_reply, write_reply
from harness.store.records import HttpReplyRecord

_CALL = {"id": "c1", "type": "function", "function": {"name": "look_up", "arguments": '{"a":1}'}}
_USE = {"type": "tool_use", "id": "c1", "name": "look_up", "input": {"a": 1}}
_SCHEMA = {"name": "look_up", "parameters": {"type": "OBJECT", "properties": {"a": {"type": "STRING"}}}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "ok"},
    ],
    "tools": [{"type": "function", "function": _SCHEMA}],
    "stream_options": {"include_usage": True},
}
MESSAGES = {
    "anthropic_version": "1",
    "system": "Be brief.",
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, _USE]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "ok"}]},
    ],
    "tools": [_SCHEMA],
}
RESPONSES = {
    "input": [
        {"type": "function_call", "call_id": "c1", "name": "look_up", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c1", "output": "ok"},
    ],
    "tools": [_SCHEMA],
}
GEMINI = {
    "contents": [
        {"role": "model", "parts": [{"text": "Hi"}, {"functionCall": {"name": "look_up", "args": {}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "look_up", "response": {"a": 1}}}]},
    ],
    "tools": [{"functionDeclarations": [_SCHEMA]}],
}
CONVERSE = {
    "messages": [
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", "name": "look_up", "input": {}}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"json": {}}]}}]},
    ],
    "toolConfig": {"tools": [{"toolSpec": _SCHEMA}]},
}
PROMPT = {"prompt": "Hi", "input": "Hi"}
ROUTES = {
    "/v1/chat/completions": CHAT,
    "/openai/deployments/d/chat/completions": CHAT,
    "/v1/messages": MESSAGES,
    "/v1/projects/p/locations/l/publishers/anthropic/models/m:streamRawPredict": MESSAGES,
    "/v1/responses": RESPONSES,
    "/openai/responses": RESPONSES,
    "/v1/completions": PROMPT,
    "/openai/deployments/d/completions": PROMPT,
    "/v1beta/models/m:generateContent": GEMINI,
    "/v1beta/models/m:streamGenerateContent": GEMINI,
    "/v1beta/models/m:streamGenerateContent?alt=sse": GEMINI,
    "/v1beta/models/m:embedContent": GEMINI,
    **{f"/model/m/converse{end}": CONVERSE for end in ("", "-stream")},
    **{
        f"/model/{model}/invoke{end}": body
        for model, body in (("anthropic.m", MESSAGES), ("amazon.nova-m", CONVERSE), ("meta.llama", PROMPT))
        for end in ("", "-with-response-stream")
    },
    "/api/chat": CHAT,
    "/api/generate": PROMPT,
    "/api/embed": PROMPT,
    "/v1/embeddings": PROMPT,
    "/v1/images/generations": PROMPT,
}
ORIGIN = "http://127.0.0.1"


def sample_reply(path, body):
    """Return a valid reply to the request, in its provider's format."""
    request = HttpRequest("POST", ORIGIN + path, (), "json", body)
    dialect = recognise(request)
    if not dialect.writable:
        return b'{"model":"m","usage":{"prompt_tokens":3,"total_tokens":3},"data":[]}'
    calls, usage = [ToolCall("c2", "look_up", '{"password":"hunter2hunter2"}')], Usage("m", 9, 1, 1, 2)
    return dialect.write(request, text="Hello", tool_calls=calls, finish="tool_calls", usage=usage).body


class Dialect:
    """Feeds a request and its reply through intake, storage, the dialect and a fault.

    An input is one line for the path, one line for the request, and then the reply. An AWS event stream is
    written as one line for each event, because no mutation would keep its checksums valid.
    """

    def __init__(self, sandbox):
        pass

    def seeds(self):
        for path, history in ROUTES.items():
            for stream in (False, True):
                body = {"model": "m", "stream": stream, **history}
                reply = sample_reply(path, body)
                events = [
                    b"!%s %s" % (event.name.encode(), event.data) for event in eventstream.messages(reply)
                ]
                yield b"\n".join([path.encode(), json.dumps(body).encode(), *(events or [reply])])

    def read(self, data):
        path, content, body = [*data.split(b"\n", 2), b"", b""][:3]
        if body.startswith(b"!"):
            body = b"".join(_event(*line[1:].partition(b" ")[::2]) for line in body.split(b"\n"))
        choice_bits = crc32(data)
        intake = Intake(Scrubber(Redactor({}, (), 1), "\0scratch"), drop_reasoning=bool(choice_bits & 1))
        try:
            kind, request = intake.request(WireRequest("POST", ORIGIN + path.decode("latin-1"), (), content))
        except PastLimit:
            return
        headers = (("content-length", "1"),) if parse(body) is not None and choice_bits & 2 else ()
        chunks = [Chunk(0.0, body[: len(body) // 2]), Chunk(0.1, body[len(body) // 2 :])]
        reply = intake.reply(assemble("POST", 200 if choice_bits & 28 else 429, headers, chunks), kind)
        stored = HttpReplyRecord.model_validate(parse_json(to_line(write_reply(reply))))
        assert read_reply(stored, 0).body == reply.body
        if dialect := recognise(request):
            _exercise(dialect, request, reply, BUILT_IN[(choice_bits >> 5) % len(BUILT_IN)])


def _event(name, data):
    if name == b"chunk":
        return eventstream.chunk(data)
    return eventstream.frame({":event-type": name[:99].decode("latin-1"), ":message-type": "event"}, data)


def _exercise(dialect, request, reply, fault):
    reading = dialect.read(request, reply)
    dialect.conversation(request)
    dialect.history_errors(request)
    dialect.with_call_ids(reply, {"c2": "c3"})
    Meter({}, {}, lambda usage, url: None).cost(request, reply, "complete", reading)
    json.dumps(to_result(reply, "complete", reading), indent=1)
    scene = Scene("model", request, reply, _dialect=dialect, _reading=reading)
    for argument in fault.swept(scene):
        fault.strike(argument, scene)


class Stream:
    """Parses the three stream framings. A reader must find the same messages however the data is split."""

    def __init__(self, sandbox):
        pass

    def seeds(self):
        messages = [
            {
                "id": 1,
                "method": "tools/call",
                "params": {"name": "who", "arguments": {}, "_meta": {"progressToken": 1}},
            },
            {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
            {"id": 1, "result": {"content": []}},
            {"id": 2, "error": {"code": -32600, "message": "No"}},
        ]
        lines = [encode({"jsonrpc": "2.0", **message}) for message in messages]
        events = b"".join(sse.frame(line.decode(), "message") for line in lines)
        binary = eventstream.chunk(b"{}") + eventstream.exception("throttlingException", "No")
        return [b"\n".join(lines) + b"\n", events, b"id: 1\r\n" + events.replace(b"\n", b"\r\n"), binary]

    def read(self, data):
        assert all(0 <= event.start < event.end <= len(data) for event in sse.events(data))
        # Also wrap the data with valid checksums, so that malformed headers reach the parser.
        for message in eventstream.messages(data) + eventstream.messages(
            eventstream._with_checksums(data[12:80], data[80:])
        ):
            assert isinstance(message.data, bytes) and isinstance(message.error or "", str)
        size = 1 + crc32(data) % 40
        with suppress(PastLimit):
            for reader in (jsonrpc.LineReader, jsonrpc.EventReader):
                whole, piecewise = reader().feed(data), reader()
                split = [
                    message
                    for start in range(0, len(data), size)
                    for message in piecewise.feed(data[start : start + size])
                ]
                assert repr(split) == repr(whole)
            for message in filter(
                jsonrpc.is_message, (line.value for line in jsonrpc.LineReader().feed(data))
            ):
                if "method" in message:
                    mcp.to_request("server", message)
                    mcp.from_stored(mcp.to_stored(message), message)
