"""Print the CPU time that the plugin adds to a pytest run that does not use it.

Python's start-up time varies by more than that. So each run is a fork of this process, which has already
run pytest once and has never imported the harness.
"""

import gc
import importlib.metadata
import os
import sys
import tempfile
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from statistics import median

import pytest

ROUNDS = 150
INSTALLED = list(importlib.metadata.distributions())
OTHERS = [package for package in INSTALLED if package.name != "replay-harness"]


def run(distributions: list[importlib.metadata.Distribution], *flags: str) -> float:
    """Return the CPU time of a pytest run that sees only these packages as installed."""
    importlib.metadata.distributions = lambda: distributions
    start = time.process_time()
    with open(os.devnull, "w") as devnull, redirect_stdout(devnull):
        assert pytest.main(["-q", "test_other.py", *flags]) == 0
    return time.process_time() - start


def run_in_fork(distributions: list[importlib.metadata.Distribution], *flags: str) -> float:
    read_end, write_end = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(write_end, b"%f" % run(distributions, *flags))
        finally:
            os._exit(0)
    os.close(write_end)
    os.waitpid(pid, 0)
    with open(read_end) as pipe:
        return float(pipe.read())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("test_other.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        Path("pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
        run(OTHERS)
        assert "harness" not in sys.modules
        gc.freeze()  # Otherwise each fork would copy every page that the garbage collector visits.
        rounds = [
            (run_in_fork(OTHERS), run_in_fork(INSTALLED), run_in_fork(INSTALLED, "-p", "no:harness"))
            for _ in range(ROUNDS)
        ]
    on, off = (median(times[which] - times[0] for times in rounds) * 1e3 for which in (1, 2))
    print(f"A pytest run that does not use the plugin: {on:.1f} ms more, or {off:.1f} ms with -p no:harness")
