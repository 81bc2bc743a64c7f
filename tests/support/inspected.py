"""A `Replay` for the tests that inject faults into broken agents on purpose."""

from contextlib import contextmanager

import harness
from harness.runner.replay import runner_of


@contextmanager
def inspected(cassette, **options):
    """Yield a `Replay` whose faulted runs the test inspects itself, so a built-in check may fail in them.

    Everything else is raised as usual. `tests/runner/test_strict_defaults.py` covers the default.
    """
    with harness.Replay(cassette, **options) as replay:
        yield replay
        runner_of(replay).drop_deferred_failures()
