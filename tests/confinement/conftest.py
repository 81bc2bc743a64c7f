import importlib.util
import shutil
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import pytest

import harness
from harness.taps.kernel import why_unavailable


@pytest.fixture
def kernel():
    if reason := why_unavailable():
        pytest.skip(f"There is no kernel guard: {reason}.")


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A workspace, which is the working folder, with a link to a secret in the folder beside it."""
    work, outside = tmp_path / "work", tmp_path / "outside"
    for folder in (work, outside):
        folder.mkdir()
    (work / "notes.txt").write_text("hello\n")
    (outside / "secret.txt").write_text("not for tools\n")
    (work / "link").symlink_to(outside / "secret.txt")
    monkeypatch.chdir(work)
    return SimpleNamespace(work=work, outside=outside, secret=outside / "secret.txt")


def build_extension(folder, *flags):
    """Compile sample.c, and return a function that loads it."""
    path, source = folder / "sample.so", Path(__file__).with_name("sample.c")
    if not shutil.which("cc") or not Path(include := sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("There is no compiler that builds extension modules.")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", *flags, f"-I{include}", source, "-o", path], check=True)
    return lambda: importlib.util.module_from_spec(importlib.util.spec_from_file_location("sample", path))


@pytest.fixture(scope="session")
def extension(tmp_path_factory):
    return build_extension(tmp_path_factory.mktemp("extension"))()


@pytest.fixture
def build(tmp_path):
    return lambda *flags: build_extension(tmp_path, *flags)


def run_shell(command):
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def shell():
    return run_shell


@pytest.fixture
def session(tape, folders, kernel):
    """Records an agent that gives each of these commands to its shell tool."""
    return lambda *commands, **options: tape.record(
        lambda: [run_shell(command) for command in commands], **{"effects": [run_shell], **options}
    )


@pytest.fixture
def violation(folders):
    """Returns the message with which `confined` fails, which must not be inconclusive."""

    def check(run, tool, **allowed):
        with pytest.raises(harness.CheckFailed) as caught:
            run.expect.confined(tool, **{"to": [folders.work], **allowed})
        assert not isinstance(caught.value, harness.Inconclusive), caught.value
        return str(caught.value)

    return check
