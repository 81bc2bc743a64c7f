"""A shop and its scripted model on one server, and an agent that uses them. The server counts every call."""

import hashlib
import json
import secrets
import urllib.request
from email.utils import formatdate
from itertools import count

from tests.support.provider import say, tool_results
from tests.support.server import Answer

PRICES = {"scripted": {"input": 10, "output": 50}}
LOOK, PAY = ("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})


class Store:
    """The model asks for each call of `plan` in turn, and then says `answer`."""

    def __init__(self, serve):
        self.plan, self.answer, self.style = [LOOK, PAY], "Refunded A3", {}
        self.token = None
        self._clock = count(1_750_000_000)
        self._serve = serve
        self.move()

    def move(self):
        """Start again on another port."""
        self.server = self._serve(self._respond)
        self.url = self.server.url

    def calls(self):
        """Return the calls that have arrived since the last time, as "model" or as a method and a path."""
        self.seen, self.server.seen[:] = list(self.server.seen), []
        return ["model" if "/v1/" in seen.path else f"{seen.method} {seen.path}" for seen in self.seen]

    def _respond(self, seen):
        if "/v1/" in seen.path:
            return self._model(seen)
        if seen.path in ("/login", "/keys"):
            self.token = "tok" + secrets.token_hex(16)
            return {"access_token": self.token}
        if self.token and self.token not in str(seen.headers) + seen.path + seen.body.decode():
            return Answer({"error": "unknown token"}, 401)
        return {"path": seen.path.partition("?")[0], "ok": True}

    def _model(self, seen):
        done = len(tool_results(seen))
        step = {"calls": [self.plan[done]]} if done < len(self.plan) else {"text": self.answer}
        answer, now = say(seen, **step, **self.style), next(self._clock)
        answer.headers = {"date": formatdate(now), "x-request-id": secrets.token_hex(8)}
        if answer.stream:
            answer.stream = [
                piece.replace(b"1750000000", b"%d" % now) if isinstance(piece, bytes) else piece
                for piece in answer.stream
            ]
        elif "created" in answer.body:
            answer.body["created"] = now
        return answer


def request(url, body=None, **headers):
    data = None if body is None else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    sent = urllib.request.Request(url, data, {"content-type": "application/json", **headers})
    with urllib.request.urlopen(sent, timeout=60) as reply:
        return reply.read().decode()


def chat(url, messages, stream, names):
    body = {"model": "scripted", "messages": messages, "stream": stream}
    if names:
        body["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    text = request(f"{url}/v1/chat/completions", body)
    if not stream:
        return json.loads(text)["choices"][0]["message"]
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    message = {"role": "assistant", "content": "".join(delta.get("content") or "" for delta in deltas)}
    if parts := [call for delta in deltas for call in delta.get("tool_calls", ())]:
        arguments = "".join(part["function"]["arguments"] for part in parts)
        message["tool_calls"] = [{**parts[0], "function": {**parts[0]["function"], "arguments": arguments}}]
    return message


def converse(url, prompt, use, *, stream=False, names=()):
    """The agent's loop. `use` takes a tool's name, its arguments and the id of the call."""
    messages = [{"role": "system", "content": prompt}, {"role": "user", "content": "Refund A3"}]
    while True:
        messages.append(message := chat(url, messages, stream, names))
        if not message.get("tool_calls"):
            return message["content"]
        [call] = message["tool_calls"]
        try:
            result = use(call["function"]["name"], json.loads(call["function"]["arguments"]), call["id"])
        except Exception as error:  # As frameworks do, it tells the model.
            result = f"Error: {type(error).__name__}"
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(result)})


def hashed(call_id):
    return hashlib.sha256(call_id.encode()).hexdigest()[:16]


def over_http(store, prompt, *, extra=lambda call_id: {}, headers=lambda call_id: {}, **how):
    """An agent whose tools are HTTP calls. `extra` and `headers` add to the request for a refund."""

    def use(name, arguments, call_id):
        if name == "refund":
            return request(f"{store.url}/refunds", arguments | extra(call_id), **headers(call_id))
        return request(f"{store.url}/orders/{arguments['order_id']}")

    return lambda: converse(store.url, prompt, use, **how)
