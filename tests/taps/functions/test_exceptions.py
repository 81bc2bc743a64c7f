import builtins
import dataclasses
import email.message
import io
import json
import sqlite3
import ssl
import subprocess
import threading
import urllib.error

import anthropic
import httpx
import httpx2
import openai
import pydantic
import pytest
import requests

from harness.core.exchange import Raised
from harness.taps.functions import Unstorable, decode_error, encode_error, name_of


def again(error):
    raised = encode_error(error)
    copy = decode_error(dataclasses.replace(raised, state=json.loads(json.dumps(raised.state))))
    assert (type(copy), str(copy)) == (type(error), str(error))
    return copy


def caught(action):
    with pytest.raises(Exception) as info:
        action()
    return info.value


class Declined(Exception):
    def __init__(self, order, *, code):
        super().__init__(f"{order} was declined")
        self.code = code
        self.lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class OutOfStock(Exception):
    sku: str


class Busy(Exception):
    def __init__(self, lock):
        self.lock = lock

    def __str__(self):
        return f"locked: {self.lock.locked()}"


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (ValueError("plain"), []),
        (ValueError(), []),
        (KeyError("a"), []),
        (KeyError((1, 2)), []),
        (FileNotFoundError(2, "No such file", "a.txt"), ["errno", "strerror", "filename", "filename2"]),
        (OSError("no number"), ["errno"]),
        (SystemExit(3), ["code"]),
        (StopIteration(4), ["value"]),
        (ImportError("no", name="thing"), ["name", "msg"]),
        (caught(lambda: b"\xff".decode()), ["object", "start", "reason"]),
        (caught(lambda: json.loads("{")), ["pos", "lineno", "doc"]),
        (caught(lambda: compile("a b", "f", "exec")), ["lineno", "text"]),
        (caught(lambda: threading.nothing), ["name"]),
        (sqlite3.OperationalError("locked"), []),
        (ssl.SSLError(1, "bad record"), ["errno"]),
        (subprocess.CalledProcessError(2, ["ls"], b"out", b"err"), ["returncode", "cmd", "stdout", "stderr"]),
        (subprocess.TimeoutExpired("ls", 5), ["timeout"]),
        (Declined("A3", code=402), ["code"]),
        (OutOfStock("A3"), ["sku"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_exception_comes_back_whole(error, attributes):
    copy = again(error)
    for name in ["args", *attributes]:
        assert getattr(copy, name) == getattr(error, name)


def test_a_lone_message_needs_no_state():
    assert encode_error(ValueError("plain")) == Raised("builtins:ValueError", "plain")


def test_groups_causes_and_notes_are_kept():
    group = ExceptionGroup("both", [KeyError("a"), ExceptionGroup("inner", [Declined("A3", code=1)])])
    group.__cause__ = urllib.error.URLError(ConnectionRefusedError(111, "refused"))
    group.add_note("try later")
    copy = again(group)
    assert repr(copy) == repr(group)
    assert (copy.__cause__.reason.errno, copy.__notes__) == (111, ["try later"])


def test_an_exception_that_is_its_own_cause_is_stored():
    error = ValueError("loop")
    error.__cause__ = error
    again(error)


def test_text_that_needs_an_unstorable_attribute_is_kept_by_a_subclass():
    copy = decode_error(encode_error(Busy(threading.Lock())))
    assert isinstance(copy, Busy)
    assert (type(copy).__name__, str(copy)) == ("Busy", "locked: False")


def test_urllibs_error_keeps_its_body_for_both_readers():
    headers = email.message.Message()
    headers["Retry-After"] = "3"
    error = urllib.error.HTTPError("http://shop.test/a", 429, "Slow down", headers, io.BytesIO(b"wait"))
    assert error.read(0) == b""
    copy = again(error)
    assert (copy.code, copy.url, copy.headers["retry-after"]) == (429, "http://shop.test/a", "3")
    assert copy.read() == error.read() == b"wait"


def refusal(library):
    request = library.Request("GET", "https://shop.test/a", headers={"authorization": "Bearer sesame"})
    return library.Response(429, headers={"retry-after": "3"}, json={"why": "busy"}, request=request)


def requests_error():
    response = requests.Response()
    response.request = requests.Request("GET", "https://shop.test/a", auth=("me", "sesame")).prepare()
    response.status_code, response.url, response._content = 429, "https://shop.test/a", b'{"why": "busy"}'
    response.headers["Retry-After"] = "3"
    return caught(response.raise_for_status)


@pytest.mark.parametrize(
    "error",
    [
        caught(refusal(httpx).raise_for_status),
        caught(refusal(httpx2).raise_for_status),
        openai.RateLimitError("slow down", response=refusal(httpx2), body={"code": "rate"}),
        anthropic.RateLimitError("slow down", response=refusal(httpx2), body=None),
        requests_error(),
    ],
    ids=lambda error: name_of(type(error)),
)
def test_a_status_error_has_a_usable_response_and_no_credentials(error):
    copy = again(error)
    response = copy.response
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    assert (response.json(), str(copy.request.url)) == ({"why": "busy"}, "https://shop.test/a")
    assert "authorization" not in repr(encode_error(error)).lower()


class Refund(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)
    order: str
    lines: list[int] = []

    @pydantic.field_validator("order")
    @classmethod
    def known(cls, order):
        raise ValueError("no such order")


@pytest.mark.parametrize(
    "action",
    [lambda: Refund(cents=0, order="A3"), lambda: Refund.model_validate_json('{"lines": 1}')],
)
def test_a_validation_error_keeps_its_problems(action):
    error = caught(action)
    assert again(error).json() == error.json()


BUILT_IN = [
    cls for cls in vars(builtins).values() if isinstance(cls, type) and issubclass(cls, BaseException)
]
OTHERS = [
    Declined,
    OutOfStock,
    Busy,
    subprocess.CalledProcessError,
    subprocess.TimeoutExpired,
    urllib.error.HTTPError,
    urllib.error.URLError,
    json.JSONDecodeError,
    httpx.ReadTimeout,
    requests.Timeout,
    openai.APITimeoutError,
    pydantic.ValidationError,
]


def test_any_class_can_be_built_from_a_message_alone():
    for cls in BUILT_IN + OTHERS:
        error = decode_error(Raised(name_of(cls), "injected"))
        assert isinstance(error, cls)
        assert "injected" in str(error), cls


@pytest.mark.parametrize(
    ("cls", "status"), [(httpx.HTTPStatusError, 500), (requests.HTTPError, 500), (openai.RateLimitError, 429)]
)
def test_an_injected_status_error_has_a_response(cls, status):
    assert decode_error(Raised(name_of(cls), "injected")).response.status_code == status


@pytest.mark.parametrize("name", ["os:system", "subprocess:Popen", "builtins:dict", "shop.gone:Error"])
def test_only_exception_classes_are_built(name):
    with pytest.raises(Unstorable, match=name):
        decode_error(Raised(name, "true"))


def test_a_new_attribute_is_reported():
    with pytest.raises(Unstorable, match="new: code"):
        decode_error(Raised(name_of(Declined), "no", {"missing": ["lock"]}))
