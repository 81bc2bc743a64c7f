"""Healthy work never times out, whoever does it. Each case then shows that skipping still works."""

import asyncio
import hashlib
import multiprocessing
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from harness.taps.inside.clock import foreign_threads, kernel
from harness.taps.inside.scope import OUTSIDE, entered
from tests.support.server import Answer, Server
from tests.taps.inside.test_clock_rig import GUARD, HOUR, Run, compute, pause, spawn

LIMIT = 30
"""Short beside an hour, and too long for a loaded machine to reach for real."""


@pytest.fixture(scope="module")
def server():
    with Server(lambda _: Answer(stream=[0.02, b"done"])) as server:
        yield server


def fetch(server):
    with socket.create_connection(("127.0.0.1", server.port), LIMIT) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
        return "done" if b"done" in b"".join(iter(lambda: sock.recv(999), b"")) else None


def nap(_):
    for _ in range(3):
        time.sleep(0.01)
    return "done"


WORK = {
    "nothing": lambda _: "done",
    "python": lambda _: compute(0.03),
    "extension": lambda _: hashlib.pbkdf2_hmac("sha256", b"a", b"b", 50_000) and "done",
    "unknown wait": lambda _: pause(0.03),
    "sleep": nap,
    "event": lambda _: threading.Event().wait(0.03) or "done",
    "socket": fetch,
}


@contextmanager
def new_thread():
    def submit(work):
        future = Future()
        spawn(lambda: future.set_result(work()))
        return future

    yield submit


@contextmanager
def old_pool():
    with ThreadPoolExecutor(2) as pool:
        pool.submit(int).result()
        yield pool.submit


@contextmanager
def old_worker(tasks, take):
    def serve():
        while task := take():
            task[1].set_result(task[0]())

    def submit(work):
        future = Future()
        tasks.put((work, future))
        return future

    thread = spawn(serve)
    yield submit
    tasks.put(None)
    thread.join()


def old_queue_worker():
    tasks = queue.Queue()
    return old_worker(tasks, tasks.get)


def old_simple_queue_worker():
    tasks = queue.SimpleQueue()
    return old_worker(tasks, tasks.get)


def old_poller():
    def take():
        while tasks.empty():
            time.sleep(0.01)
        return tasks.get()

    tasks = queue.Queue()
    return old_worker(tasks, take)


@contextmanager
def background_loop():
    loop = asyncio.new_event_loop()
    thread = spawn(loop.run_forever)
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@contextmanager
def old_loop():
    async def do(work):
        await asyncio.sleep(0.01)
        return work()

    with background_loop() as loop:
        yield lambda work: asyncio.run_coroutine_threadsafe(do(work), loop)


OLD = [old_queue_worker, old_simple_queue_worker, old_poller, old_loop]


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("worker", [new_thread, old_pool, *OLD])
def test_work_on_another_thread(worker, work, server):
    with worker() as submit, Run(holding=True) as run:
        for _ in range(2):
            assert submit(lambda: WORK[work](server)).result(LIMIT) == "done"
            time.sleep(HOUR)
    assert run.hours == 2


@pytest.mark.parametrize("worker", [old_simple_queue_worker, old_loop])
def test_work_on_an_old_thread_where_there_is_no_proc(worker, server, monkeypatch):
    monkeypatch.setattr(kernel, "AVAILABLE", False)
    monkeypatch.setattr(kernel, "_FUTEX_SYSCALL", None)
    test_work_on_another_thread(worker, "sleep", server)


async def async_fetch(server):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n")
    reply = await reader.read()
    writer.close()
    return reply


def test_a_real_connection_on_the_agents_loop(server):
    with Run(holding=True) as run:
        assert b"done" in asyncio.run(asyncio.wait_for(async_fetch(server), LIMIT))
    assert run.skips == []


def test_a_real_connection_on_an_old_loop(server):
    with background_loop() as loop, Run(holding=True) as run:
        assert b"done" in asyncio.run_coroutine_threadsafe(async_fetch(server), loop).result(LIMIT)
    assert run.skips == []


def test_a_worker_that_an_earlier_run_started(server):
    worker = old_queue_worker()
    with Run():
        submit = worker.__enter__()
        time.sleep(HOUR)
    with Run(holding=True) as run:
        for work in WORK.values():
            assert submit(lambda work=work: work(server)).result(LIMIT) == "done"
        time.sleep(HOUR)
    worker.__exit__(None, None, None)
    assert run.hours == 1


@pytest.mark.parametrize("has_baseline", [True, False])
def test_a_poller_gets_its_turn_before_every_timeout(has_baseline, monkeypatch):
    monkeypatch.setattr(foreign_threads, "POLL_BUDGET", 0)
    monkeypatch.setattr(foreign_threads, "WORK_TIMEOUT", 0)
    with ExitStack() as stack:
        submit = has_baseline and stack.enter_context(old_poller())
        with Run(holding=True) as run:
            with entered(OUTSIDE):
                submit = submit or stack.enter_context(old_poller())
            for _ in range(5):
                assert submit(lambda: "done").result(LIMIT) == "done"
    assert run.skips == []


def test_a_server_that_answers_by_another_way():
    called = queue.Queue()
    with Server(lambda _: called.put(compute(0.01)) or "") as server, Run(holding=True) as run:
        for _ in range(5):
            with socket.create_connection(("127.0.0.1", server.port)) as sock:
                sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
                assert called.get(timeout=LIMIT) == "done"
    assert run.skips == []


def test_a_pools_callback():
    done, go = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool, Run(holding=True) as run:
        pool.submit(go.wait).add_done_callback(lambda _: (pause(), done.set()))
        go.set()
        assert done.wait(LIMIT)
    assert run.skips == []


def test_an_old_workers_long_wait_does_not_delay_an_earlier_timeout():
    release = threading.Event()
    with old_queue_worker() as submit, Run(holding=True) as run:
        future = submit(lambda: release.wait(2 * HOUR))
        time.sleep(HOUR)
        release.set()
        assert future.result(LIMIT)
    assert run.hours == 1


def test_a_thread_that_has_only_changed_where_it_waits_stops_counting_as_working(monkeypatch):
    monkeypatch.setattr(foreign_threads, "WORK_TIMEOUT", 0.05)
    first, second = queue.SimpleQueue(), queue.SimpleQueue()

    def move():
        first.get()
        second.get()

    thread = spawn(move)
    with Run() as run:
        first.put(None)
        time.sleep(HOUR)
    second.put(None)
    thread.join()
    assert run.hours == 1


def test_idle_threads_do_not_stop_the_clock(server):
    stop = threading.Event()

    def poll():
        while not stop.is_set():
            time.sleep(0.01)

    idle = [spawn(poll), spawn(stop.wait), spawn(stop.wait, 10 * GUARD)]
    with old_pool(), old_queue_worker(), old_simple_queue_worker(), old_loop(), Run() as run:
        for _ in range(100):
            time.sleep(HOUR)
    stop.set()
    for thread in idle:
        thread.join()
    assert run.hours == 100


def start_child(run, code):
    """As the hook on `Popen` does, which these runs are without."""
    with entered(OUTSIDE):
        run.children.append(subprocess.Popen([sys.executable, "-c", code]))
    return run.children[-1]


def test_a_child_process():
    with Run(holding=True) as run:
        child = start_child(run, "import time; time.sleep(0.1)")
        assert child.wait(LIMIT) == 0
        time.sleep(HOUR)
    assert run.hours == 1


def test_a_child_that_has_exited_keeps_its_status():
    with Run() as run:
        child = start_child(run, "raise SystemExit(3)")
        time.sleep(HOUR)
        assert child.returncode is None
        assert child.wait() == 3


def test_a_process_pool_that_is_older_than_the_run():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()
        with Run(holding=True) as run:
            assert pool.submit(time.sleep, 0.05).result(LIMIT) is None
    assert run.skips == []
