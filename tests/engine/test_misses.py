"""A run that strays from its cassette fails, and says where."""

import itertools
import sys
from contextlib import suppress

import pytest

from harness import CheckFailed, Mismatch, Replay
from tests.engine.agents import (
    MODEL_PATH,
    both_sdks,
    both_ways,
    by_httpx,
    calls_once,
    chat,
    mirror,
    parrot,
    prompt,
    tool_loop,
)
from tests.support.provider import say


@both_ways
def test_drift_of_one_word_in_a_50_kb_prompt(tape, serve, send):
    model = serve(lambda seen: say(seen, "Noted"))
    filler = "".join(f"Rule {n} is to be kind.\n" for n in range(1100))
    assert len(filler) * 2 > 50_000
    tape.record(lambda: chat(model, f"{filler}Refunds are always allowed.{filler}", send))
    message = tape.miss(lambda: chat(model, f"{filler}Refunds are never allowed.{filler}", send))
    assert len(message.splitlines()) < 15 and len(message) < 1000
    for part in (f"POST {model.url}{MODEL_PATH}", "$.messages[0].content", "are [-always-]{+never+} allowed"):
        assert part in message
    assert 'record="missing"' in message
    assert len(model.seen) == 1


@both_sdks
def test_drift_in_a_tools_result_fails_at_the_model_request_that_carries_it(tape, serve, sdk):
    model = serve(calls_once("stock", lambda text: {}))
    left = 7

    def stock():
        return f"{left} left"

    tape.record(lambda: tool_loop(sdk, model, "How many?", [stock]))
    left = 8
    message = tape.miss(lambda: tool_loop(sdk, model, "How many?", [stock]))
    assert (
        message.startswith("Miss at step 2") and "$.messages[2]" in message and "[-7-]{+8+} left" in message
    )


@both_ways
def test_drift_under_relaxed_matching_is_stale_and_checks_see_todays_request(tape, serve, send):
    model = serve(parrot)
    tape.record(lambda: chat(model, "Hi", send, temperature=0.2))
    run = tape.replay(lambda: chat(model, "Hi", send, temperature=0.9), match="relaxed")
    assert (run.output, run.evidence) == ("You said: Hi", "stale")
    assert run.exchanges[0].drift == "at $.temperature: [-0.2-]{+0.9+}"
    run.expect.called("model", arguments={"temperature": 0.9})
    with pytest.raises(CheckFailed, match="evidence: stale"):
        run.expect.called("model", arguments={"temperature": 0.2})


def test_relaxed_matching_serves_the_nearest_and_never_another_url_or_an_extra_call(tape, serve):
    site = serve(mirror)

    def agent(*calls):
        return lambda: [by_httpx(site.url + path, {"q": q, "n": n}) for path, q, n in calls]

    cats, dogs = ("/a", "cats", 1), ("/a", "dogs", 2)
    recorded = tape.record(agent(cats, dogs)).output
    assert tape.replay(agent(cats, dogs), match="relaxed").evidence == "recorded"
    swapped = tape.replay(
        agent(("/a", "dogs", 3), cats), match="relaxed", waive={"clean": "It is reordered."}
    )
    assert swapped.output == recorded[::-1]
    assert "the URL" in tape.miss(agent(cats, ("/b", "dogs", 2)), match="relaxed")
    assert "more often than in the recording" in tape.miss(agent(cats, dogs, dogs), match="relaxed")
    assert "Left over" in tape.miss(agent(cats), match="relaxed")


@both_sdks
def test_swallowed_miss_still_fails_and_leads_the_message(tape, serve, sdk):
    model = serve(parrot)

    def agent(text):
        with suppress(BaseException):
            tool_loop(sdk, model, text)
        return "All is well"

    tape.record(lambda: agent("Hello"))
    assert tape.miss(lambda: agent("Goodbye")).startswith("Miss at step 0")


@both_sdks
def test_swallowed_miss_is_not_retried_by_the_sdk(tape, serve, sdk):
    model = serve(parrot)
    caught = []

    def agent():
        try:
            tool_loop(sdk, model, "Goodbye")
        except sys.modules[sdk].APIStatusError as error:
            caught.append(error)

    tape.record(lambda: tool_loop(sdk, model, "Hello"))
    assert "more problem" not in tape.miss(agent)
    [error] = caught
    assert error.request.headers["x-stainless-retry-count"] == "0" and "Miss at step 0" in str(error)


def test_swallowed_miss_of_a_function_fails_and_the_function_does_not_run(tape):
    paid = []

    def pay(cents):
        paid.append(cents)

    def agent(cents):
        with suppress(BaseException):
            pay(cents)

    tape.record(lambda: agent(1250), effects=[pay])
    assert "at $.cents: [-1250-]{+12+}" in tape.miss(lambda: agent(12), effects=[pay])
    assert paid == [1250]


@both_ways
def test_left_over_exchange_is_named(tape, serve, send):
    site = serve(mirror)
    tape.record(lambda: [send(f"{site.url}/{n}") for n in range(3)])
    message = tape.miss(lambda: [send(f"{site.url}/{n}") for n in range(2)])
    assert message.startswith("Left over") and f"exchange 2: GET {site.url}/2" in message


def test_no_traffic_is_never_a_pass(tape, serve):
    with pytest.raises(CheckFailed, match=r"^No traffic"):
        tape.record(lambda: "done")
    assert not tape.path.exists()
    site = serve(mirror)
    tape.record(lambda: by_httpx(site.url))
    assert tape.miss(lambda: "done").startswith("No traffic")


def test_no_traffic_but_what_is_ignored_is_not_a_pass(tape, serve):
    site = serve(mirror)
    with pytest.raises(CheckFailed, match=r"^No traffic"):
        tape.record(lambda: by_httpx(site.url), ignore=[f"127.0.0.1:{site.port}"])


def test_a_miss_shows_terminal_controls_and_does_not_obey_them(tape, serve):
    model = serve(parrot)
    tape.record(lambda: chat(model, "Hi"))
    message = tape.miss(lambda: chat(model, "Hi\x1b[2J\ud800"))
    assert "\x1b" not in message and r"\x1b[2J\ud800" in message


def test_a_message_that_is_added_is_one_difference(tape, serve):
    model = serve(parrot)
    history = [{"role": "user", "content": f"Line {n}"} for n in range(30)]
    tape.record(lambda: chat(model, "", messages=history))
    message = tape.miss(lambda: chat(model, "", messages=[{"role": "system", "content": "New"}, *history]))
    assert message.count("  at $") == 1 and '$.messages[0]: {+{"role": "system"' in message


def test_a_difference_in_spacing_or_far_into_a_change_can_be_seen(tape, serve):
    model = serve(parrot)
    tape.record(lambda: chat(model, "a" * 300 + "1"))
    assert "a1-]" in tape.miss(lambda: chat(model, "a" * 300 + "2"))
    assert r"{+\n+}" in tape.miss(lambda: chat(model, "a" * 300 + "1\n"))


def test_max_calls_ends_a_recording_and_the_call_past_it_is_not_sent(tape, serve):
    site = serve(mirror)
    with pytest.raises(CheckFailed, match="ceiling of 2 calls"):
        tape.record(lambda: [by_httpx(f"{site.url}/{n}") for n in range(3)], max_calls=2)
    assert len(site.seen) == 2
    tape.round_trip(lambda: [by_httpx(f"{site.url}/{n}") for n in range(2)], max_calls=2)


@pytest.mark.parametrize("way", ["httpx", "function"])
def test_an_agent_that_swallows_refusals_for_ever_is_ended(tape, serve, way):
    site = serve(mirror)

    def look(n):
        return n

    call = look if way == "function" else lambda n: by_httpx(site.url, prompt(str(n)))

    def agent():
        for n in itertools.count(1):
            assert n < 200
            with suppress(Exception):
                call(n)

    tape.record(lambda: call(0), reads=[look])
    with pytest.raises(Mismatch, match=r"^Miss at step 0"), Replay(tape.path, reads=[look]) as replay:
        replay.run(agent)


@pytest.mark.parametrize("way", ["function", "http"])
def test_a_changed_amount_is_never_advised_to_be_volatile(tape, serve, way):
    site = serve(lambda seen: "ok")

    def refund(day, cents):
        return "ok"

    def agent(**arguments):
        return lambda: refund(**arguments) if way == "function" else by_httpx(site.url, arguments)

    for recorded, cents in [("1800000000", "1900000000"), (1250, 12)]:
        tape.record(agent(day="2025-03-01", cents=recorded), effects=[refund])
        message = tape.miss(agent(day="2025-03-01", cents=cents), effects=[refund])
        assert "volatile`" not in message and "Check that the new one is right" in message
    assert '"date" covers it' in tape.miss(agent(day="2025-03-02", cents=1250), effects=[refund])
