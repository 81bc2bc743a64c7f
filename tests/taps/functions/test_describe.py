import functools
import io
import json
import logging
import re
import socket
import sqlite3
import threading
import types
from array import array

import httpx
import openai
import pytest

from harness.taps.functions import describe, name_of


class Ticket:
    def __init__(self, title, cents=0):
        self.title = title
        self._cents = cents
        self._cache = object.__hash__(self)

    @property
    def cents(self):
        return self._cents

    def close(self):
        self.title = "closed"


def test_clients_are_described_by_their_type_alone():
    class Shop:
        def __init__(self, http):
            self.http, self.calls = http, 7

        def close(self):
            self.http.close()

    database = sqlite3.connect(":memory:")
    with socket.socket() as sock, httpx.Client() as http, openai.OpenAI(api_key="unused") as client:
        for thing in (sock, http, client, database, Shop(http), threading.Event(), logging.getLogger("a")):
            assert describe(thing) == {"$type": name_of(type(thing))}
    database.close()


class Query:
    def __init__(self, text):
        self.text, self.lock, self.itself = text, threading.Lock(), self


class Money:
    def __init__(self, amount):
        self.currency, self._amount, self._api_key = "EUR", amount, "hunter2-hunter2"


def pay(money):
    return "paid"


def test_a_private_attribute_tells_calls_apart(tape):
    tape.round_trip(lambda: pay(Money(1250)), effects=[pay])
    assert "_amount" in tape.miss(lambda: pay(Money(12)), effects=[pay])
    assert "hunter2" not in tape.path.read_text()
    tape.replay(lambda: pay(Money(12)), effects=[pay], volatile=["$.._amount"]).expect.completed()


class Hidden:
    def __init__(self, text):
        self.__text = text


@pytest.mark.parametrize(
    "make",
    [
        Query,
        Hidden,
        Ticket,
        lambda text: Ticket("same", text),
        lambda text: array("b", text.encode()),
        lambda text: memoryview(text.encode()),
        lambda text: {text: 1}.keys(),
        lambda text: types.MappingProxyType({"k": text}),
        lambda text: functools.partial(print, text),
        lambda text: httpx.Request("POST", "https://example.test", content=text),
        lambda text: slice(text),
        io.StringIO,
        re.compile,
        ValueError,
    ],
)
def test_descriptions_are_equal_only_for_equal_data(make):
    first, second = make("a"), make("a")
    assert describe(first) == describe(second) != describe(make("b"))


def test_describing_does_not_consume_an_iterator():
    items = iter([1, 2])
    describe(items)
    assert list(items) == [1, 2]


def test_a_dense_graph_is_described_once():
    nodes = [types.SimpleNamespace(n=n) for n in range(30)]
    for node in nodes:
        node.peers = list(nodes)
    assert json.dumps(describe(nodes[0])).count("SimpleNamespace") == 30
