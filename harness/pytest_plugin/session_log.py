"""Sums up a pytest session from its reports: for `harness view`, --harness-report and --harness-json."""

import hashlib
import os
import shlex
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError
from harness.core.text import clip
from harness.pytest_plugin.cassette_names import verdict_flags
from harness.store import sessions
from harness.store.sessions import Status

if TYPE_CHECKING:
    from harness.pytest_plugin.html_report import HtmlReport

Report = pytest.TestReport | pytest.CollectReport
StoredTest = dict[str, Any]

_OUTCOMES = ("passed", "skipped", "failed")
_SELECTING_FLAGS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "harness_scenario")
_CHANGING_SELECTIONS = ("lf", "stepwise")
_FLAGS_THAT_RUN_NOTHING = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")
# The values of these fields are the harness's own words, which a `redact` pattern must not change.
_OWN_FIELDS = {
    "run_id",
    "status",
    "outcome",
    "phase",
    "verdict",
    "result",
    "evidence",
    "recovery",
    "rests_on",
    "remedy",
    "tolerance",
}
_PHASES = {"setup": "In set-up: ", "teardown": "In teardown: ", "collect": "In collection: "}
_MAX_MESSAGE = 10_000


def shard_of(config: pytest.Config) -> tuple[int, int]:
    """Return this shard's number, and the number of shards."""
    text = config.getoption("harness_shard", None) or "1/1"
    number, _, size = text.partition("/")
    if not (number.isdecimal() and size.isdecimal() and 1 <= int(number) <= int(size)):
        raise pytest.UsageError(
            f"--harness-shard takes a number from 1 and the total, such as 2/4, not {text!r}."
        )
    return int(number), int(size)


def tests_in(reports: Iterable[Report]) -> dict[str, StoredTest]:
    """Return the result of each test, and of each file that could not be collected, by its id."""
    tests: dict[str, StoredTest] = {}
    failed: set[str] = set()
    for report in reports:
        name = report.nodeid
        # If a plugin tries a test again, only its last result counts. That never undoes a reported failure.
        if name not in tests or (report.when == "setup" and name not in failed):
            tests[name] = sessions.new_test(
                name, getattr(report, "harness_eval", ""), is_group=report.when != "setup"
            )
        if report.failed:
            failed.add(name)
        _add_report(tests[name], report)
    return tests


def _add_report(test: StoredTest, report: Report) -> None:
    outcome = report.outcome if report.outcome in _OUTCOMES else "failed"
    if _OUTCOMES.index(outcome) > _OUTCOMES.index(test["outcome"]):
        test["outcome"], test["status"], test["message"] = outcome, _status(test, report), _message(report)
        test["cause"] = getattr(report, "harness_cause", None)
        test["phase"] = report.when
    elif report.when == "call" and test["status"] == "no result":
        test["status"] = "passed"
    test["seconds"] += getattr(report, "duration", 0)
    test["runs"] += getattr(report, "harness_runs", ())
    test["judges"] += getattr(report, "harness_judges", ())
    test["case"] = getattr(report, "harness_case", test.get("case"))
    if report.when == "call":
        for name in ("baseline", "warnings", "trials", "scenario", "properties"):
            if (value := getattr(report, f"harness_{name}", None)) is not None:
                test[name] = value


def _status(test: StoredTest, report: Report) -> Status:
    """Return the status that a report which did not pass gives its test."""
    scenario = getattr(report, "harness_scenario", {})
    row = scenario.get("row") or {}
    if report.skipped:
        if "stopped" in scenario:  # Its sweep's clean run failed, so an earlier failure of it must stand.
            return "no result"
        if hasattr(report, "harness_is_wrong_answer"):
            return "wrong answer"
        if row.get("accepted"):
            return "accepted"
        return "xfailed" if hasattr(report, "wasxfail") else "skipped"
    if report.when != "call" and (report.when == "collect" or not test["is_group"]):
        return "error"
    is_undecided = row.get("verdict") in ("inconclusive", "not run")
    return "inconclusive" if is_undecided or getattr(report, "harness_is_inconclusive", False) else "failed"


def _message(report: Report) -> str:
    if (message := getattr(report, "harness_message", None)) is not None:
        return str(message)
    if isinstance(report.longrepr, str | tuple):  # The harness's own words, or the reason for a skip.
        return report.longrepr if isinstance(report.longrepr, str) else str(report.longrepr[2])
    if report.when == "collect":
        errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E  ")]
        return "\n".join(errors) or report.longreprtext
    # This test does not take `replay`, so the harness cannot know which of its values are secret.
    if crash := getattr(report.longrepr, "reprcrash", None):
        return f"It stopped at {Path(crash.path).name}, line {crash.lineno}. See pytest's log."
    return "See pytest's log."


class SessionLog:
    """The pytest plugin that stores the session's result, and writes the page of --harness-report.

    It may be registered late, once a test turns out to use the harness. `reports`, `collected` and
    `deselected` have been filling up since `started`, and go on doing so.
    """

    def __init__(
        self,
        config: pytest.Config,
        started: float,
        reports: Sequence[Report],
        collected: Sequence[str],
        deselected: Sequence[str],
    ) -> None:
        self._config, self._reports, self._collected = config, reports, collected
        self._deselected = deselected
        self._session = sessions.new_session("pytest", _paths(config), _selection(config))
        self._session["started"] = sessions.time_text(started)
        with suppress(pytest.UsageError):  # A bad shard may be what failed the session.
            self._session["shard"] = [*shard_of(config)]
        self._running: pytest.Session | None = None
        self._page: HtmlReport | None = None
        # The early parse has the flag even if pytest has refused the command line.
        early = getattr(config.known_args_namespace, "harness_report", None)
        if file := early or config.getoption("harness_report", None):
            from harness.pytest_plugin import html_report

            self._page = html_report.HtmlReport(config, file)
        self._write()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        # Read before the suite deletes old journals, and write after it has reported late failures.
        if self._page:
            self._page.read_runs(self._reports)
        yield
        self._running = session
        if not self.end(session.exitstatus):
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._page.lines if self._page else ():
            terminalreporter.write_line(line)

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        """Another plugin may have failed the session at the very end."""
        if self._running is not None and self._running.exitstatus != self._session["exit_code"]:
            self.end(self._running.exitstatus)

    def end(self, exit_code: int) -> bool:
        """Fill in the results and write them. Return whether the page, if there is one, could be written."""
        tests, redact, root = tests_in(self._reports), self._redaction(), self._config.rootpath
        for name in self._collected:
            if name not in tests:
                tests[name] = sessions.new_test(name)
        relative = cache(lambda file: os.path.relpath(root / file, self._config.invocation_params.dir))
        flags = verdict_flags(self._config)
        for name, test in tests.items():
            for unused in ("baseline", "properties"):
                test.pop(unused, None)
            if test["status"] == "passed":
                continue
            # A sweep or a data set with parameters has no item of its own name.
            file, separator, rest = (name.partition("[")[0] if test["is_group"] else name).partition("::")
            test["rerun"] = f"pytest {shlex.quote(relative(file) + separator + rest)}{flags}"
        self._session["tests"] = _redacted(list(tests.values()), redact)
        for test in self._session["tests"]:
            if test["status"] == "error":
                test["message"] = _PHASES.get(test["phase"], "") + test["message"]
            if len(test["message"]) > _MAX_MESSAGE:
                test["message"] = f"{test['message'][:_MAX_MESSAGE]}\n... See pytest's log for the rest."
        if self._session["selection"] == "":
            self._session["deselected"] = [*map(redact, self._deselected)]
        words = ["pytest", *map(str, self._config.invocation_params.args)]
        self._session["command"] = clip(redact(shlex.join(words)), 300)
        self._session["ended"], self._session["exit_code"] = sessions.now(), int(exit_code)
        return self._write()

    def _write(self) -> bool:
        from harness.store.journals import state_folder

        if not any(self._config.getoption(name, False) for name in _FLAGS_THAT_RUN_NOTHING):
            sessions.save(state_folder(self._config.rootpath), self._session)
        return self._page is None or self._page.write(self._session)

    def _redaction(self) -> Callable[[str], str]:
        from harness.engine.secrets.redaction import Redactor
        from harness.runner.options import project_options

        rules: Sequence[Any] = ()
        with suppress(HarnessError):  # Bad settings may be what failed the session.
            rules = project_options(self._config.rootpath).redact
        return cache(Redactor(dict(os.environ), rules).text)


def _redacted(value: Any, redact: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        return {
            name: item if name in _OWN_FIELDS else _redacted(item, redact) for name, item in value.items()
        }
    return [_redacted(item, redact) for item in value] if isinstance(value, list | tuple) else value


def _paths(config: pytest.Config) -> list[str]:
    """Return the arguments as node ids. A parameter, which may be secret, is replaced by its digest."""
    paths = []
    for argument in getattr(config, "args", ()):
        file, separator, name = str(argument).partition("::")
        path = Path(os.path.relpath(config.invocation_params.dir / file, config.rootpath)).as_posix()
        test, bracket, parameter = name.partition("[")
        if bracket:
            test += f"[{_digest(parameter)}]"
        paths.append(f"{'' if path == '.' else path}{separator}{test}")
    return paths


def _selection(config: pytest.Config) -> str | None:
    if any(config.getoption(name, None) for name in _CHANGING_SELECTIONS):
        return None
    flags = [config.getoption(name, None) or None for name in (*_SELECTING_FLAGS, "harness_shard")]
    return _digest(flags) if any(flags) else ""


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
