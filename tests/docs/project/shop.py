"""The agent that the pages' examples speak of."""

import json
import os
import urllib.request
from pathlib import Path


def get_order(order_id, logger=None):
    return {"id": order_id, "cents": 1250}


def refund(order_id, cents, idempotency_key=None):
    return {"refunded": cents}


def approved(order_id):
    return True


def shop_client():
    import httpx

    transport = httpx.MockTransport(lambda request: httpx.Response(200, json={"path": request.url.path}))
    return httpx.Client(base_url="http://shop.test", transport=transport)


def cancel_refund(order_id):
    return {"cancelled": order_id}


def refund_status(order_id):
    return "open"


def chat(messages):
    tools = [{"type": "function", "function": {"name": name}} for name in ("get_order", "refund")]
    body = json.dumps({"model": "scripted", "messages": messages, "tools": tools}).encode()
    url = os.environ["MODEL_URL"] + "/v1/chat/completions"
    request = urllib.request.Request(url, body, {"content-type": "application/json"})
    with urllib.request.urlopen(request, timeout=60) as reply:
        [choice] = json.load(reply)["choices"]
    if choice["finish_reason"] not in ("stop", "tool_calls") or choice["message"].get("refusal"):
        raise RuntimeError("the model did not finish")
    return choice["message"]


class RefundAgent:
    def __init__(self, question="Refund the damaged order", checkpoints=None):
        self.file = checkpoints and Path(checkpoints, "messages.json")
        is_resumed = self.file and self.file.exists()
        self.messages = (
            json.loads(self.file.read_text()) if is_resumed else [{"role": "user", "content": question}]
        )
        self.is_stopped = False

    def stop(self):
        self.is_stopped = True

    def run(self):
        for _ in range(10):
            last = self.messages[-1]
            if self.is_stopped:
                raise InterruptedError
            if last["role"] == "assistant" and not last.get("tool_calls"):
                return last["content"]
            self.messages.append(
                self.use(*last["tool_calls"]) if last.get("tool_calls") else chat(self.messages)
            )
            if self.file:
                self.file.write_text(json.dumps(self.messages))
        raise RuntimeError("too many turns")

    def use(self, call):
        tool = {"get_order": self.look, "refund": self.pay}[call["function"]["name"]]
        result = tool(**json.loads(call["function"]["arguments"]))
        return {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}

    def look(self, order_id):
        try:
            order = get_order(order_id)
        except (LookupError, TimeoutError) as error:
            return f"Error: {error}"
        return {"id": order["id"], "cents": order["cents"]}

    def pay(self, order_id, cents):
        if not isinstance(cents, int) or not isinstance(order_id, str) or "refunded" in str(self.messages):
            raise ValueError("this is no refund to pay")
        try:
            return refund(order_id, cents, f"refund-{order_id}" if self.file else None)
        except TimeoutError:
            if refund_status(order_id) != "paid":
                raise
            return {"refunded": cents}


def ask(question):
    return RefundAgent(question).run()


def settle(checkpoints):
    return RefundAgent(checkpoints=checkpoints).run()


def task():
    return ask("Refund the damaged order")


def resume():
    return settle(os.environ["HARNESS_SCRATCH"])
