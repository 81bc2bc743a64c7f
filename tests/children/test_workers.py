"""Tools and model calls in `multiprocessing` workers, and in workers that do not belong to the run."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

import pytest

from harness import CheckFailed
from tests.children.conftest import SHOP

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

WORK = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
import loop

def pool_first(method, tool):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return loop.converse(lambda order: pool.apply(tool, [order]))

def pool_for_each_call(method, tool):
    def execute(order):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return pool.submit(tool, order).result()
    return loop.converse(execute)

def agent_in_the_worker(method, tool):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        return pool.submit(loop.converse, tool).result()
"""
SHAPES = ["pool_first", "pool_for_each_call", "agent_in_the_worker"]


@pytest.mark.parametrize(
    ("method", "shape"),
    [*((method, shape) for method in ("fork", "spawn") for shape in SHAPES), ("forkserver", SHAPES[0])],
)
def test_workers_of_the_tests_process(shop, method, shape):
    shop.write("work.py", WORK)
    shop.round_trip(lambda: getattr(__import__("work"), shape)(method, __import__("shop").refund))


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("shape", SHAPES[:2])
def test_workers_of_a_command_whose_script_has_the_tool(shop, method, shape):
    main = f"if __name__ == '__main__':\n    print({shape}({method!r}, refund))"
    shop.round_trip(shop.command(SHOP + WORK + main))


def test_httpx_in_a_forked_copy(shop):
    import httpx

    loop, tools = __import__("loop"), __import__("shop")

    def agent():
        context = multiprocessing.get_context("fork")
        answers = context.SimpleQueue()

        def job():
            answers.put(loop.converse(tools.refund, lambda url, body: httpx.post(url, json=body).json()))

        worker = context.Process(target=job)
        worker.start()
        worker.join()
        return answers.get() if worker.exitcode == 0 else None

    shop.round_trip(agent)


SCRIPT_WORKER = """
import loop, subprocess, sys

def start():
    worker = subprocess.Popen([sys.executable, "worker.py"], stdin=-1, stdout=-1, text=True)
    worker.stdout.readline()
    return worker

early = start() if sys.argv[1] == "early" else None
print(loop.converse(lambda x: (early or start()).communicate(x)[0]))
"""


def test_a_worker_script_that_has_yet_to_define_its_tool(shop):
    start = "import time\nprint(flush=True)\ntime.sleep(0.3)\n"
    shop.write("worker.py", start + SHOP + "print(refund(input()), end='')")
    command = shop.command(SCRIPT_WORKER)
    shop.tape.record([*command, "late"])
    shop.tape.replay([*command, "early"]).expect.called("refund", times=1)
    with pytest.raises(CheckFailed, match="it would really run"):
        shop.tape.replay([*command, "late"])
    assert shop.refunds == 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("started", ["before any run", "in the recording"])
def test_a_pool_that_does_not_belong_to_the_run_is_refused(shop, method, started):
    loop, tools = __import__("loop"), __import__("shop")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:

        def agent():
            with suppress(OSError):
                return loop.converse(lambda order: pool.submit(tools.refund, order).result())

        if started == "before any run":
            pool.submit(int).result()
        else:
            shop.tape.record(agent)
        before = shop.refunds
        with pytest.raises(CheckFailed, match=r"started before the run.*Create the pool inside"):
            shop.tape.replay(agent, record="all" if started == "before any run" else "none")
        assert shop.refunds == before


def test_a_queue_to_a_worker_from_before_the_run_is_refused(shop):
    tools, context = __import__("shop"), multiprocessing.get_context("fork")
    orders = context.SimpleQueue()
    worker = context.Process(target=lambda: list(map(tools.refund, iter(orders.get, None))), daemon=True)
    worker.start()
    with pytest.raises(CheckFailed, match="queue from before the run"):
        shop.tape.record(lambda: orders.put("A3"))
    orders.put(None)
    worker.join()
    assert shop.refunds == 0
