import asyncio
import multiprocessing
import multiprocessing.forkserver
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from os import system as early_system
from urllib.request import urlopen, urlretrieve

import pytest
import uvloop

from harness.taps.inside import patches
from harness.taps.inside.processes import forked
from harness.taps.inside.scope import Job, Owner
from tests.conftest import CHECKOUT

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

# With no proxy handler, only the hooks can take this request to the run.
FETCH = """
import sys, urllib.request as u
open(sys.argv[2], "wb").write(u.build_opener(u.ProxyHandler({})).open(sys.argv[1]).read())
"""


def with_asyncio(argv, run=asyncio.run):
    async def main():
        await (await asyncio.create_subprocess_exec(*argv)).wait()

    run(main())


def with_uvloops_shell(argv):
    async def main():
        await (await asyncio.create_subprocess_shell(shlex.join(argv), env={})).wait()

    uvloop.run(main())


def with_multiprocessing(argv, method="spawn"):
    worker = multiprocessing.get_context(method).Process(target=urlretrieve, args=argv[-2:])
    worker.start()
    worker.join()
    assert worker.exitcode == 0


STARTERS = {
    "run": subprocess.run,
    "own env": lambda argv: subprocess.run(argv, env={"A": "b"}),
    "bytes env": lambda argv: subprocess.run(argv, env=os.environb),
    "positional env": lambda argv: subprocess.Popen(argv, -1, *[None] * 5, True, False, None, {}).wait(),
    "shell": lambda argv: subprocess.run(shlex.join(argv), shell=True),
    "asyncio": with_asyncio,
    "uvloop": lambda argv: with_asyncio(argv, uvloop.run),
    "uvloop's shell": with_uvloops_shell,
    "system": lambda argv: os.system(shlex.join(argv)),
    "posix_spawn": lambda argv: os.waitpid(os.posix_spawn(argv[0], argv, {}), 0),
    "multiprocessing": with_multiprocessing,
    "fork server": lambda argv: with_multiprocessing(argv, "forkserver"),
}


@pytest.mark.parametrize("start", STARTERS.values(), ids=STARTERS)
def test_process_started_by_the_agent_is_recorded_and_replayed(site, round_trip, tmp_path, start):
    page = tmp_path / "page"

    def agent():
        page.unlink(missing_ok=True)
        start([sys.executable, "-c", FETCH, site.url + "/a", str(page)])
        return page.read_text()

    assert round_trip(agent, site).output == "saw /a"


def test_own_environment_gains_only_the_runs_variables(site, run_once, monkeypatch):
    monkeypatch.setenv("KEPT_FROM_CHILDREN", "1")
    given = {}

    def agent():
        urlopen(site.url).close()
        lines = subprocess.check_output(["/usr/bin/env"], env=given, text=True).splitlines()
        return [line.partition("=")[0] for line in lines]

    names = run_once(agent, record="all").output
    assert "HARNESS_RUN" in names
    assert "KEPT_FROM_CHILDREN" not in names
    assert given == {}


def test_system_returns_a_wait_status(site, run_once):
    def statuses():
        return [os.system(command) for command in ("true", "exit 3", "kill -TERM $$")]

    run = run_once(lambda: urlopen(site.url).close() or statuses(), record="all")
    assert run.output == statuses() == [0, 3 << 8, signal.SIGTERM]


def test_reference_to_system_from_before_the_run_is_refused(run_once, tmp_path):
    def agent():
        with suppress(OSError):
            early_system(f"touch {shlex.quote(str(tmp_path))}/ran")

    with pytest.raises(AssertionError, match=r"os\.system.*Use `subprocess`"):
        run_once(agent, record="all")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def fork_server():
    """The "forkserver" context, with a server that is already running."""
    multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def test_worker_is_tapped_by_each_run_despite_an_older_fork_server(site, round_trip, tmp_path, fork_server):
    page = tmp_path / "page"

    def agent():
        page.unlink(missing_ok=True)
        with ProcessPoolExecutor(1, fork_server) as pool:
            pool.submit(exec, f"import sys; sys.argv[1:] = {[site.url, str(page)]}\n{FETCH}", {}).result()
        return page.read_text()

    assert round_trip(agent, site).output == "saw /"
    assert len(site.seen) == 1


def test_fork_server_worker_is_guarded(database, run_once, fork_server):
    def agent():
        with fork_server.Pool(1) as pool, suppress(OSError):
            pool.apply(socket.create_connection, [database.address])

    with pytest.raises(AssertionError, match=f"connect to 127.0.0.1:{database.port}"):
        run_once(agent, record="all")
    assert not database.was_reached()


@pytest.mark.parametrize("kind", ["executor", "pool"])
def test_fork_server_workers_from_before_the_run_are_refused(site, run_once, tmp_path, fork_server, kind):
    with ProcessPoolExecutor(1, fork_server) if kind == "executor" else fork_server.Pool(1) as pool:

        def call(function, *args):
            if kind == "executor":
                return pool.submit(function, *args).result()
            return pool.apply(function, args)

        def agent():
            with suppress(OSError):
                call(urlretrieve, site.url, str(tmp_path / "page"))

        assert call(os.getppid) != os.getpid()  # Outside a run, the fork server is really used.
        with pytest.raises(AssertionError, match=r"started before the run.*Create the pool inside"):
            run_once(agent, record="all")
        assert site.seen == []
        run_once(agent, record="all", effects=[agent])
        assert len(site.seen) == 1


def test_fork_server_worker_of_a_command_is_tapped(site, round_trip, tmp_path):
    code = f"""
import multiprocessing, urllib.request
with multiprocessing.get_context("forkserver").Pool(1) as pool:
    pool.apply(urllib.request.urlretrieve, [{site.url!r}, {str(tmp_path / "page")!r}])
"""
    assert len(round_trip([sys.executable, "-c", code], site).exchanges) == 1


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs concurrent.interpreters")
@pytest.mark.parametrize("kind", ["interpreter", "pool"])
def test_subinterpreter_runs_only_in_a_declared_function(database, run_once, kind):
    from concurrent import futures, interpreters

    code = f"import socket; socket.create_connection({database.address}).close()"

    def agent():
        with suppress(OSError):
            if kind == "pool":
                with futures.InterpreterPoolExecutor(1) as pool:
                    pool.submit(exec, code, {}).result()
            else:
                with closing(interpreters.create()) as interpreter:
                    interpreter.exec(code)

    with pytest.raises(AssertionError, match="subinterpreter"):
        run_once(agent, record="all")
    assert not database.was_reached()
    run_once(agent, record="all", effects=[agent])
    assert database.was_reached()


@pytest.mark.skipif(sys.version_info < (3, 14), reason="threads inherit no context before 3.14")
def test_pool_worker_does_not_inherit_the_run_that_started_it():
    code = """
from concurrent.futures import ThreadPoolExecutor
from harness.taps.inside import scope, threads
owner, pool = scope.Owner(), ThreadPoolExecutor(1)
owner.install(threads.install)
with scope.entered(scope.Scope(owner)):
    assert pool.submit(scope.inherited).result().owner is owner
assert pool.submit(scope.inherited).result() is None
"""
    subprocess.run([sys.executable, "-X", "thread_inherit_context=1", "-c", code], check=True, cwd=CHECKOUT)


def test_call_from_a_forked_copy_is_recorded(site, round_trip):
    def agent():
        urlopen(site.url + "/parent").close()
        worker = multiprocessing.get_context("fork").Process(target=urlopen, args=[site.url + "/copy"])
        worker.start()
        worker.join()

    assert len(round_trip(agent, site).exchanges) == 2
    assert [seen.path for seen in site.seen] == ["/parent", "/copy"]


def test_program_started_from_a_forked_copy_is_recorded(site, round_trip, tmp_path):
    argv = [sys.executable, "-c", FETCH, site.url, str(tmp_path / "page")]
    assert len(round_trip(lambda: os.spawnv(os.P_WAIT, argv[0], argv), site).exchanges) == 1


def test_locks_held_at_a_fork_are_free_in_the_copy():
    owner, held, done = Owner(), threading.Event(), threading.Event()

    def hold(_):
        with owner._lock:
            held.set()
            done.wait()

    def in_the_copy():
        owner.begin(Job("work"))
        patches.acquire(lambda _: None)()
        assert forked(owner)

    holder = threading.Thread(target=lambda: patches.acquire(hold)())
    holder.start()
    held.wait()
    copy = multiprocessing.get_context("fork").Process(target=in_the_copy, daemon=True)
    copy.start()
    done.set()
    holder.join()
    copy.join(20)
    assert copy.exitcode == 0
    assert not forked(owner)
