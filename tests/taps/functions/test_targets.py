"""The target of a call is compared or refused: its `self`, its iterators, its files and its redacted ids."""

import hashlib
import json
import logging
import sqlite3
import tempfile
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from pydantic import BaseModel

from harness import CheckFailed, Effect
from tests.engine.agents import by_httpx, calls_once, tool_loop, trust


@dataclass
class Order:
    id: str

    def refund(self):
        return "ok"


class Invoice(BaseModel):
    number: str

    def refund(self):
        return self.model_dump()["number"][:0]


class Account:
    def __init__(self, owner):
        self._owner = {"name": owner}

    @property
    def name(self):
        return self._owner["name"]

    def refund(self):
        return [letter for letter in "ab" if letter in self.name][:0]


class Holder:
    def __init__(self, order_id):
        self.order = Order(order_id)

    def refund(self):
        return self.order.id[:0]


@pytest.mark.parametrize("make", [Order, lambda number: Invoice(number=number), Account, Holder])
def test_a_method_on_another_object_misses(tape, make):
    effects = [type(make("")).refund]
    tape.round_trip(lambda: make("A3").refund(), effects=effects)
    assert "[-A3-]{+B9+}" in tape.miss(lambda: make("B9").refund(), effects=effects)


class Table:
    @classmethod
    def drop(cls):
        return "dropped"


def test_a_class_method_on_another_class_misses(tape):
    users, orders = type("Users", (Table,), {}), type("Orders", (Table,), {})
    tape.round_trip(lambda: users.drop(), effects=[Table.drop])
    assert "[-Users-]{+Orders+}" in tape.miss(lambda: orders.drop(), effects=[Table.drop])


class Gateway:
    def __init__(self, folder):
        self.client = httpx.Client(verify=trust())
        self.lock, self.log = threading.Lock(), logging.getLogger("gateway")
        self.connection = None
        self.api_key, self.session_id = str(uuid.uuid4()), str(uuid.uuid4())
        self.ledger = Path(folder, "ledger.txt")
        self._cache = {}

    def pay(self, cents):
        with self.lock:
            self.connection = self.connection or sqlite3.connect(":memory:")
            self.log.debug("%s %s", self.client, len(self.api_key))
            self._cache[cents] = self.ledger.write_text(str(cents))
        return cents


def test_clients_credentials_folders_and_unused_attributes_are_no_miss(tape):
    def agent():
        with tempfile.TemporaryDirectory() as folder:
            gateway = Gateway(folder)
            paid = [gateway.pay(1), gateway.pay(2)]
            if gateway.connection:
                gateway.connection.close()
            return paid

    assert tape.round_trip(agent, effects=[Gateway.pay]).output == [1, 2]


def test_a_cassette_from_before_self_was_stored_still_replays(tape):
    tape.record(lambda: Order("A3").refund(), effects=[Order.refund])
    lines = [json.loads(line) for line in tape.path.read_text().splitlines()]
    del lines[1]["request"]["arguments"]["self"]
    tape.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert tape.replay(lambda: Order("A3").refund(), effects=[Order.refund]).output == "ok"


class Cart:
    def __init__(self, path=None):
        self.items, self.path = [], path

    def add(self, item):
        self._keep(item)
        if self.path:
            self.path.write_text(item)
        return "ok"

    def _keep(self, item):
        self.items.append(item)


def test_a_method_that_changes_self_is_refused_until_the_change_is_skipped(tape):
    with pytest.raises(CheckFailed, match=r"changes self.items in place.*skip=\['self.items'\]"):
        tape.record(lambda: Cart().add("lamp"), effects=[Cart.add])
    assert not tape.path.exists()
    for tool in (Cart.add, Cart().add):
        tape.round_trip(lambda: Cart().add("lamp"), effects=[Effect(tool, skip=["self.items"])])
    assert tape.record(lambda: Cart().add("lamp"), live=[Cart.add]).output == "ok"


class Shelf:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0


class Shop:
    def __init__(self):
        self.shelf = Shelf()

    def restock(self):
        with self.shelf.lock:
            self.shelf.count += 1


def test_a_lock_does_not_hide_a_change_to_the_data_beside_it(tape):
    with pytest.raises(CheckFailed, match=r"changes self\.shelf in place"):
        tape.record(lambda: Shop().restock(), effects=[Shop.restock])


@pytest.mark.slow
def test_a_discovered_method_that_changes_self_runs_or_is_refused(tape, serve, tmp_path):
    model = serve(calls_once("add", lambda text: {"item": text}))

    def agent(path):
        cart = Cart(path)
        tool_loop("openai", model, "lamp", [cart.add])
        return cart.items

    assert tape.round_trip(lambda: agent(None)).output == ["lamp"]
    with pytest.raises(CheckFailed, match=r"changes self\.items in place"):
        tape.record(lambda: agent(tmp_path / "cart.txt"))


class Unreadable:
    def tolist(self):
        raise RuntimeError("not loaded")


@dataclass
class Batch:
    ids: object


@pytest.mark.parametrize(
    "make",
    [
        lambda: filter(None, range(3)),
        lambda: (number for number in range(3)),
        lambda: {"ids": [iter([1])]},
        lambda: Batch(map(str, [1])),
        lambda: hashlib.sha256(b"a"),
        Unreadable,
    ],
)
def test_an_argument_that_cannot_be_compared_is_refused_before_the_tool_runs(tape, make):
    deleted = []

    def delete_all(ids):
        deleted.append(1)

    with pytest.raises(CheckFailed, match=r"'ids' cannot be matched.*skip=\['ids'\]"):
        tape.record(lambda: delete_all(make()), effects=[delete_all])
    assert deleted == []
    tape.round_trip(lambda: delete_all(make()), effects=[Effect(delete_all, skip=["ids"])])
    assert deleted == [1]


def send(what):
    return "sent"


def test_a_lambda_is_compared_by_its_code_and_what_it_captures(tape):
    def equal_to(number):
        return lambda row: row == number

    tape.round_trip(lambda: send(equal_to(3)), effects=[send])
    assert "[-3-]{+4+}" in tape.miss(lambda: send(equal_to(4)), effects=[send])
    equal, different = lambda row: row == 3, lambda row: row != 3
    tape.round_trip(lambda: send(equal), effects=[send])
    assert "code" in tape.miss(lambda: send(different), effects=[send])


def test_an_open_file_is_compared_by_its_bytes(tape, tmp_path):
    def upload(text):
        (tmp_path / "report").write_text(text)
        with (tmp_path / "report").open() as file:
            return send(file), file.read()

    assert tape.round_trip(lambda: upload("one"), effects=[send]).output == ("sent", "one")
    assert "digest" in tape.miss(lambda: upload("two"), effects=[send])


FIRST, SECOND = "9f86d081884c7d659a2feaa0c55ad015", "60303ae22b998861bce3b28f33eec1be"


def delete_object(key):
    return "deleted"


def list_objects():
    return [{"key": FIRST, "access_token": "made-up-0123456789-a"}, {"access_token": "made-up-0123456789-b"}]


@pytest.mark.parametrize("other", [SECOND, "logo.png"])
def test_a_redacted_id_is_not_stored_but_is_compared(tape, serve, other):
    site = serve(lambda seen: "ok")
    for delete in (delete_object, lambda key: by_httpx(f"{site.url}/cache?key={key}", method="DELETE")):
        tape.round_trip(lambda delete=delete: delete(FIRST), effects=[delete_object])
        assert FIRST not in tape.path.read_text()
        assert "key" in tape.miss(lambda delete=delete: delete(other), effects=[delete_object])


def test_a_key_that_is_a_credential_can_be_replayed_with_a_dummy(tape, serve, monkeypatch):
    site = serve(lambda seen: "ok")
    tape.record(lambda: by_httpx(f"{site.url}/?key={FIRST}"))
    assert tape.replay(lambda: by_httpx(f"{site.url}/?key=dummy")).output == b"ok"
    monkeypatch.setenv("MAPS_API_KEY", SECOND)
    assert tape.replay(lambda: by_httpx(f"{site.url}/?key={SECOND}")).output == b"ok"


def test_another_secret_from_the_same_reply_misses(tape):
    def agent(position):
        return send(list_objects()[position]["access_token"])

    tape.round_trip(lambda: agent(0), reads=[list_objects], effects=[send])
    assert "a reply gave" in tape.miss(lambda: agent(1), reads=[list_objects], effects=[send])
