"""Runs one pytest session for each argument, all in this process, since a framework is slow to import.

It stops after the first session that fails.
"""

import atexit
import gc
import shlex
import sys

import pytest

if __name__ == "__main__":
    # Otherwise the garbage collector walks the framework's modules again and again.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    for arguments in sys.argv[1:]:
        if status := pytest.main(shlex.split(arguments)):
            sys.exit(status)
