"""Who sees the run's time, and through which references."""

import pickle
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.taps.inside.scope import OUTSIDE, entered
from tests.taps.inside.test_clock_rig import HOUR, Run

AGENT = """
from dataclasses import dataclass, field
from time import monotonic, sleep as nap

def by_default(now=monotonic, *, wait=nap):
    wait(3600)
    return now()

class Client:
    clock = monotonic
    wait = nap

@dataclass
class Budget:
    began: float = field(default_factory=monotonic)
"""


def load(monkeypatch, name):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(AGENT, vars(module))
    return module


@pytest.mark.parametrize("name", ["time", "monotonic", "perf_counter"])
@pytest.mark.parametrize(("suffix", "unit"), [("", 1), ("_ns", 10**9)])
def test_each_clock_moves_inside_the_run_only(name, suffix, unit):
    def hours():
        return round((getattr(time, name + suffix)() - began) / unit / HOUR)

    began = getattr(time, name + suffix)()
    with ThreadPoolExecutor(1) as pool, Run():
        time.sleep(HOUR)
        assert hours() == pool.submit(hours).result() == 1
        assert type(getattr(time, name + suffix)()) is type(began)
        with entered(OUTSIDE):
            assert hours() == pool.submit(hours).result() == 0
    assert hours() == 0


def test_references_from_before_the_run_are_covered_and_put_back(monkeypatch):
    agent = load(monkeypatch, "early_agent")
    before = agent.monotonic, agent.Client.wait, agent.by_default.__defaults__
    for _ in range(2):
        with Run() as run:
            agent.nap(HOUR)
            agent.Client().wait(HOUR)
            times = [agent.by_default(), agent.monotonic(), agent.Client().clock(), agent.Budget().began]
            assert times == pytest.approx([time.monotonic()] * 4, abs=HOUR / 2)
        assert run.hours == 3
        assert (agent.monotonic, agent.Client.wait, agent.by_default.__defaults__) == before


def test_references_taken_in_a_run_work_after_it_and_in_the_next(monkeypatch):
    with Run():
        agent = load(monkeypatch, "late_agent")
        time.sleep(HOUR)
    agent.Client().wait(0.001)
    assert agent.Client().clock() == pytest.approx(time.monotonic(), abs=HOUR / 2)
    with Run() as run:
        agent.Client().wait(HOUR)
    assert run.hours == 1


def test_a_tests_own_mock_is_left_alone(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    with Run() as run:
        time.sleep(HOUR)
    assert (slept, run.skips) == ([HOUR], [])


def test_a_lazy_module_is_not_woken(monkeypatch):
    class Lazy(types.ModuleType):
        def __getattribute__(self, name):
            touched.append(name)
            return super().__getattribute__(name)

    touched = []
    monkeypatch.setitem(sys.modules, "lazy_module", Lazy("lazy_module"))
    with Run():
        assert touched == []


def test_sleep_can_be_sent_to_another_process():
    with Run():
        sent = pickle.dumps(time.sleep)
    assert b"harness" not in sent
    assert pickle.loads(sent) is time.sleep
