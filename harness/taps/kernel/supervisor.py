"""Starts a run's child processes under the seccomp filter, and answers the calls that it pauses."""

import errno
import functools
import os
import re
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from harness.taps.inside.processes import kernel_guard
from harness.taps.inside.scope import OUTSIDE, Owner, current, entered, start_own_thread
from harness.taps.kernel import seccomp
from harness.taps.kernel.policy import SWITCH_VARIABLE, Policy

_T = TypeVar("_T")
_Outcome: TypeAlias = tuple[Any, BaseException | None]

_OLDEST_KERNEL = (5, 9)
_EXIT_TIMEOUT = 0.02
"""Real seconds to wait for the supervisor, which stays for as long as any of the run's processes."""
_forking = threading.local()


def why_unavailable() -> str | None:
    """Return why child processes cannot be guarded by the kernel here, or None if they can."""
    if os.environ.get(SWITCH_VARIABLE) == "off":
        return f"{SWITCH_VARIABLE} is off"
    return _probe()


class KernelGuard:
    """Guards the child processes of one run. It has no threads or sockets until the first one starts.

    `excuse(what)` returns whether a tool that may reach outside is running. If `what` is given, the tool is
    taken to have done that.
    """

    def __init__(
        self,
        owner: Owner,
        live_hosts: Sequence[str],
        excuse: Callable[[str | None], bool] = lambda _: False,
    ) -> None:
        self._new_policy = functools.partial(Policy, owner, live_hosts, excuse)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_closed = False
        self._supervisor: _Supervisor | None = None
        self._launcher: _Launcher | None = None

    def launch(self, start: Callable[[], _T]) -> _T:
        """Call `start`, so that any process which it starts is guarded. It may run on another thread."""
        with entered(OUTSIDE):
            if not self._can_guard():
                return start()
            with self._lock:
                if self._launcher is None:
                    self._launcher = _Launcher(self._supervise())
            return self._launcher.call(start)

    def prepare_fork(self) -> Callable[[], None] | None:
        """Return the function with which a forked copy of this process puts itself under the guard."""
        with entered(OUTSIDE):
            return self._supervise().join if self._can_guard() else None

    def close(self) -> None:
        """Report what is outstanding. Call this before the run's journal ends."""
        if os.getpid() != self._pid:
            return
        with entered(OUTSIDE), self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            if self._launcher is not None:
                self._launcher.close()
            if self._supervisor is not None:
                self._supervisor.close()

    def _can_guard(self) -> bool:
        # A forked copy is under the filter already, and its children inherit that.
        return os.getpid() == self._pid and not self._is_closed and why_unavailable() is None

    def _supervise(self) -> "_Supervisor":
        with self._lock:
            if self._supervisor is None:
                self._supervisor = _Supervisor(self._new_policy())
            return self._supervisor


class _Supervisor:
    """The thread that answers paused calls. It ends once it is closed and no guarded process is left.

    Without it, every network call of a process that outlives the run would fail, even a `bind`.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._lock = threading.Lock()
        self._inbox, self._outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        for end in (self._inbox, self._outbox):
            end.settimeout(None)
        self._thread = start_own_thread("kernel-guard", self._serve)

    def join(self) -> None:
        """Put the calling thread under the filter for good, and send its listener to the supervisor."""
        try:
            listener = seccomp.install(every_send=self.policy.live_names.need_look_ups)
        except OSError as error:
            if error.errno == errno.EBUSY:  # This process was forked under another run's guard.
                return
            raise
        try:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))
            self._outbox.sendmsg([b"+"], [rights], seccomp.HANDOVER_FLAGS)
        finally:
            os.close(listener)

    def close(self) -> None:
        """Make the last reports, and accept no more listeners."""
        with self._lock:
            self.policy.finish()
        self._outbox.shutdown(socket.SHUT_WR)
        self._outbox.close()
        self._thread.join(_EXIT_TIMEOUT)

    def _serve(self) -> None:
        inbox, sink = self._inbox.fileno(), self.policy.sink.socket.fileno()
        poller = select.poll()
        poller.register(inbox, select.POLLIN)
        poller.register(sink, select.POLLIN)
        sources = {inbox}

        def close_listeners() -> None:
            for listener in sources - {inbox}:  # If this thread fails, calls then fail instead of hanging.
                os.close(listener)

        with self._inbox, self.policy.sink.socket, ExitStack() as cleanup:
            cleanup.callback(close_listeners)
            while sources:
                for descriptor, events in poller.poll():
                    if descriptor == sink:
                        with self._lock:
                            self.policy.check_sink()
                    elif descriptor == inbox and (listener := self._receive_listener()) is not None:
                        sources.add(listener)
                        poller.register(listener, select.POLLIN)
                    elif descriptor != inbox and events & select.POLLIN:
                        self._answer(descriptor)
                    else:
                        sources.remove(descriptor)
                        poller.unregister(descriptor)
                        if descriptor != inbox:
                            os.close(descriptor)

    def _receive_listener(self) -> int | None:
        _, rights, _, _ = self._inbox.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        return int.from_bytes(rights[0][2][:4], sys.byteorder) if rights else None

    def _answer(self, listener: int) -> None:
        call = seccomp.receive(listener)
        if call is None:
            return
        if os.path.exists(f"/proc/self/task/{call.thread}"):
            call.proceed()  # The garbage collector has run somebody's finalizer on the launcher's thread.
            return
        with self._lock:
            self.policy.answer(call)


class _Launcher:
    """A thread that has the filter, and starts the run's processes so that they inherit it.

    That needs no code between fork and exec. The thread lasts until the run ends, because a child that asks
    to die with its parent (PR_SET_PDEATHSIG) is killed as soon as the thread that started it exits.
    """

    def __init__(self, supervisor: _Supervisor) -> None:
        self._requests: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[_Outcome]] | None] = SimpleQueue()
        self._thread = start_own_thread("launcher", self._serve)
        try:
            self.call(supervisor.join)
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[[], _T]) -> _T:
        """Run a function on the thread, with the caller's signal mask, which a child inherits."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())

        def with_mask() -> _T:
            idle_mask = signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            try:
                return function()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, idle_mask)

        outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        self._requests.put((with_mask, outcomes))
        while self._thread.is_alive() or not outcomes.empty():
            with suppress(Empty):
                # The run's clock would take a wait with no time limit for a deadlock.
                result, error = outcomes.get(timeout=1)
                break
        else:
            raise OSError("The process was not started, because its run has ended.")
        if error is not None:
            raise error
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """End the thread."""
        self._requests.put(None)
        self._thread.join(1)

    def _serve(self) -> None:
        while request := self._requests.get():
            function, outcomes = request
            try:
                outcomes.put((function(), None))
            except BaseException as error:
                outcomes.put((None, error))
            del request, function, outcomes  # They would keep the process's pipes open.


@functools.cache
def _probe() -> str | None:
    if sys.platform != "linux":
        return "this is not Linux"
    if not seccomp.is_known_architecture():
        return "it needs a 64-bit Python on x86_64 or aarch64"
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < _OLDEST_KERNEL:
        return "it needs Linux 5.9 or later"
    if not os.path.exists(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/mem"):
        return "/proc does not show this process"
    with suppress(OSError):
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
        if scope > 2 or (scope == 2 and os.geteuid() != 0):
            return f"kernel.yama.ptrace_scope is {scope}, so a process may not inspect its children"
    errors: list[OSError] = []

    def try_filter() -> None:
        try:
            os.close(seccomp.install(every_send=False))
        except OSError as error:
            errors.append(error)

    with entered(OUTSIDE):
        start_own_thread("probe", try_filter).join()
    if not errors:
        return None
    if errors[0].errno == errno.EBUSY:
        return "an outer run or a sandbox already supervises this process, and the kernel allows only one"
    return f"the kernel refused a seccomp filter with a listener ({errors[0].strerror})"


def _before_fork() -> None:
    _forking.join = None
    if (guard := kernel_guard(current())) is not None:
        _forking.join = guard.prepare_fork()


def _after_fork_in_child() -> None:
    join, _forking.join = getattr(_forking, "join", None), None
    if join is not None:
        with entered(OUTSIDE):
            join()


if hasattr(os, "register_at_fork"):
    # This covers `os.fork`, multiprocessing's "fork" start method, `pty.spawn` and uvloop's subprocesses.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
