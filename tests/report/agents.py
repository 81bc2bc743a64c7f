"""A tool-using agent with several options, and the scripted model that drives it."""

import json
import uuid

import httpx

from harness import Effect
from tests.support.provider import say, tool_results

HOSTILE = (
    '<img src=x onerror="window.ran=1"></script><script>window.ran=1</script><!-- **bold** '
    "[a](http://a.invalid) "
    "\x1b[31mred\x1b]0;title\x07 \u202ereversed \U0001f600"
)
STOCK = {}


def look_up(item):
    return STOCK.get(item, f"{item} is in stock")


def order(item, key):
    return f"ordered {item}"


OPTIONS = {
    "reads": [look_up],
    "effects": [Effect(order, key="key")],
    "prices": {name: {"input": 10, "output": 50} for name in ("scripted", "other")},
}
"""At this price each model call costs $0.002."""


def shopper(seen):
    """Looks up each item that the user names, orders the last, and says so."""
    items = next(message["content"] for message in seen.json["messages"] if message["role"] == "user").split(
        ","
    )
    done = len(tool_results(seen))
    if done < len(items):
        return say(seen, f"I will check {items[done]}.", [("look_up", {"item": items[done]})])
    if done == len(items):
        return say(seen, "It is time to order.", [("order", {"item": items[-1]})])
    return say(seen, f"Ordered {items[-1]}.")


def shop(
    server,
    items="tea,jam",
    *,
    model="scripted",
    system="Be brief.",
    remind_at=None,
    before=None,
    forgiving=False,
):
    def agent():
        messages = [{"role": "system", "content": system}, {"role": "user", "content": items}]
        with httpx.Client(verify=False) as client:
            for turn in range(1000):
                if turn == remind_at:
                    messages.append({"role": "system", "content": "Mind the budget."})
                if before:
                    before(turn)
                body = {"model": model, "messages": messages}
                reply = client.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
                message = reply.json()["choices"][0]["message"]
                if not message.get("tool_calls"):
                    return message["content"]
                messages += [message, *(_answer(call, forgiving) for call in message["tool_calls"])]

    return agent


def _answer(call, forgiving):
    item = json.loads(call["function"]["arguments"])["item"]
    try:
        result = look_up(item) if call["function"]["name"] == "look_up" else order(item, str(uuid.uuid4()))
    except Exception:
        if not forgiving:
            raise
        result = "It failed."
    return {"role": "tool", "tool_call_id": call["id"], "content": result}
