"""The crash code on each version of Python, and on a version whose internals have changed."""

import multiprocessing
import os
import random
import sys
import time

import psutil
import pytest

from harness import UsageError
from harness.runner.crash import compat
from harness.runner.drivers.leak_detection import _is_idle_pool_worker
from tests.crashes.refund_agent import settle


@pytest.mark.parametrize(
    ("break_it", "cause"),
    [
        (lambda patch: patch.setattr(random.SystemRandom, "getrandbits", lambda *_: 0), "random._urandom"),
        (lambda patch: patch.setattr(compat, "_CALL_OPCODES", ()), "bytecode"),
    ],
    ids=["random", "opcodes"],
)
def test_a_crash_is_refused_if_the_interpreters_internals_have_changed(refunds, monkeypatch, break_it, cause):
    compat.check_interpreter.cache_clear()
    break_it(monkeypatch)
    with pytest.raises(UsageError, match=f"{cause}.*run the agent as a command"):
        refunds.run(settle, faults=["crash@refund"], resume=settle)


def test_a_missing_private_name_is_reported(monkeypatch):
    compat.check_interpreter.cache_clear()
    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"random\._urandom"):
        patch.delattr(random, "_urandom")
        compat.check_interpreter()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are evaluated lazily since Python 3.14.")
@pytest.mark.parametrize("is_script", [False, True])
def test_a_function_may_be_annotated_with_a_name_that_is_not_imported(refunds, is_script):
    namespace = {"__name__": "__main__", "settle": settle} if is_script else globals()
    defined = {}
    exec("def task(order: OnlyForTypeChecking = 'A3'): return settle(), order", namespace, defined)
    run = refunds.run(defined["task"], faults=["crash@refund"], resume=defined["task"])
    assert run.output == ("Refunded A3.", "A3")


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_an_idle_pool_worker_is_not_a_leak(start_method):
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        worker = psutil.Process(pool.apply(os.getpid))
        while worker.status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)
        assert _is_idle_pool_worker(worker)
