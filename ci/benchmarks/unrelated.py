"""Prints the CPU time that the plugin adds to a pytest run that does not use it.

Starting Python varies by more than that, so each run is a fork of this process, which has run pytest once
and has never imported the harness.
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
OTHERS = [one for one in INSTALLED if one.name != "replay-harness"]


def run(distributions: list[importlib.metadata.Distribution], *flags: str) -> float:
    importlib.metadata.distributions = lambda: distributions
    began = time.process_time()
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        assert pytest.main(["-q", "test_other.py", *flags]) == 0
    return time.process_time() - began


def in_a_fork(distributions: list[importlib.metadata.Distribution], *flags: str) -> float:
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, b"%f" % run(distributions, *flags))
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(pid, 0)
    with open(reading) as pipe:
        return float(pipe.read())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("test_other.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
        Path("pytest.ini").write_text("[pytest]\nfilterwarnings = ignore\n")
        run(OTHERS)
        assert "harness" not in sys.modules
        gc.freeze()  # Or each fork would copy every page that the collector visits.
        rounds = [
            (in_a_fork(OTHERS), in_a_fork(INSTALLED), in_a_fork(INSTALLED, "-p", "no:harness"))
            for _ in range(ROUNDS)
        ]
    on, off = (median(times[which] - times[0] for times in rounds) * 1e3 for which in (1, 2))
    print(f"A pytest run that does not use the plugin: {on:.1f} ms more, or {off:.1f} ms with -p no:harness")
