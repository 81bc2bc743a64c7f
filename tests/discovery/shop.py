"""An agent with a plain tool loop, and the scripted model that drives it. Nothing here knows the harness."""

import json
import os
from pathlib import Path

import httpx

from tests.support.provider import say, tool_results

PARAMETERS = {"get_order": ["order_id"], "refund": ["order_id", "cents"]}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": {key: {} for key in keys}, "required": keys},
        },
    }
    for name, keys in PARAMETERS.items()
]


def model(seen):
    if seen.path == "/refunds":
        return "refunded"
    calls = [("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})]
    results = tool_results(seen)
    return say(seen, calls=[calls[len(results)]]) if len(results) < len(calls) else say(seen, results[-1])


def ledger():
    return Path(os.environ["LEDGER"])


def get_order(order_id):
    return {"id": order_id, "damaged": True}


def refund(order_id, cents):
    with ledger().open("a") as file:
        file.write(f"{order_id} {cents}\n")
    return "refunded"


def by_name(name, arguments):
    return globals()[name](**arguments)


def ask(url, dispatch=by_name):
    messages = [{"role": "user", "content": "Refund order A3 if it is damaged."}]
    with httpx.Client(base_url=url, verify=False) as client:
        while True:
            body = {"model": "scripted", "messages": messages, "tools": TOOLS}
            message = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
            messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                result = dispatch(call["function"]["name"], json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
