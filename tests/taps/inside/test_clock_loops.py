"""Event loops."""

import asyncio
import threading
import time

import anyio
import pytest

from harness.taps.inside.scope import OUTSIDE, RunEnded, entered
from tests.taps.inside.test_clock_rig import HOUR, Proxy, Run, compute, pause


def test_timers_fire_in_order():
    async def agent():
        woke = []

        async def nap(hours):
            await asyncio.sleep(hours * HOUR)
            woke.append(hours)

        await asyncio.gather(nap(72), nap(1), nap(2))
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.Event().wait(), HOUR)
        return woke

    with Run() as run:
        assert asyncio.run(agent()) == [1, 2, 72]
    assert run.hours == 73


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_worker_threads_are_waited_for_and_skipped(to_thread):
    async def agent():
        assert await asyncio.wait_for(to_thread(compute), HOUR) == "done"
        assert await asyncio.wait_for(to_thread(pause), HOUR) == "done"
        await asyncio.wait_for(to_thread(time.sleep, HOUR), 2 * HOUR)

    with Run() as run:
        asyncio.run(agent())
    assert run.hours == 1


def test_a_loop_that_reads_from_the_proxy_times_out():
    async def agent(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET")
        assert await asyncio.wait_for(reader.read(9), HOUR) == b"part"
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(reader.read(9), HOUR)
        writer.close()

    with Proxy(b"part") as proxy, Run(proxy=proxy) as run:
        asyncio.run(agent(proxy.port))
    assert run.hours == 1


@pytest.mark.parametrize("for_ever", [anyio.sleep_forever, lambda: asyncio.to_thread(threading.Event().wait)])
def test_a_hung_loop_is_unwound_and_cleans_up(for_ever):
    cleaned = []

    async def agent():
        try:
            await for_ever()
        finally:
            await asyncio.sleep(HOUR)
            cleaned.append(True)

    with Run(holding=True) as run, pytest.raises(RunEnded):
        asyncio.run(agent())
    assert (run.hangs, run.skips, cleaned) == (1, [], [True])


def test_clean_up_that_hangs_is_unwound_too():
    async def agent():
        try:
            await anyio.sleep_forever()
        finally:
            await anyio.sleep_forever()

    with Run(holding=True) as run, pytest.raises(RunEnded):
        asyncio.run(agent())
    assert run.hangs == 1


def test_the_harnesss_tasks_share_the_loops_time():
    async def agent():
        await asyncio.sleep(HOUR)
        with entered(OUTSIDE):
            await asyncio.sleep(HOUR)

    with Run() as run:
        asyncio.run(agent())
    assert run.hours == 2


def test_a_running_loop_is_skipped_and_gets_real_time_back():
    async def test():
        loop = asyncio.get_running_loop()
        with Run() as run:
            await asyncio.sleep(5 * HOUR)
            left_over = loop.call_later(HOUR, print)
        assert left_over.when() - loop.time() == pytest.approx(HOUR, abs=HOUR / 2)
        return run.hours

    # The test's own time limit is in real time.
    assert asyncio.run(asyncio.wait_for(test(), HOUR)) == 5


def test_a_hang_spares_the_loop_of_an_async_test():
    async def test():
        loop = asyncio.get_running_loop()
        with Run(holding=True) as run:
            agent = asyncio.ensure_future(anyio.sleep_forever())
            run.on_hang = lambda: loop.call_soon_threadsafe(agent.cancel)
            await asyncio.wait([agent])
        return run.hangs, agent.cancelled()

    assert asyncio.run(asyncio.wait_for(test(), HOUR)) == (1, True)
