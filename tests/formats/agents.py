"""The agents that the fixtures were recorded from. What they send must never change."""

import datetime
import enum
import ipaddress
import json
import os
import sqlite3
import uuid
from collections import OrderedDict, defaultdict, deque
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace
from typing import NamedTuple

import httpx
import pydantic

import harness

RULES = "Settle each order by the rules of the shop, and say what you did. " * 4
PNG = b"\x89PNG\r\n\x1a\n\x00\xff\xfe"
RAN = []


@dataclass
class Order:
    id: str
    price: Decimal
    placed: datetime.date
    tags: tuple
    photo: bytes


def client(url):
    return httpx.Client(
        base_url=url, trust_env=False, headers={"authorization": "Bearer made-up-key-0123456789"}
    )


def get_order(order_id):
    RAN.append("get_order")
    if order_id != "A3":
        raise KeyError(order_id)
    return Order(order_id, Decimal("12.50"), datetime.date(2025, 3, 1), ("damaged", {1: "lamp"}), PNG)


def pages(count):
    RAN.append("pages")
    yield from (f"page {number}" for number in range(count))


def refund(url, order_id, cents, key):
    RAN.append("refund")
    with client(url) as http:
        return http.post("/refunds", json={"order_id": order_id, "cents": cents}).json()


def chat(http, messages, **more):
    reply = http.post("/v1/chat/completions", json={"model": "scripted", "messages": messages, **more})
    return reply.text if more.get("stream") else reply.json()["choices"][0]["message"]


def settle(url):
    """A model, a read, and an effect that has a call inside it."""
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"Ticket {uuid.uuid4()}: A3"},
    ]
    with client(url) as http:
        while (message := chat(http, messages)).get("tool_calls"):
            [call] = message["tool_calls"]
            arguments = json.loads(call["function"]["arguments"])
            try:
                if call["function"]["name"] == "refund":
                    result = refund(url, **arguments, key="refund-A3")
                else:
                    result = get_order(**arguments).price
            except TimeoutError:
                result = "timed out"
            messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": str(result)}]
    return message["content"]


def streams(url):
    with client(url) as http:
        question = [{"role": "user", "content": "Say café"}]
        frames = chat(http, question, stream=True, stream_options={"include_usage": True})
        deltas = (json.loads(line[6:])["choices"] for line in frames.splitlines() if line[6:7] == "{")
        with http.stream("GET", "/frames") as reply:
            binary = b"".join(reply.iter_bytes())
    return ["".join(choices[0]["delta"].get("content") or "" for choices in deltas if choices), binary.hex()]


def bodies(url):
    """Every form of a request and of a reply, every mark of a delta, a secret and the scratch folder."""
    with client(url) as http:
        got = [http.get(path).content.hex() for path in ("/image", "/page", "/indented", "/empty")]
        for notes in (RULES, RULES + "And be brief."):
            http.put(
                "/notes", json={"notes": notes, "odd": {"$same": True}, "in": os.environ["HARNESS_SCRATCH"]}
            )
        http.post("/form", data={"name": "Ada", "password": "made-up-password-0123"})
        http.post("/upload", files={"photo": ("lamp.png", PNG)}, data={"order": "A3"})
        http.post("/bytes", content=PNG)
        http.post("/text", content="plain words")
        try:
            http.get("/broken")
        except httpx.TransportError as error:
            got.append(type(error).__name__)
    return got


def functions():
    try:
        get_order("B7")
    except KeyError as error:
        return [repr(get_order("A3")), repr(error), *pages(2)]


class Size(enum.Enum):
    SMALL = "s"


class Point(NamedTuple):
    x: int
    y: int


class Receipt(pydantic.BaseModel):
    number: int
    size: Size
    note: str = ""


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


def typed():
    """A value for each way of tagging one."""
    return [
        *(
            Size.SMALL,
            Point(1, 2),
            Receipt(number=1, size=Size.SMALL),
            SimpleNamespace(a=1),
            {"$type": "mine"},
        ),
        *({1, 2}, frozenset("a"), range(3), deque([1], 2), OrderedDict(a=1), defaultdict(list, a=[1])),
        *(b"text", bytearray(PNG), float("inf"), 1 << 5000, 1j, Fraction(1, 3), uuid.UUID(int=7)),
        *(
            datetime.datetime(2025, 3, 1, 9, tzinfo=datetime.UTC),
            datetime.time(9),
            datetime.timedelta(1, 2, 3),
        ),
        *(Path("a/b"), PureWindowsPath("c:/a"), ipaddress.ip_address("192.0.2.1")),
    ]


def look_up(what):
    RAN.append("look_up")
    if what == "error":
        raise Declined(51)
    return typed() if what == "values" else httpx.Response(201, json={"ok": True})


def values():
    """It also leaves a generator before its end."""
    with closing(pages(3)) as listed:
        first = next(listed)
    try:
        look_up("error")
    except Declined as error:
        reply = look_up("response")
        return [first, str(error), error.code, reply.status_code, reply.json(), look_up("values")]


def mcp(url):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "c", "version": "1"}}
    calls = [
        ("initialize", hello),
        ("tools/list", {}),
        ("tools/call", {"name": "stock", "arguments": {"item": "lamp"}, "_meta": {"progressToken": 7}}),
        ("resources/read", {"uri": "shop://absent"}),
    ]
    got = []
    with client(url) as http:
        http.headers["accept"] = "application/json, text/event-stream"
        for number, (method, params) in enumerate(calls):
            text = http.post(
                "/mcp", json={"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            ).text
            http.headers["mcp-protocol-version"] = hello["protocolVersion"]
            lines = [line.removeprefix("data:") for line in text.splitlines() if "{" in line]
            got += [json.loads(line) for line in lines]
    return got


def everything(url):
    return {"streams": streams(url), "bodies": bodies(url), "functions": functions(), "mcp": mcp(url)}


def set_up(folder):
    """The state that `file_report` begins with."""
    write(folder / "out/report.txt", "draft\n")
    write(folder / "out/stale.txt", "old\n")
    (folder / "out").chmod(0o755)
    with closing(sqlite3.connect(folder / "shop.db")) as db, db:
        db.execute("create table orders (id integer primary key, status text, photo blob)")
        db.execute("insert into orders values (3, 'open', ?)", [PNG])


def file_report(folder):
    with harness.intent("close the order"):
        write(folder / "out/report.txt", "A3 is refunded\n")
        write(folder / "out/receipt.txt", "1250\n")
        (folder / "out/stale.txt").unlink()
        with closing(sqlite3.connect(folder / "shop.db")) as db, db:
            db.execute("update orders set status = 'done'")


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(0o644)


def watched(folder):
    return [folder / "out", folder / "shop.db", harness.Command(["echo", "steady"])]


OPTIONS = {
    "reads": [get_order, pages, look_up],
    "effects": [harness.Effect(refund, identity=["order_id"], key="key", skip=["url"])],
    "volatile": ["uuid"],
}
