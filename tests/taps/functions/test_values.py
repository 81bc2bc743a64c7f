import collections
import dataclasses
import datetime as dt
import enum
import functools
import io
import ipaddress
import json
import math
import pathlib
import subprocess
import sys
import threading
import types
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

import attrs
import httpx
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion

from harness.core.plain import plain
from harness.taps.functions import Unstorable, decode, describe, encode, name_of

T = TypeVar("T")


def stored(value):
    return json.loads(json.dumps(encode(value), allow_nan=False))


def again(value):
    return decode(stored(value))


class Colour(enum.Enum):
    RED = (255, 0, 0)


class Status(enum.StrEnum):
    PAID = "paid"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Sku(str):
    def __str__(self):
        return "not the content"


class Cents(int):
    pass


class Rows(list):
    pass


class Point(NamedTuple):
    x: int
    y: int


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    sku: str
    price: Decimal


@dataclasses.dataclass
class Order:
    lines: list
    total: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.lines.append("added once")
        self.total = len(self.lines)


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


@attrs.frozen
class Parcel:
    _weight: int


class Ticket:
    def __init__(self, title, cents=0):
        self.title = title
        self._cents = cents


class Address(pydantic.BaseModel):
    city: str = pydantic.Field(alias="City")


class Customer(pydantic.BaseModel, extra="allow"):
    address: Address
    site: pydantic.HttpUrl
    visits: int = 0
    _note: str = pydantic.PrivateAttr("")

    @pydantic.field_validator("visits")
    @classmethod
    def count_this_one(cls, visits):
        return visits + 1


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Tags(pydantic.RootModel[list[str]]):
    pass


class Login(pydantic.BaseModel):
    word: pydantic.SecretStr


VALUES = [
    (1, (2, [3])),
    {3, 1, 2},
    frozenset({(1, 2)}),
    {1: "a", (2, 3): "b", None: "c", "password": "d"},
    {"$type": "os:system", "value": {"$type": "tuple"}},
    b"text",
    bytes(range(256)),
    bytearray(b"\xff"),
    math.inf,
    -0.0,
    1 + 2j,
    range(1, 9, 2),
    dt.date(2026, 1, 2),
    dt.datetime(2026, 1, 2, 3, 4, 5, 6),
    dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    dt.time(1, 2, tzinfo=dt.UTC),
    dt.timedelta(days=-2, microseconds=5),
    Decimal("12.50"),
    Fraction(1, 3),
    uuid.UUID(int=7),
    pathlib.Path("a/b"),
    pathlib.PureWindowsPath("c:/a"),
    ipaddress.ip_interface("192.0.2.1/24"),
    Colour.RED,
    Status.PAID,
    Access.READ | Access.WRITE,
    Sku("A3"),
    Cents(5),
    Rows([1]),
    Point(1, 2),
    Order([Line("A3", Decimal(1))]),
    Box[int](1),
    Parcel(3),
    collections.OrderedDict(b=1, a=2),
    collections.defaultdict(list, a=[1]),
    collections.Counter("aab"),
    collections.deque([1], maxlen=2),
    types.SimpleNamespace(a=(1,)),
    Tags(["a"]),
    Page[Address](items=[Address(City="Oslo")]),
    pydantic.AnyUrl("https://example.test/a"),
    pydantic.PostgresDsn("postgres://a.test:1,b.test:2/db"),
    httpx.URL("https://example.test/?a=1"),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_its_own_type(value):
    copy = again(value)
    assert (type(copy), copy, repr(copy)) == (type(value), value, repr(value))
    assert describe(copy) == describe(value)


def test_nan_and_huge_numbers_are_valid_json():
    assert math.isnan(again(math.nan))
    assert again(-(10**5000)) == -(10**5000)


HASHABLE = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(max_size=3),
    st.sampled_from(["$type", "value", "fields", "entries"]),
    st.binary(max_size=3),
    st.datetimes(),
    st.timedeltas(),
)


@pytest.mark.slow
@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(
    st.recursive(
        HASHABLE,
        lambda inner: (
            st.lists(inner) | st.tuples(inner) | st.sets(HASHABLE) | st.dictionaries(HASHABLE, inner)
        ),
        max_leaves=8,
    )
)
def test_any_nesting_comes_back(value):
    assert again(value) == value
    json.dumps(plain(encode(value)))


def test_json_stays_as_it_is_and_the_rest_is_readable():
    assert json.dumps(encode({"b": [1, None], "a": 1.0})) == '{"b": [1, null], "a": 1.0}'
    assert encode(Line("A3", b"text")) == {
        "$type": name_of(Line),
        "fields": {"sku": "A3", "price": {"$type": "bytes", "value": "text"}},
    }
    assert encode({10, 9, "b", "a"})["value"] == [9, 10, "a", "b"]


def test_plain_strips_the_tags():
    value = {
        1: (Line("A3", Decimal("1.5")), Status.PAID),
        "on": dt.date(2026, 1, 2),
        "tags": Tags(["a"]),
        "odd": {"$type": "x", "value": 1},
        "lock": threading.Lock(),
    }
    assert plain(describe(value)) == {
        "1": [{"sku": "A3", "price": "1.5"}, "paid"],
        "on": "2026-01-02",
        "tags": ["a"],
        "odd": {"$type": "x", "value": 1},
        "lock": "<_thread:lock>",
    }


def test_a_plain_object_keeps_all_its_attributes():
    ticket = Ticket("late", 5)
    assert vars(again(ticket)) == vars(ticket)


def test_a_model_is_not_validated_again_and_keeps_what_is_beside_its_fields():
    customer = Customer(address={"City": "Oslo"}, site="https://example.test", visits=1, tier="gold")
    customer._note = "careful"
    copy = again(customer)
    assert copy == customer
    assert (copy.visits, copy.tier, copy._note) == (2, "gold", "careful")
    assert copy.model_dump_json(by_alias=True) == customer.model_dump_json(by_alias=True)
    assert again(Customer(address={"City": "Oslo"}, site="http://a.test")).model_fields_set == {
        "address",
        "site",
    }


def test_a_secret_is_stored_only_as_a_mask():
    login = Login(word="open sesame")
    assert "sesame" not in json.dumps([encode(login), describe(login)])
    assert str(again(login)) == str(login)


def test_an_sdk_response_comes_back_in_a_new_process():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "hi"}}
    completion = ChatCompletion.construct(id="c", choices=[choice], model="m", novel={"a": 1})
    completion._request_id = "req_1"
    script = (
        "import json, sys, openai.types.chat; from harness.taps.functions import decode\n"
        "reply = decode(json.load(sys.stdin)); print(reply._request_id, reply.to_json(indent=None))"
    )
    text = json.dumps(encode(completion))
    child = subprocess.run([sys.executable, "-c", script], input=text, capture_output=True, text=True)
    assert child.stdout.strip() == f"req_1 {completion.to_json(indent=None)}", child.stderr


def test_a_local_class_is_found_by_hint_and_otherwise_the_newest_is_taken():
    def define():
        @dataclasses.dataclass
        class Local:
            n: int

        return Local

    older, newer = define(), define()
    assert decode(stored(older(1)), [older]) == older(1)
    assert decode(stored(older(1))) == newer(1)


def looped():
    items = []
    items.append(items)
    return items


def deep():
    return functools.reduce(lambda inner, _: [inner], range(5000), [])


class Handle:
    def __del__(self):
        pass


@pytest.mark.parametrize(
    "make",
    [threading.Lock, object, looped, deep, Handle, io.StringIO, lambda: len, lambda: iter([]), lambda: Order],
)
def test_what_cannot_be_built_again_is_unstorable_but_can_be_described(make):
    with pytest.raises(Unstorable):
        encode({"in": make()})
    assert json.dumps(describe(make())) == json.dumps(describe(make()))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("os:system", "not a class"),
        ("builtins:eval", "not a class"),
        ("subprocess:Popen", "__del__"),
        ("socket:socket", "not data"),
        ("builtins:type", "not data"),
        ("functools:partial", "can be called"),
        ("this:Anything", "not imported"),
        ("json:Gone", "does not exist"),
        ("nonsense", "cannot be built"),
        ("tuple", "does not fit"),
    ],
)
def test_a_hand_edited_tag_is_refused(name, cause):
    with pytest.raises(Unstorable, match=cause):
        decode({"$type": name, "fields": {"args": ["true"]}})
    assert "this" not in sys.modules


@pytest.mark.parametrize("value", [Line("A3", 1), Point(1, 2), Parcel(1), Address(City="Oslo"), Ticket("a")])
def test_changed_fields_are_named(value):
    tagged = stored(value)
    field = next(iter(tagged["fields"]))
    tagged["fields"]["former"] = tagged["fields"].pop(field)
    with pytest.raises(Unstorable, match=f"have changed since the recording .new: {field}"):
        decode(tagged)


def test_a_member_that_is_gone_is_named():
    with pytest.raises(Unstorable, match="no longer has the member BLUE"):
        decode({**stored(Colour.RED), "name": "BLUE"})


def test_the_package_imports_only_the_standard_library():
    script = "import sys, harness.taps.functions; print({'pydantic', 'httpx', 'asyncio'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
