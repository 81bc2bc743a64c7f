"""The clock in a child, which has only the standard library and whose main job never ends."""

import subprocess
import sys
from pathlib import Path

import pytest

from harness.taps import inside
from tests.taps.inside.test_clock_rig import GUARD

START = """
import sys, threading, time
sys.path.insert(0, sys.argv[1])
from inside import clock, scope, threads
del sys.path[0]
assert not {"ssl", "asyncio"} & set(sys.modules)

def ask(message):
    if message["op"] == "hang":
        print("hang", flush=True)
    return {"quiet": True, "next": None, "holding": True}

owner = scope.Owner()
owner.install(threads.install)
owner.install(clock.install)
owner.clock = clock.Clock(owner, clock.RemoteRunControl(ask))
scope.adopt_job(scope.Scope(owner), scope.Job("main"))

def late():
    time.sleep(3600)
    time.sleep(3600)
    print("landed")
"""

CASES = {
    "a thread at shutdown": ("threading.Thread(target=late).start()", "landed"),
    "a pool at shutdown": (
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(late)",
        "landed",
    ),
    "a hang at shutdown": ("threading.Thread(target=threading.Event().wait).start()", "hang"),
    "a daemon is left": ("threading.Thread(target=threading.Event().wait, daemon=True).start()", ""),
    "asyncio is imported late": ("import asyncio; print(asyncio.run(asyncio.sleep(3600, 'woke')))", "woke"),
    "a run of its own, with the installed package": (
        "sys.path.insert(0, sys.argv[1] + '/../..')\n"
        "from tests.taps.inside.test_clock_rig import Run\n"
        "with Run() as run: late()\n"
        "print(run.hours, round(owner.clock.offset / 3600))",
        "landed\n2.0 0",
    ),
    "a fork waits for real": (
        "import os; late()\nif os.fork() == 0:\n time.sleep(0.01); os._exit(7)\nprint(os.wait()[1] >> 8)",
        "landed\n7",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_in_a_child(name):
    code, expected = CASES[name]
    folder = str(Path(inside.__file__).parents[1])
    command = [sys.executable, "-I", "-S", "-W", "ignore:This process", "-c", START + code, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=GUARD)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, expected, "")


def test_a_mock_that_is_there_on_import_is_not_kept():
    code = "import time; time.sleep = lambda _: print('mock')\n"
    code += "from inside.clock import real; real.sleep(0); print(real.sleep.__name__)"
    folder = Path(inside.__file__).parents[1]
    start = f"import sys; sys.path.append({str(folder)!r})\n"
    done = subprocess.run([sys.executable, "-I", "-c", start + code], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("sleep\n", "")
