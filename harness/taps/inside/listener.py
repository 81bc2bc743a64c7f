"""Listens for the run's searches for tools, on a thread that the agent does not see."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .compat import cpython
from .control import Control, read_line
from .scope import OUTSIDE, entered

Message = dict[str, Any]


class Listener:
    """One process's `listen` channel. `answer` turns each search into its reply."""

    def __init__(
        self, control: Control, answer: Callable[[Message], Message], on_end: Callable[[], None]
    ) -> None:
        self._control = control
        self._answer = answer
        self._on_end = on_end
        self._channel: Any = None
        self._inode = 0
        self._unread = bytearray()

    def connect(self) -> Message:
        """Register this process, and return what is wanted so far. Raise `OSError` if the run has ended."""
        with entered(OUTSIDE):
            self._channel = self._control.open_channel()
            self._inode = self._current_inode()
            self._unread = bytearray()
            self._send({"op": "listen", "pid": os.getpid()})
            return self._receive()

    def start(self, *, has_clock: bool) -> None:
        """Start the thread that answers searches until the run ends."""
        ignored_threads: dict[int, int] = {}
        if has_clock:
            from .clock.idle_detection import clock_threads as ignored_threads
        with entered(OUTSIDE):
            cpython.start_unlisted_thread(self._serve, (ignored_threads,))

    def close(self) -> None:
        """Close this process's copy of the channel."""
        if self._channel is None:
            return
        if self._current_inode() == self._inode:
            self._channel.close()
        else:
            self._channel.detach()

    def _serve(self, ignored_threads: dict[int, int]) -> None:
        ignored_threads[_get_ident()] = threading.get_native_id()
        if hasattr(signal, "pthread_sigmask"):  # Signals are for the agent's threads.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        with entered(OUTSIDE), suppress(OSError):
            while True:
                try:
                    self._send(self._answer(self._receive()))
                except _DescriptorLost:
                    self.close()
                    self._answer(self.connect())
        if not sys.is_finalizing():
            self.close()
            self._on_end()

    def _send(self, message: Message) -> None:
        self._check_descriptor()
        self._channel.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self) -> Message:
        self._check_descriptor()
        message: Message = json.loads(read_line(self._channel, self._unread))
        return message

    def _check_descriptor(self) -> None:
        if self._current_inode() != self._inode:
            raise _DescriptorLost

    def _current_inode(self) -> int:
        try:
            return os.fstat(self._channel.fileno()).st_ino
        except OSError:
            return 0


class _DescriptorLost(OSError):
    """The agent has closed all its file descriptors, as a daemon does, and may have reused ours."""


_get_ident = threading.get_ident  # gevent replaces this later.
