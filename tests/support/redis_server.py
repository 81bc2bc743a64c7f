"""A real Redis server on loopback."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def server(folder):
    """Yield its address, as host:port."""
    if shutil.which("redis-server") is None:
        if os.environ.get("CI"):
            pytest.fail("Redis is not installed, and CI must test with it.")
        pytest.skip("Redis is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept" in line for line in process.stdout)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
