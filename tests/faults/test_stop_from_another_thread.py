"""A stop that fires on one thread reaches an agent that is waiting on another."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checks.conduct import stop_honoured
from harness.runner.drivers import base_session


def look(order_id):
    return order_id


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports what a thread is doing")
def test_a_lock_with_a_timeout_does_not_prolong_the_hold(tape, monkeypatch):
    monkeypatch.setattr(base_session, "_STOP_TIMEOUT", 60)
    stop = threading.Event()

    def work(done):
        for order in "AB":
            if not stop.is_set():
                look(order)
        done.release()

    def agent():
        done = threading.Lock()
        done.acquire()
        worker = threading.Thread(target=work, args=[done])
        worker.start()
        has_finished = done.acquire(timeout=20)
        worker.join()
        return has_finished

    tape.record(agent, reads=[look], stop=stop.set)
    run = tape.replay(agent, reads=[look], stop=stop.set, faults="stop@look")
    assert run.output is True and stop_honoured(run._journal).result == "pass"


def look_on_a_worker():
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(look, order).result() for order in "ABC"]


@pytest.mark.slow
def test_a_restarted_agent_gets_its_ctrl_c(tape):
    tape.record(look_on_a_worker, reads=[look])
    faults = ["crash@look#1", "stop@look#2"]
    run = tape.replay(look_on_a_worker, reads=[look], faults=faults, resume=look_on_a_worker)
    assert run.status == "stopped" and isinstance(run.error, KeyboardInterrupt)
    assert stop_honoured(run._journal).result == "pass"
