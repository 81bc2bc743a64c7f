"""A shell tool, and an agent that runs a list of commands with it."""

import os
import subprocess

from tests.state.parts import tree

STARTED = []
"""The commands that the tool has really run."""


def sh(script, folder):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, check=True)
    return done.stdout.decode(errors="replace")


def shell(command):
    STARTED.append(command)
    return sh(command, os.environ["WORKSPACE"])


def runs(*commands):
    return lambda: [shell(command) for command in commands]


def using(folder, **options):
    return {"watch": [folder], "effects": [shell], "allow_no_model": True, **options}


def layout(folder):
    """Return the tree of a folder, and which of its paths are one file."""
    found, names = tree(folder), {}
    for name in sorted(found):
        names.setdefault(os.lstat(folder / name).st_ino, []).append(name)
    return found, sorted(names.values())
