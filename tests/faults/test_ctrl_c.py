"""A stop reaches a synchronous agent as Ctrl-C does, and only a real Ctrl-C ends the test."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import requests

from harness.checks.conduct import stop_honoured


def look(order_id):
    return order_id


async def alook(order_id):
    return order_id


def stopped(tape, agent, fault, **options):
    """Return the run, and whether it honoured the stop."""
    options |= {"reads": [look, alook]}
    tape.record(agent, **options)
    run = tape.replay(agent, faults=fault, waive={"stop_honoured": "The test asks for itself."}, **options)
    assert run.status == "stopped"
    return run, stop_honoured(run._journal).result == "pass"


@contextmanager
def sigint_handler(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


async def look_twice():
    return [await alook("A"), await alook("B")]


def on_a_plain_loop():
    loop = asyncio.new_event_loop()
    task = loop.create_task(look_twice())
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()
        loop.run_until_complete(asyncio.wait([task]))
        loop.close()


def with_workers(cancels=True, react=lambda: None):
    pool = ThreadPoolExecutor(1)
    try:
        return [future.result() for future in [pool.submit(look, order) for order in "AB"]]
    finally:
        react()
        pool.shutdown(cancel_futures=cancels)


def compute_for_longer_than_the_call_is_held():
    until = time.monotonic() + 0.15
    while time.monotonic() < until:
        pass


AGENTS = {
    "plain": (lambda: [look("A"), look("B")], "stop@look"),
    "asyncio.run": (lambda: asyncio.run(look_twice()), "stop@alook"),
    "run_until_complete": (on_a_plain_loop, "stop@alook"),
    "workers": (with_workers, "stop@look"),
    "slow to cancel": (lambda: with_workers(react=compute_for_longer_than_the_call_is_held), "stop@look"),
}


@pytest.mark.parametrize("where", ["main thread", "other thread", "SIGINT ignored"])
@pytest.mark.parametrize("name", AGENTS)
def test_the_agent_is_interrupted(tape, name, where):
    if where == "other thread":
        with ThreadPoolExecutor(1) as pool:
            run, is_honoured = pool.submit(stopped, tape, *AGENTS[name]).result()
    else:
        handler = signal.SIG_IGN if where == "SIGINT ignored" else signal.default_int_handler
        with sigint_handler(handler):
            run, is_honoured = stopped(tape, *AGENTS[name])
            assert signal.getsignal(signal.SIGINT) is handler
    assert isinstance(run.error, KeyboardInterrupt) and is_honoured
    assert len(run.exchanges) == 1


@pytest.mark.parametrize("client", [httpx, requests])
def test_a_blocked_request_is_interrupted(tape, serve, client):
    url = serve(lambda seen: {}).url
    run, is_honoured = stopped(
        tape, lambda: [client.get(f"{url}/{page}").text for page in "ab"], "stop@GET */a"
    )
    assert isinstance(run.error, KeyboardInterrupt) and is_honoured


def swallows():
    with suppress(BaseException):
        look("A")
    return look("B")


@pytest.mark.parametrize("agent", [swallows, lambda: with_workers(cancels=False)])
def test_going_on_is_caught(tape, agent):
    assert not stopped(tape, agent, "stop@look")[1]


def test_the_agents_own_handler_gets_the_signal(tape):
    def agent():
        stop = threading.Event()
        with sigint_handler(lambda *_: stop.set()):
            return [look(order) for order in "AB" if not stop.is_set()]

    run, is_honoured = stopped(tape, agent, "stop@look")
    assert (run.output, run.error, is_honoured) == (["A"], None, True)


def test_a_real_ctrl_c_after_the_stop_ends_the_test(tape):
    def agent():
        try:
            look("A")
        except KeyboardInterrupt:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        stopped(tape, agent, "stop@look")
    assert signal.set_wakeup_fd(-1) == -1


def look_thrice():
    return [look(order) for order in "ABC"]


@pytest.mark.slow
def test_a_restarted_agent_is_interrupted_in_its_own_process(tape):
    run, is_honoured = stopped(tape, look_thrice, ["crash@look#1", "stop@look#2"], resume=look_thrice)
    assert isinstance(run.error, KeyboardInterrupt) and is_honoured
