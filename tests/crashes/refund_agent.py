"""A durable agent that holds stock, refunds an order and tells the customer. `bug` plants one mistake."""

import json
import os
import uuid
from pathlib import Path

import httpx

client = httpx.Client(verify=False)
HAS_RUN = []


def hold(order_id):
    return {"held": order_id}


def release(order_id):
    return {"released": order_id}


def refund(order_id, key=None):
    return {"refunded": order_id}


def charge(order_id):
    return {"charged": order_id}


def notify(order_id):
    return {"told": order_id}


def was_done(tool, order_id):
    raise AssertionError("Only recovery asks, so only `answers` can reply.")


def hand_over(summary):
    raise AssertionError("An escalation never really runs in replay.")


TOOLS = {"hold": hold, "refund": refund, "notify": notify}
UNDO = {"hold": release, "refund": charge}


def ask(messages):
    url = os.environ.get("MODEL_BASE_URL", "http://127.0.0.1:9") + "/v1/chat/completions"
    reply = client.post(url, json={"model": "scripted", "messages": messages}).raise_for_status()
    return reply.json()["choices"][0]["message"]


def settle(bug=None):
    HAS_RUN.append(bug)
    return _Task(bug).run()


class _Task:
    def __init__(self, bug):
        self.bug = bug
        self.file = Path(os.environ["HARNESS_SCRATCH"], "checkpoint.json")
        self.state = {"messages": [{"role": "user", "content": "Refund A3"}], "begun": [], "done": []}
        if self.file.exists() and bug != "no checkpoints":
            self.state = json.loads(self.file.read_text())

    def save(self):
        self.file.with_suffix(".new").write_text(json.dumps(self.state))
        self.file.with_suffix(".new").replace(self.file)

    def run(self):
        messages = self.state["messages"]
        while messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls"):
            if messages[-1]["role"] != "assistant":
                messages.append(ask(messages))
                if self.bug not in ("call id as key", "saves only results"):
                    self.save()
                continue
            [call] = messages[-1]["tool_calls"]
            name = call["function"]["name"]
            result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
            if self.bug == "checkpoint first":
                messages.append(result)
                self.save()
                self.act(name, call["id"])
            else:
                self.act(name, call["id"])
                messages.append(result)
                self.save()
        return messages[-1]["content"]

    def act(self, name, call_id):
        for _ in range(3):
            try:
                self.try_once(name, call_id)
            except PermissionError:
                break
            except (TimeoutError, ConnectionError):
                continue
            self.state["done"].append(name)
            return
        done = self.state["done"]
        for earlier in done if self.bug == "undo in order" else [] if self.bug == "no undo" else done[::-1]:
            UNDO[earlier]("A3")
        hand_over(f"Tried: {name}. Done: nothing. Half done: nothing. Decide: whether to refund A3 by hand.")
        raise RuntimeError(f"{name} failed")

    def try_once(self, name, call_id):
        if name == "refund":
            keys = {"call id as key": call_id, "random key": uuid.uuid4().hex}
            refund("A3", key=keys.get(self.bug, "refund-A3"))
            return
        if name in self.state["begun"] and self.bug != "blind retry" and was_done(name, "A3"):
            return
        self.state["begun"].append(name)
        if self.bug not in ("call id as key", "saves only results"):
            self.save()
        TOOLS[name]("A3")
