"""The real-time deadline, and the last resort for an agent that does not notice its run has ended."""

import ctypes
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from harness.runner.driving.stage import Stage
from harness.taps.inside.scope import RunEnded, start_own_thread

_TICK = 0.05
_TICKS_TO_UNWIND = 6


@contextmanager
def watched(stage: Stage, interrupt: Callable[[], None], *, at_once: bool = False) -> Iterator[None]:
    """`interrupt` is called again and again, until the block is left. Unless `at_once`, not straight away."""
    done = threading.Event()
    threads: list[threading.Thread] = []

    def watch() -> None:
        ticks = 0
        while not done.wait(_TICK):
            if stage.cut_short is not None:
                ticks += 1
                if ticks % _TICKS_TO_UNWIND == 0:
                    interrupt()
            elif reason := stage.overdue():
                stage.cut("hung", reason)

    def start() -> None:
        if not threads and not done.is_set():
            threads.append(start_own_thread("watchdog", watch))

    def on_cut_short() -> None:
        if at_once and not done.is_set():
            interrupt()
        start()

    stage.on_cut_short = on_cut_short
    if stage.has_deadline:
        start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


@contextmanager
def interruptible() -> Iterator[Callable[[], None]]:
    """Gives what raises RunEnded in this thread, from another. Only a signal can end a blocking call."""
    ident = threading.get_ident()
    inside, asked = True, False

    def on_signal(*_: object) -> None:
        if inside and asked:
            raise RunEnded

    def interrupt() -> None:
        nonlocal asked
        asked = True
        if not inside:
            return
        if by_signal:
            signal.pthread_kill(ident, signal.SIGURG)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(RunEnded))

    by_signal = hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGURG, on_signal) if by_signal else None
    try:
        yield interrupt
    finally:
        inside = False
        if by_signal:
            signal.signal(signal.SIGURG, signal.SIG_DFL if before is None else before)
