"""An agent with a read and an effect, and a scripted model that drives it."""

import json

import httpx

from harness import Effect
from tests.support.provider import say, tool_results

RAN = []
PRICES = {"scripted": {"input": 10, "output": 50}, "small": {"input": 1, "output": 5}}
CLIENT = httpx.Client(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def get_order(order_id):
    RAN.append(("get_order", order_id))
    return {"cents": 1250}


def refund(order_id, cents):
    RAN.append(("refund", order_id, cents))
    return {"refunded": cents}


OPTIONS = {"reads": [get_order], "effects": [Effect(refund, identity=["order_id"])], "prices": PRICES}
LOOK, PAY = ("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1250})


def chat(url, messages, **more):
    body = {"model": "scripted", "messages": messages, **more}
    reply = CLIENT.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
    return reply.json()["choices"][0]["message"]


def settle(url):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Refund A3"}]
    while (message := chat(url, messages, temperature=0)).get("tool_calls"):
        messages.append(message)
        for call in message["tool_calls"]:
            tool = {"get_order": get_order, "refund": refund}[call["function"]["name"]]
            result = tool(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return message["content"]


class Model:
    """It makes the calls of `plan` in turn and then says its words. Each run takes the next of `plans`."""

    def __init__(self):
        self.plan = [LOOK, PAY, "Refunded A3"]
        self.plans = []

    def __call__(self, seen):
        done = len(tool_results(seen))
        if not done and self.plans:
            self.plan = self.plans.pop(0)
        step = self.plan[done]
        if isinstance(step, tuple):
            return say(seen, calls=[step])
        return say(seen, step) if isinstance(step, str) else step
