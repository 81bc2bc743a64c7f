import contextlib
import functools
import json
import types

import pytest

from harness.core.errors import UsageError
from harness.taps.functions import name_of, resolve


def look_up(order):
    yield order


def passing_on(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Shop:
    def __call__(self): ...

    def refund(self): ...

    @classmethod
    def open(cls): ...


@pytest.mark.parametrize(
    "tool",
    [
        look_up,
        staticmethod(look_up),
        functools.partial(passing_on(look_up), "A3"),
        functools.lru_cache(passing_on(passing_on(look_up))),
        contextlib.contextmanager(look_up),
        types.SimpleNamespace(func=None, coroutine=look_up),
        types.SimpleNamespace(function=look_up),
        types.SimpleNamespace(fn=passing_on(look_up)),
    ],
)
def test_the_innermost_function_is_found(tool):
    assert resolve(tool) is look_up


def test_methods_and_callable_objects():
    assert resolve(Shop().refund) is Shop.refund
    assert resolve(Shop.open) is Shop.open.__func__
    assert resolve(Shop()) is Shop.__call__


def test_unwrapping_stops_where_it_would_miss_calls():
    for outer in (passing_on(len), functools.singledispatch(look_up)):
        assert resolve(outer) is outer


def test_a_name_is_imported():
    assert resolve("json:loads") is json.loads
    assert name_of(resolve("json.decoder:JSONDecoder.decode")) == "json.decoder:JSONDecoder.decode"


@pytest.mark.parametrize(
    ("tool", "advice"),
    [
        (len, "Pass a function written in Python"),
        (Shop, "Pass a function written in Python"),
        (None, "Pass a function written in Python"),
        (functools.partial(len), "Pass a function written in Python"),
        ("json", "module:function"),
        ("json:nothing", "does not exist"),
        ("no_such_module:f", "cannot be imported"),
    ],
)
def test_anything_else_is_a_usage_error(tool, advice):
    with pytest.raises(UsageError, match=advice):
        resolve(tool)
