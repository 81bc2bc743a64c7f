"""Checks on money, calls and tokens. With the scripted prices a call costs $0.002 and uses 120 tokens."""

import time
from decimal import Decimal

import pytest

from harness import CheckFailed, UsageError
from harness.report.spend import summarise
from harness.store import journals
from tests.engine.agents import MODEL_PATH, PRICES, by_httpx, chat, parrot, prompt
from tests.support.provider import say
from tests.support.server import RESET, Answer


def asks(model, times):
    return lambda: [chat(model, str(number)) for number in range(times)]


@pytest.mark.parametrize(
    ("check", "limit", "words"),
    [
        ("spend_under", 0.006, r"3 model calls cost \$0.006, not under \$0.006"),
        ("calls_under", 3, r"3 calls \(3 to the model, 0 to tools\), not under 3"),
        ("tokens_under", 360, r"360 tokens \(300 in, 60 out\), not under 360"),
        ("rate_under", 3, "3 calls within 60 s from step 0, not under 3"),
    ],
)
def test_each_limit_is_strict_and_catches_one_call_more(tape, serve, check, limit, words):
    model = serve(parrot)
    getattr(tape.round_trip(asks(model, 2), prices=PRICES).expect, check)(limit).completed()
    with pytest.raises(CheckFailed, match=f"^{check}: .*{words}"):
        getattr(tape.round_trip(asks(model, 3), prices=PRICES).expect, check)(limit)


def test_a_replay_uses_the_recorded_price_unless_another_is_given_and_bills_nothing(tape, serve):
    agent = asks(serve(parrot), 2)
    assert tape.record(agent, prices=PRICES).billed == Decimal("0.004")
    run = tape.replay(agent)
    assert (run.spend, run.billed) == (Decimal("0.004"), 0)
    with pytest.raises(CheckFailed, match=r"cost \$0.04,"):
        tape.replay(agent, prices={"scripted": {"input": 100, "output": 500}}).expect.spend_under(0.005)


def test_an_unknown_price_fails_a_spend_check_until_it_is_given(tape, serve):
    agent = asks(serve(parrot), 1)
    run = tape.round_trip(agent)
    assert run.spend is None
    with pytest.raises(CheckFailed, match=r"price of scripted \(step 0\) is unknown. Give it in `prices`"):
        run.expect.tokens_under(121).spend_under(1000)
    tape.replay(agent, prices=PRICES).expect.spend_under(0.003)


UNKNOWN_USAGE = {
    "not reported": (lambda seen: say(seen, "Hi", usage=False), {}, "reports none"),
    "not streamed": (lambda seen: say(seen, "Hi", usage=False), {"stream": True}, "include_usage"),
    "dropped": (lambda seen: RESET, {}, "ended as dropped"),
}


@pytest.mark.parametrize(("respond", "settings", "words"), UNKNOWN_USAGE.values(), ids=UNKNOWN_USAGE)
def test_unknown_usage_in_one_call_fails_spend_and_token_checks(tape, serve, respond, settings, words):
    import httpx

    model, odd = serve(parrot), serve(respond)

    def agent():
        try:
            by_httpx(odd.url + MODEL_PATH, prompt("Hi", **settings))
        except httpx.TransportError:
            return chat(model, "Again")
        return chat(model, "And")

    run = tape.round_trip(agent, prices=PRICES)
    for check in (run.expect.spend_under, run.expect.tokens_under):
        with pytest.raises(CheckFailed, match=f"Cannot check that .* is under.*step 0 is unknown.*{words}"):
            check(10_000)


def test_a_model_in_an_unknown_format_does_not_seem_free(tape, serve):
    gateway = serve(lambda seen: {"answer": "Hi"})
    run = tape.round_trip(lambda: by_httpx(f"{gateway.url}/ask", {"question": "Hi"}))
    for check in (run.expect.spend_under, run.expect.tokens_under):
        with pytest.raises(CheckFailed, match=r"If POST .*/ask calls a model, its usage cannot be read"):
            check(10_000)


def test_a_call_that_the_provider_turned_away_counts_but_costs_nothing(tape, serve):
    model, busy = serve(parrot), serve(lambda seen: Answer({"error": {"message": "busy"}}, 429))
    run = tape.round_trip(lambda: [chat(busy, "Hi"), chat(model, "Hi")], prices=PRICES)
    run.expect.spend_under(0.0021).tokens_under(121)
    with pytest.raises(CheckFailed, match="2 calls to model"):
        run.expect.calls_under(2, "model")


def test_a_tool_counts_once_and_its_model_calls_are_paid_for(tape, serve):
    model, site = serve(parrot), serve(lambda seen: "ok")

    def research():
        return [by_httpx(site.url).decode(), by_httpx(site.url).decode(), chat(model, "Sum up")]

    for play in (tape.record, tape.replay):
        run = play(lambda: [chat(model, "Hi"), research()], reads=[research], prices=PRICES)
        run.expect.calls_under(4).calls_under(2, "tool").calls_under(2, research).called("tool", times=1)
        summary = summarise(journals.load(run.journal_path))
        assert (summary["model_calls"], summary["tool_calls"], run.spend) == (2, 1, Decimal("0.004"))
        for limit, target in [(3, None), (2, "model"), (2, "GET *"), (1, research)]:
            with pytest.raises(CheckFailed, match=f"made {limit} call"):
                run.expect.calls_under(limit, target)


def test_a_missed_call_is_not_in_the_table(tape, serve, tmp_path):
    model = serve(parrot)
    tape.record(asks(model, 1), prices=PRICES)
    tape.miss(asks(model, 2))
    journal = journals.load(max((tmp_path / ".harness" / "runs").iterdir()))
    assert len(journal.entries) == 2 and summarise(journal)["model_calls"] == 1


@pytest.mark.slow
def test_a_replay_does_not_raise_the_rate_but_a_pause_taken_out_does(tape, serve):
    slow = serve(lambda seen: time.sleep(0.2) or parrot(seen))
    tape.round_trip(asks(slow, 3)).expect.rate_under(2, per=0.15)

    site = serve(lambda seen: "ok")

    def agent(pause):
        return lambda: [time.sleep(pause) or by_httpx(f"{site.url}/{page}") for page in range(3)]

    tape.round_trip(agent(0.3)).expect.rate_under(2, "GET *", per=0.25)
    with pytest.raises(CheckFailed, match=r"within 0\.25 s"):
        tape.replay(agent(0)).expect.rate_under(2, "GET *", per=0.25)


def test_a_limit_that_could_prove_nothing_is_refused(tape, serve):
    expect = tape.record(asks(serve(parrot), 1), prices=PRICES).expect
    for usd in (0, float("inf"), float("nan"), "cheap", None):
        with pytest.raises(UsageError, match="US dollars above 0"):
            expect.spend_under(usd)
    for tool in ("refund", asks):
        with pytest.raises(UsageError, match="neither declared nor discovered"):
            expect.calls_under(1, tool)
