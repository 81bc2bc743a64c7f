"""A real PostgreSQL server, on a socket in a folder of its own."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.cli import wait_until


def _programs():
    on_path = [Path(found).resolve() for found in [shutil.which("initdb")] if found]
    for initdb in (*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), *on_path):
        return initdb.parent
    if os.environ.get("CI"):
        pytest.fail("PostgreSQL is not installed, and CI must test with it.")
    pytest.skip("PostgreSQL is not installed")


@contextmanager
def server():
    """Yields its URL."""
    programs, folder = _programs(), tempfile.mkdtemp(prefix="pg-")
    how = {"cwd": folder, "stdout": subprocess.DEVNULL}
    if os.geteuid() == 0:  # It refuses to run as root.
        shutil.chown(folder, "nobody")
        how["user"] = "nobody"
    try:
        initdb = [programs / "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale"]
        subprocess.run([*initdb, "--no-sync"], check=True, **how)
        start = [programs / "postgres", "-D", "data", "-F", "-h", "", "-k", folder]
        with subprocess.Popen(start, stderr=subprocess.DEVNULL, **how) as process:
            try:
                ready = [programs / "pg_isready", "-q", "-h", folder, "-U", "test"]
                wait_until(lambda: process.poll() is not None or subprocess.run(ready).returncode == 0)
                assert process.poll() is None, "PostgreSQL did not start"
                yield f"postgresql://test@/postgres?host={folder}"
            finally:
                process.send_signal(signal.SIGQUIT)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
