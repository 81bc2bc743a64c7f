"""A pinned step keeps its recorded reply through every refresh."""

import pytest

import harness
from tests.refresh.store import LOOK, PAY, over_http, request

TOO_MUCH = ("refund", {"order_id": "A3", "cents": 125000})


@pytest.fixture
def incident(run, store):
    """Records a bad second turn. From then on the model behaves."""
    store.plan = [LOOK, TOO_MUCH]
    run("all", over_http(store, "first"))
    store.plan = [LOOK, PAY]


@pytest.mark.parametrize("pin", [2, "2", "model#2", ["model#2", 3]])
def test_the_bad_turn_survives_several_refreshes(run, store, tape, incident, pin):
    for prompt in ("second", "third"):
        run("missing", over_http(store, prompt), pin=pin)
        assert store.calls() == ["model", "model"]
        assert run("none", over_http(store, prompt), pin=pin).exchanges[3].arguments["cents"] == 125000
    before = tape.path.read_bytes()
    run("missing", over_http(store, "third"), pin=pin)
    assert (store.calls(), tape.path.read_bytes()) == ([], before)


def test_a_recording_from_scratch_keeps_it_too(run, store, incident):
    assert run("all", over_http(store, "second"), pin=2).exchanges[3].arguments["cents"] == 125000
    assert store.calls() == ["model", "GET /orders/A3", "POST /refunds", "model"]


@pytest.mark.parametrize("pin", [5, "model#4", "refnud", -1, True])
def test_a_pin_that_names_nothing_is_refused_before_any_call(run, store, incident, pin):
    with pytest.raises(harness.UsageError, match="pin"):
        run("missing", over_http(store, "second"), pin=pin)
    assert store.calls() == []


def test_a_pinned_reply_is_never_lost_silently(run, store, tape, incident):
    before = tape.path.read_bytes()
    with pytest.raises(harness.Mismatch, match="another format"):
        run("missing", over_http(store, "second", stream=True), pin=2)
    with pytest.raises(harness.CheckFailed, match=r'has moved.*pin="model#2"'):
        run("missing", lambda: request(f"{store.url}/news") and over_http(store, "third")(), pin=2)
    store.plan = []
    with pytest.raises(harness.CheckFailed, match="never reached the pinned step"):
        run("missing", over_http(store, "fourth"), pin=2)
    assert tape.path.read_bytes() == before
