"""An agent with function tools, on httpx, and the scripted model that drives it."""

import json

import httpx

from harness import Effect
from tests.support.provider import say, tool_results

RAN = []
PRICES = {"scripted": {"input": 10, "output": 50}}
"""A scripted call costs $0.002."""
DONE = "Refunded 1250 cents."


class ShopDown(Exception):
    pass


def get_order(order_id):
    RAN.append("get_order")
    return {"id": order_id, "cents": 1250}


def refund(order_id, cents, key=None):
    RAN.append("refund")
    return {"refunded": cents}


def refund_status(order_id):
    RAN.append("refund_status")
    return "unknown"


def hand_over(report):
    RAN.append("hand_over")


OPTIONS = {
    "reads": [get_order],
    "effects": [Effect(refund, identity=["order_id"], key="key")],
    "prices": PRICES,
}


def model(seen):
    results = tool_results(seen)
    if any(result.startswith("Error") for result in results):
        return say(seen, "The shop is down.")
    turns = [("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})]
    return say(seen, calls=[turns[len(results)]]) if len(results) < 2 else say(seen, DONE)


def tell_the_model(tool, arguments):
    try:
        return json.dumps(tool(**arguments))
    except Exception as error:
        return f"Error: {error!r}"


def agent(url, use=tell_the_model, prompt="Refund A3"):
    def task():
        messages = [{"role": "user", "content": prompt}]
        with httpx.Client(verify=False) as client:  # Loading the roots would be most of its time.
            for _ in range(500):
                body = {"model": "scripted", "messages": messages}
                reply = client.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()
                messages.append(message := reply["choices"][0]["message"])
                if not message.get("tool_calls"):
                    return message["content"]
                for call in message["tool_calls"]:
                    result = use(
                        globals()[call["function"]["name"]], json.loads(call["function"]["arguments"])
                    )
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})

    return task
