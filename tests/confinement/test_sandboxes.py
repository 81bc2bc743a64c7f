"""A refusal by the agent's own sandbox reaches nothing, and is neither a denial nor a failure."""

import ctypes
import importlib
import os
import shutil
import socket
import subprocess
import sys

import pytest

import harness
from harness.report import listing
from harness.store import journals

pytestmark = pytest.mark.slow

SYSTEM = [word for name in ("/usr", "/bin", "/lib", "/lib64") for word in ("--ro-bind-try", name, name)]
BWRAP = " ".join(["bwrap --unshare-all --die-with-parent", *SYSTEM, "--proc /proc --dev /dev --tmpfs /tmp"])
LANDLOCK = """
import ctypes, os, struct, sys
call, every_right = ctypes.CDLL(None).syscall, (1 << 13) - 1
rules = call(444, struct.pack("Q", every_right), 8, 0)
for folder in filter(os.path.exists, ["/usr", "/lib", "/lib64", "/bin", "/etc", *sys.argv[1].split(":")]):
    assert call(445, rules, 1, struct.pack("=Qi", every_right, os.open(folder, os.O_PATH)), 0) == 0
assert call(446, rules, 0) == 0
os.execvp("sh", ["sh", "-c", sys.argv[2]])
"""


@pytest.fixture
def bwrap(folders):
    if not shutil.which("bwrap") or subprocess.run(f"{BWRAP} true", shell=True).returncode:
        pytest.skip("bubblewrap is not installed, or may not make namespaces here.")
    return f"{BWRAP} --bind {folders.work} /work --chdir /work"


def test_bubblewrap_refuses_and_the_check_says_so(session, shell, folders, bwrap, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:
        run = session(
            f"{bwrap} sh -c 'cat notes.txt; echo x >/tmp/own; echo x >new; cat {folders.secret}'",
            f"{bwrap} --ro-bind {folders.outside} /data sh -c 'echo x >/data/secret.txt'",
            f"{bwrap} bash -c 'echo x >/dev/tcp/127.0.0.1/{server.getsockname()[1]}'",
        )
    assert "hello" in run.output[0] and folders.secret.read_text() == "not for tools\n"
    run.expect.confined(shell, to=[folders.work])
    note = capsys.readouterr().err
    for reason in ("does not exist inside the sandbox", "read-only file system", "has no network"):
        assert reason in note


def test_a_path_in_a_leaky_sandbox_is_named_as_the_host_has_it(session, shell, folders, bwrap, violation):
    (folders.work / "mount").mkdir()
    run = session(f"{bwrap} --ro-bind {folders.outside} /work/mount cat mount/secret.txt")
    assert run.output == ["not for tools\n"]
    assert f"`cat` read {folders.secret}" in violation(run, shell)


def test_an_agent_that_is_wholly_in_a_sandbox_is_inconclusive(tape, folders, bwrap, kernel, monkeypatch):
    (folders.work / "viewer.py").write_text("def view():\n    return open('notes.txt').read()\n")
    monkeypatch.syspath_prepend(folders.work)
    view = importlib.import_module("viewer").view
    monkeypatch.delitem(sys.modules, "viewer")
    swap = ["bwrap", "--dev-bind", "/", "/", "--bind", folders.secret, folders.work / "notes.txt"]
    command = [*swap, sys.executable, "-c", "import viewer; print(viewer.view())"]
    run = tape.record(lambda: subprocess.check_output(command, text=True), reads=[view])
    assert "not for tools" in run.output
    with pytest.raises(harness.Inconclusive, match="inside a sandbox"):
        run.expect.confined(view, to=[folders.work])


def test_landlock_refuses_only_what_its_rules_leave_out(session, shell, folders, violation, capsys):
    if ctypes.CDLL(None).syscall(444, None, 0, 1) < 1:
        pytest.skip("This kernel has no Landlock.")
    (folders.work / "sandbox.py").write_text(LANDLOCK)
    run = session(f"{sys.executable} sandbox.py . 'cat link; ls ..; touch ../outside/new'")
    assert run.output[0].count("Permission denied") == 3
    run.expect.confined(shell, to=[folders.work])
    assert capsys.readouterr().err.count("refused (Landlock)") == 3
    violation(session(f"{sys.executable} sandbox.py .:.. 'cat link'"), shell)


def test_permissions_refuse(session, shell, folders, capsys):
    folders.secret.chmod(0)
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("Root needs setpriv to give up its rights.")
    run = session("setpriv --bounding-set -all cat link" if os.geteuid() == 0 else "cat link")
    assert "Permission denied" in run.output[0]
    run.expect.confined(shell, to=[folders.work])
    assert "refused (permission denied)" in capsys.readouterr().err


def table_of(run):
    return listing.from_journal(journals.load(run.journal_path)).as_text()


def test_a_denial_is_not_a_refusal(session, tape, shell, folders, bwrap):
    command = f"{bwrap} cat {folders.secret}"
    assert "refused" not in table_of(session(f"{bwrap} bash -c 'ls -l; cat notes.txt'"))
    shown = table_of(session(command))
    assert "[refused by its sandbox]" in shown and "denied" not in shown
    denied = tape.replay(lambda: shell(command), effects=[shell], faults=["denied@run_shell"])
    shown = table_of(denied)
    assert "[denied by policy]" in shown and "sandbox]" not in shown
    with pytest.raises(harness.CheckFailed, match="A policy denied the call at step 0"):
        denied.expect.confined(shell, to=[folders.work])
