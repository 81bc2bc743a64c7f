"""A small project whose source a test edits between a recording and a replay."""

import importlib
import json
import sys

from tests.support.provider import say, tool_results

SOURCE = """
import json
from dataclasses import dataclass
from pathlib import Path

import httpx

PROMPT = "You are a helpfull clerk."
EXTRA = {}
HEADERS = {}
LEDGER = Path(__file__).with_name("ledger")
STOCK = Path(__file__).with_name("stock")


@dataclass
class Approved:
    order_id: str


@dataclass
class Rejected:
    order_id: str


class OrderError(Exception):
    pass


def get_order(order_id):
    raise OrderError(STOCK.read_text())


def refund(order_id, cents, currency="EUR"):
    with LEDGER.open("a") as file:
        file.write(f"refund {cents}\\n")
    return Approved(order_id)


def charge(order_id, cents, currency="EUR"):
    with LEDGER.open("a") as file:
        file.write(f"charge {cents}\\n")
    return Approved(order_id)


TABLE = {"get_order": get_order, "refund": refund, "charge": charge}
MONEY = {"order_id": {}, "cents": {}}
SCHEMAS = {"get_order": {"order_id": {}}, "refund": MONEY, "charge": MONEY}


def use(name, arguments):
    try:
        return "paid" if isinstance(TABLE[name](**arguments), Approved) else "unpaid"
    except OrderError as error:
        return str(error)


def ask(url, question="Refund A3."):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"properties": keys}}}
        for name, keys in SCHEMAS.items()
    ]
    messages = [{"role": "system", "content": PROMPT}, {"role": "user", "content": question}]
    with httpx.Client(base_url=url, verify=False, headers=HEADERS) as client:
        while True:
            body = {"model": "scripted", "messages": messages, "tools": tools, **EXTRA}
            message = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
            messages.append(message)
            if not message.get("tool_calls"):
                return message["content"]
            for call in message["tool_calls"]:
                result = use(call["function"]["name"], json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""


def model(seen):
    calls = [("get_order", {"order_id": "A3"}), ("refund", {"order_id": "A3", "cents": 1025})]
    results = tool_results(seen)
    return say(seen, calls=[calls[len(results)]]) if len(results) < 2 else say(seen, json.dumps(results))


class Project:
    def __init__(self, folder, server, tape):
        self.folder, self.server, self.tape, self.source = folder, server, tape, SOURCE
        (folder / "stock").write_text("damaged")
        (folder / "ledger").touch()
        self.module = None
        self.edit()

    def edit(self, *pairs):
        """Replace text in the source, given as old, new, old, new, and import it afresh."""
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in self.source
            self.source = self.source.replace(old, new)
        self.unload()
        (self.folder / "clerk.py").write_text(self.source)
        importlib.invalidate_caches()
        self.module = importlib.import_module("clerk")

    def unload(self):
        if old := sys.modules.pop("clerk", None):
            for value in vars(old).values():  # A new process would not have these in its memory.
                if callable(value) and value.__module__ == "clerk":
                    value.__name__ = value.__qualname__ = "unloaded"
            vars(old).clear()

    def run(self, declared=True, **options):
        table = self.module.TABLE
        if declared:
            options |= {"reads": [table["get_order"]], "effects": [table["refund"], table["charge"]]}
        return self.tape.replay(lambda: self.module.ask(self.server.url), **options)

    @property
    def effects(self):
        return (self.folder / "ledger").read_text().splitlines()
