"""A timeout is skipped on whichever thread it runs, and beside a loop that polls a flag."""

import asyncio
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

from harness.runner.session import Session
from harness.taps.inside.compat import cpython

REPLY = {
    "output": {"message": {"role": "assistant", "content": [{"text": "Hello."}]}},
    "stopReason": "end_turn",
    "usage": {"inputTokens": 1, "outputTokens": 1, "totalTokens": 2},
}


@pytest.fixture
def ask(serve, monkeypatch):
    import boto3
    from botocore.config import Config

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    client = boto3.client(
        "bedrock-runtime",
        "us-east-1",
        endpoint_url=serve(lambda _: REPLY).url,
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=Config(read_timeout=3600),
    )
    messages = [{"role": "user", "content": [{"text": "Hi"}]}]
    yield lambda: client.converse(modelId="amazon.nova-lite-v1:0", messages=messages)["stopReason"]
    client.close()


@pytest.fixture
def skips(monkeypatch):
    made, skip = [], Session.skip
    monkeypatch.setattr(Session, "skip", lambda self, seconds: made.append(seconds) or skip(self, seconds))
    return made


async def poll(flag):
    while not flag.is_set():
        await asyncio.sleep(0.05)


def poll_in_thread(flag):
    while not flag.is_set():
        time.sleep(0.05)


async def beside_polls(ask):
    flag = threading.Event()
    polls = asyncio.gather(poll(flag), asyncio.to_thread(poll_in_thread, flag))
    answer = await asyncio.to_thread(ask)
    flag.set()
    await polls
    return answer


def on_a_loop_in_a_pool(ask):
    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, beside_polls(ask)).result()


def in_a_thread_pool(ask):
    with ThreadPool(2) as pool:
        return pool.apply(ask)


@pytest.fixture
def on_an_older_worker():
    tasks, results = queue.Queue(), queue.Queue()

    def work():
        while task := tasks.get():
            results.put(task())

    threading.Thread(target=work, daemon=True).start()
    yield lambda ask: tasks.put(ask) or results.get()
    tasks.put(None)


@pytest.mark.slow
def test_boto3_times_out_in_a_few_skips(tape, ask, skips, on_an_older_worker):
    tape.record(ask)
    for call in (on_a_loop_in_a_pool, in_a_thread_pool, on_an_older_worker):
        skips.clear()
        run = tape.replay(lambda call=call: call(ask), faults=["timeout@model#1"])
        assert (run.output, len(run.exchanges)) == ("end_turn", 2)
        assert 3590 < sum(skips) < 3610
        assert len(skips) < 50


def test_a_flag_is_noticed_at_the_next_poll(tape, url, skips):
    import httpx

    async def agent(seconds):
        httpx.get(url)
        flag = threading.Event()
        asyncio.get_running_loop().call_later(seconds, flag.set)
        await asyncio.wait_for(poll(flag), 7200)

    tape.record(lambda: agent(0))
    tape.replay(lambda: agent(3600))
    assert 3590 < sum(skips) < 3601
    assert len(skips) < 50


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("while not flag.is_set(): sleep(1)", True),
        ("while not (flag.is_set() or self.task.done()): time.sleep(self.pause)", True),
        ("while not flag.is_set(): sleep(1); renew()", False),
        ("while not flag.is_set(): sleep(1); self.ticks += 1", False),
        ("while not flag.is_set() and not self.expired: sleep(1)", False),
        ("while not flag.is_set() and time.time() < deadline: sleep(1)", False),
        ("for _ in range(9): flag.is_set() or sleep(1)", False),
        ("flag.is_set() or sleep(1)", False),
    ],
)
def test_only_a_loop_that_can_do_nothing_by_itself_counts_as_a_flag_poll(loop, expected):
    import dis

    code = compile(f"def poll():\n {loop}", "<poll>", "exec").co_consts[0]
    offset = next(step.offset for step in dis.get_instructions(code) if step.argval == "sleep")
    assert cpython.is_in_flag_poll(code, offset) is expected
