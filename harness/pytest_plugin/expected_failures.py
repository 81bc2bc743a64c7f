"""Keeps `xfail` from hiding a cassette that is stale or missing.

`xfail` says that the agent is known to fail a check. If the run could not be replayed, that check was never
made.
"""

from collections.abc import Generator
from typing import Any

import pytest

from harness.core.errors import CheckFailed, HarnessError, Inconclusive, Mismatch

UNSOUND_RUNS = pytest.StashKey[list[BaseException]]()
"""The errors of a test's runs that went wrong before any check was made."""


class ExpectedFailures:
    """The pytest plugin that turns such an expected failure back into a failure."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if error is None or not hasattr(report, "wasxfail") or not _proves_nothing(item, error):
            return report
        del report.wasxfail
        report.outcome = "failed"
        report.sections.append(
            ("replay-harness", "xfail does not cover this failure, because the agent was never judged.")
        )
        return report


def _proves_nothing(item: pytest.Item, error: BaseException) -> bool:
    for mark in item.iter_markers("xfail"):
        raises = mark.kwargs.get("raises")
        for cls in raises if isinstance(raises, tuple) else (raises,):
            is_specific = isinstance(cls, type) and issubclass(cls, Mismatch | Inconclusive | HarnessError)
            if is_specific and isinstance(error, cls):
                return False  # The test asks for exactly this.
    if isinstance(error, Mismatch | Inconclusive | HarnessError):
        return True
    return type(error) is CheckFailed and error in item.stash.get(UNSOUND_RUNS, [])
