"""The benchmark's agent and its scripted model.

The agent is a tool-calling loop in OpenAI's chat format. Each step adds a tool call and a distinct 2 KB
result, and then sends the whole history again.
"""

import json
import random
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx2

TOOL = "read"
"""The loop computes this tool's result in place, so the harness is told that it is `live`."""
TOOLS = [{"type": "function", "function": {"name": TOOL, "parameters": {"type": "object"}}}]
_WORDS = [
    *("the", "order", "was", "sent", "to", "a", "depot", "near", "river", "and", "then", "held", "for"),
    *("checks", "by", "staff", "who", "found", "no", "damage", "1250", "17", "B7", "2024", "weighing"),
]


def tool_results(steps: int) -> list[str]:
    """Return a distinct 2 KB tool result for each step."""
    rng = random.Random(1)
    return [f"Page {step}: {' '.join(rng.choices(_WORDS, k=500))}"[:2048] for step in range(steps)]


def reply(step: int, streamed: bool) -> tuple[str, bytes]:
    """Return the content type and the body of the model's reply at a step."""
    head = {"id": f"chatcmpl-{step}", "created": 1, "model": "gpt-4o-mini"}
    usage = {"prompt_tokens": 500 * step + 10, "completion_tokens": 20, "total_tokens": 500 * step + 30}
    arguments = json.dumps({"page": step, "reason": "the last one did not say"})
    call = {"id": f"call_{step:08}", "type": "function", "function": {"name": TOOL, "arguments": arguments}}
    if not streamed:
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choices = [{"index": 0, "message": message, "finish_reason": "tool_calls"}]
        body = {**head, "object": "chat.completion", "choices": choices, "usage": usage}
        return "application/json", json.dumps(body).encode()
    parts = [{**call, "function": {"name": TOOL, "arguments": ""}}]
    parts += [{"function": {"arguments": arguments[at : at + 5]}} for at in range(0, len(arguments), 5)]
    choices = [{"index": 0, "delta": {"tool_calls": [{"index": 0, **part}]}} for part in parts]
    choices.append({"index": 0, "delta": {}, "finish_reason": "tool_calls"})
    chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage}]
    frames = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return "text/event-stream", "".join(f"data: {frame}\n\n" for frame in [*frames, "[DONE]"]).encode()


class Agent:
    """The tool-calling loop. Its client is built before timing starts, as all contenders share that cost."""

    def __init__(self, client: str, url: str, steps: int, streamed: bool, transport: Any = None) -> None:
        self._url, self._streamed, self._results = url, streamed, tool_results(steps)
        self._http = httpx2.Client(transport=transport, timeout=60)
        self._sdk = None
        if client == "sdk":
            import openai

            key = "a-made-up-key-0123456789"
            self._sdk = openai.OpenAI(
                api_key=key, base_url=f"{url}/v1", http_client=self._http
            ).chat.completions

    def __call__(self) -> int:
        messages: list[Any] = [{"role": "user", "content": "Read every page."}]
        for step, result in enumerate(self._results):
            call = self._ask(
                {"model": "gpt-4o-mini", "messages": messages, "tools": TOOLS, "stream": self._streamed}
            )
            assert json.loads(call["function"]["arguments"])["page"] == step, "another step's answer"
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        return len(messages)

    def _ask(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._sdk is not None:
            answer = self._sdk.create(**body)
            pieces = [piece.to_dict() for piece in (answer if self._streamed else [answer])]
        elif self._streamed:
            with self._http.stream("POST", f"{self._url}/v1/chat/completions", json=body) as response:
                pieces = [
                    json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {")
                ]
        else:
            pieces = [self._http.post(f"{self._url}/v1/chat/completions", json=body).json()]
        messages = [
            choice.get("message") or choice["delta"] for piece in pieces for choice in piece["choices"]
        ]
        calls = [call for message in messages for call in message.get("tool_calls", ())]
        function = {"name": TOOL, "arguments": "".join(call["function"]["arguments"] for call in calls)}
        return {"id": calls[0]["id"], "type": "function", "function": function}


class AppendingAgent:
    """The same loop with short results. It adds to the bytes of its history, so that long runs are quick."""

    def __init__(self, url: str, steps: int) -> None:
        self._url, self._results = url, [result[:100] for result in tool_results(steps)]
        self._http = httpx2.Client(timeout=60)

    def __call__(self) -> int:
        first = [{"role": "user", "content": "Read every page."}]
        start = json.dumps({"model": "gpt-4o-mini", "tools": TOOLS, "messages": first})[:-2].encode()
        for step, result in enumerate(self._results):
            reply = self._http.post(f"{self._url}/v1/chat/completions", content=start + b"]}")
            message = reply.json()["choices"][0]["message"]
            [call] = message["tool_calls"]
            assert json.loads(call["function"]["arguments"])["page"] == step, "another step's answer"
            answer = {"role": "tool", "tool_call_id": call["id"], "content": result}
            start += f", {json.dumps(message)}, {json.dumps(answer)}".encode()
        return len(self._results)


def in_memory(steps: int, streamed: bool) -> httpx2.MockTransport:
    """Return the floor's transport, which serves prepared replies without reading the requests."""
    ready = iter([reply(step, streamed) for step in range(steps)])

    def respond(_: httpx2.Request) -> httpx2.Response:
        content_type, body = next(ready)
        content = iter([frame + b"\n\n" for frame in body.split(b"\n\n")[:-1]]) if streamed else body
        return httpx2.Response(200, headers={"content-type": content_type}, content=content)

    return httpx2.MockTransport(respond)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"]))
        streamed = request.rstrip(b"} ").endswith(b"true") or b'"stream":true' in request
        content_type, body = reply(request.count(b'"tool_call_id"'), streamed)
        self.send_response(200)
        self.send_header("content-type", content_type)
        if streamed:
            self.send_header("transfer-encoding", "chunked")
            chunks = [b"%x\r\n%s\n\n\r\n" % (len(event) + 2, event) for event in body.split(b"\n\n") if event]
            body = b"".join([*chunks, b"0\r\n\r\n"])
        else:
            self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def serving(handler: type[BaseHTTPRequestHandler] = _Handler) -> Iterator[str]:
    """Run an HTTP server on loopback, and yield its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


if __name__ == "__main__":  # Run as the agent behind the proxy, and print the CPU time of the loop.
    agent = Agent(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4] == "True")
    start = time.process_time()
    agent()
    print(time.process_time() - start)
