"""Reads that really run, to record a branch."""

from contextlib import suppress

import pytest

from harness import Inconclusive
from tests.faults import till


def look_and_refund(order_id):
    return till.refund(order_id, 1)


def falls_back(tool, arguments):
    with suppress(TimeoutError):
        return str(tool(**arguments))
    return f"Error: {look_and_refund('B7')}"


def test_an_effect_inside_one_runs_only_if_effects_are_allowed(shop):
    options = {"use": falls_back, "reads": [till.get_order, look_and_refund], "record": "branches"}
    with pytest.raises(Inconclusive, match="never really runs without `allow_effects`"):
        shop.run("timeout@get_order", **options)
    assert till.RAN == []
    # The read was cut off, so the branch does not hold it, and it is recorded afresh.
    shop.run("timeout@get_order", **options, allow_effects=True)
    assert till.RAN == ["refund"]


def test_a_read_that_was_interrupted_is_recorded_afresh(shop, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    options = {"use": falls_back, "reads": [till.get_order, look_and_refund], "record": "branches"}
    monkeypatch.setattr(till, "refund", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        shop.run("timeout@get_order", **options)
    monkeypatch.setattr(till, "refund", lambda *_: "nothing to refund")
    assert shop.run("timeout@get_order", **options).output == "The shop is down."
