"""A run in this process, as its hooks see it: which hosts are live, and the way to its proxy."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.taps.inside.hosts import host_matches
from harness.taps.inside.processes import forked, hooked_environment
from harness.taps.inside.scope import OUTSIDE, Job, Owner, Scope, entered
from harness.taps.port import Port

if TYPE_CHECKING:
    from harness.taps.inside.clock import Quiet
    from harness.taps.proxy import Proxy

FORKED = (
    "The agent made a call from a forked copy of the test's process, where it cannot be journalled. "
    'Use `subprocess` or the "spawn" start method, or run the agent as a command.'
)


class LocalOwner(Owner):
    def __init__(self, port: Port, scratch: Path, live_hosts: Sequence[str], *, recording: bool) -> None:
        super().__init__()
        self.port = port
        self.listen_port = 0
        self.ignored: Sequence[str] = ()
        self.wants_clock = False
        self.stopping = False
        """Whether a stop is on its way to the agent, so that time must not be skipped."""
        self.ended_at: dict[Job, float] = {}
        """When each job ended, from the agent's return on."""
        self.returned_at: float | None = None
        self.older_processes: set[int] = set()
        """Those from before the run's first child, among which there is no need to look for its own."""
        self._scratch = scratch
        self._live_hosts = list(live_hosts)
        # A client that goes round the proxy to a live host needs the real roots too.
        self._real_roots = recording or bool(live_hosts)
        self._environment = dict(os.environ)
        self._proxy: Proxy | None = None
        self._proxy_lock = threading.Lock()
        self._fork_mark = scratch.with_name(f"{scratch.name}.forked")

    def is_live(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self._live_hosts)

    def end(self, job: Job | None) -> None:
        if job is not None and self.returned_at is not None:
            self.ended_at.setdefault(job, self.port.now())
        super().end(job)

    def is_ignored(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self.ignored)

    def refuse(self, message: str) -> None:
        if forked(self):
            self._fork_mark.touch()  # The only way to tell the parent.
        else:
            self.port.report("bypass", message)

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        return {} if forked(self) else self.port.intend(message)

    def proxy(self) -> "Proxy":
        """Started on first use: an agent on httpx never needs it."""
        if forked(self):
            self.refuse(FORKED)
            raise OSError(FORKED)
        with self._proxy_lock, entered(OUTSIDE):
            if self._proxy is None:
                from harness.taps.proxy import Proxy

                self._proxy = Proxy(self.port, self._environment, self.listen_port)
            return self._proxy

    def proxy_address(self) -> tuple[int, str]:
        proxy = self.proxy()
        return proxy.port, proxy.token

    def is_proxy(self, port: int) -> bool:
        return self._proxy is not None and self._proxy.port == port

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        proxy = self.proxy()
        if not self.older_processes:
            import psutil

            self.older_processes = set(psutil.pids())
        settings = {
            "port": proxy.port,
            "token": proxy.token,
            "live": self._live_hosts,
            "ignore": list(self.ignored),
            "parent": scope.parent,
            "unguarded": scope.unguarded,
            "watch": self.watch,
            "clock": self.wants_clock,
            "may_hang": self.clock is None,
        }
        variables = proxy.variables(self._real_roots, scope.parent)
        return hooked_environment({**base, "HARNESS_SCRATCH": str(self._scratch)}, variables, settings)

    @property
    def token(self) -> str | None:
        """What marks the environment of every process that the run has started."""
        return self._proxy.token if self._proxy else None

    def close_proxy(self) -> None:
        if self._proxy is not None:
            self._proxy.close()
        if self._fork_mark.exists():
            self._fork_mark.unlink()
            self.refuse(FORKED)

    def poll(self) -> "Quiet":
        """With `skip` and `hang`, this is what the run's clock asks of the world outside the agent."""
        from harness.taps.inside.clock import Quiet

        quiet, due = self._proxy.poll() if self._proxy else (True, None)
        return Quiet(quiet and not self.stopping, due, self.port.is_holding())

    def skip(self, seconds: float) -> None:
        (self._proxy or self.port).skip(seconds)

    def hang(self) -> None:
        self.port.hang()
