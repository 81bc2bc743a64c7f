"""Work on a shared thread belongs to the code that handed it over, in a run or outside any."""

import asyncio
import gc
import queue
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.pool import ThreadPool

import anyio.from_thread
import anyio.to_thread
import httpx
import pytest

from harness import CheckFailed, Replay, faults
from harness.taps.inside.scope import current
from harness.taps.inside.touches import Monitor


@pytest.fixture(scope="module", autouse=True)
def _hooks_go_with_the_work():
    """A run keeps its hooks while a task that it handed over exists, and a traceback may hold one."""
    submit = ThreadPoolExecutor.submit
    yield
    gc.collect()
    assert ThreadPoolExecutor.submit is submit


def settle(future, work):
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


# Each of these starts a worker, and yields a function that gives it work.


@contextmanager
def executor():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@contextmanager
def thread_pool():
    pool = ThreadPool(1)
    yield lambda work: pool.apply_async(work)
    pool.close()
    pool.join()


@contextmanager
def queue_worker():
    jobs = queue.Queue()

    def serve():
        for work in iter(jobs.get, None):
            work()

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    yield jobs.put
    jobs.put(None)
    thread.join()


@contextmanager
def portal():
    async def call(work):
        await asyncio.sleep(0)
        work()

    with anyio.from_thread.start_blocking_portal() as started:
        yield lambda work: started.start_task_soon(call, work)


@contextmanager
def anyio_worker():
    with anyio.from_thread.start_blocking_portal() as started:
        yield lambda work: started.start_task_soon(anyio.to_thread.run_sync, work)


class Worker:
    """A shared worker that starts on first use, as a module's own often does."""

    def __init__(self, start, stack):
        self._start = lambda: stack.enter_context(start())
        self._give = None

    def submit(self, work):
        self._give = self._give or self._start()
        future = Future()
        self._give(lambda: settle(future, work))
        return future

    def do(self, work):
        return self.submit(work).result(30)


@pytest.fixture(params=[executor, thread_pool, queue_worker, portal, anyio_worker])
def worker(request):
    with ExitStack() as stack:
        yield Worker(request.param, stack)


def test_a_worker_that_a_run_started_serves_plain_code_and_later_runs(worker, site, run_once):
    def get():
        return worker.do(lambda: httpx.get(f"{site.url}/a").text)

    run_once(get, record="all")
    assert get() == "saw /a"
    assert len(site.seen) == 2
    assert run_once(get).output == "saw /a"
    assert len(site.seen) == 2
    assert get() == "saw /a"
    assert len(site.seen) == 3


@pytest.mark.parametrize("is_older", [True, False], ids=["older than the run", "started in the run"])
def test_a_late_call_on_a_shared_worker_is_caught(worker, is_older, site, tmp_path):
    run_is_over = threading.Event()
    late = []

    def call_late():
        run_is_over.wait(30)
        httpx.get(f"{site.url}/late")

    def agent():
        httpx.get(f"{site.url}/a")
        late.append(worker.submit(call_late))

    if is_older:
        worker.do(int)
    replay = Replay(tmp_path / "c.jsonl", record="all")
    replay.run(agent)
    run_is_over.set()
    late[0].exception(30)
    with pytest.raises(CheckFailed, match="After the run had ended"):
        replay.close()
    assert [seen.path for seen in site.seen] == ["/a"]


@pytest.mark.parametrize("is_older", [True, False], ids=["older than the run", "started in the run"])
def test_a_tool_cannot_write_through_a_shared_worker(worker, is_older, site, tmp_path, run_once):
    def agent():
        worker.do(lambda: httpx.get(site.url))
        monitor = Monitor(current().owner, None, "save", blocks=True, on_touch=print, on_clock_or_random=int)
        with monitor, suppress(OSError):
            worker.do(lambda: file.write("x"))

    if is_older:
        worker.do(int)
    with (
        open(tmp_path / "out", "w") as file,
        pytest.raises(CheckFailed, match="The tool save reached outside"),
    ):
        run_once(agent, record="all")
    assert (tmp_path / "out").read_text() == ""


def test_a_thread_that_takes_a_result_from_a_run_does_not_join_it(site, run_once):
    results = queue.Queue()
    run_once(lambda: results.put(httpx.get(f"{site.url}/a").text), record="all")
    assert results.get() == "saw /a"
    assert current().owner is None


APP = """
import httpx
import pytest
from {package}.testclient import TestClient

def ask(request=None):
    return httpx.get("{url}/ask").text

async def ask_async(request=None):
    async with httpx.AsyncClient() as client:
        return (await client.get("{url}/ask")).text

if "{package}" == "fastapi":
    from fastapi import FastAPI

    app = FastAPI()
    app.get("/sync")(ask)
    app.get("/async")(ask_async)
else:
    from starlette.applications import Starlette
    from starlette.responses import JSONResponse
    from starlette.routing import Route

    async def answer(request):
        return JSONResponse(await ask_async())

    app = Starlette(routes=[Route("/sync", lambda request: JSONResponse(ask())), Route("/async", answer)])

@pytest.fixture(scope="module", params=["entered before", "entered in a run", "never entered"])
def call(request):
    client, entered = TestClient(app), []
    if request.param == "entered before":
        entered.append(client.__enter__())

    def call():
        if request.param == "entered in a run" and not entered:
            entered.append(client.__enter__())
        return [client.get(path).json() for path in ("/sync", "/async")]

    yield call
    if entered:
        client.__exit__(None, None, None)

@pytest.mark.replay
def test_eval(replay, call):
    assert replay.run(call).output == ["saw /ask"] * 2

def test_plain(call):
    assert call() == ["saw /ask"] * 2

@pytest.mark.replay
def test_second_eval(replay, call):
    assert replay.run(call).output == ["saw /ask"] * 2
"""


@pytest.mark.slow
@pytest.mark.parametrize("package", ["starlette", "fastapi"])
def test_a_test_client_keeps_working_after_a_run(package, site, pytester):
    pytest.importorskip(package)
    pytester.makepyfile(test_app=APP.format(package=package, url=site.url))
    pytester.runpytest_subprocess("--harness-record=all").assert_outcomes(passed=9)
    assert len(site.seen) == 18
    pytester.runpytest_subprocess().assert_outcomes(passed=9)
    assert len(site.seen) == 18 + 6


def test_an_anyio_worker_follows_a_scenarios_clock_and_outlives_it(site, tmp_path):
    def get_with_retry():
        try:
            return httpx.get(f"{site.url}/a", timeout=600).text
        except httpx.TimeoutException:
            time.sleep(600)
            return httpx.get(f"{site.url}/a").text

    with ExitStack() as stack:
        worker = Worker(anyio_worker, stack)

        def agent():
            return worker.submit(get_with_retry).result()

        options = {"reads": ["GET */a"]}
        with Replay(tmp_path / "c.jsonl", record="all", **options) as replay:
            replay.run(agent)
        with Replay(tmp_path / "c.jsonl", **options) as replay:
            assert replay.run(agent, faults=[faults.timeout("GET */a")]).output == "saw /a"
        assert len(site.seen) == 1
        assert agent() == "saw /a"
        assert len(site.seen) == 2
