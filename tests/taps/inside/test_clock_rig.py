"""What the clock's tests share: a small run, and a scripted proxy that holds what it does not answer."""

import select
import socket
import threading
import time
from contextlib import contextmanager, suppress

from harness.taps.inside import clock, threads
from harness.taps.inside.scope import Job, Owner, Scope, doing, start_own_thread

HOUR = 3600
GUARD = 60
"""Real seconds after which a run is ended and its test fails."""


class Run(Owner):
    """Both the owner and the run control. `with Run() as run:` makes the block the agent."""

    def __init__(self, holding=False, may_hang=True, proxy=None):
        super().__init__()
        self.holding, self.may_hang, self.proxy = holding, may_hang, proxy
        self.quiet, self.due, self.on_due, self.on_hang = True, None, None, None
        self.skips, self.hangs, self.waits_at_hang = [], 0, None

    def is_live(self, host, port):
        return True  # The guard is still in place if a library's thread has outlived an earlier test's run.

    def is_proxy(self, port):
        return self.proxy is not None and port == self.proxy.port

    def poll(self):
        quiet = self.quiet and (self.proxy is None or self.proxy.is_quiet())
        return clock.PollResult(
            quiet, None if self.due is None else self.due - self.clock.now(), self.holding
        )

    def is_ordering_calls(self):
        return False

    def skip(self, seconds):
        self.skips.append(seconds)
        if self.due is not None and self.clock.now() + seconds >= self.due - 1:
            self.due = None
            self.on_due()

    def hang(self):
        self.hangs += 1
        self.waits_at_hang = self.clock.waiting()
        if self.on_hang:
            self.on_hang()

    @property
    def hours(self):
        return round(sum(self.skips) / HOUR, 1)

    def __enter__(self):
        self._running = self._run()
        return self._running.__enter__()

    def __exit__(self, *error):
        return self._running.__exit__(*error)

    @contextmanager
    def _run(self):
        over, overdue = threading.Event(), []

        def guard():
            if not over.wait(GUARD):
                overdue.append(self.clock.waiting())
                self.clock.end()

        self.install(threads.install)
        self.install(clock.install)
        self.clock = clock.Clock(self, self, self.may_hang)
        start_own_thread("guard", guard)
        job = Job("agent")
        self.begin(job)
        try:
            with doing(Scope(self), job):
                yield self
        finally:
            over.set()
            self.clock.stop()
            self.close()
            assert not overdue, f"The clock did not skip: {overdue}"
            assert self.clock.failure is None


class Proxy:
    """Sends `reply` for each piece that it reads, and then says no more."""

    def __init__(self, reply=b"", tls=None):
        self.requests = 0
        self._reply, self._tls = reply, tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets, self._busy, self._closed = [self._listener], threading.Lock(), False
        self._thread = start_own_thread("proxy", self._serve)

    def is_quiet(self):
        with self._busy:
            return not select.select(self._sockets, [], [], 0)[0]

    def _serve(self):
        while not self._closed:
            for ready in select.select(self._sockets, [], [], 0.02)[0]:
                with self._busy:
                    self._handle(ready)

    def _handle(self, ready):
        if ready is self._listener:
            client = ready.accept()[0]
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.append(self._tls.wrap_socket(client, server_side=True) if self._tls else client)
            return
        with suppress(OSError):
            if data := ready.recv(65536):
                if data.startswith((b"GET", b"POST")):
                    self.requests += 1
                    ready.sendall(self._reply)
                return
        self._sockets.remove(ready)
        ready.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        self._thread.join()
        for sock in self._sockets:
            sock.close()


def spawn(work, *args):
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def compute(seconds=0.05):
    """Uses the CPU for this long, whatever any clock says."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    return "done"


def pause(seconds=0.05):
    """A wait that the clock does not know."""
    select.select([], [], [], seconds)
    return "done"
