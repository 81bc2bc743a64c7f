"""Takes secrets out of the reports of tests that use `replay`, and so out of the log and JUnit XML."""

import os
from collections.abc import Callable, Generator
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

import pytest

from harness.pytest_plugin.gates import LAST_RUNNER, RUNNER

if TYPE_CHECKING:
    from harness.runner.replay import Runner


class RedactedReports:
    """The pytest plugin that redacts a test's traceback, captured output and properties."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        runner = item.stash.get(RUNNER, None) or item.stash.get(LAST_RUNNER, None)
        if runner is None:
            return report
        item.stash[LAST_RUNNER] = runner
        if report.longrepr or report.sections or report.user_properties:
            redact = _redaction_for(runner)
            for name in ("longrepr", "sections", "user_properties"):
                setattr(report, name, _redacted(getattr(report, name), redact))
        if report.when == "teardown":
            del item.stash[LAST_RUNNER]
        return report


def _redaction_for(runner: "Runner") -> Callable[[str], str]:
    from harness.engine.secrets.redaction import Redactor

    redactors = [*runner.redactors, Redactor(dict(os.environ), runner.options.redact)]

    def redact(text: str) -> str:
        for redactor in redactors:
            text = redactor.text(text)
        return text

    return redact


def _redacted(value: Any, redact: Callable[[str], str]) -> Any:
    """Redact every string in a part of a report. pytest's tracebacks are dataclasses, edited in place."""
    if isinstance(value, str):
        return redact(value)
    if type(value) is list and value and all(type(line) is str for line in value):
        return redact("\n".join(value)).split("\n")  # A private key takes several lines.
    if type(value) in (list, tuple):
        return type(value)(_redacted(item, redact) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, _redacted(getattr(value, field.name), redact))
    return value
