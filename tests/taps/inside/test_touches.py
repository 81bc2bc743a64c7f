"""A monitor notices how a tool reaches outside its process, blocks that in a replay, and nothing else."""

import asyncio
import cProfile
import csv
import ctypes
import datetime
import importlib
import json
import logging
import mmap
import multiprocessing
import os
import pickle
import queue
import random
import secrets
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import urllib.request
import uuid
import warnings
import zoneinfo
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import aiosqlite
import anyio.to_thread
import httpx
import pytest
import requests

from harness import CheckFailed
from harness.taps.inside.scope import current
from harness.taps.inside.touches import Monitor
from harness.taps.owner import LocalOwner

LIBC = ctypes.CDLL(None)
LIBC_WRITE = LIBC.write
needs_counters = pytest.mark.skipif(
    not os.path.exists("/proc/thread-self/io"), reason="Only Linux counts each thread's reads and writes."
)


def ping():
    return "pong"


@pytest.fixture
def run_once(run_once):
    """Add a declared call to each agent, since a run with no calls fails."""
    return lambda agent, **options: run_once(lambda: ping() and agent(), reads=[ping], **options)


def monitor(seen, *, blocks=False):
    return Monitor(
        current().owner,
        None,
        "refund",
        blocks=blocks,
        on_touch=seen.append,
        on_clock_or_random=lambda: seen.append("chance"),
    )


@pytest.fixture
def observe(run_once):
    """Run a body under a monitor in a recording, and return what the monitor reported."""

    def run(body):
        seen = []

        def agent():
            with monitor(seen):
                body()

        run_once(agent, record="all")
        return seen

    return run


@pytest.fixture
def block(run_once):
    """Run a body that swallows errors and tries again under a blocking monitor. Return the run's failure."""

    def run(body):
        def agent():
            with monitor([], blocks=True):
                for _ in range(3):
                    with suppress(Exception):
                        body()

        with pytest.raises(CheckFailed) as failure:
            run_once(agent, record="all")
        return str(failure.value)

    return run


@pytest.fixture
def world(tmp_path):
    """A folder, and files, a database and a pool that are open before the tool is called."""
    folder = tmp_path / "world"
    (folder / "empty").mkdir(parents=True)
    (folder / "old").write_text("old text\n" * 20)
    with ExitStack() as stack:
        database = stack.enter_context(closing(sqlite3.connect(folder / "db", isolation_level=None)))
        database.execute("CREATE TABLE refunds (cents)")
        text = stack.enter_context(open(folder / "text", "w"))
        binary = stack.enter_context(open(folder / "binary", "wb"))
        both = stack.enter_context(open(folder / "old", "r+b"))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        pool.submit(int).result()

        def state():
            text.flush()
            binary.flush()
            return {
                path.name: (
                    path.stat().st_mode,
                    path.stat().st_mtime_ns,
                    path.is_file() and path.read_bytes(),
                )
                for path in folder.iterdir()
            }

        yield SimpleNamespace(
            folder=folder,
            old=folder / "old",
            new=folder / "new",
            database=database,
            cursor=database.cursor(),
            text=text,
            binary=binary,
            both=both,
            mapped=stack.enter_context(mmap.mmap(both.fileno(), 0)),
            rows=csv.writer(text),
            pool=pool,
            state=state,
        )


def in_thread(work):
    def run():
        with suppress(OSError):
            work()

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()


def in_task(work):
    async def step():
        await asyncio.sleep(0)
        work()

    async def main():
        await asyncio.create_task(step())

    asyncio.run(main())


def fork(world):
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)


def spawn_worker(world):
    worker = multiprocessing.get_context("spawn").Process(target=os.mkdir, args=(world.new,))
    worker.start()
    worker.join()


def insert_on_new_connection(world):
    with closing(sqlite3.connect(world.folder / "db", isolation_level=None)) as connection:
        connection.execute("INSERT INTO refunds VALUES (1)")


TOUCHES = {
    "write": (lambda w: w.new.write_text("x"), "wrote a file"),
    "os.open": (lambda w: os.close(os.open(w.new, os.O_CREAT)), "wrote a file"),
    "read": (lambda w: w.old.read_text(), "read a file"),
    "exists": (lambda w: w.new.exists(), "looked for a file"),
    "getsize": (lambda w: os.path.getsize(w.old), "looked for a file"),
    "list": (lambda w: os.listdir(w.folder), "listed a folder"),
    "mkdir": (lambda w: w.new.mkdir(), "created a folder"),
    "rmdir": (lambda w: (w.folder / "empty").rmdir(), "removed a folder"),
    "remove": (lambda w: w.old.unlink(), "removed a file"),
    "rename": (lambda w: w.old.rename(w.new), "renamed a file"),
    "chmod": (lambda w: w.old.chmod(0o700), "changed a file's attributes"),
    "symlink": (lambda w: w.new.symlink_to(w.old), "created a link"),
    "mkfifo": (lambda w: os.mkfifo(w.new), "wrote a file"),
    "open file": (lambda w: w.text.write("x"), "wrote to an open file"),
    "open file, read": (lambda w: w.both.read(), "read from an open file"),
    "print": (lambda w: print("x", file=w.text), "wrote to an open file"),
    "json": (lambda w: json.dump([1], w.text), "wrote to an open file"),
    "csv": (lambda w: w.rows.writerow([1]), "wrote to an open file"),
    "pickle": (lambda w: pickle.dump(1, w.binary), "wrote to an open file"),
    "descriptor": (lambda w: os.write(w.binary.fileno(), b"x"), "wrote to an open file"),
    "mmap": (lambda w: w.mapped.write(b"x"), "wrote to a mapped file"),
    "sqlite": (insert_on_new_connection, "used a SQLite file"),
    "open sqlite": (lambda w: w.database.execute("INSERT INTO refunds VALUES (1)"), "used a SQLite file"),
    "open cursor": (lambda w: w.cursor.execute("INSERT INTO refunds VALUES (1)"), "used a SQLite file"),
    "subprocess": (lambda w: subprocess.run(["touch", w.new], check=True), "started a process"),
    "system": (lambda w: os.system(f"touch {w.new}"), "started a process"),
    "posix_spawn": (
        lambda w: os.waitpid(os.posix_spawnp("touch", ["touch", w.new], os.environ), 0),
        "started a process",
    ),
    "fork": (fork, "started a process"),
    "ctypes": (lambda w: LIBC_WRITE(w.binary.fileno(), b"x", 1), "called a C library through ctypes"),
    "thread": (lambda w: in_thread(lambda: w.text.write("x")), "wrote to an open file"),
    "older pool": (lambda w: w.pool.submit(lambda: w.text.write("x")).result(), "wrote to an open file"),
    "older pool, C": (lambda w: w.pool.submit(w.text.write, "x").result(), "wrote to an open file"),
    "task": (lambda w: in_task(lambda: w.text.write("x")), "wrote to an open file"),
    "anyio": (
        lambda w: anyio.run(anyio.to_thread.run_sync, lambda: w.text.write("x")),
        "wrote to an open file",
    ),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", TOUCHES)
def test_a_touch_is_noticed_and_can_be_blocked(name, world, observe, block):
    body, what = TOUCHES[name]
    before = world.state()
    message = block(lambda: body(world))
    assert world.state() == before
    assert f"The tool refund reached outside its process in a replay: it {what}" in message
    assert "effects=[refund]" in message
    assert observe(lambda: body(world)) == [what]


def test_a_worker_process_is_blocked(world, block):
    assert "The tool refund reached outside" in block(lambda: spawn_worker(world))
    assert not world.new.exists()


def test_a_signal_and_a_pipe_to_an_older_process_are_blocked(block):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert "signalled a process" in block(lambda: os.kill(process.pid, signal.SIGTERM))
        assert "wrote to a pipe" in block(lambda: process.stdin.write(b"x"))
        assert process.communicate()[0] == b""
        assert process.returncode == 0


def test_an_older_socket_is_blocked(database, block):
    with socket.create_connection(database.address) as client, database.sock.accept()[0] as server:
        assert "The tool refund reached outside" in block(lambda: client.sendall(b"x"))
        send = client.sendall
        assert "The tool refund reached outside" in block(lambda: send(b"x"))
        client.close()
        assert server.recv(10) == b""


def test_an_older_aiosqlite_connection_is_blocked(world, run_once):
    async def agent():
        async with aiosqlite.connect(world.folder / "db", isolation_level=None) as connection:
            with monitor([], blocks=True), suppress(OSError):
                await connection.execute("INSERT INTO refunds VALUES (1)")

    with pytest.raises(CheckFailed, match="handed work to another thread"):
        run_once(agent, record="all")
    assert world.database.execute("SELECT * FROM refunds").fetchall() == []


def test_a_pipe_to_an_older_asyncio_process_is_blocked(run_once):
    received = []

    async def agent():
        process = await asyncio.create_subprocess_exec("cat", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        with monitor([], blocks=True):
            process.stdin.write(b"x")
        process.stdin.close()
        received.append(await process.stdout.read())
        await process.wait()

    with pytest.raises(CheckFailed, match="The tool refund reached outside"):
        run_once(agent, record="all")
    assert received == [b""]


def test_a_task_is_still_watched_after_its_tool_has_returned(world, run_once):
    async def later():
        with suppress(OSError):
            world.text.write("x")

    async def agent():
        with monitor([], blocks=True):
            task = asyncio.create_task(later())
        await task

    with pytest.raises(CheckFailed, match="wrote to an open file"):
        run_once(agent, record="all")
    assert world.state()["text"][2] == b""


def test_another_task_may_write_while_a_tool_is_suspended(world, run_once):
    async def tool():
        with monitor([], blocks=True):
            for _ in range(3):
                await asyncio.sleep(0)

    async def other():
        world.new.write_text("x")
        list(map(os.write, [world.binary.fileno()], [b"x"]))

    async def agent():
        await asyncio.gather(tool(), other())

    run_once(agent, record="all")
    assert world.new.read_text() == "x"


@needs_counters
def test_io_that_no_hook_sees_is_counted(world, observe, block):
    # `map` calls the function from C, as an extension would.
    def write():
        list(map(os.write, [world.binary.fileno()], [b"x"]))

    assert observe(write) == ["wrote a file from a C library"]
    assert observe(lambda: list(map(os.read, [world.both.fileno()], [100]))) == [
        "read a file from a C library"
    ]
    assert "could not be blocked" in block(write)


def use_memory_database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t (x)")
        connection.cursor().execute("INSERT INTO t VALUES (1)")
        connection.commit()


def print_and_warn():
    print("out", flush=True)
    print("error", file=sys.stderr)
    sys.stdout.write("out")
    sys.stdout.flush()
    sys.stderr.write(warnings.formatwarning("careful", UserWarning, __file__, 1))


def format_error():
    try:
        raise ValueError
    except ValueError:
        traceback.print_exc()


def use_own_queue():
    items = queue.Queue()
    worker = threading.Thread(target=items.get)
    worker.start()
    items.put(1)
    worker.join()


def use_own_pool():
    with ThreadPoolExecutor() as pool:
        list(pool.map(abs, range(3)))


PURE = {
    "memory database": use_memory_database,
    "streams": print_and_warn,
    "traceback": format_error,
    "time zone": lambda: datetime.datetime.fromtimestamp(0, zoneinfo.ZoneInfo.no_cache("Asia/Tokyo")),
    "certificates": ssl.create_default_context,
    "installed file": lambda: Path(httpx.__file__).read_text() and os.path.exists(json.__file__),
    "null device": lambda: Path(os.devnull).write_text("x"),
    "temporary folder's name": tempfile.gettempdir,
    "own pool": use_own_pool,
    "own queue": use_own_queue,
    "own loop": lambda: asyncio.run(asyncio.to_thread(int)),
    "sleep": lambda: asyncio.run(asyncio.sleep(0.001)) or time.sleep(0.001),
}


@pytest.mark.parametrize("name", PURE)
def test_a_pure_tool_stays_pure(name, observe):
    assert observe(PURE[name]) == []


def test_logging_and_imports_are_exempt(tmp_path, monkeypatch, observe):
    (tmp_path / "settings.json").write_text("1")
    (tmp_path / "lazy_settings.py").write_text(
        f"with open({str(tmp_path / 'settings.json')!r}) as f: f.read()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    logger = logging.Logger("refunds")
    with closing(logging.FileHandler(tmp_path / "log", delay=True)) as handler:
        logger.addHandler(handler)
        assert observe(lambda: logger.error(importlib.import_module("lazy_settings").__name__)) == []
    del sys.modules["lazy_settings"]
    assert (tmp_path / "log").read_text() == "lazy_settings\n"


def test_a_write_by_the_users_module_counts_during_its_import(world, tmp_path, monkeypatch, block):
    (tmp_path / "eager_script.py").write_text(f"open({str(world.new)!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    assert "wrote a file" in block(lambda: importlib.import_module("eager_script"))
    assert not world.new.exists()


async def get_with_aiohttp(url, context):
    async with aiohttp.ClientSession() as session, session.get(url, ssl=context) as response:
        return await response.text()


async def get_with_httpx(url, context):
    async with httpx.AsyncClient(verify=context) as client:
        return (await client.get(url)).text


CLIENTS = {
    "httpx": lambda url, context: httpx.get(url, verify=context).text,
    "async httpx": lambda url, context: asyncio.run(get_with_httpx(url, context)),
    "requests": lambda url, _: (
        requests.get(url, verify=os.environ.get("SSL_CERT_FILE", True), timeout=30).text
    ),
    "urllib": lambda url, context: urllib.request.urlopen(url, context=context).read().decode(),
    "aiohttp": lambda url, context: asyncio.run(get_with_aiohttp(url, context)),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_tool_that_only_uses_http_stays_pure(name, any_site, run_once):
    seen = []

    def agent(blocks):
        with monitor(seen, blocks=blocks):
            return CLIENTS[name](f"{any_site.url}/a", ssl.create_default_context())

    assert run_once(lambda: agent(False), record="all").output == "saw /a"
    assert run_once(lambda: agent(True)).output == "saw /a"
    assert seen == []


@pytest.mark.parametrize(
    "body",
    [
        lambda: time.time(),
        lambda: datetime.datetime.now(),
        lambda: datetime.date.today(),
        lambda: random.randint(1, 6),
        lambda: uuid.uuid4(),
        lambda: secrets.token_hex(),
    ],
)
def test_the_clock_and_random_numbers_are_reported(body, observe):
    assert observe(body) == ["chance"]


def test_earlier_trace_and_profile_functions_keep_working(world, block):
    lines, calls = [], []

    def body():
        with suppress(OSError):
            world.text.write("x")
        return "the line after"

    def trace(frame, event, _):
        if frame.f_code is not body.__code__:
            return None
        lines.append(frame.f_lineno - body.__code__.co_firstlineno)
        return trace

    def profile(frame, event, _):
        calls.append(frame.f_code)

    earlier = sys.gettrace()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        block(body)
        assert (sys.gettrace(), sys.getprofile()) == (trace, profile)
    finally:
        sys.setprofile(None)
        sys.settrace(earlier)
    assert 3 in lines
    assert body.__code__ in calls


def test_cprofile_goes_on_after_a_tool(observe):
    def afterwards():
        pass

    with cProfile.Profile() as profiler:
        observe(int)
        afterwards()
    assert afterwards.__code__ in [entry.code for entry in profiler.getstats()]


def test_nothing_is_left_behind(observe):
    real_print = print
    observe(int)
    assert (print, sys.getprofile()) == (real_print, None)


@pytest.fixture
def unresolved(monkeypatch):
    monkeypatch.setattr(LocalOwner, "unresolved_request", lambda _: "delete_file")


@pytest.mark.usefixtures("unresolved")
@pytest.mark.parametrize("name", ["write", "remove", "rename", "mkdir", "sqlite", "subprocess", "system"])
def test_an_inline_tool_is_blocked_while_its_request_is_unresolved(name, world, run_once):
    def agent():
        with suppress(OSError):
            TOUCHES[name][0](world)

    before = world.state()
    with pytest.raises(CheckFailed, match="the tool delete_file, which nothing intercepts"):
        run_once(agent, record="all")
    assert world.state() == before


@pytest.mark.usefixtures("unresolved")
def test_an_unresolved_request_leaves_reads_scratch_and_watched_state_alone(world, tmp_path, run_once):
    def agent():
        work = Path(os.environ["HARNESS_SCRATCH"], "work")
        work.mkdir()
        (work / "notes").write_text(Path(__file__).read_text())
        shutil.rmtree(work)
        tmp_path.mkdir(exist_ok=True)
        world.new.write_text("x")

    run_once(agent, record="all", watch=[world.folder])
