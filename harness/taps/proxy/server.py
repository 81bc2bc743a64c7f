"""Defines `Proxy`, which listens for connections and serves them on a thread of its own."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any, Self

from harness.core.errors import UsageError
from harness.taps.inside.clock.real import monotonic
from harness.taps.inside.scope import OUTSIDE, entered, start_own_thread
from harness.taps.port import Port
from harness.taps.proxy.certificates import TrustStore
from harness.taps.proxy.connection import Connection, Services, report_failure
from harness.taps.proxy.control import ControlServer
from harness.taps.proxy.link import Link
from harness.taps.proxy.mcp_stdio import Bridges
from harness.taps.proxy.routes import Router
from harness.taps.proxy.upstream import Dialer, describe_error
from harness.taps.proxy.workers import Workers

PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")
CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
)
CLOSE_TIMEOUT = 1.0
"""The most seconds that closing waits for traffic that has already arrived to be handled."""

NOT_QUIET = (False, None)


class _RealTimeLoop(asyncio.SelectorEventLoop):
    """An event loop whose timers run even if the test has frozen time."""

    def time(self) -> float:
        return monotonic()


class Proxy:
    """Serves one run on 127.0.0.1, from its construction until `close`. Any thread may use it.

    `environment` is the user's environment from before the run. It names their own proxy and root
    certificates.
    """

    def __init__(self, port: Port, environment: Mapping[str, str], listen_port: int = 0) -> None:
        environment = dict(environment)
        self._run = port
        self._trust = TrustStore(environment)
        self._workers = Workers()
        self._connections: dict[Connection, asyncio.Task[None]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._closing = asyncio.Event()
        with entered(OUTSIDE):
            self._listener = _listen(listen_port)
            self._loop = _RealTimeLoop()
        self.port: int = self._listener.getsockname()[1]
        self.token = secrets.token_hex(16)
        self._router = Router(self.port, self.token)
        self.url = self._router.proxy_url()
        dialer = Dialer(environment, self._trust, self._workers)
        replaced = {name.lower() for name in (*PROXY_VARIABLES, *CA_VARIABLES, "NO_PROXY", "NODE_OPTIONS")}
        originals = {name: value for name, value in environment.items() if name.lower() in replaced}
        bridges = Bridges(port, self._workers, originals)
        control = ControlServer(port, self, self._workers)
        self._services = Services(port, self._router, dialer, self._workers, control, bridges)
        self._thread = start_own_thread("proxy", self._run_loop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def variables(self, with_roots: bool, parent: int | None = None) -> dict[str, str]:
        """Return the environment variables that send a child process's traffic to this proxy.

        `parent` is the exchange of the declared function that starts the child. With `with_roots`, the child
        also trusts the user's root certificates.
        """
        proxies = dict.fromkeys(PROXY_VARIABLES, self._router.proxy_url(parent)) | {"NO_PROXY": ""}
        with entered(OUTSIDE):
            bundle = self._trust.bundle(with_roots)
        lower_case = {name.lower(): value for name, value in proxies.items()}
        return proxies | lower_case | dict.fromkeys(CA_VARIABLES, bundle)

    def base_url(self, url: str) -> str:
        """Return the URL to use in place of `url` in a client that ignores proxy settings."""
        try:
            return self._router.base_url(url)
        except ValueError as error:
            raise UsageError(
                f"{url!r} cannot be a base URL: {error}. Give one such as https://api.openai.com/v1."
            ) from error

    def poll(self) -> tuple[bool, float | None]:
        """Return whether the proxy is idle, and the seconds until the next delivery is due, if any.

        The proxy is idle when nothing can happen until a client acts or the run's clock moves.
        """
        # `current_thread` would add the clock's thread to the list that the agent sees, and leave it there.
        if threading.get_ident() == self._thread.ident:
            return self._poll_on_loop()
        answers: SimpleQueue[tuple[bool, float | None]] = SimpleQueue()

        def answer_poll() -> None:
            answer: tuple[bool, float | None] = NOT_QUIET
            try:
                answer = self._poll_on_loop()
            finally:
                answers.put(answer)

        with entered(OUTSIDE):
            if not self._call_soon(answer_poll):
                return NOT_QUIET
            return answers.get()

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead, and wake the deliveries that are now due."""
        self._run.skip(seconds)
        self._call_soon(self._wake_delayed)

    def close(self) -> None:
        """Handle the traffic that has already arrived, close every connection, and stop the thread."""
        with entered(OUTSIDE):
            with self._lock:
                if not self._closed:
                    self._closed = True
                    self._loop.call_soon_threadsafe(self._closing.set)
            if threading.current_thread() is not self._thread:
                self._thread.join()
                self._workers.join(CLOSE_TIMEOUT)
            self._trust.close()

    def _call_soon(self, callback: Callable[[], None]) -> bool:
        """Schedule a callback on the proxy's loop. Return False if the proxy has closed."""
        # A callback runs in its caller's context, and must not carry the agent's scope onto the loop.
        with entered(OUTSIDE), self._lock:
            if not self._closed:
                self._loop.call_soon_threadsafe(callback)
            return not self._closed

    def _run_loop(self) -> None:
        self._loop.set_exception_handler(self._on_loop_error)
        try:
            self._loop.run_until_complete(self._serve())
        except BaseException as error:
            report_failure(self._run, error)
        finally:
            with self._lock:
                self._closed = True
            self._listener.close()
            for connection in self._connections:
                connection.close(reset=True)
            self._loop.run_until_complete(asyncio.sleep(0))  # Answers any poll that is still queued.
            self._loop.close()

    async def _serve(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)
        await self._closing.wait()
        self._accept()
        self._loop.remove_reader(self._listener.fileno())
        await self._drain()
        tasks = list(self._connections.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _drain(self) -> None:
        """Let the connections handle what has already reached them."""
        deadline = monotonic() + CLOSE_TIMEOUT
        quiet_turns = 0
        while self._connections and quiet_turns < 3 and monotonic() < deadline:
            busy = [
                connection.receive_pending() or connection.client.link.ended
                for connection in self._connections
            ]
            if any(busy):
                quiet_turns = 0
                await asyncio.sleep(0.001)
            else:
                quiet_turns += 1
                await asyncio.sleep(0)

    def _accept(self) -> None:
        while True:
            try:
                sock, _ = self._listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue
            except OSError as error:
                self._run.report(
                    "unsupported",
                    f"The proxy cannot accept connections: {describe_error(error)}. "
                    "Raise the limit on open files (ulimit -n), or make fewer calls at once.",
                )
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(CLOSE_TIMEOUT, self._accept_again)
                return
            self._start(Connection(Link(sock), self._services))

    def _accept_again(self) -> None:
        if not self._closed:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _start(self, connection: Connection) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            del self._connections[connection]
            connection.close()
            if not task.cancelled():
                task.result()  # An exception that escaped `serve` goes on to `_on_loop_error`.

        self._connections[connection] = self._loop.create_task(connection.serve())
        self._connections[connection].add_done_callback(forget)

    def _poll_on_loop(self) -> tuple[bool, float | None]:
        if self._closed:
            return NOT_QUIET
        # Whatever a client sent before this poll has reached the kernel by now, so read that first.
        self._accept()
        clients = [connection.client for connection in self._connections if not connection.is_control]
        for client in clients:
            client.link.receive_pending()
        now = self._run.now()
        next_due = min(
            (max(0.0, client.due - now) for client in clients if client.due is not None), default=None
        )
        if next_due == 0:
            self._wake_delayed()
        return next_due != 0 and all(client.is_idle for client in clients), next_due

    def _wake_delayed(self) -> None:
        now = self._run.now()
        for connection in self._connections:
            if connection.client.due is not None and connection.client.due <= now:
                connection.client.link.wake()

    def _on_loop_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        report_failure(self._run, context.get("exception") or RuntimeError(context["message"]))


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise UsageError(f"There is no port {port}. Choose one up to 65535, or 0 for any free port.")
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise UsageError(
            f"The proxy cannot listen on 127.0.0.1:{port}: {describe_error(error)}. "
            "Choose another port, or 0 for any free one."
        ) from error
    listener.setblocking(False)
    return listener
