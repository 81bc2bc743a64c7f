"""Runs one pytest session for each argument, all in this process, since a framework is slow to import.

It stops after the first session that fails.
"""

import shlex
import sys

import pytest

if __name__ == "__main__":
    for arguments in sys.argv[1:]:
        if status := pytest.main(shlex.split(arguments)):
            sys.exit(status)
