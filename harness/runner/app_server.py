"""Starts a conversation's web app behind the run's proxy, waits until it is ready, and stops it."""

import errno
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Self
from urllib.parse import urlsplit

import psutil

from harness.core.errors import AgentFailed, UsageError
from harness.core.text import clip, listed
from harness.runner.drivers import commands, leak_detection
from harness.runner.session import Session
from harness.taps.inside.clock import real
from harness.taps.inside.hosts import is_loopback
from harness.taps.inside.scope import OUTSIDE, entered
from harness.taps.listeners import listening_ports

PORT = "{port}"
"""Stands for a free port, in the app's command and in its `ready` URL."""

_USE_A_FREE_PORT = f"write {PORT} in `server` and `ready` to get a free port, and send requests to `chat.url`"

# These are real seconds.
_POLL_INTERVAL = 0.02
_QUIET_TIME = 0.05
_SETTLE_TIMEOUT = 2.0
_SHUTDOWN_TIMEOUT = 5.0


@dataclass(frozen=True)
class ServerSpec:
    """How to start an app, and where it will answer."""

    command: list[str]
    host: str
    port: int
    ready_path: str
    ready_timeout: float

    @classmethod
    def of(cls, server: Sequence[str | os.PathLike[str]], ready: str | None, ready_timeout: float) -> Self:
        """Check the arguments of `conversation`, and choose a free port if they ask for one."""
        if isinstance(server, str):
            raise UsageError(f"`server` is a list of words, such as {clip(repr(server.split()))}.")
        command = commands.validate(server)
        if ready is None:
            raise UsageError(
                "`server` needs `ready`, a URL that answers once the app is up, such as "
                '"http://127.0.0.1:8000/health".'
            )
        if any(PORT in word for word in command) != (PORT in ready):
            raise UsageError(f"Write {PORT} in both `server` and `ready`, or in neither.")
        if PORT in ready:
            free = str(_free_port())
            command, ready = [word.replace(PORT, free) for word in command], ready.replace(PORT, free)
        with suppress(ValueError):
            url = urlsplit(ready)
            if url.scheme == "http" and url.hostname and is_loopback(url.hostname):
                path = f"{url.path or '/'}?{url.query}".removesuffix("?")
                return cls(command, url.hostname, url.port or 80, path, ready_timeout)
        raise UsageError(
            f'`ready` is an http URL on this machine, such as "http://127.0.0.1:8000/health", not '
            f"{clip(ready)!r}."
        )

    @property
    def url(self) -> str:
        """The app's address, with no path."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"


class AppServer:
    """An app's process. Creating one starts it, and `stop` must then be called."""

    def __init__(self, session: Session, spec: ServerSpec) -> None:
        self._session = session
        self._spec = spec
        self._is_stopped = False
        self._refuse_taken_port()
        session.owner.app_port = spec.port
        variables = dict(os.environ)
        if session.owner.wants_clock:
            # uvicorn picks uvloop if it is installed, and the clock cannot skip that loop's waits.
            variables.setdefault("UVICORN_LOOP", "asyncio")
        self._running = commands.RunningCommand(session, spec.command, "capture", variables)

    @property
    def has_exited(self) -> bool:
        """Whether the app's own process has ended."""
        return self._running.process.poll() is not None

    def wait_until_ready(self) -> None:
        """Return once the app answers its `ready` URL. Otherwise stop it, and raise with the cause."""
        spec = self._spec
        deadline = real.monotonic() + spec.ready_timeout
        while not self.has_exited:
            with entered(OUTSIDE):
                ports = self._listening_ports()
                # Another server may have taken the port meanwhile, and must not be mistaken for the app.
                status = self._ready_status(deadline) if spec.port in ports else None
            if status is not None and status < 400:
                return
            if status in (401, 403, 404, 405):
                raise self._failure(
                    f"The app is up, but answers GET {clip(spec.ready_path)} with {status}. Give `ready` a "
                    "URL that it serves to anyone."
                )
            if real.monotonic() > deadline:
                raise self._failure(self._explain_timeout(ports, status))
            real.sleep(_POLL_INTERVAL)
        raise self.exit_error("before it was ready. Run its command by hand to check it")

    def settle(self) -> None:
        """Wait for what the app still does for a request that it has answered, such as a background task."""
        session, deadline = self._session, real.monotonic() + _SETTLE_TIMEOUT
        quiet_since = real.monotonic()
        while not self.has_exited and session.cut_short is None:
            now = real.monotonic()
            # If a call is being held, the app times out or the run is declared hung.
            if session.is_holding() or session.pipeline.is_waiting_on_live:
                quiet_since, deadline = now, now + _SETTLE_TIMEOUT
            elif self._is_computing():
                quiet_since = now
            if now > deadline or min(now - quiet_since, session.idle_for()) > _QUIET_TIME:
                return
            real.sleep(_POLL_INTERVAL / 4)

    def stop(self) -> None:
        """Ask the app to shut down, and kill it and its workers if they do not."""
        if self._is_stopped:
            return
        self._is_stopped = True
        with entered(OUTSIDE):
            processes = leak_detection.find_processes(self._session)
            try:
                if self._session.cut_short is None:
                    self._signal(processes, psutil.Process.terminate)
            finally:
                self._signal(leak_detection.find_processes(self._session), psutil.Process.kill)
                self._running.process.wait()
                self._running.close()

    def exit_error(self, when: str) -> AgentFailed:
        """Stop what is left of an app that has exited, and return the error that says so."""
        return self._failure(f"The app {commands.describe_exit(self._running.process.returncode)} {when}.")

    def log(self) -> list[str]:
        """Return the last lines of the stopped app's standard error, redacted and indented."""
        return self._running.last_error_lines()

    def _failure(self, message: str) -> AgentFailed:
        self.stop()
        return AgentFailed("\n".join([message, *self.log()]), self._running.process.returncode)

    def _refuse_taken_port(self) -> None:
        host, port = self._spec.host, self._spec.port
        with entered(OUTSIDE), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((host, port))
            except OSError as error:
                cause = "is taken by another server" if error.errno == errno.EADDRINUSE else f"fails: {error}"
                raise UsageError(
                    f"The app was not started, because port {port} {cause}. Free that port, or "
                    f"{_USE_A_FREE_PORT}."
                ) from None

    def _explain_timeout(self, ports: set[int], status: int | None) -> str:
        spec = self._spec
        if status is not None:
            cause = f"it answers GET {clip(spec.ready_path)} with {status}"
        elif spec.port in ports:
            cause = f"it does not answer GET {clip(spec.ready_path)}"
        elif ports:
            cause = f"it listens on port {listed(sorted(map(str, ports)))}, but `ready` has port {spec.port}"
        else:
            cause = "it listens on no port"
        return (
            f"The app was not ready after {spec.ready_timeout:g} s: {cause}. If it only needs longer, raise "
            "`ready_timeout`."
        )

    def _ready_status(self, deadline: float) -> int | None:
        timeout = max(deadline - real.monotonic(), 1)
        connection = HTTPConnection(self._spec.host, self._spec.port, timeout=timeout)
        try:
            connection.request("GET", self._spec.ready_path)
            return connection.getresponse().status
        except (OSError, HTTPException):
            return None
        finally:
            connection.close()

    def _processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            process = psutil.Process(self._running.process.pid)
            return [process, *process.children(recursive=True)]
        return []

    def _listening_ports(self) -> set[int]:
        return listening_ports(self._processes())

    def _is_computing(self) -> bool:
        # A thread's id can be opened like a process's on Linux. Elsewhere the status covers all threads.
        with entered(OUTSIDE), suppress(psutil.Error):
            processes = self._processes()
            if psutil.LINUX:
                processes = [
                    psutil.Process(thread.id) for process in processes for thread in process.threads()
                ]
            return any(process.status() == psutil.STATUS_RUNNING for process in processes)
        return False

    def _signal(self, processes: list[psutil.Process], send: Callable[[psutil.Process], None]) -> None:
        for process in processes:
            with suppress(psutil.Error):
                send(process)
        deadline = real.monotonic() + _SHUTDOWN_TIMEOUT
        while any(map(leak_detection.is_running, processes)) and real.monotonic() < deadline:
            real.sleep(_POLL_INTERVAL / 4)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
