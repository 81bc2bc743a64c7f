"""Checks that the jobs of ci/stress still run. They prove little at this size."""

import subprocess
import sys

import pytest

from tests.conftest import CHECKOUT


@pytest.mark.slow
def test_every_job_passes_at_the_smallest_size():
    command = [sys.executable, "-m", "ci.stresses", "--size=1"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, ["Every job passed."]), (
        done.stdout + done.stderr
    )
