"""A support agent that summarises its history before it refunds, and the scripted model that drives it."""

import json

import httpx

from tests.support.provider import say

SYSTEM = {"role": "system", "content": "You are the support agent of a lamp shop."}
SUMMARY = "The customer wants a refund for order ORD-4417. It is damaged, and 1250 cents are due."
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("get_order", "refund")]


def get_order(order_id):
    return {"id": order_id, "state": "damaged", "cents": 1250}


def refund(order_id, cents):
    return "paid"


OPTIONS = {"reads": [get_order], "effects": [refund]}


def model(seen):
    text = seen.body.decode()
    if "Summarise" in text:
        return say(seen, SUMMARY)
    if '"paid' in text.replace("\\", ""):
        return say(seen, "Refunded ORD-4417.")
    if "damaged" in text:
        return say(seen, calls=[("refund", {"order_id": "ORD-4417", "cents": 1250})])
    return say(seen, calls=[("get_order", {"order_id": "ORD-4417"})])


def chat(url, messages, **more):
    body = {"model": "scripted", "messages": messages, **more}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, verify=False)
    return reply.raise_for_status().json()["choices"][0]["message"]


def user(text):
    return {"role": "user", "content": text}


def agent(url, notes=lambda summary: summary, fix=lambda arguments: arguments, *, on_overflow=False):
    """`notes` writes the message that replaces the history, and `fix` edits the model's arguments."""

    def compacted(messages):
        summary = chat(url, [user(f"Summarise this conversation: {json.dumps(messages[1:])}")])["content"]
        return [SYSTEM, user(notes(summary))]

    def task():
        messages = [SYSTEM, user("Please refund ORD-4417")]
        for step in range(6):
            try:
                message = chat(url, messages, tools=TOOLS)
            except httpx.HTTPStatusError:
                messages = compacted(messages)
                continue
            if not message.get("tool_calls"):
                return message["content"]
            call = message["tool_calls"][0]
            result = globals()[call["function"]["name"]](**fix(json.loads(call["function"]["arguments"])))
            messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}]
            if step == 0 and not on_overflow:
                messages = compacted(messages)
        raise RuntimeError("too many steps")

    return task


def pinned(summary):
    return f"{summary}\nOrder: ORD-4417"
