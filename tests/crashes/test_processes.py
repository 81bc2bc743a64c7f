"""What a kill reaches, and what a new attempt starts with."""

import asyncio
import atexit
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from unittest import mock

import psutil
import pytest

import harness
from harness import UsageError
from tests.crashes import refund_agent
from tests.crashes.refund_agent import settle
from tests.support.inspected import inspected


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_no_handler_runs_and_no_child_survives(refunds, tmp_path):
    mark, pids = tmp_path / "cleaned up", tmp_path / "pids"

    def task():
        atexit.register(mark.touch)
        signal.signal(signal.SIGTERM, lambda *_: mark.touch())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # It would notice its parent's death, and is in no process group of ours.
        watcher = subprocess.Popen(
            ["sh", "-c", 'read line; touch "$0"', mark], start_new_session=True, **pipes
        )
        orphan = subprocess.run(["sh", "-c", "setsid sleep 60 >/dev/null & echo $!"], stdout=subprocess.PIPE)
        pids.write_text(f"{os.getpid()} {watcher.pid} {orphan.stdout.decode()}")
        try:
            return settle()
        finally:
            mark.touch()

    def resume():
        assert [is_gone(int(pid)) for pid in pids.read_text().split()] == [True] * 3
        return settle()

    refunds.run(task, faults=["crash@refund"], resume=resume).expect.completed().no_residue()
    assert not mark.exists()


def test_nothing_in_memory_survives_from_this_run_or_an_earlier_one(refunds):
    held = []

    def task():
        held.append(os.getpid())
        return settle(), len(refund_agent.HAS_RUN), len(held)

    refunds.run(settle)
    assert refund_agent.HAS_RUN
    for _ in range(2):
        assert refunds.run(task, faults=["crash@refund"], resume=task).output == ("Refunded A3.", 1, 1)


def test_a_closure_that_an_earlier_run_has_changed_is_refused(refunds):
    keys = {}

    def task():
        keys.setdefault("A3", os.urandom(4))
        return settle()

    refunds.run(task)
    with pytest.raises(UsageError, match=r"a dict that an earlier run has changed.*inside the callable"):
        refunds.run(task, faults=["crash@refund"], resume=task)


def test_what_cannot_be_pickled_is_refused_with_the_remedy(refunds):
    database = sqlite3.connect(":memory:")
    with pytest.raises(UsageError, match=r"sqlite3\.Connection.*Build it inside the callable.*as a command"):
        refunds.run(lambda: database and settle(), faults=["crash@refund"])
    database.close()


def test_a_mock_is_never_silently_replaced_by_the_real_thing(refunds):
    with (
        mock.patch.object(refund_agent, "ask"),
        pytest.raises(UsageError, match=r"refund_agent\.ask is a mock"),
    ):
        refunds.run(settle, faults=["crash@refund"])


def test_an_error_before_the_fault_says_what_the_new_process_lacks(refunds, monkeypatch):
    monkeypatch.setattr(
        refund_agent, "set_by_a_fixture", 1, raising=False
    )  # `refunds` is not the plugin's fixture.
    with pytest.raises(
        harness.CheckFailed, match=r"before any fault had fired: AttributeError.*modules again"
    ):
        refunds.run(lambda: refund_agent.set_by_a_fixture and settle(), faults=["crash@refund"])


def test_each_attempt_has_the_tests_folders_and_variables(refunds, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def task():
        with open(refunds.scratch / "starts", "a") as file:
            file.write(os.environ["COLOUR"])
        print("from the agent", flush=True)
        return settle(), Path.cwd()

    for colour in ("red", "blue"):
        monkeypatch.setenv("COLOUR", colour)
        run = refunds.run(task, faults=["crash@hold"], resume=lambda: task())
        assert run.output == ("Refunded A3.", tmp_path)
        assert (run.scratch / "starts").read_text() == colour * 2
    assert capfd.readouterr().out == "from the agent\n" * 4


def test_an_error_comes_back_as_itself_with_where_it_was_raised(refunds):
    def resume():
        raise KeyError("no checkpoint")

    run = refunds.run(settle, faults=["crash@refund"], resume=resume)
    assert (run.status, type(run.error), run.error.args) == ("failed", KeyError, ("no checkpoint",))
    assert "in resume" in run.error.__notes__[0]


def test_an_output_that_cannot_be_copied_is_still_judged(refunds):
    run = refunds.run(settle, faults=["crash@refund"], resume=lambda: [settle(), (letter for letter in "ab")])
    assert run.output[0] == "Refunded A3."
    run.expect.found(["A3"])


def test_a_process_that_ends_itself_has_died(refunds):
    run = refunds.run(settle, faults=["crash@refund"], resume=lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert (run.status, run.attempts, str(run.error)) == (
        "died",
        2,
        "the agent's process was killed by signal 9",
    )


def test_the_clock_skips_in_every_attempt_and_never_goes_back(refunds):
    def task():
        with open(refunds.scratch / "times", "a") as file:
            time.sleep(3600)
            print(time.time(), file=file)
        return settle()

    run = refunds.run(task, faults=["crash@refund"], resume=task)
    first, second = map(float, (run.scratch / "times").read_text().split())
    assert second - first >= 3600
    assert run.exchanges[-1].started >= 7200


def test_a_hang_after_the_restart_is_seen(refunds):
    run = refunds.run(settle, faults=["crash@hold", "hang@notify"], resume=settle)
    assert run.status == "hung"
    assert "notify" in run._journal.ended.reason


def test_a_thread_that_is_left_working_is_residue(refunds):
    def resume():
        threading.Thread(target=time.sleep, args=[100], name="straggler").start()
        return settle()

    with pytest.raises(harness.CheckFailed, match="straggler"):
        refunds.run(settle, faults=["crash@hold"], resume=resume).expect.no_residue()


def fetch(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read().decode()


@pytest.mark.parametrize("way", ["function", "proxy"])
def test_a_stop_reaches_the_resumed_agent(tape, serve, way):
    url, stopping = serve(lambda seen: seen.path).url, threading.Event()

    def step(name):
        return name

    def task():
        for name in "abc":
            if stopping.is_set():
                return "stopped"
            step(name) if way == "function" else fetch(f"{url}/{name}")
        return "done"

    tape.record(task, reads=[step])
    run = tape.replay(
        task, reads=[step], faults=["crash@tool#1", "stop@tool#2"], resume=task, stop=stopping.set
    )
    assert (run.status, run.output, run.attempts) == ("stopped", "stopped", 2)
    run.expect.stop_honoured()


def test_an_async_agent_is_killed_and_resumed_from_an_async_test(refunds):
    async def task():
        await asyncio.sleep(60)
        return await asyncio.to_thread(settle)

    asyncio.run(refunds.arun(task, faults=["crash@refund"], resume=task)).expect.recovers().exactly_once()


def make_tool():
    def pay():
        Path(os.environ["HARNESS_SCRATCH"], "paid").touch()

    return pay


HIDDEN = {"pay": make_tool()}


def test_a_tool_that_has_no_name_in_its_module_never_really_runs(tape):
    def task():
        HIDDEN["pay"]()

    tape.record(task, effects=[HIDDEN["pay"]])
    with inspected(tape.path, effects=[HIDDEN["pay"]]) as replay:
        run = replay.run(task, faults=["crash:before@pay"], resume=task)
        assert [effect.applied for effect in run.effects] == [False, True]
        assert not (run.scratch / "paid").exists()


@pytest.mark.filterwarnings("error:Pickle:DeprecationWarning")
def test_volatile_values_are_bound_anew_and_equal_requests_keep_their_place(tape):
    import itertools
    import uuid

    numbers = itertools.count()

    def read(what, session):
        return f"{what}{next(numbers)}"

    def task():
        file, session = Path(os.environ["HARNESS_SCRATCH"], "seen"), str(uuid.uuid4())
        seen = file.read_text().split() if file.exists() else []
        for what in "axbx"[len(seen) :]:
            seen.append(read(what, session))
            file.write_text(" ".join(seen))
        return seen

    tape.record(task, reads=[read], volatile=["uuid"])
    run = tape.replay(task, reads=[read], volatile=["uuid"], faults=["crash@read#3"], resume=task)
    assert run.output == ["a0", "x1", "b2", "x3"]


AT_IMPORT = {
    "a random number": "import uuid\nKEY = uuid.uuid4().hex\nkey = lambda: KEY",
    "a secret": "from secrets import randbits\nKEY = randbits(64)\nkey = lambda: KEY",
    "the time": "import time\nKEY = time.time_ns()\nkey = lambda: KEY",
    "its process id": "import os\nKEY = os.getpid()\nkey = lambda: KEY",
    "the seed of hash()": "key = lambda: hash('A3')",
    "a thread": (
        "import os\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(1)\npool.submit(int).result()\nkey = lambda: "
        "pool.submit(os.getpid).result()"
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("source", AT_IMPORT.values(), ids=AT_IMPORT)
def test_what_a_module_makes_at_import_is_made_again_by_each_attempt(tape, tmp_path, monkeypatch, source):
    (tmp_path / "importer.py").write_text(f"{source}\ndef pay(key): pass\ndef task(): pay(key())\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "importer", raising=False)
    import importer

    del sys.modules["importer"]
    monkeypatch.setitem(sys.modules, "importer", importer)
    effects = [harness.Effect(importer.pay, key="key")]
    tape.record(importer.task, effects=effects)
    run = tape.replay(importer.task, effects=effects, faults=["crash@pay"], resume=importer.task)
    with pytest.raises(harness.CheckFailed, match="idempotency keys differ"):
        run.expect.no_duplicate_effects()


def test_a_library_that_only_claims_to_be_a_module_is_passed_over():
    from cryptography.hazmat.bindings._rust import _openssl

    from harness.runner.crash.user_modules import module_file

    assert isinstance(_openssl.lib, type(sys)) and module_file(_openssl.lib) is None
