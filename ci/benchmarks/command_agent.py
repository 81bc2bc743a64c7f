"""An agent on urllib alone, which calls a model four times and an HTTP tool three times."""

import json
import sys
import urllib.request

URL = sys.argv[1]
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": {"type": "object"}}}]


def call(path: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(URL + path, data, {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return response.read()


def main() -> None:
    messages = [{"role": "user", "content": "Where are my three orders?"}]
    for _ in range(10):
        reply = call("/v1/chat/completions", {"model": "gpt-4o-mini", "messages": messages, "tools": TOOLS})
        message = json.loads(reply)["choices"][0]["message"]
        if not message.get("tool_calls"):
            print(message["content"])
            return
        messages.append(message)
        for tool_call in message["tool_calls"]:
            order = call(f"/orders/{json.loads(tool_call['function']['arguments'])['order']}")
            messages.append({"role": "tool", "tool_call_id": tool_call["id"], "content": order.decode()})


if __name__ == "__main__":
    main()
