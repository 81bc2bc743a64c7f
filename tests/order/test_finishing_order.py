"""Calls that overlapped in a recording finish in the same order in a replay."""

import asyncio
import json
import shutil
import sys
import threading
import time
from concurrent import futures
from functools import partial

import httpx
import pytest

from harness import Mismatch
from tests.conftest import CHECKOUT
from tests.order import racers
from tests.order.pages import slow_page
from tests.order.racers import AGENTS, afetch, by_async_httpx, by_httpx, by_urllib, fetch
from tests.support.provider import say

TOOLS = {"reads": [fetch, afetch]}
LENGTHS = [0.16, 0.1, 0.14, 0.1, 0.12, 0.1]
"""The equal ones finish in any order, and too close together for milliseconds to tell."""


@pytest.fixture
def url(serve):
    return serve(slow_page).url


def assert_repeats(tape, agent, times=3, **options):
    recorded = tape.record(agent, **options).output
    assert [tape.replay(agent, **options).output for _ in range(times)] == [recorded] * times
    return recorded


def rewrite(tape, change):
    """Apply `change` to the record of each exchange."""
    records = [json.loads(line) for line in tape.path.read_text().splitlines()]
    for record in records:
        if "request" in record:
            change(record)
    tape.path.write_text("".join(json.dumps(record) + "\n" for record in records))


def take_hours(record):
    """With this, a replay that really waited would never end."""
    for name in record.keys() & {"duration", "ended"}:
        record[name] += 10_000


@pytest.mark.parametrize("name", AGENTS)
def test_in_process(tape, url, name):
    assert sorted(assert_repeats(tape, partial(AGENTS[name], url, LENGTHS), **TOOLS)) == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["threads, urllib", "tasks, httpx streams"])
def test_in_a_command(tape, url, name, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    command = [sys.executable, "-m", racers.__name__, name, url, *map(str, LENGTHS)]
    assert_repeats(tape, command, times=1)


@pytest.mark.slow
def test_the_tools_of_a_command(tape, serve, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    model = serve(lambda seen: say(seen, "Go on.")).url
    schema = {"type": "object", "properties": {"url": {}, "number": {}, "seconds": {}}}
    tools = [{"type": "function", "function": {"name": "fetch", "parameters": schema}}]
    request = json.dumps({"model": "scripted", "messages": [], "tools": tools}).encode()
    script = f"""
import urllib.request as web
from tests.order.racers import AGENTS
headers = {{"content-type": "application/json"}}
web.urlopen(web.Request("{model}/v1/chat/completions", {request}, headers)).read()
print(AGENTS["threads, functions"]("", {LENGTHS}))
"""
    assert len(tape.round_trip([sys.executable, "-c", script], reads=["fetch"]).exchanges) == 7


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed.")
def test_in_node(tape, url):
    script = f"""
        const order = [];
        Promise.all({LENGTHS}.map(async (seconds, number) => {{
          order.push(await (await fetch(`{url}/plain/${{number}}/${{seconds}}`)).text());
        }})).then(() => console.log(order));
    """
    assert_repeats(tape, ["node", "-e", script], times=2)


def test_a_cassette_without_end_times_is_ordered_by_its_durations(tape, url):
    agent = partial(AGENTS["threads, functions"], url, [0.3, 0.1, 0.2])
    recorded = tape.record(agent, **TOOLS).output
    rewrite(tape, lambda record: (record.pop("ended"), take_hours(record)))
    assert tape.replay(agent, **TOOLS).output == recorded


def in_turn(call, url, lengths):
    return [call(url, *job) for job in enumerate(lengths)]


def in_a_pool(call, url, lengths, size=3):
    with futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(partial(call, url), range(len(lengths)), lengths))


@pytest.mark.parametrize("call", [fetch, by_httpx, by_urllib])
@pytest.mark.parametrize("changed", [in_turn, partial(in_a_pool, size=2)])
def test_an_agent_that_now_overlaps_less_does_not_wait(tape, url, call, changed):
    lengths = [0.15, 0.1, 0.05]
    tape.record(partial(in_a_pool, call, url, lengths), **TOOLS)
    rewrite(tape, take_hours)
    assert tape.replay(partial(changed, call, url, lengths), **TOOLS).output == [0, 1, 2]


def test_a_dropped_call_is_reported_and_not_waited_for(tape, url):
    tape.record(partial(AGENTS["tasks, functions"], url, [0.15, 0.1, 0.05]), **TOOLS)
    rewrite(tape, take_hours)
    with pytest.raises(Mismatch, match="number=2"):
        tape.replay(partial(AGENTS["tasks, functions"], url, [0.15, 0.1]), **TOOLS)


@pytest.mark.parametrize("cancelled_when_recorded", [True, False])
@pytest.mark.parametrize("call", [afetch, by_async_httpx])
def test_the_first_one_wins(tape, url, call, cancelled_when_recorded):
    async def race(cancels=True):
        tasks = [asyncio.create_task(call(url, *job)) for job in enumerate([0.25, 0.05, 0.25])]
        done, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in losers if cancels else ():
            task.cancel()
        await asyncio.wait(tasks)
        return [task.result() for task in done]

    assert tape.record(partial(race, cancelled_when_recorded), **TOOLS).output == [1]
    assert tape.replay(race, **TOOLS).output == [1]


def test_a_call_that_the_agent_makes_after_a_pause_keeps_its_place(tape, url):
    def late(url, number, seconds):
        time.sleep(0.15 * number)
        return fetch(url, number, seconds)

    agent = partial(racers.threads_as_completed, late, url, [0.4, 0.01])
    assert assert_repeats(tape, agent, times=1, **TOOLS) == [1, 0]


def test_a_reply_waits_for_the_hedge_that_was_sent_before_it(tape, url):
    async def hedged():
        first = asyncio.create_task(afetch(url, 0, 0.25))
        done, _ = await asyncio.wait([first], timeout=0.1)
        return await (first if done else asyncio.gather(first, afetch(url, 1, 0.2)))

    assert assert_repeats(tape, hedged, times=1, **TOOLS) == [0, 1]


def test_the_stream_that_began_first_begins_first(tape, serve):
    url = serve(lambda seen: time.sleep(0.15 if "/0/" in seen.path else 0) or slow_page(seen)).url

    def first_piece(url, number, seconds):
        with httpx.stream("GET", f"{url}/stream/{number}/{seconds}", verify=False) as reply:
            for piece in reply.iter_raw():
                if piece.startswith(b"wait"):
                    began.append(number)

    def agent():
        began.clear()
        in_a_pool(first_piece, url, [0.04, 0.4])
        return list(began)

    began = []
    assert assert_repeats(tape, agent) == [1, 0]


def test_a_live_tool_keeps_its_place(tape, url):
    def either(url, number, seconds):
        return (by_httpx, fetch)[number](url, number, seconds)

    agent = partial(racers.threads_as_completed, either, url, [0.3, 0.1])
    assert assert_repeats(tape, agent, times=1, live=[fetch]) == [1, 0]


@pytest.mark.slow
def test_a_thread_that_never_sleeps_does_not_hold_the_calls(tape, url):
    def spin(done):
        while not done.is_set():
            pass

    def with_spinner():
        spinner = threading.Thread(target=spin, args=(done := threading.Event(),))
        spinner.start()
        try:
            return agent()
        finally:
            done.set()
            spinner.join()

    agent = partial(AGENTS["tasks, functions"], url, [0.15, 0.05, 0.1])
    recorded = tape.record(agent, **TOOLS).output
    assert tape.replay(with_spinner, **TOOLS).output == recorded


def race_then_fetch(name, url):
    return fetch(url, AGENTS[name](url, LENGTHS), 0)


@pytest.mark.parametrize("name", ["threads, httpx", "threads, urllib", "tasks, functions and httpx"])
@pytest.mark.parametrize("fault", ["delay@fetch", pytest.param("crash@fetch", marks=pytest.mark.slow)])
def test_under_a_fault_and_the_runs_clock(tape, url, name, fault):
    agent = partial(race_then_fetch, name, url)
    recorded = tape.record(agent, **TOOLS).output
    assert tape.replay(agent, **TOOLS, faults=fault, resume=agent).output == recorded


def test_a_delayed_call_loses_its_place(tape, url):
    def agent():
        order[:] = AGENTS["tasks, functions"](url, [0.05, 0.1, 0.15])

    order = []
    tape.record(agent, **TOOLS)
    tape.replay(agent, **TOOLS, faults="delay:60@afetch#1")
    assert order == [1, 2, 0]
