"""Connects the hooks in this process to a run: it tells them which hosts are live and starts the proxy."""

import os
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, cast

from harness.taps.forked_copies import SwitchablePort, release_proxy_sockets
from harness.taps.functions import name_of
from harness.taps.inside import audit
from harness.taps.inside.hosts import host_matches
from harness.taps.inside.processes import forked, hooked_environment
from harness.taps.inside.scope import OUTSIDE, Job, Owner, Scope, current, entered
from harness.taps.port import Port
from harness.taps.turns import poll_with_turns

if TYPE_CHECKING:
    from harness.taps.inside.child import ChildOwner
    from harness.taps.inside.clock import PollResult
    from harness.taps.proxy import Proxy

FORKED = (
    "The agent made a call from a forked copy of the test's process that could not join the run. Fork from "
    'the agent\'s own threads with `os.fork` or `multiprocessing`, or use the "spawn" start method.'
)


class LocalOwner(Owner):
    """The `Owner` of a run whose port is in this process."""

    def __init__(self, port: Port, scratch: Path, live_hosts: Sequence[str], *, recording: bool) -> None:
        super().__init__()
        self._switch = SwitchablePort(self, port)
        self.port = cast(Port, self._switch)
        """The run that this owner belongs to."""
        self.listen_port = 0
        """The TCP port for the proxy, or 0 for any free one. Set it before the proxy starts."""
        self.ignored: Sequence[str] = ()
        """Patterns of the hosts whose traffic is dropped without failing the run."""
        self.wants_clock = False
        """Whether the agent and its child processes should run on the virtual clock."""
        self.is_clean_replay = False
        """Whether the clock has only the agent's own waits to skip, because no call will be held."""
        self.stopping = False
        """Whether a stop is on its way to the agent. The clock must not skip ahead meanwhile."""
        self.ended_at: dict[Job, float] = {}
        """When each job that outlived the agent ended, on the run's clock."""
        self.returned_at: float | None = None
        """When the agent returned, on the run's clock, or None if it has not."""
        self.older_processes: set[int] = set()
        """The ids of the processes that predate the run's first child. Leak detection skips them."""
        self.attempt_pids: set[int] = set()
        """The processes in which the attempts of a crash scenario are running."""
        self._scratch = scratch
        self._declared: dict[str, dict[str, Any]] = {}
        self._live_hosts = list(live_hosts)
        # A client that bypasses the proxy to reach a live host needs the real root certificates too.
        self._real_roots = recording or bool(live_hosts)
        self._environment = dict(os.environ)
        self._proxy: Proxy | None = None
        self._proxy_lock = threading.Lock()
        self._fork_mark = scratch.with_name(f"{scratch.name}.forked")
        self._for_copies: ChildOwner | None = None
        """How a forked copy of this process reaches the run. It is made just before the first fork."""
        self._has_joined = False

    def open(self) -> None:
        """Make this the run that owns code with no inherited scope, and follow its agent's forks."""
        audit.listen(("os.fork", "os.forkpty"), _prepare_fork)
        super().open()

    def declare(
        self, function: FunctionType, skip: Sequence[str], types: Sequence[type], live: Collection[str]
    ) -> None:
        """Have child processes intercept a declared function too. `live` holds the names of live tools."""
        name = name_of(function)
        self._declared[name] = {"skip": list(skip), "types": list(map(name_of, types)), "live": name in live}

    def is_live(self, host: str, port: int | None) -> bool:
        """Return whether the user allows traffic to reach this host."""
        return any(host_matches(pattern, host, port) for pattern in self._live_hosts)

    def end(self, job: Job | None) -> None:
        """Mark a job as ended, and note the time if the agent has already returned."""
        if job is not None and self.returned_at is not None:
            self.ended_at.setdefault(job, self.port.now())
        super().end(job)

    def is_ignored(self, host: str, port: int | None) -> bool:
        """Return whether traffic to this host is dropped without failing the run."""
        return any(host_matches(pattern, host, port) for pattern in self.ignored)

    def refuse(self, message: str) -> None:
        """Fail the run for traffic that the taps could not intercept."""
        if remote := self._remote():
            remote.refuse(message)
        elif forked(self):
            self._fork_mark.touch()  # A forked copy has no other way to tell the parent process.
        else:
            self.port.report("bypass", message)

    def note_unread_traffic(self, target: str) -> None:
        """Make the run's cost unknown, because no tap reads the traffic to this "host:port"."""
        if self._remote() or not forked(self):
            self.port.report("unread", target)

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        """Pass an intent to the run and return its answer."""
        if forked(self) and not self._remote():
            return {}
        return self.port.intend(message)

    def unresolved_request(self) -> str | None:
        """Return a tool that the model has just asked for in a replay, and that nothing intercepts."""
        return self.port.tools.unresolved_request()

    def proxy(self) -> "Proxy":
        """Return the run's proxy. It starts on first use, since an agent that uses httpx never needs it."""
        self._refuse_if_forked()
        with self._proxy_lock, entered(OUTSIDE):
            if self._proxy is None:
                from harness.taps.proxy import Proxy

                self._proxy = Proxy(self.port, self._environment, self.listen_port)
            return self._proxy

    def proxy_address(self) -> tuple[int, str]:
        """Return the proxy's port on 127.0.0.1 and its token, starting the proxy if necessary."""
        remote = self._remote()
        return remote.proxy_address() if remote else self._own_proxy_address()

    def is_proxy(self, port: int) -> bool:
        """Return whether this port on 127.0.0.1 is the run's proxy, without starting it."""
        return self._proxy is not None and self._proxy.port == port

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        """Return `base` with the variables that send a child process's traffic to this run."""
        remote = self._remote()
        return remote.child_environment(base, scope) if remote else self._own_child_environment(base, scope)

    def prepare_fork(self) -> None:
        """Get ready for the agent to fork this process, since the copy will need the proxy."""
        if self._for_copies is None and not self.closed and not forked(self):
            from harness.taps.inside.child import ChildOwner

            with entered(OUTSIDE):
                self._for_copies = ChildOwner(self.child_environment({}, Scope(self)))

    def join_as_copy(self) -> None:
        """Reach the run through its proxy from now on, because this process is a forked copy."""
        if self._for_copies is not None:
            with entered(OUTSIDE):
                release_proxy_sockets(self._for_copies.proxy_address()[0])
            self._has_joined = True
            self._switch.switch(self._for_copies.control)

    def _remote(self) -> "ChildOwner | None":
        """Return the run as a child sees it, if this process is a forked copy that has joined the run."""
        return self._for_copies if self._has_joined else None

    def _refuse_if_forked(self) -> None:
        if forked(self):
            self.refuse(FORKED)
            raise OSError(FORKED)

    def _own_proxy_address(self) -> tuple[int, str]:
        proxy = self.proxy()
        return proxy.port, proxy.token

    def _own_child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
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
            "declared": self._declared,
            "watch": self.watch,
            "app_port": self.app_port,
            # In a clean replay an agent's child keeps real time, since the agent may have a timeout on it.
            "clock": self.wants_clock and not (self.is_clean_replay and self.clock),
            "clean": self.is_clean_replay,
            "may_hang": self.clock is None,
        }
        variables = proxy.variables(self._real_roots, scope.parent)
        return hooked_environment({**base, "HARNESS_SCRATCH": str(self._scratch)}, variables, settings)

    @property
    def token(self) -> str | None:
        """The proxy's token, which is in the environment of every process of the run. None if it has none."""
        return self._proxy.token if self._proxy and self.older_processes else None

    def close_proxy(self) -> None:
        """Close the proxy, and fail the run if a forked copy of this process tried to make a call."""
        if self._proxy is not None:
            self._proxy.close()
        if self._fork_mark.exists():
            self._fork_mark.unlink()
            self.refuse(FORKED)

    def poll(self) -> "PollResult":
        """Tell the run's clock whether everything outside the agent is idle, and when a reply is due."""
        from harness.taps.inside.clock import PollResult

        quiet, due = poll_with_turns(self.port, self.poll_proxy)
        return PollResult(quiet and not self.stopping, due, self.port.is_holding())

    def is_ordering_calls(self) -> bool:
        """Tell the run's clock whether an overlapping call is about to get its turn."""
        return self.port.next_turn() == 0

    def poll_proxy(self) -> tuple[bool, float | None]:
        """Return whether the proxy is idle, and the seconds until its next delivery is due, if any."""
        return self._proxy.poll() if self._proxy else (True, None)

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead, and wake the proxy's deliveries that are now due."""
        (self._proxy or self.port).skip(seconds)

    def hang(self) -> None:
        """End the run as `hung`. The clock calls this when nothing can wake the agent."""
        self.port.hang()


_forking = threading.local()
"""Holds the owner for which this thread is calling `os.fork`.

The at-fork hooks alone cannot tell a copy that will go on running from one that is about to exec. uvloop's
parent holds the interpreter's lock until then, so that kind of copy would wait for the proxy for ever.
"""


def _prepare_fork(*_: object) -> None:
    if isinstance(owner := current().owner, LocalOwner):
        owner.prepare_fork()
        _forking.owner = owner


def _forget_fork() -> None:
    _forking.owner = None


def _join_as_copy() -> None:
    owner, _forking.owner = getattr(_forking, "owner", None), None
    if isinstance(owner, LocalOwner) and owner is current().owner:
        owner.join_as_copy()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_forget_fork, after_in_child=_join_as_copy)
