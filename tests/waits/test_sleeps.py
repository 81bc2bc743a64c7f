"""A clean replay skips the agent's waits. Each agent records with a short wait and replays with an hour's."""

import asyncio
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from time import sleep as imported_sleep

import anyio
import httpx
import pytest
import requests

import harness

HOUR = 3600


def in_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def in_pool(seconds):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(time.sleep, [seconds, seconds]))


def until_a_datetime(seconds):
    deadline = datetime.now(UTC) + timedelta(seconds=seconds)
    while datetime.now(UTC) < deadline:
        time.sleep(seconds / 3)


class Limiter:
    def __init__(self, clock=time.monotonic):
        self.clock = clock

    def wait(self, seconds):
        deadline = self.clock() + seconds
        while self.clock() < deadline:
            time.sleep(seconds / 3)


WAITS = {
    "time.sleep": lambda seconds: time.sleep(seconds),
    "an imported sleep": lambda seconds: imported_sleep(seconds),
    "asyncio": lambda seconds: asyncio.run(asyncio.sleep(seconds)),
    "anyio": lambda seconds: anyio.run(anyio.sleep, seconds),
    "an event": lambda seconds: threading.Event().wait(seconds),
    "a thread": lambda seconds: in_thread(lambda: time.sleep(seconds)),
    "a pool": in_pool,
    "a datetime": until_a_datetime,
    "a clock from before the run": Limiter().wait,
}


def seconds_taken(run):
    return run._journal.ended.at


@pytest.mark.parametrize("get", [httpx.get, requests.get])
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_between_polls_is_skipped_and_counts_on_the_runs_clock(tape, url, wait, get):
    def agent(seconds):
        get(url, timeout=30)
        WAITS[wait](seconds)
        return get(url, timeout=30).json()

    tape.record(lambda: agent(0.001))
    assert HOUR <= seconds_taken(tape.replay(lambda: agent(HOUR))) < 2 * HOUR


def test_nothing_stays_patched(tape, url):
    limiter, now = Limiter(), vars(datetime)["now"]
    before = limiter.clock
    tape.record(lambda: httpx.get(url).text)
    tape.replay(lambda: limiter.wait(HOUR) or httpx.get(url).text)
    assert abs(datetime.now(UTC).timestamp() - time.time()) < 60
    if time.monotonic is before:  # Otherwise an earlier test's thread is keeping the hooks in place.
        assert (limiter.clock, vars(datetime)["now"]) == (before, now)


def test_times_in_the_output_still_count_as_readings_of_the_clock(tape, url):
    def agent(seconds):
        httpx.get(url)
        time.sleep(seconds)
        return {"at": datetime.now(UTC).isoformat(), "timestamp": time.monotonic()}

    tape.record(lambda: agent(0.001))
    tape.replay(lambda: agent(HOUR)).expect.completed()


def test_an_async_test_and_a_conversation_skip_too(tape, url):
    async def agent(seconds):
        await asyncio.sleep(seconds)
        return httpx.get(url).text

    async def run(seconds, **options):
        with harness.Replay(tape.path, **options) as replay:
            return await replay.arun(lambda: agent(seconds))

    asyncio.run(run(0, record="all"))
    assert seconds_taken(asyncio.run(run(HOUR))) >= HOUR
    for seconds, record in ((0, "all"), (HOUR, "none")):
        with harness.Replay(tape.path, record=record) as replay, replay.conversation() as chat:
            chat.turn(lambda seconds=seconds: agent(seconds))
    assert seconds_taken(chat.run) >= HOUR


def test_sleeping_threads_keep_their_order(tape, url):
    def agent(unit):
        order = []

        def fetch(number):
            time.sleep(number * unit)
            order.append(httpx.get(f"{url}/{number}").url.path)

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(fetch, [2, 0, 1]))
        return sorted(order) if unit < 1 else order

    tape.record(lambda: agent(0.1))
    assert tape.replay(lambda: agent(HOUR)).output == ["/0", "/1", "/2"]


# Real work takes real time


def compute(seconds=0.2):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def poll_for(condition):
    """Return whether the condition came true within a minute."""
    return any(condition() or time.sleep(0.02) for _ in range(3000))


def a_thread_computes(_folder):
    done = threading.Event()
    threading.Thread(target=lambda: compute() or done.set()).start()
    return done.wait(60)


def a_child_sleeps(folder):
    child = subprocess.Popen(["sleep", "0.2"], cwd=folder)
    return poll_for(lambda: child.poll() is not None)


def a_detached_process_sleeps(folder):
    (folder / "done").unlink(missing_ok=True)
    subprocess.run("(sleep 0.5; touch done) &", shell=True, cwd=folder, check=True)
    return poll_for((folder / "done").exists)


def a_child_outlasts_its_timeout(_folder):
    try:
        subprocess.run([sys.executable, "-c", "import time; time.sleep(600)"], timeout=0.7)
    except subprocess.TimeoutExpired:
        return True
    return False


@pytest.mark.parametrize(
    "work", [a_thread_computes, a_child_sleeps, a_detached_process_sleeps, a_child_outlasts_its_timeout]
)
def test_no_time_is_skipped_during_real_work(tape, url, tmp_path, work):
    tape.record(lambda: httpx.get(url).is_success)
    run = tape.replay(lambda: httpx.get(url).is_success and work(tmp_path))
    assert run.output is True
    assert seconds_taken(run) < 30


def test_the_tests_own_timer_and_process_are_waited_for(tape, url):
    tape.record(lambda: httpx.get(url).is_success)
    approvals = queue.Queue()
    threading.Timer(0.3, approvals.put, [True]).start()
    assert tape.replay(lambda: httpx.get(url).is_success and poll_for(approvals.qsize)).output
    with subprocess.Popen(["sleep", "0.3"]) as child:
        assert tape.replay(lambda: httpx.get(url).is_success and child.wait(5) == 0).output


def test_a_heartbeat_keeps_its_pace(tape, url):
    def agent(work):
        beats, stop = [], threading.Event()

        def beat():
            while not stop.wait(10):
                beats.append(1)

        heart = threading.Thread(target=beat)
        heart.start()
        work()
        stop.set()
        heart.join()
        counts.append(len(beats))
        return httpx.get(url).text

    counts = []
    tape.record(lambda: agent(list))
    tape.replay(lambda: agent(compute))
    tape.replay(lambda: agent(lambda: time.sleep(605)))
    assert counts == [0, 0, 60]


def job_status():
    return "done"


def test_time_is_real_only_from_the_first_live_call_to_the_last(tape, url):
    def agent(seconds):
        time.sleep(seconds)
        job_status()
        httpx.get(url)
        began = uptime()
        time.sleep(0.2)
        waited.append(uptime() - began)
        job_status()
        httpx.get(url)
        time.sleep(seconds)

    def uptime():
        return time.clock_gettime(time.CLOCK_MONOTONIC)

    waited, options = [], {"reads": [job_status], "live": [job_status]}
    tape.record(lambda: agent(0), **options)
    assert seconds_taken(tape.replay(lambda: agent(HOUR), **options)) > 2 * HOUR
    assert min(waited) >= 0.19


def test_a_live_server_is_polled_in_real_time(tape, serve, url):
    def status(_):
        if not started:
            started.append(time.monotonic())
        return {"done": time.monotonic() - started[0] > 0.3}

    def agent():
        started.clear()
        httpx.get(url)
        return any(client.get(server.url).json()["done"] or time.sleep(0.1) for _ in range(20))

    started, server = [], serve(status)
    with httpx.Client() as client:
        assert tape.record(agent, live=[f"127.0.0.1:{server.port}"]).output
        assert tape.replay(agent, live=[f"127.0.0.1:{server.port}"]).output
