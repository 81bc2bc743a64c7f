"""Gives each attempt of a crash scenario its own seed for `hash()`, as a restart in production has."""

import os


def seed_variables(restarts: int) -> dict[str, str]:
    """Return the variables to change for an agent that has been restarted this many times.

    A test runner such as tox fixes the seed, which would make a key from `hash()` look stable. The first
    attempt keeps that seed, since the recording may depend on it.
    """
    seed = os.environ.get("PYTHONHASHSEED", "").strip()
    if not seed.isdecimal():
        return {}
    return {"PYTHONHASHSEED": str((int(seed) + restarts) % 2**32)}
