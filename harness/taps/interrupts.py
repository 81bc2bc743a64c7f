"""Interrupts the thread on which a callable agent runs: to end its run, or to stop it as Ctrl-C does."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import takewhile
from types import FrameType
from typing import Self

from harness.taps.inside.clock.stacks import is_test_tool, module_of, stack_from
from harness.taps.inside.scope import RunEnded
from harness.taps.inside.touch_detection.profiling import current_profiler

_BOOKKEEPING = ("harness.engine.", "harness.store.", "harness.runner.session", "harness.runner.crash.rpc")
"""The modules in which a stop must not arrive, because it would leave the journal half written."""


class InterruptedByStop(KeyboardInterrupt, Exception):
    """Stands for the `KeyboardInterrupt` with which an agent ended after a `stop` fault.

    It is also an `Exception`, so it counts as the agent's own error and not as the user's Ctrl-C.
    """


class Interrupter:
    """Interrupts the thread that enters it, until that thread leaves the block.

    The main thread is sent a signal, because nothing else can end a blocking call. Any other thread gets an
    asynchronous exception.
    """

    def __init__(self, *, may_be_stopped: bool) -> None:
        self.thread_id = threading.get_ident()
        self.has_sent_ctrl_c = False
        self.is_agent_running = True
        """Whether Ctrl-C would reach the agent, rather than the harness's work after it."""
        self._may_be_stopped = may_be_stopped
        self._uses_signal = (
            hasattr(signal, "SIGURG") and threading.current_thread() is threading.main_thread()
        )
        self._is_active = True
        self._must_end = False
        self._before_ctrl_c: Callable[[], None] | None = None
        self._later_signals: int | None = None
        """A pipe that receives the number of each signal that comes after our Ctrl-C."""
        self._entered_in: FrameType | None = None
        """Whatever called this frame is no part of the run. In a restarted agent, it is a remote call."""
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._entered_in = sys._getframe(1)
        if self._uses_signal:
            self._set_handler(signal.SIGURG, self._on_signal)
            # A process that a shell starts in the background ignores SIGINT, which must not change a verdict.
            if self._may_be_stopped and not _is_agents_handler(signal.getsignal(signal.SIGINT)):
                self._set_handler(signal.SIGINT, signal.default_int_handler)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_active, self._entered_in = False, None
        self._undo.close()

    def end_run(self) -> None:
        """Raise `RunEnded` in the agent's thread. Any other thread may call this."""
        self._must_end = True
        self._send(RunEnded)

    def ctrl_c(self, before: Callable[[], None]) -> None:
        """Do what Ctrl-C does, once, and call `before` first. Any thread may call this.

        Another thread must call it again until `has_sent_ctrl_c` is set, since the moment may be a bad one.
        """
        self._before_ctrl_c = before
        if threading.get_ident() == self.thread_id:
            self._interrupt_here()
        elif not self.has_sent_ctrl_c and (self._uses_signal or self._begin_ctrl_c()):
            self._send(KeyboardInterrupt)

    def as_agents_error(self, error: BaseException) -> BaseException:
        """Return what the agent raised, but replace a `KeyboardInterrupt` that only `ctrl_c` has caused."""
        if not isinstance(error, KeyboardInterrupt) or not self.has_sent_ctrl_c or self._user_interrupted():
            return error
        replacement = InterruptedByStop(*error.args)
        replacement.__cause__ = error
        return replacement

    def _send(self, error: type[BaseException]) -> None:
        if not self._is_active:
            return
        if self._uses_signal:
            signal.pthread_kill(self.thread_id, signal.SIGURG)
        else:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self.thread_id), ctypes.py_object(error)
            )

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        if not self._is_active:
            return
        _excuse_wakeup_write()
        if self._must_end:
            raise RunEnded
        callers = takewhile(lambda caller: caller is not self._entered_in, stack_from(frame))
        if not any(module_of(caller).startswith(_BOOKKEEPING) for caller in callers):
            self._interrupt_here()

    def _begin_ctrl_c(self) -> bool:
        if self.has_sent_ctrl_c or self._before_ctrl_c is None or not self.is_agent_running:
            return False
        self.has_sent_ctrl_c = True
        self._before_ctrl_c()
        return True

    def _interrupt_here(self) -> None:
        if not self._begin_ctrl_c():
            return
        if not self._uses_signal:
            raise KeyboardInterrupt
        try:
            if signal.getsignal(signal.SIGINT) is signal.SIG_DFL:  # The signal would kill the test's process.
                raise KeyboardInterrupt
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                _excuse_wakeup_write()
            signal.raise_signal(signal.SIGINT)  # The agent's handler gets it, as does that of `asyncio.run`.
        finally:
            self._watch_later_signals()

    def _watch_later_signals(self) -> None:
        """Notice a real Ctrl-C from now on. With a handler of ours, `asyncio.run` would set none."""
        reader, writer = os.pipe()
        for descriptor in (reader, writer):
            os.set_blocking(descriptor, False)
            self._undo.callback(os.close, descriptor)
        self._later_signals = reader
        if (agents_own := signal.set_wakeup_fd(writer, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(agents_own)
        self._undo.callback(_unset_wakeup_descriptor, writer)

    def _user_interrupted(self) -> bool:
        with suppress(BlockingIOError):
            return self._later_signals is not None and signal.SIGINT in os.read(self._later_signals, 1 << 16)
        return False

    def _set_handler(self, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        previous = signal.signal(number, handler)
        self._undo.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)


def _is_agents_handler(handler: object) -> bool:
    if not callable(handler) or handler is signal.default_int_handler:
        return False
    return not is_test_tool(getattr(handler, "__module__", None) or "")


def _excuse_wakeup_write() -> None:
    """Python writes a byte for each signal if a wake-up descriptor is set. Do not blame a running tool."""
    if (profiler := current_profiler()) is not None and (descriptor := signal.set_wakeup_fd(-1)) != -1:
        signal.set_wakeup_fd(descriptor, warn_on_full_buffer=False)
        profiler.counters.skip_one_write()


def _unset_wakeup_descriptor(descriptor: int) -> None:
    if (current := signal.set_wakeup_fd(-1)) != descriptor:
        signal.set_wakeup_fd(current)
