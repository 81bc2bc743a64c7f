"""Reports a failure that is known only when the session ends."""

from typing import Literal

import pytest


def report_late_failure(
    session: pytest.Session, name: str, message: str, when: Literal["call", "teardown"], *, is_group: bool
) -> None:
    """Fail the session with one more report, which reaches pytest's totals, `--lf` and JUnit too.

    `name` is a test that has been reported already, or else a group: a whole sweep or data set.
    """
    if is_group:
        session.testscollected += 1  # pytest counts it as one more test, so its progress would pass 100%.
    file, _, test = name.partition("::")
    report = pytest.TestReport(name, (file, None, test), {}, "failed", message, when)
    session.config.hook.pytest_runtest_logreport(report=report)
    if session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
