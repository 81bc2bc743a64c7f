"""The record modes, and calls made inside a tool."""

import itertools
from decimal import Decimal

import pytest

import harness
from tests.engine.agents import PRICES, by_httpx, chat
from tests.support.provider import last_user_text, say


@pytest.fixture
def model(serve):
    """Numbers its answers, so that each shows when it was paid for."""
    numbers = itertools.count()
    return serve(lambda seen: say(seen, f"{last_user_text(seen)}{next(numbers)}"))


def asks(model, prompts):
    return lambda: " ".join(str(chat(model, text)) for text in prompts)


def test_none_needs_a_cassette_and_never_sends_or_writes(tape, model):
    with pytest.raises(harness.HarnessError, match='record="all"'):
        tape.replay(asks(model, "a"))
    assert model.seen == [] and not tape.path.exists()
    tape.record(asks(model, "a"))
    before = tape.path.read_bytes()
    tape.miss(asks(model, "ab"))
    assert len(model.seen) == 1 and tape.path.read_bytes() == before


def test_all_keeps_only_the_new_answers(tape, model):
    tape.record(asks(model, "abc"))
    assert '"c2"' in tape.path.read_text()
    assert tape.round_trip(asks(model, "ab")).output == "a3 b4"
    assert '"c2"' not in tape.path.read_text()


def test_missing_pays_only_for_the_changed_call(tape, model):
    assert tape.replay(asks(model, "abc"), record="missing", prices=PRICES).output == "a0 b1 c2"
    run = tape.replay(asks(model, "axc"), record="missing")
    assert (run.output, run.spend, run.billed) == ("a0 x3 c2", Decimal("0.006"), Decimal("0.002"))
    assert tape.replay(asks(model, "axc")).output == "a0 x3 c2"
    tape.miss(asks(model, "abc"))


def test_missing_leaves_a_cassette_that_matches_and_drops_what_is_left_over(tape, model):
    tape.record(asks(model, "ab"))
    before = tape.path.read_bytes()
    tape.replay(asks(model, "ab"), record="missing")
    assert tape.path.read_bytes() == before
    tape.replay(asks(model, "a"), record="missing")
    assert tape.replay(asks(model, "a")).output == "a0" and len(model.seen) == 2


def test_a_failed_recording_keeps_the_cassette_and_missing_goes_on_from_its_draft(tape, model):
    tape.record(asks(model, "ab"))
    with pytest.raises(ZeroDivisionError):
        tape.record(lambda: asks(model, "a")() and 1 / 0)
    assert tape.replay(asks(model, "ab")).output == "a0 b1"
    assert tape.replay(asks(model, "ab"), record="missing").output == "a2 b3"
    assert tape.replay(asks(model, "ab")).output == "a2 b3"
    assert not list(tape.path.parent.glob("*draft*"))


def test_missing_does_not_repeat_a_recorded_effect_and_keeps_volatile_values_together(tape, model):
    sent = []

    def send(day):
        sent.append(day)
        return f"sent {day}"

    def agent(day, *more):
        return lambda: asks(model, [send(day) + " ", *more])()

    options = {"effects": [send], "volatile": "date"}
    tape.record(agent("2025-03-01"), **options)
    tape.replay(agent("2025-04-01", "on 2025-04-02 "), record="missing", **options)
    run = tape.replay(agent("2025-05-01", "on 2025-05-02 "), **options)
    assert run.output == "sent 2025-05-01 0 on 2025-05-02 1" and sent == ["2025-03-01"]


@pytest.fixture
def shop(serve, model):
    site = serve(lambda seen: "ok")

    def notify():
        return by_httpx(f"{site.url}/mail", {"to": "buyer"}).decode()

    def refund(cents):
        return [chat(model, "why"), by_httpx(f"{site.url}/refunds", {"cents": cents}).decode(), notify()]

    return site, refund, notify


def test_calls_inside_a_tool_are_its_children_and_no_second_effect(tape, model, shop):
    site, refund, notify = shop
    for record in ("all", "none", "missing", "none"):
        run = tape.replay(lambda: refund(5), effects=[refund, notify], prices=PRICES, record=record)
        assert [entry.parent for entry in run.exchanges] == [None, 0, 0, 0, 3]
        assert [effect.target for effect in run.effects] == ["refund"]
        assert (run.output, run.spend) == (["why0", "ok", "ok"], Decimal("0.002"))
    assert (len(model.seen), len(site.seen)) == (1, 2)


def test_children_survive_a_recording_that_goes_on_after_them(tape, model, shop):
    _, refund, notify = shop
    options = {"effects": [refund, notify], "prices": PRICES}
    tape.record(lambda: refund(5), **options)
    for record in ("missing", "none"):
        run = tape.replay(lambda: [refund(5), chat(model, "then")], record=record, **options)
        assert [entry.parent for entry in run.exchanges] == [None, 0, 0, 0, 3, None]
        assert run.spend == Decimal("0.004")


def test_a_childs_answer_is_not_served_to_the_agent_itself(tape, model, shop):
    _, refund, _ = shop
    tape.record(lambda: refund(5), effects=[refund])
    assert "Miss at step 4" in tape.miss(lambda: [refund(5), chat(model, "why")], effects=[refund])


@pytest.mark.parametrize("now", ["live", "undeclared"])
def test_a_tool_that_really_runs_has_its_own_calls_replayed_and_compared(tape, model, shop, now):
    site, refund, _ = shop
    tape.record(lambda: refund(5), effects=[refund])
    options = {"live": [refund]} if now == "live" else {}
    run = tape.replay(lambda: refund(5), **options)
    assert run.output == ["why0", "ok", "ok"] and len(run.effects) == 2
    assert "[-5-]{+6+}" in tape.miss(lambda: refund(6), **options)
    assert (len(model.seen), len(site.seen)) == (1, 2)


def test_a_childs_spend_counts_towards_the_ceiling_in_a_replay(tape, shop):
    _, refund, _ = shop
    tape.record(lambda: refund(5), effects=[refund], prices=PRICES)
    with pytest.raises(harness.CheckFailed, match="exceeded the ceiling"):
        tape.replay(lambda: refund(5), effects=[refund], max_spend=0.001)
