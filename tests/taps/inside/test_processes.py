import asyncio
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from os import system as early_system
from urllib.request import urlopen, urlretrieve

import pytest
import uvloop

from harness.taps.inside import patches
from harness.taps.inside.processes import forked
from harness.taps.inside.scope import Job, Owner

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


def test_fork_server_is_refused(site, run_once, tmp_path):
    with pytest.raises(AssertionError, match=r'fork server.*"spawn"'):
        run_once(lambda: with_multiprocessing([site.url, str(tmp_path / "page")], "forkserver"), record="all")
    assert site.seen == []


def test_call_from_a_forked_copy_fails_the_run(site, run_once):
    def agent():
        urlopen(site.url + "/parent").close()
        worker = multiprocessing.get_context("fork").Process(target=urlopen, args=[site.url + "/copy"])
        worker.start()
        worker.join()

    with pytest.raises(AssertionError, match="fork"):
        run_once(agent, record="all")
    assert [seen.path for seen in site.seen] == ["/parent"]


def test_program_started_from_a_forked_copy_fails_the_run(site, run_once, tmp_path):
    argv = [sys.executable, "-c", FETCH, site.url, str(tmp_path / "page")]
    with pytest.raises(AssertionError, match="fork"):
        run_once(lambda: os.spawnv(os.P_WAIT, argv[0], argv), record="all")
    assert site.seen == []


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
