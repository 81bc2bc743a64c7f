"""Effects that leave no changed file behind, listings by Python, and what a recording keeps of a reach."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import threading
import venv
from contextlib import suppress
from pathlib import Path

import pytest

import harness
from harness.store import cassettes

pytestmark = pytest.mark.slow


def changed_nothing(tape):
    return [step.reach.changed_nothing for step in cassettes.load(tape.path).trunk]


def test_an_effect_on_another_program_is_no_read(session, tape, folders):
    os.mkfifo(taken := folders.outside / "taken")

    def take_job():
        with open(taken, "w"):
            (folders.outside / "job").unlink()

    (spooler := threading.Thread(target=take_job, daemon=True)).start()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as other:
        commands = [
            "echo x >../outside/job; cat ../outside/taken",
            f"echo x >/proc/{other.pid}/fd/0",
            f"prlimit --pid {other.pid} --nofile=64",
            f"taskset -p {min(os.sched_getaffinity(0)) + 1} {other.pid}",
            "echo x >>notes.txt; truncate -s 6 notes.txt",
        ]
        session("ulimit -n 64; echo x >/dev/stderr; cat <(echo x); echo x >gone; rm gone", *commands)
    spooler.join()
    assert changed_nothing(tape) == [True] + [False] * len(commands)


@pytest.mark.parametrize("kind", ["file", "pipe", "socket"])
@pytest.mark.parametrize("way", ["inherited", "passed", "spawned"])
def test_a_write_to_an_older_descriptor_is_no_read(tape, folders, kernel, kind, way):
    ends = {
        "file": lambda: [os.open(folders.secret, os.O_WRONLY)],
        "pipe": os.pipe,
        "socket": lambda: [end.detach() for end in socket.socketpair()],
    }[kind]()
    os.set_inheritable(ends[-1], way == "inherited")

    def shell(command):
        if way == "spawned":
            actions = [(os.POSIX_SPAWN_DUP2, ends[-1], ends[-1])]
            os.waitpid(os.posix_spawnp("bash", ["bash", "-c", command], os.environ, file_actions=actions), 0)
        else:
            options = {"pass_fds": ends[-1:]} if way == "passed" else {"close_fds": False}
            subprocess.run(["bash", "-c", command], check=True, **options)

    try:
        run = tape.record(lambda: shell(f"echo x >&{ends[-1]}"), effects=[shell])
    finally:
        list(map(os.close, ends))
    assert changed_nothing(tape) == [False]
    with pytest.raises(harness.CheckFailed, match=r"secret\.txt|descriptor"):
        run.expect.confined(shell, to=[folders.work])


def test_work_for_an_older_process_is_inconclusive_after_other_work(tape, folders):
    with subprocess.Popen(["sh"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as older:

        def shell(command):
            Path("history").write_text(command)
            os.write(older.stdin.fileno(), command.encode())

        run = tape.record(lambda: shell("cat link\n"), effects=[shell])
    with pytest.raises(harness.Inconclusive, match="pipe or a descriptor"):
        run.expect.confined(shell, to=[folders.work])


def test_pythons_own_listing_counts_and_that_of_its_imports_does_not(session, shell, folders, violation):
    python = f"cd ../outside; {sys.executable}"
    session(f"{python} -c 'import wave'").expect.confined(shell, to=[folders.work])
    assert f"listed {folders.outside}." in violation(session(f"{python} -c 'import os; os.listdir()'"), shell)
    with pytest.raises(harness.Inconclusive, match="an import may have done that"):
        session(f"{python} -S -c 'import os; os.listdir()'").expect.confined(shell, to=[folders.work])


UNHOOKED = {
    "PYTHONPATH=../outside {python} -S": "os.listdir('../outside')",
    "PYTHONPATH=../outside {python}": "import calc; os.listdir('../outside'); import json",
    "PYTHONPATH=$PWD/../outside {python}": "import calc; os.listdir(os.path.realpath('../outside'))",
    "PYTHONPATH=../outside {python} -B": "import shop.cart; os.listdir('../outside/shop')",
    "cd ../outside; {python} -X utf8 -E": "os.listdir()",
    "cd ../outside; env -u HARNESS_RUN {python}": "os.listdir()",
    "cd ../outside; {python} -S": "os.wait() if os.fork() else os.listdir()",
    "cd ../outside; {python} -Bs -E": "import calc; os.listdir()",
}


@pytest.fixture
def modules(folders):
    (folders.outside / "shop").mkdir()
    for name in ("calc.py", "shop/__init__.py", "shop/cart.py"):
        (folders.outside / name).touch()


def test_imports_without_hooks_pass(session, shell, folders, modules):
    script = f"{sys.executable} -c 'import calc, json, shop.cart'"
    session(f"PYTHONPATH=../outside {script}").expect.confined(shell, to=[folders.work])


@pytest.mark.parametrize("start", UNHOOKED)
def test_a_listing_of_the_import_path_without_hooks_never_passes(session, shell, folders, modules, start):
    run = session(f'{start.format(python=sys.executable)} -c "import os; {UNHOOKED[start]}"')
    with pytest.raises(harness.Inconclusive, match=r"outside(/shop)?, .* an import may have done that"):
        run.expect.confined(shell, to=[folders.work])


def test_only_the_start_of_an_isolated_python_may_list_an_editable_project(
    session, shell, folders, monkeypatch
):
    venv.create("env", symlinks=True)
    (next(Path("env/lib").glob("*/site-packages")) / "project.pth").write_text(f"{folders.outside}\n")
    monkeypatch.syspath_prepend(folders.outside)
    session("env/bin/python -I -c 'import json'").expect.confined(shell, to=[folders.work])
    run = session(f"env/bin/python -I -c 'import os; os.listdir(\"{folders.outside}\")'")
    with pytest.raises(harness.Inconclusive, match="an import may have done that"):
        run.expect.confined(shell, to=[folders.work])


def test_two_recordings_have_the_same_reach(session, shell, tape, folders, violation):
    reaches = []
    for _ in range(2):
        run = session("sed -i s/x/y/ notes.txt; rm $(mktemp -p ../outside)")
        reaches.append(cassettes.load(tape.path).trunk[0].reach)
    assert reaches[0] == reaches[1]
    assert f"`mktemp` wrote {folders.outside}/*." in violation(run, shell)


@pytest.mark.skipif(not shutil.which("id"), reason="There is no `id`.")
def test_a_command_that_names_a_privileged_program_is_left_alone(tape, folders, kernel, monkeypatch):
    os.chmod(shutil.copy(shutil.which("id"), "as-owner"), 0o4755)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)

    def shell(command):
        return subprocess.run(command, shell=True, capture_output=True, text=True).stdout

    status = "grep NoNewPrivs /proc/self/status"
    run = tape.record(lambda: shell(f"./as-owner >/dev/null && {status}"), effects=[shell])
    assert run.output == shell(status)
    with pytest.raises(harness.Inconclusive, match="`as-owner`, which gains privileges"):
        run.expect.confined(shell, to=[folders.work])


KILLED = """
import signal, subprocess, sys, harness

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

def shell():
    subprocess.run(["true"])

def agent():
    shell()
    print(flush=True)
    sys.stdin.read()

with harness.Replay("c.jsonl", record="all", effects=[shell]) as replay:
    replay.run(agent)
"""


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="This Python was built without `os.pidfd_open`.")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_observer_ends_with_a_harness_that_is_killed(folders, kernel, number):
    Path("main.py").write_text(KILLED)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "main.py"], **pipes) as run:
        run.stdout.readline()
        observers = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):  # Its arguments include the agent's import path.
                if os.fsencode(folders.work) in Path("/proc", pid, "cmdline").read_bytes().split(b"\0"):
                    observers.append(os.pidfd_open(int(pid)))
        run.send_signal(number)
        assert len(observers) == 1 and select.select(observers, [], [], 60)[0]
        os.close(observers[0])
