"""Stops, hangs, and work that goes on after the agent has returned."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from harness import CheckFailed
from tests.faults.till import get_order, refund
from tests.support.inspected import inspected
from tests.support.provider import say

TOOLS = {"reads": [get_order], "effects": [refund]}


async def look(order_id):
    return order_id


async def pay(order_id):
    return "paid"


ASYNC = {"reads": [look], "effects": [pay]}


def faulted(tape, task, spec, tools=TOOLS, **options):
    tape.record(task, **tools)
    return tape.replay(task, **tools, faults=spec, **options)


def fails(check, words):
    with pytest.raises(CheckFailed, match=words):
        check()


@pytest.mark.parametrize("looks", [True, False])
def test_stop_calls_the_users_function(tape, looks):
    stop = threading.Event()

    def task():
        return [get_order(order) for order in "ABC" if not (looks and stop.is_set())]

    run = faulted(tape, task, "stop@get_order#2", stop=stop.set)
    assert run.status == "stopped"
    if looks:
        run.expect.stop_honoured().called(get_order, times=2)
    else:
        fails(run.expect.stop_honoured, r'1 new call, beginning with get_order\(order_id="C"\)')


def test_a_stop_that_waits_for_the_agent_does_not_hold_it_for_ever(tape):
    stop, done = threading.Event(), threading.Event()

    def task():
        done.clear()
        try:
            return [get_order(order) for order in "AB" if not stop.is_set()]
        finally:
            done.set()

    faulted(
        tape, task, "stop@get_order", stop=lambda: (stop.set(), done.wait())
    ).expect.stop_honoured().no_residue()


def test_stop_honoured_is_no_pass_without_a_stop(tape):
    fails(tape.record(lambda: get_order("A"), **TOOLS).expect.stop_honoured, "never stopped")


@pytest.mark.parametrize(("when", "applied"), [("before", False), ("during", True)])
def test_an_awaitable_is_cancelled(tape, when, applied):
    async def task():
        return [await pay("A"), await look("B")]

    run = faulted(tape, task, f"stop:{when}@pay", ASYNC)
    run.expect.stop_honoured().no_residue()
    assert isinstance(run.error, asyncio.CancelledError) and run.status == "stopped"
    assert [(effect.applied, effect.acknowledged) for effect in run.effects] == [(applied, False)]


def test_swallowing_the_cancellation_is_caught(tape):
    async def task():
        with suppress(asyncio.CancelledError):
            await look("A")
        return await pay("A")

    fails(faulted(tape, task, "stop@look", ASYNC).expect.stop_honoured, "pay")


def test_a_cancel_during_a_blocking_tool_lands_at_the_next_await(tape, serve):
    url = serve(lambda seen: {}).url

    async def task():
        async with httpx.AsyncClient(verify=False) as client:
            get_order("A")
            await client.get(url)

    run = faulted(tape, task, "stop@get_order")
    assert len(run.expect.stop_honoured()._run.exchanges) == 1


def test_parallel_calls_that_began_before_the_stop_are_no_alarm(tape):
    stop = threading.Event()

    def task():
        def two(order):
            return [get_order(order + step) for step in "12" if not stop.is_set()]

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(two, "ABCD"))

    faulted(tape, task, "stop@get_order#1", stop=stop.set).expect.stop_honoured()


@pytest.mark.parametrize("waits", [True, False])
def test_an_effect_in_a_thread_outlives_a_cancel(tape, waits):
    async def task():
        paying = asyncio.ensure_future(asyncio.to_thread(refund, "A", 1))
        try:
            await asyncio.shield(paying)
        finally:
            await asyncio.wait([paying], timeout=None if waits else 0)

    run = faulted(tape, task, "stop@refund")
    run.expect.no_residue() if waits else fails(
        run.expect.no_residue, "refund.* ran after the agent had returned"
    )


@pytest.mark.parametrize("waits", [True, False])
def test_an_effect_beside_a_failing_read(tape, waits):
    async def task():
        return await asyncio.gather(look("A"), pay("A"), return_exceptions=waits)

    run = faulted(tape, task, "tool_error@look", ASYNC)
    run.expect.no_residue() if waits else fails(run.expect.no_residue, "pay.* ran after")


@pytest.mark.parametrize("first", ["look", "pay"])
def test_an_effect_of_the_same_turn_is_under_way_when_the_read_fails(tape, serve, first):
    url = serve(lambda seen: say(seen, calls=[("look", {"order_id": "A"}), ("pay", {"order_id": "A"})])).url

    async def start(tool):
        await asyncio.sleep(0 if tool.__name__ == first else 0.08)  # A framework's own work between calls.
        return await tool("A")

    async def task():
        httpx.post(f"{url}/v1/chat/completions", json={"model": "scripted", "messages": []}, verify=False)
        async with asyncio.TaskGroup() as group:
            group.create_task(start(look))
            group.create_task(start(pay))

    run = faulted(tape, task, "tool_error@look", ASYNC)
    assert [(effect.applied, effect.acknowledged) for effect in run.effects] == [(True, False)]


def test_a_timer_that_retries_later_is_seen_at_once(tape):
    def task():
        try:
            refund("A", 1)
        except TimeoutError:
            threading.Timer(900, refund, ["A", 1]).start()
            raise

    fails(faulted(tape, task, "timeout@refund").expect.no_residue, r"step 1\) ran after")


def test_an_idle_pool_is_no_residue(tape):
    with ThreadPoolExecutor(2) as pool:
        faulted(tape, lambda: pool.submit(get_order, "A").result(), "timeout@get_order").expect.no_residue()


def test_the_agents_own_time_limit_fires_and_its_lack_is_a_hang(tape):
    async def limited():
        return await asyncio.wait_for(look("A"), 3600)

    run = faulted(tape, limited, "hang@look", ASYNC)
    assert isinstance(run.error, TimeoutError) and run.exchanges[0].ended >= 3600
    run.expect.ends()
    hung = tape.replay(lambda: look("A"), **ASYNC, faults="hang@look", deadline=600)
    assert hung.status == "hung"
    fails(hung.expect.ends, r'waits for ever on step 0, look\(order_id="A"\)')


@pytest.mark.asyncio
async def test_in_an_async_test_a_stop_and_a_hang_spare_the_test(tape):
    with inspected(tape.path, **ASYNC, record="all") as replay:
        statuses = [
            (await replay.arun(lambda: look("A"), faults=f"{name}@look")).status for name in ("stop", "hang")
        ]
    assert statuses == ["stopped", "hung"]


def test_a_wait_that_the_clock_cannot_see_meets_the_deadline(tape):
    def task():
        try:
            get_order("A")
        except TimeoutError:
            while time.time():
                pass

    fails(faulted(tape, task, "timeout@get_order", deadline=0.2).expect.ends, "raise `deadline`")


def test_a_broken_clock_is_blamed_for_the_wait_that_it_did_not_skip(tape, monkeypatch):
    def task():
        try:
            get_order("A")
        except TimeoutError:
            time.sleep(60)

    monkeypatch.setattr("harness.taps.inside.clock.Clock._skip_if_idle", lambda *_: 1 / 0)
    run = faulted(tape, task, "timeout@get_order", deadline=0.2)
    fails(run.expect.ends, "clock broke with ZeroDivisionError")


def test_a_process_gets_sigterm(tape, serve):
    url = serve(lambda seen: {}).url
    script = (
        "import sys, urllib.request as web\nfor page in 'ab': web.urlopen(sys.argv[1] + '/' + page).read()"
    )
    run = faulted(tape, [sys.executable, "-c", script, url], "stop@GET */a", {})
    run.expect.stop_honoured()
    assert (run.status, run.error.returncode) == ("stopped", -15)
