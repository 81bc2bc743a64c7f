"""Starts a run's child processes under the seccomp filter, and answers the calls that it pauses."""

import errno
import functools
import json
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
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from harness.taps.inside.processes import kernel_guard, observing_guard
from harness.taps.inside.scope import OUTSIDE, Owner, current, entered, start_own_thread
from harness.taps.kernel import seccomp
from harness.taps.kernel.policy import SWITCH_VARIABLE, Policy

if TYPE_CHECKING:
    from harness.taps.kernel.observer.client import Observer

_T = TypeVar("_T")
_Outcome: TypeAlias = tuple[Any, BaseException | None]

_OLDEST_KERNEL = (5, 9)
_EXIT_TIMEOUT = 0.02
"""Real seconds to wait for the supervisor, which stays for as long as any of the run's processes."""
_LISTENER, _OBSERVER = b"+", b"o"
"""The kinds of descriptor that the supervisor is sent."""
_forking = threading.local()


def why_unavailable() -> str | None:
    """Return why child processes cannot be guarded by the kernel here, or None if they can."""
    if os.environ.get(SWITCH_VARIABLE) == "off":
        return f"{SWITCH_VARIABLE} is off"
    return _probe()


class KernelGuard:
    """Guards the child processes of one run. It has no threads or sockets until the first one starts.

    `excuse(what)` returns whether a tool that may reach outside is running. If `what` is given, the tool is
    taken to have done that. `runs_tools` says that tools may really run, so that a guarded process, which
    can have only one filter, must start under the one that lets them be observed.
    """

    def __init__(
        self,
        owner: Owner,
        live_hosts: Sequence[str],
        excuse: Callable[[str | None], bool] = lambda _: False,
        *,
        runs_tools: bool = False,
    ) -> None:
        self._runs_tools = runs_tools
        self._new_policy = functools.partial(Policy, owner, live_hosts, excuse)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._is_closed = False
        self._supervisor: _Supervisor | None = None
        self._observer: Observer | None = None
        self._has_tried_observer = False
        self._launchers: dict[bool, _Launcher] = {}
        """By whether its processes are guarded."""

    def launch(self, start: Callable[[], _T], *, is_guarded: bool = True) -> _T:
        """Call `start`, so that any process which it starts is guarded, or else only observed.

        It may run on another thread.
        """
        with entered(OUTSIDE):
            if (join := self._joiner(is_guarded)) is None:
                return start()
            with self._lock:
                if is_guarded not in self._launchers:
                    self._launchers[is_guarded] = _Launcher(join)
            return self._launchers[is_guarded].call(start)

    def prepare_fork(self, *, is_guarded: bool = True) -> Callable[[], None] | None:
        """Return the function with which a forked copy of this process puts itself under the guard."""
        with entered(OUTSIDE):
            return self._joiner(is_guarded)

    def observed(self, step: int) -> dict[str, Any] | None:
        """Return the log of the processes that a tool call started, or None if they were not observed."""
        with entered(OUTSIDE), suppress(OSError):
            return self._observer.report(step) if self._observer else None
        return None

    def close(self) -> None:
        """Report what is outstanding. Call this before the run's journal ends."""
        if os.getpid() != self._pid:
            return
        with entered(OUTSIDE), self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            for launcher in self._launchers.values():
                launcher.close()
            if self._observer is not None:
                self._observer.close()
            if self._supervisor is not None:
                self._supervisor.close()

    def _can_guard(self) -> bool:
        # A forked copy is under the filter already, and its children inherit that.
        return os.getpid() == self._pid and not self._is_closed and why_unavailable() is None

    def _joiner(self, is_guarded: bool) -> Callable[[], None] | None:
        """Return the function that puts a thread under the filter, or None if it is to have none."""
        if not self._can_guard():
            return None
        with self._lock:
            observer = self._start_observer() if self._runs_tools else None
            if is_guarded and self._supervisor is None:
                self._supervisor = _Supervisor(self._new_policy())
                if observer is not None:
                    self._supervisor.add(_OBSERVER, observer.network_calls.fileno())
            if observer is not None:
                add = functools.partial(observer.add_listener, is_guarded=is_guarded)
            elif is_guarded and self._supervisor is not None:
                add = functools.partial(self._supervisor.add, _LISTENER)
            else:
                return None
            policy = self._supervisor.policy if is_guarded and self._supervisor else None
            every_send = policy is not None and policy.live_names.need_look_ups
            return functools.partial(_join, add, every_send=every_send, observed=observer is not None)

    def _start_observer(self) -> "Observer | None":
        if not self._has_tried_observer:
            from harness.taps.kernel.observer.client import Observer

            self._has_tried_observer = True
            with suppress(OSError):  # The journal then says that the processes were not observed.
                self._observer = Observer()
        return self._observer


def _join(add_listener: Callable[[int], None], *, every_send: bool, observed: bool) -> None:
    """Put the calling thread under the filter for good, and hand over its listener."""
    try:
        listener = seccomp.install(every_send=every_send, observed=observed)
    except OSError as error:
        if error.errno == errno.EBUSY:  # This process was forked under another run's guard.
            return
        raise
    try:
        add_listener(listener)
    finally:
        os.close(listener)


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

    def add(self, kind: bytes, descriptor: int) -> None:
        """Give the supervisor a listener, or the socket on which the observer passes calls on."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder))
        self._outbox.sendmsg([kind], [rights], seccomp.HANDOVER_FLAGS)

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
        sources = {inbox: b""}

        def close_listeners() -> None:
            for listener in sources.keys() - {inbox}:  # If this thread fails, calls fail and do not hang.
                os.close(listener)

        with self._inbox, self.policy.sink.socket, ExitStack() as cleanup:
            cleanup.callback(close_listeners)
            while sources:
                for descriptor, events in poller.poll():
                    if descriptor == sink:
                        with self._lock:
                            self.policy.check_sink()
                    elif descriptor == inbox and (received := _receive(inbox)):
                        kind, source = received
                        sources[source] = kind
                        poller.register(source, select.POLLIN)
                    elif sources[descriptor] == _LISTENER and events & select.POLLIN:
                        self._answer(seccomp.receive(descriptor))
                    elif sources[descriptor] == _OBSERVER and (received := _receive(descriptor)):
                        self._answer_for_observer(*received)
                    else:
                        del sources[descriptor]
                        poller.unregister(descriptor)
                        if descriptor != inbox:
                            os.close(descriptor)

    def _answer_for_observer(self, message: bytes, listener: int) -> None:
        call_id, thread, name, arguments = json.loads(message)
        try:
            self._answer(seccomp.PausedCall(listener, call_id, thread, name, tuple(arguments)))
        finally:
            os.close(listener)

    def _answer(self, call: seccomp.PausedCall | None) -> None:
        if call is None:
            return
        if os.path.exists(f"/proc/self/task/{call.thread}"):
            call.proceed()  # The garbage collector has run somebody's finalizer on the launcher's thread.
            return
        with self._lock:
            self.policy.answer(call)


def _receive(descriptor: int) -> tuple[bytes, int] | None:
    """Return a socket's next message with the descriptor that came with it, or None at its end."""
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=descriptor)
    try:
        message, rights, _, _ = channel.recvmsg(512, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
    finally:
        channel.detach()
    return (message, int.from_bytes(rights[0][2][:4], sys.byteorder)) if rights else None


class _Launcher:
    """A thread that has the filter, and starts the run's processes so that they inherit it.

    That needs no code between fork and exec. The thread lasts until the run ends, because a child that asks
    to die with its parent (PR_SET_PDEATHSIG) is killed as soon as the thread that started it exits.
    """

    def __init__(self, join: Callable[[], None]) -> None:
        self._requests: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[_Outcome]] | None] = SimpleQueue()
        self._thread = start_own_thread("launcher", self._serve)
        try:
            self.call(join)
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
    elif (guard := observing_guard(current())) is not None:
        _forking.join = guard.prepare_fork(is_guarded=False)


def _after_fork_in_child() -> None:
    join, _forking.join = getattr(_forking, "join", None), None
    if join is not None:
        with entered(OUTSIDE):
            join()


if hasattr(os, "register_at_fork"):
    # This covers `os.fork`, multiprocessing's "fork" start method, `pty.spawn` and uvloop's subprocesses.
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
