import threading

import psutil
import pytest

from harness.runner import older_work


@pytest.fixture(autouse=True)
def _ignore_what_earlier_tests_left(monkeypatch):
    """A thread or process from another test would make these replays wait for it in real time."""
    threads, processes = set(threading.enumerate()), set(psutil.Process().children())
    of_thread, of_processes = older_work._work_of_thread, older_work._work_of_processes
    none = older_work.OlderWork.NONE
    monkeypatch.setattr(older_work, "_work_of_thread", lambda it: none if it in threads else of_thread(it))
    monkeypatch.setattr(
        older_work, "_work_of_processes", lambda tree: none if tree[0] in processes else of_processes(tree)
    )


@pytest.fixture
def url(serve):
    """A server that answers every request in the same way."""
    return serve(lambda _: {"status": "running"}).url
