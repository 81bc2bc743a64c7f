"""A lock that a forked process can still take."""

import os
import threading


class ForkSafeLock:
    """A reentrant lock that is new in a forked process, where the thread that held it does not exist."""

    def __init__(self) -> None:
        self._pid, self._lock = os.getpid(), threading.RLock()

    def __enter__(self) -> None:
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.RLock()
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
