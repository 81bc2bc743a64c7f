"""Which targets `never_called` refuses, and how it compares arguments."""

from dataclasses import replace

import pytest

from harness import UsageError
from harness.checks import called
from harness.core.usage import Reading, ToolCall
from tests.checks.tables.journals import http, model, run, table

ORDER = http("POST", "/orders/7/?page=1&force=True&blank=", {"cents": 5, "notify": 1})
WITH_PORT = ORDER(request=replace(ORDER.request, url="https://shop.example:8443/orders/7"))
OFFERS = model(
    0, tools=[{"type": "function", "function": {"name": "pay", "parameters": {"properties": {"orders": {}}}}}]
)
ASKS = model(0)(reading=Reading(tool_calls=(ToolCall("c", "pay", "{}"),)))
DECLARED = {"functions": ("shop:pay",), "faults": ()}


@pytest.mark.parametrize(
    ("call", "route", "words"),
    [
        (ORDER, "POST orders", "matches no URL"),
        (ORDER, "PSOT *", "Did you mean POST"),
        (ORDER, "POST */orders/7", "trailing slash"),
        (ORDER, "POST */orders/{id}/", "placeholder"),
        (WITH_PORT, "POST https://shop.example/orders/7", "its port"),
    ],
)
def test_a_route_that_is_a_mistake_is_refused(call, route, words):
    with pytest.raises(UsageError, match=words):
        called.never_called(run(call), route, None)


test_never_called = table(
    called.never_called,
    {
        "an unusual method": ("pass", run(ORDER), "PURGE *", None),
        "a near word under another method": ("pass", run(ORDER), "PUT */order/7/", None),
        "a number in a query": ("fail", run(ORDER), "POST *", {"page": 1}),
        "a flag in a query": ("fail", run(ORDER), "POST *", {"force": True}),
        "a blank in a query": ("fail", run(ORDER), "POST *", {"blank": ""}),
        "a field beside a query": ("fail", run(ORDER), "POST *", {"cents": 5}),
        "true is not 1": ("pass", run(ORDER), "POST *", {"notify": True}),
        "a declared function's own argument": ("pass", run(OFFERS, **DECLARED), "pay", {"order": 1}),
        "a declared function that is only asked for": ("pass", run(ASKS, **DECLARED), "pay", None),
    },
)
