"""Holds the raw calls of one captured request, until another thread turns them into a cassette."""

import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from harness.core import limits
from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest

MAX_REQUEST_BYTES = 32 * limits.MIB
MAX_TOTAL_BYTES = 128 * limits.MIB
_TAPE_BYTES = 16 * 1024
"""What an empty tape is charged, which bounds how many may wait."""
_REPORT_BYTES = 256


class _Memory:
    """Counts the bytes that all tapes hold."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._held = 0
        self._lock = threading.RLock()  # The garbage collector may free a tape while this is held.

    def add(self, size: int) -> int:
        with self._lock:
            self._held += size
            return self._held


_memory = _Memory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_memory.reset)


def describe_bug(error: BaseException) -> str:
    """Describe an error of the harness's own. Its message is left out, since that may hold a secret."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return (
        f"The harness raised {type(error).__name__} at {frame.f_code.co_filename}:{line}. "
        "Report that as a bug in replay-harness."
    )


class Report(NamedTuple):
    """One of a tap's reports about a call: `open`, or a method of the pipeline's `Call`."""

    at: float
    call: int
    method: str
    arguments: tuple[Any, ...]


class Tape:
    """The reports of one request, in order. Any thread may add to it."""

    def __init__(self) -> None:
        self.reports: list[Report] = []
        self.calls: list[TapedCall] = []
        self.problem: str | None = None
        """Why the request cannot be stored. The tape is empty from then on."""
        self.is_open = True
        """Whether new calls are taken. Those that have begun are followed to their end."""
        self._is_discarded = False
        self._began = time.monotonic()
        self._size = 0
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self.charge(_TAPE_BYTES)

    def __del__(self) -> None:
        self.discard()

    def now(self) -> float:
        """Return the seconds since the request began."""
        return time.monotonic() - self._began

    def open(
        self, request: WireRequest | FunctionRequest, parent: int | None, has_ended: Callable[[], bool] | None
    ) -> "TapedCall":
        """Begin a call. `has_ended` is for the task or job that makes it, if the request started that."""
        with self._lock:
            call = TapedCall(self, len(self.calls), request, parent, has_ended)
            if self.charge(len(repr(request))):
                self.calls.append(call)
                self.add(call.index, "open")
            return call

    def add(self, call: int, method: str, *arguments: Any, size: int = 0) -> None:
        """Keep a report, if there is room for it."""
        if self.charge(size + _REPORT_BYTES):
            self.reports.append(Report(self.now(), call, method, arguments))

    def charge(self, size: int) -> bool:
        """Count bytes that are about to be kept. Return False if they must not be."""
        if self._is_discarded or self._pid != os.getpid():
            return False
        with self._lock:
            if self._is_discarded:
                return False
            self._size += size
            total = _memory.add(size)
        if self._size > MAX_REQUEST_BYTES:
            self.spoil(
                f"Its calls take more than {limits.in_mib(MAX_REQUEST_BYTES)}. "
                "Move large transfers out of the block."
            )
        elif total > MAX_TOTAL_BYTES:
            self.spoil(
                f"The captures that are not yet written take {limits.in_mib(MAX_TOTAL_BYTES)}. "
                "Lower `sample`, or write to a faster disk."
            )
        return not self._is_discarded

    def spoil(self, problem: str) -> None:
        """Give up on the request, because its cassette would be wrong or too large."""
        self.problem = self.problem or problem
        self.discard()

    def discard(self) -> None:
        """Free the memory, and ignore whatever is reported later."""
        if self._pid == os.getpid():
            with self._lock:
                _memory.add(-self._size)
                self._is_discarded, self.is_open, self._size = True, False, 0
                self.reports, self.calls = [], []

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Keep an error of the harness's own from the request."""
        try:
            yield
        except Exception as error:
            self.spoil(describe_bug(error))


class TapedCall:
    """Takes a tap's reports as the pipeline's `Call` does, and only keeps them."""

    delivery: Delivery | None = None
    buffered = False

    def __init__(
        self,
        tape: Tape,
        index: int,
        request: WireRequest | FunctionRequest,
        parent: int | None,
        has_ended: Callable[[], bool] | None,
    ) -> None:
        self.tape = tape
        self.index = index
        self.parent = parent
        self.has_ended = has_ended
        self.is_finished = False
        self._request = request
        self._body = bytearray()

    @property
    def request(self) -> WireRequest | FunctionRequest:
        """The request, with as much of its body as was sent."""
        if isinstance(self._request, WireRequest):
            return replace(self._request, content=bytes(self._body))
        return self._request

    def sent(self, piece: bytes) -> None:
        """Report a piece of the request's body."""
        with self.tape.shielded():
            if self.tape.charge(len(piece)):
                self._body += piece

    def head(self, status: int, headers: Headers) -> None:
        """Report the reply's status and headers."""
        self._add("head", status, headers)

    def data(self, chunk: bytes) -> None:
        """Report a piece of the reply's body."""
        with self.tape.shielded():
            if chunk and not self.is_finished and self.tape.charge(len(chunk)):
                self.tape.add(self.index, "data", bytes(chunk))

    def item(self, value: Json) -> None:
        """Report an item that a generator yielded."""
        self._add("item", value)

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        """Report what a function returned or raised."""
        self._add("result", value, error, generator)

    def finish(self, ending: Ending, detail: str | None = None) -> None:
        """End the call. Only the first ending counts."""
        self._add("finish", ending, detail)
        self.is_finished = True

    def _add(self, method: str, *arguments: Any) -> None:
        with self.tape.shielded():
            if not self.is_finished:
                self.tape.add(self.index, method, *arguments, size=len(repr(arguments)))
