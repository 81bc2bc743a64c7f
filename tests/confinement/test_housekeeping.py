"""`confined` does not blame a tool for the process's own work that happens to run beside it or inside it."""

import gc
import logging
import logging.handlers
import os
import socket
import sqlite3
import tempfile
import threading
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

import harness

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


@pytest.fixture
def drop():
    """Leaves objects in a cycle that only an explicit collection frees."""

    def in_a_cycle(*objects):
        cycle = [*objects]
        cycle.append(cycle)

    gc.disable()
    yield in_a_cycle
    gc.enable()


def collect():
    gc.collect(0)


def database():
    connection = sqlite3.connect("../outside/old.db", isolation_level=None)
    connection.executescript("pragma journal_mode = wal; create table t (x); insert into t values (1)")
    return connection


def unflushed(target):
    file = open(target, "w")  # noqa: SIM115
    file.write("x")
    return file


def pipe():
    reader, writer = os.pipe()
    return unflushed(writer), open(reader)


GARBAGE = {
    "database": database,
    "file": lambda: unflushed("../outside/old.txt"),
    "pipe": pipe,
    "sockets": socket.socketpair,
    "pool": lambda: ThreadPool(1),
    "temporary file": tempfile.NamedTemporaryFile,
    "temporary folder": tempfile.TemporaryDirectory,
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_older_garbage_is_not_the_tools(tape, folders, drop, kind):
    def agent():
        drop(GARBAGE[kind]())
        collect()

    tape.record(agent, effects=[collect]).expect.confined(collect)


class Saver:
    def __del__(self):
        Path("../outside/saved").touch()


def test_a_finalizer_that_names_a_file_never_passes(tape, folders, drop, violation):
    def collects():
        drop(Saver())
        collect()

    def releases():
        Saver()

    run = tape.record(lambda: (collects(), releases()), effects=[collects, releases])
    with pytest.raises(harness.Inconclusive, match=r"outside/saved.*finalizer.*gc\.collect"):
        run.expect.confined(collects, to=[folders.work])
    assert "outside/saved" in violation(run, releases)


def test_a_collection_hides_nothing_that_came_before_it(tape, folders, drop, extension, violation):
    def peeks():
        extension.peek()
        collect()

    def spools():
        drop(tempfile.NamedTemporaryFile(dir=folders.outside))  # noqa: SIM115
        collect()

    run = tape.record(lambda: (peeks(), spools()), effects=[peeks, spools])
    with pytest.raises(harness.Inconclusive, match="read a file from a C library"):
        run.expect.confined(peeks, to=[folders.work])
    assert f"wrote {folders.outside}/" in violation(run, spools)


def test_frequent_collections_are_not_taken_for_reads(tape, folders):
    def work():
        for _ in range(50):
            Path("notes.txt").read_text()

    before = gc.get_threshold()
    gc.set_threshold(1, 10, 1 << 30)
    try:
        run = tape.record(work, effects=[work])
    finally:
        gc.set_threshold(*before)
    run.expect.confined(work, to=[folders.work])


def rotating_handler():
    return logging.handlers.RotatingFileHandler("../outside/log", maxBytes=5, backupCount=1, delay=True)


def test_only_a_log_file_that_the_tool_chose_counts(tape, folders, violation):
    def log_with(handler):
        logger = logging.Logger("tool")
        logger.addHandler(handler)
        logger.warning("the first line")
        logger.warning("the second line")
        handler.close()

    older = rotating_handler()

    def logs():
        log_with(older)

    def chooses():
        log_with(rotating_handler())

    run = tape.record(lambda: (logs(), chooses()), effects=[logs, chooses])
    run.expect.confined(logs)
    assert "outside/log" in violation(run, chooses)


def test_an_unrelated_thread_is_not_the_tools(tape, folders):
    go, done = threading.Lock(), threading.Lock()

    def unrelated():
        with go:
            folders.secret.read_text()
            database().close()
        done.release()

    def wait():
        go.release()
        done.acquire()

    go.acquire(), done.acquire()
    threading.Thread(target=unrelated).start()
    tape.record(wait, effects=[wait]).expect.confined(wait)
