"""Finds and intercepts the functions behind the tools that a model request names."""

from harness.taps.inside.scope import Owner
from harness.taps.port import Port


def install(owner: Owner, port: Port) -> None:
    """Register this process's `Finder` with the run."""
