"""A refresh of an agent whose undeclared tools run, and make their effects over HTTP."""

import pytest

from tests.refresh.store import LOOK, PAY, converse, request

pytestmark = pytest.mark.slow


def clerk(store, prompt):
    def get_order(order_id):
        return request(f"{store.url}/orders/{order_id}")

    def refund(order_id, cents):
        return request(f"{store.url}/refunds", {"order_id": order_id, "cents": cents})

    tools = {"get_order": get_order, "refund": refund}
    return lambda: converse(store.url, prompt, lambda name, given, _: tools[name](**given), names=tools)


def test_a_refresh_sees_the_effects_inside_a_tool(run, store, capsys):
    run("missing", clerk(store, "Be breif"))
    assert len(run("missing", clerk(store, "Be breif")).effects) == 1
    assert store.calls() == []
    assert len(run("missing", clerk(store, "Be brief")).effects) == 1
    assert store.calls() == ["model"] * 3

    store.plan = [LOOK, PAY, PAY]
    capsys.readouterr()
    assert len(run("missing", clerk(store, "Pay twice"), allow_effects=True).effects) == 2
    assert store.calls().count("POST /refunds") == 1
    assert "Ran 1 effect for real" in capsys.readouterr().err
