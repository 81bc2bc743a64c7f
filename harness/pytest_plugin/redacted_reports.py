"""Takes secrets out of the reports of tests that use `replay`, and so out of the log and JUnit XML.

Each report that did not pass also gets a `harness_message`: its error without the traceback, for summaries.
"""

import os
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import CheckFailed, HarnessError
from harness.pytest_plugin.gates import RUNNER
from harness.runner.options import Options, project_options

if TYPE_CHECKING:
    from harness.engine.secrets.redaction import Redactor
    from harness.runner.replay import Runner

_LAST_RUNNER = pytest.StashKey["Runner"]()
"""The test's runner, kept for the teardown's report. The fixture is gone by then."""
_SHORTEST_END, _TELLING_END = 3, 8
"""The lengths from which the end of a secret is removed: next to pytest's "...", and anywhere."""


class RedactedReports:
    """The pytest plugin that redacts a test's error, traceback, captured output and properties."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if RUNNER in item.stash:
            item.stash[_LAST_RUNNER] = item.stash[RUNNER]
        if _LAST_RUNNER not in item.stash and "replay" not in getattr(item, "fixturenames", ()):
            return report
        if call.excinfo and not report.passed:
            report.harness_message = redacted(_describe(call.excinfo.value), item)
        if report.longrepr or report.sections or report.user_properties:
            redact = partial(_without_secrets, _redactors(item))
            for name in ("longrepr", "sections", "user_properties"):
                setattr(report, name, _redacted_part(getattr(report, name), redact))
        if report.when == "teardown" and _LAST_RUNNER in item.stash:
            del item.stash[_LAST_RUNNER]
        return report


def redacted(message: str, item: pytest.Item) -> str:
    """Remove the secrets from a test's own message. A plain `assert` shows real values."""
    message = _without_secrets(_redactors(item), message)
    runner = _runner_of(item)
    if runner is not None and runner.passed:
        return runner.passed[-1].scrubber.text(message)
    return message


def _describe(error: BaseException) -> str:
    if isinstance(error, CheckFailed | HarnessError | pytest.fail.Exception | pytest.skip.Exception):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _runner_of(item: pytest.Item) -> "Runner | None":
    return item.stash.get(RUNNER, None) or item.stash.get(_LAST_RUNNER, None)


def _redactors(item: pytest.Item) -> "list[Redactor]":
    """Return the redactors of a test's runs, and one for the environment and the test's `redact` rules."""
    from harness.engine.secrets.redaction import Redactor

    if runner := _runner_of(item):
        return [*runner.redactors, Redactor(dict(os.environ), runner.options.redact)]
    # Set-up failed before the options were read. A bad one must not disable the rules of the others.
    rules: list[Any] = []
    with suppress(HarnessError):
        rules += project_options(item.config.rootpath).redact
    for mark in item.iter_markers():
        if mark.name in ("replay", "sweep") and "redact" in mark.kwargs:
            with suppress(HarnessError):
                rules += Options().with_({"redact": mark.kwargs["redact"]}, "The marker").redact
    return [Redactor(dict(os.environ), rules)]


def _without_secrets(redactors: "list[Redactor]", text: str) -> str:
    for redactor in redactors:
        text = redactor.text(text)
    if "assert " in text and ("..." in text or "Skipping" in text):
        for redactor in redactors:
            for secret in redactor.forms_since(0):
                text = _without_ends_of(secret, text)
    return text


def _without_ends_of(secret: str, text: str) -> str:
    """Remove what is left of a secret where pytest has shortened a value, or a diff of two values."""
    if secret[:_SHORTEST_END] not in text and secret[-_SHORTEST_END:] not in text:
        return text
    for length in range(len(secret) - 1, _SHORTEST_END - 1, -1):
        cut = "" if length >= _TELLING_END else "..."
        text = text.replace(secret[:length] + cut, "...").replace(cut + secret[-length:], "...")
    return text


def _redacted_part(value: Any, redact: Callable[[str], str]) -> Any:
    """Redact every string in a part of a report. pytest's tracebacks are dataclasses, edited in place."""
    if isinstance(value, str):
        return redact(value)
    if type(value) is list and value and all(type(line) is str for line in value):
        return redact("\n".join(value)).split("\n")  # A private key takes several lines.
    if type(value) in (list, tuple):
        return type(value)(_redacted_part(item, redact) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, _redacted_part(getattr(value, field.name), redact))
    return value
