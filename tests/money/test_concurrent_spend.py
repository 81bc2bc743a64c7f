"""`max_spend` under calls that overlap. What was paid for is counted by the server."""

import asyncio
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from decimal import Decimal

import httpx
import pytest

import harness
from harness.engine import reservations
from tests.support.provider import say

PRICES = {"m": {"input": 1000, "output": 0}}  # $0.10 for each call of 100 tokens.
CALLS = 12
COMMAND = """
import json, sys, urllib.request
from concurrent.futures import ThreadPoolExecutor

def ask(number):
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": str(number)}]}).encode()
    request = urllib.request.Request(sys.argv[1], body, {"content-type": "application/json"})
    urllib.request.urlopen(request).read()

with ThreadPoolExecutor(12) as pool:
    [pool.submit(ask, number) for number in range(12)]
"""


def body(number, **more):
    return {"model": "m", "messages": [{"role": "user", "content": str(number)}], **more}


def in_threads(url, calls=CALLS):
    with httpx.Client() as client, ThreadPoolExecutor(calls) as pool:
        return list(pool.map(lambda number: client.post(url, json=body(number)).status_code, range(calls)))


async def in_tasks(url):
    async with httpx.AsyncClient() as client:
        await asyncio.gather(*(client.post(url, json=body(number)) for number in range(CALLS)))


def in_a_forked_copy(url):
    process = multiprocessing.get_context("fork").Process(target=in_threads, args=(url,))
    process.start()
    process.join()


AGENTS = {
    "threads": lambda url: lambda: in_threads(url),
    "tasks": lambda url: lambda: asyncio.run(in_tasks(url)),
    "command": lambda url: [sys.executable, "-c", COMMAND, url],
    "forked copy": lambda url: lambda: in_a_forked_copy(url),
}


@pytest.fixture
def model(serve):
    def respond(seen):
        time.sleep(0.05)
        return say(seen, "ok")

    server = serve(respond)
    server.chat = server.url + "/v1/chat/completions"
    return server


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("way", AGENTS)
def test_only_the_call_that_crosses_the_ceiling_is_paid_beyond_it(tape, model, way):
    with pytest.raises(harness.CheckFailed, match=r"\$0.20 reached the ceiling of \$0.15"):
        tape.record(AGENTS[way](model.chat), max_spend=0.15, prices=PRICES)
    assert len(model.seen) == 2


def test_a_model_without_a_price_is_called_once(tape, model):
    with pytest.raises(harness.CheckFailed, match="cannot be enforced"):
        tape.record(lambda: in_threads(model.chat), max_spend=5)
    assert len(model.seen) == 1


def test_calls_that_had_to_wait_are_all_made_if_they_fit_and_then_replay(tape, model):
    run = tape.round_trip(lambda: in_threads(model.chat, 5), max_spend=0.55, prices=PRICES)
    assert (run.output, run.spend, len(model.seen)) == ([200] * 5, Decimal("0.5"), 5)


def test_a_run_far_below_its_ceiling_makes_all_its_calls_at_once(tape, serve):
    together = threading.Barrier(CALLS, timeout=20)
    server = serve(lambda seen: (together.wait(), say(seen, "ok"))[1])
    prices = {"m": {"input": 0.15, "output": 0.6}}
    run = tape.record(lambda: in_threads(server.url + "/v1/chat/completions"), max_spend=1, prices=prices)
    assert run.output == [200] * CALLS


@pytest.mark.parametrize(("ceiling", "paid"), [(0.15, 2), (0.45, 4)])
def test_streams_that_the_agent_has_not_read_yet_cause_no_deadlock(tape, model, monkeypatch, ceiling, paid):
    monkeypatch.setattr(reservations, "_SILENCE_IN_REPLY", 0.02)

    def agent():
        with httpx.Client() as client, ExitStack() as stack:
            opened = [client.stream("POST", model.chat, json=body(n, stream=True)) for n in range(4)]
            return [bool(stream.read()) for stream in [stack.enter_context(each) for each in opened]]

    with pytest.raises(harness.CheckFailed, match="in progress") if paid < 4 else nullcontext():
        tape.record(agent, max_spend=ceiling, prices=PRICES)
    assert len(model.seen) == paid


def test_a_blocking_call_on_the_event_loop_causes_no_deadlock(tape, model):
    async def agent():
        async with httpx.AsyncClient() as client:
            first = asyncio.create_task(client.post(model.chat, json=body(1)))
            await asyncio.sleep(0.01)
            return httpx.post(model.chat, json=body(2)).status_code, (await first).status_code

    assert tape.record(agent, max_spend=0.5, prices=PRICES).output == (200, 200)


@pytest.mark.parametrize("kind", ["fork", "trials", "branches"])
def test_forks_trials_and_branches_keep_to_their_budget(tape, model, kind):
    def agent():
        if httpx.post(model.chat, json=body("plan")).status_code != 200 or is_changed:
            in_threads(model.chat)

    is_changed = False
    tape.record(agent, prices=PRICES)
    is_changed = kind != "branches"
    model.seen.clear()
    with pytest.raises(harness.CheckFailed, match="ceiling"), harness.Replay(tape.path) as replay:
        if kind == "fork":
            replay.fork(agent, at=0, to="f", max_spend=0.25)
        elif kind == "trials":
            replay.trials(agent, lambda run: True, n=3, max_spend=0.25)
        else:
            replay.run(
                agent, faults=["status:500@model"], record="branches", max_spend=0.25
            ).expect.completed()
    assert len(model.seen) == 3
