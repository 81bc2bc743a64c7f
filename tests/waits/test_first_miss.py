"""A replay ends at its first miss, whatever the agent does about the error."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import requests

import harness

HOUR = 3600


def retry(get, url, tries):
    while True:
        try:
            tries.append(url)
            get(url).raise_for_status()
            return
        except Exception:
            time.sleep(HOUR)


async def aretry(url, tries):
    async with httpx.AsyncClient() as client:
        while True:
            tries.append(url)
            if (await client.get(url)).is_success:
                return
            await asyncio.sleep(HOUR)


def in_pool(work):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def through_a_queue(work):
    results = queue.Queue()
    threading.Thread(target=lambda: results.put(work())).start()
    results.get()


@pytest.mark.parametrize("get", [httpx.get, requests.get])
@pytest.mark.parametrize("call", [lambda work: work(), in_pool, through_a_queue])
def test_the_retry_ends_the_run_and_the_clean_up_completes(tape, url, call, get):
    def agent(path):
        stop = threading.Event()
        heart = threading.Thread(target=stop.wait)
        heart.start()
        try:
            call(lambda: retry(get, url + path, tries))
        finally:
            stop.set()
            heart.join()
            time.sleep(0.001)
            cleaned.append(path)

    tries, cleaned, before = [], [], set(threading.enumerate())
    tape.record(lambda: agent("/old"))
    assert tape.miss(lambda: agent("/new")).count("Miss at step") == 1
    assert tries == [f"{url}/old", f"{url}/new", f"{url}/new"]
    assert cleaned == ["/old", "/new"]
    for thread in set(threading.enumerate()) - before:
        if not thread.daemon:
            thread.join(10)
            assert not thread.is_alive()


@pytest.mark.parametrize("in_async_test", [False, True])
def test_an_async_agent_may_await_in_its_clean_up(tape, url, in_async_test):
    async def agent(path):
        try:
            await aretry(url + path, tries)
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(path)

    async def test():
        with harness.Replay(tape.path) as replay:
            await replay.arun(lambda: agent("/new"))

    tries, cleaned = [], []
    tape.record(lambda: agent("/old"))
    with pytest.raises(harness.Mismatch, match="Miss at step 0"):
        asyncio.run(test()) if in_async_test else tape.replay(lambda: agent("/new"))
    assert (len(tries), cleaned) == (3, ["/old", "/new"])


def test_a_thread_that_is_backing_off_does_not_outlive_the_run(tape, url):
    def agent(path, wait):
        threads.append(threading.Thread(target=retry, args=(httpx.get, url + path, tries)))
        threads[-1].start()
        threads[-1].join(wait)

    threads, tries = [], []
    tape.record(lambda: agent("/old", None))
    tape.miss(lambda: agent("/new", 60))
    threads[-1].join(10)
    assert not threads[-1].is_alive()


SENT = []


def send_alert():
    SENT.append("alert")


def test_no_live_tool_runs_after_a_miss(tape, url):
    def agent(path):
        httpx.get(url + path)
        send_alert()

    SENT.clear()
    options = {"effects": [send_alert], "live": [send_alert]}
    tape.record(lambda: agent("/old"), **options)
    tape.miss(lambda: agent("/new"), **options)
    assert SENT == ["alert"]


@pytest.mark.slow
def test_an_agent_that_never_calls_again_is_ended_too(tape, url):
    def agent(path):
        while not httpx.get(url + path).is_success:
            while True:
                pass

    tape.record(lambda: agent("/old"))
    assert "Miss at step 0" in tape.miss(lambda: agent("/new"))
