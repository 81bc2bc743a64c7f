"""Waits on threads, and how a run ends."""

import concurrent.futures
import gc
import os
import queue
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.taps.inside.clock import RemoteRunControl, kernel, stacks
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered, start_own_thread
from tests.taps.inside.test_clock_rig import GUARD, HOUR, Run, compute, pause, spawn

needs_proc = pytest.mark.skipif(not kernel.AVAILABLE, reason="needs Linux's /proc")


def condition_wait_for():
    condition = threading.Condition()
    with condition:
        return condition.wait_for(lambda: False, HOUR)


def raises(kind, work):
    with pytest.raises(kind):
        work()


WAITS = {
    "sleep": lambda: time.sleep(HOUR),
    "event": lambda: threading.Event().wait(HOUR),
    "condition": condition_wait_for,
    "semaphore": lambda: threading.Semaphore(0).acquire(timeout=HOUR),
    "queue": lambda: raises(queue.Empty, lambda: queue.Queue().get(timeout=HOUR)),
    "barrier": lambda: raises(threading.BrokenBarrierError, lambda: threading.Barrier(2).wait(HOUR)),
    "future": lambda: raises(
        concurrent.futures.TimeoutError, lambda: concurrent.futures.Future().result(HOUR)
    ),
    "futures": lambda: concurrent.futures.wait([concurrent.futures.Future()], HOUR).done,
    "join": lambda: spawn(time.sleep, HOUR).join(),
}


@pytest.mark.parametrize("name", WAITS)
def test_a_known_wait_is_skipped(name):
    with Run() as run:
        began = time.monotonic()
        assert not WAITS[name]()
        assert time.monotonic() - began >= HOUR
    assert run.hours == 1


def test_threads_wake_in_the_order_of_their_deadlines():
    woke = []
    with Run() as run:
        timers = [threading.Timer(n * HOUR, woke.append, [n]) for n in range(200, 0, -1)]
        for timer in timers:
            timer.start()
        for timer in timers:
            timer.join()
    assert woke == list(range(1, 201))
    assert run.hours == 200


def test_a_join_times_out():
    release = threading.Event()
    with Run() as run:
        thread = spawn(release.wait)
        thread.join(HOUR)
        assert thread.is_alive()
        release.set()
        thread.join(HOUR)
        assert not thread.is_alive()
    assert run.hours == 1


def test_queued_tasks_wait_for_a_busy_pool():
    with Run() as run, ThreadPoolExecutor(2) as pool:
        for _ in range(6):
            pool.submit(time.sleep, HOUR)
    assert run.hours == 3


def test_a_notification_beats_a_later_timeout():
    with Run() as run, ThreadPoolExecutor(1) as pool:
        for _ in range(50):
            assert pool.submit(time.sleep, HOUR).result(2 * HOUR) is None
    assert run.hours == 50


@needs_proc
def test_a_contended_lock_is_a_wait():
    lock = threading.Lock()

    def within():
        with lock:
            time.sleep(HOUR)

    def acquiring():
        lock.acquire()
        time.sleep(HOUR)
        lock.release()

    with Run() as run:
        for thread in [spawn(work) for work in (within, acquiring, within, acquiring)]:
            thread.join()
    assert run.hours == 4


@needs_proc
def test_a_simple_queue_is_a_wait():
    results = queue.SimpleQueue()
    with Run() as run:
        spawn(lambda: results.put(time.sleep(HOUR) or "done"))
        assert results.get() == "done"
    assert run.hours == 1


def test_bad_arguments_get_the_usual_errors():
    with Run():
        raises(ValueError, lambda: time.sleep(-1))
        raises(TypeError, lambda: time.sleep("1"))
        raises(OverflowError, lambda: time.sleep(float("inf")))
        raises(RuntimeError, lambda: threading.Condition().wait(HOUR))
        raises(RuntimeError, lambda: threading.current_thread().join(HOUR))
        raises(RuntimeError, lambda: threading.Thread().join(HOUR))


def test_the_agent_sees_no_thread_of_the_clocks():
    with Run():
        before = set(threading.enumerate())
        time.sleep(HOUR)
        assert set(threading.enumerate()) <= before


def test_nothing_is_skipped_while_the_run_is_busy():
    reply = threading.Event()
    with Run(holding=True) as run:
        run.quiet = False
        start_own_thread("reply", lambda: (pause(), reply.set()))
        assert reply.wait(HOUR)
    assert (run.skips, run.hangs) == ([], 0)


def test_a_delayed_delivery_is_a_deadline():
    reply = threading.Event()
    with Run(holding=True) as run:
        run.due, run.on_due = time.monotonic() + HOUR, reply.set
        assert reply.wait()
    assert (run.hours, run.hangs) == (1, 0)


def test_overlapping_runs_have_their_own_clocks():
    runs, together = [Run(), Run()], threading.Barrier(2)

    def work(run, hours):
        with run:
            with entered(OUTSIDE):
                together.wait(GUARD)
            for _ in range(20):
                time.sleep(hours * HOUR)

    for thread in [spawn(work, runs[0], 1), spawn(work, runs[1], 3)]:
        thread.join(GUARD)
    assert [run.hours for run in runs] == [20, 60]


def test_a_busy_run_does_not_hold_up_another():
    began, done = threading.Event(), []

    def busy():
        with Run():
            began.set()
            while not done:
                compute(0.001)

    thread = spawn(busy)
    began.wait(GUARD)
    try:
        with Run() as run:
            time.sleep(HOUR)
    finally:
        done.append(True)
        thread.join()
    assert run.hours == 1


@pytest.mark.parametrize("limit", [None, threading.TIMEOUT_MAX])
def test_waiting_for_ever_on_a_held_call_is_a_hang(limit):
    with Run(holding=True) as run:
        worker = spawn(threading.Event().wait, limit)
        raises(RunEnded, worker.join)
        raises(RunEnded, lambda: time.sleep(HOUR))
        assert run.clock.settle(GUARD) == []
    assert (run.hangs, run.skips) == (1, [])
    assert f"MainThread waits for the end of thread {worker.name!r}, with no time limit" in run.waits_at_hang


@pytest.mark.parametrize("options", [{"holding": False}, {"holding": True, "may_hang": False}])
def test_otherwise_waiting_for_ever_is_left_to_the_real_deadline(options):
    with Run(**options) as run:
        start_own_thread("deadline", lambda: (pause(0.1), run.clock.end()))
        raises(RunEnded, threading.Event().wait)
    assert run.hangs == 0


def beat(period, stop):
    while not stop.wait(period):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("period", [0.01, 60])
def test_a_heartbeat_does_not_hide_a_hang(period):
    with Run(holding=True) as run:
        spawn(beat, period, threading.Event())
        raises(RunEnded, threading.Event().wait)
    assert run.hangs == 1
    assert run.hours >= 2


@pytest.mark.slow
def test_a_time_limit_beyond_the_horizon_is_honoured():
    stop = threading.Event()
    with Run(holding=True) as run:
        spawn(beat, 60, stop)
        assert not threading.Event().wait(40 * HOUR)
        stop.set()
    assert run.hangs == 0


@pytest.mark.slow
def test_a_long_poll_with_nothing_held_is_no_hang():
    with Run() as run:
        for _ in range(2500):
            time.sleep(HOUR)
    assert run.hangs == 0


def test_settling_lets_late_work_land():
    landed = []
    with Run() as run:
        spawn(lambda: landed.append(time.sleep(HOUR)))
        assert run.clock.settle(GUARD) == []
    assert landed == [None]


def test_settling_tells_an_idle_worker_from_a_ticking_one():
    stop = threading.Event()
    with Run(holding=True) as run:
        idle = spawn(stop.wait)
        assert [job.thread for job in run.clock.settle(GUARD)] == [idle]
        ticking = spawn(beat, HOUR, stop)
        parked = {job.thread: run.clock.is_parked(job) for job in run.clock.settle(GUARD)}
        stop.set()
    assert parked == {idle: True, ticking: False}
    assert run.hangs == 0


def test_settling_gives_up_on_a_busy_thread():
    done = []
    with Run() as run:
        spawn(lambda: list(iter(lambda: pause(0.01) and bool(done), True)))
        (job,) = run.clock.settle(0.05)
        assert not run.clock.is_parked(job)
        done.append(True)


def test_after_a_stop_waits_are_real_and_time_does_not_go_back():
    go, seen = threading.Event(), []

    def outlive():
        seen.append(time.monotonic())
        go.wait()
        time.sleep(0.02)
        seen.append(time.monotonic())

    with Run() as run:
        time.sleep(HOUR)
        thread = spawn(outlive)
    go.set()
    thread.join(GUARD)
    assert len(run.skips) == 1
    assert time.monotonic() + HOUR / 2 < seen[0] <= seen[1] - 0.02


def test_a_broken_outside_leaves_real_waiting():
    class Broken(Run):
        def poll(self):
            raise ConnectionError("gone")

    with Broken() as run:
        while run.clock.failure is None:
            time.sleep(0.01)
        assert isinstance(run.clock.failure, ConnectionError)
        run.clock.failure = None
        time.sleep(0.01)
    assert run.skips == []


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def signal_soon(run, number):
    """As a stop is delivered: the run is busy until the signal has been sent."""

    def send():
        pause(0.02)
        os.kill(os.getpid(), number)
        run.quiet = True

    run.quiet = False
    start_own_thread("signal", send)


@pytest.mark.parametrize("name", ["sleep", "event"])
def test_an_interrupt_ends_a_wait(name):
    with handling(signal.SIGINT, signal.default_int_handler), Run() as run:
        raises(KeyboardInterrupt, lambda: (signal_soon(run, signal.SIGINT), WAITS[name]()))
        assert run.clock.waiting() == []
    assert run.skips == []


def test_a_handler_that_works_and_sleeps_is_no_hang():
    stopped = threading.Event()

    def handler(*_):
        pause()
        time.sleep(HOUR)
        stopped.set()

    with handling(signal.SIGUSR1, handler), Run(holding=True) as run:
        signal_soon(run, signal.SIGUSR1)
        assert stopped.wait()
    assert (run.hours, run.hangs) == (1, 0)


def test_the_agents_alarm_is_a_deadline():
    def handler(*_):
        raise TimeoutError

    with handling(signal.SIGALRM, handler), Run(holding=True) as run:
        signal.alarm(HOUR)
        try:
            raises(TimeoutError, threading.Event().wait)
        finally:
            signal.alarm(0)
    assert (run.hours, run.hangs) == (1, 0)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later versions never collect in such a place")
def test_no_finaliser_runs_while_the_list_of_threads_is_locked():
    def note(phase, _):
        callers.append(sys._getframe(1).f_code.co_name)

    callers, thresholds, stop = [], gc.get_threshold(), threading.Event()
    for _ in range(20):
        spawn(stop.wait)
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        frames = stacks.top_frames()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        stop.set()
    assert len(frames) > 20
    assert callers.count("top_frames") < 10  # Unguarded, making the frames collects again and again.
    assert gc.isenabled()


def test_a_remote_run_control_sends_messages():
    sent = []
    control = RemoteRunControl(
        lambda message: sent.append(message) or {"quiet": True, "next": 2, "holding": False}
    )
    assert control.poll() == (True, 2, False)
    control.skip(1.5)
    control.hang()
    assert sent == [{"op": "poll"}, {"op": "skip", "seconds": 1.5}, {"op": "hang"}]
