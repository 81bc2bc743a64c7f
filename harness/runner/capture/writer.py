"""The thread that writes captured requests, so that no request waits for redaction or for the disk."""

import atexit
import functools
import os
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from harness.core.errors import HarnessError
from harness.runner.capture.request import CapturedRequest
from harness.taps.inside.patches import Patches, acquire
from harness.taps.inside.scope import start_own_thread
from harness.taps.passive import blocks, clients
from harness.taps.passive.tape import describe_bug

EXIT_TIMEOUT = 30.0
"""Seconds for which a process that is ending waits for its cassettes."""
_SETTLE_TIMEOUT = 300
"""Seconds for which a request's streams, tasks and threads may outlive its block."""
_POLL_INTERVAL = 0.05


class _Writer:
    """The queue of one process. It holds requests, and the events of those who wait in `flush`."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.queue: SimpleQueue[CapturedRequest | threading.Event] = SimpleQueue()
        self.lock = threading.Lock()
        self.is_running = False

    def run(self) -> None:
        waiting: list[tuple[float, CapturedRequest]] = []
        checked_at = 0.0
        while True:
            item = None
            with suppress(Empty):
                item = self.queue.get(timeout=_POLL_INTERVAL if waiting else None)
            now, is_flush = time.monotonic(), isinstance(item, threading.Event)
            if isinstance(item, CapturedRequest) and item.has_settled:
                _write(item)
            elif isinstance(item, CapturedRequest):
                waiting.append((now + _SETTLE_TIMEOUT, item))
            if is_flush or now - checked_at >= _POLL_INTERVAL:
                checked_at, unsettled = now, []
                for deadline, request in waiting:
                    if is_flush or now > deadline or request.has_settled:
                        _write(request)
                    else:
                        unsettled.append((deadline, request))
                waiting = unsettled
            if isinstance(item, threading.Event):
                item.set()


_writer = _Writer()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_writer.reset)


def start() -> None:
    """Install the hooks and start the thread, unless this process has done so."""
    if _writer.is_running:
        return
    with _writer.lock, blocks.entered(None):
        if not _writer.is_running:
            acquire(_install)
            start_own_thread("capture", _writer.run)
            _writer.is_running = True


def submit(request: CapturedRequest) -> None:
    """Queue a request whose block has ended."""
    if request.tape.problem:
        report(request.tape.problem)
    elif request.tape.calls:
        _writer.queue.put(request)
    else:
        request.tape.discard()
        blocks.logger.info("A sampled request made no call inside its block, so it has no cassette.")


def report(problem: str) -> None:
    """Log why a request has no cassette."""
    with suppress(Exception):  # A handler of the service's may raise.
        blocks.warn(f"A request was not captured. {problem}")


def flush(timeout: float) -> bool:
    """Wait until every queued request is written. Return False if the time ran out first."""
    if not _writer.is_running:
        return True
    _writer.queue.put(done := threading.Event())
    return done.wait(timeout)


def _flush_at_exit() -> None:
    if not flush(EXIT_TIMEOUT):
        report(f"It was not written within {EXIT_TIMEOUT:.0f} s of the exit. Write to a faster disk.")


def _write(request: CapturedRequest) -> None:
    try:
        from harness.runner.capture.cassette import save

        save(request)
    except HarnessError as error:
        report(str(error))
    except Exception as error:
        report(describe_bug(error))
    finally:
        request.tape.discard()


def _install(patches: Patches) -> None:
    blocks.follow_threads(patches)
    clients.install(patches)
    patches.when_imported("uvicorn.server", functools.partial(_flush_after_uvicorn, patches))
    atexit.register(_flush_at_exit)


def _flush_after_uvicorn(patches: Patches, module: Any) -> None:
    """Once it has shut down, uvicorn raises its SIGTERM again, which ends the process without `atexit`."""
    real_shutdown = module.Server.shutdown

    @functools.wraps(real_shutdown)
    async def shutdown(*args: Any, **kwargs: Any) -> None:
        await real_shutdown(*args, **kwargs)
        _flush_at_exit()

    patches.set(module.Server, "shutdown", shutdown)
