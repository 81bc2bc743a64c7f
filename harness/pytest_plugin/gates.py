"""Adds to each eval's result: the comparison with a baseline, warnings, and JUnit properties."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError, Inconclusive
from harness.pytest_plugin import compat
from harness.pytest_plugin.cassette_names import eval_id

if TYPE_CHECKING:
    from harness.report.gates import Comparison
    from harness.runner.replay import Runner
    from harness.store.revisions import Revision

RUNNER = pytest.StashKey["Runner"]()
"""The runner behind a test's `replay` fixture, while that is set up."""
_COMPARED = pytest.StashKey[list["Comparison"]]()


class Gates:
    """The pytest plugin that applies --harness-baseline, and puts details on each eval's report."""

    def __init__(self) -> None:
        self._compared: dict[str, list[Comparison]] = {}
        self._warnings: dict[str, None] = {}
        self._revision: Revision | None = None
        self._worker_error: str | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        """Resolve the baseline here, because the suite may exist before the command line has been read."""
        self._config = config
        if (ref := config.getoption("harness_baseline")) is not None:
            from harness.store.revisions import Revision

            try:
                self._revision = Revision(ref, config.rootpath)
            except HarnessError as error:
                if not hasattr(config, "workerinput"):
                    raise pytest.UsageError(f"--harness-baseline: {error}") from None
                # xdist would take that for a crash, and start the worker again and again.
                self._worker_error = f"--harness-baseline, in this worker's copy of the project: {error}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        yield
        if self._worker_error is not None and RUNNER in item.stash:
            pytest.fail(self._worker_error, pytrace=False)
        if self._revision is not None and RUNNER in item.stash:
            try:
                item.stash[_COMPARED] = self._compare(item.stash[RUNNER])
            except HarnessError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            from harness.report.gates import regression_message

            if complaints := dict.fromkeys(filter(None, map(regression_message, item.stash[_COMPARED]))):
                pytest.fail("\n".join(complaints), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if "replay" not in getattr(item, "fixturenames", ()):
            return report
        runner, error = item.stash.get(RUNNER, None), call.excinfo and call.excinfo.value
        # Use plain values only, since an xdist worker has to send a report's attributes.
        report.harness_eval = eval_id(item)
        if error is not None and not report.passed:
            report.harness_is_inconclusive = isinstance(error, Inconclusive)
        if call.when == "call" and runner is not None:
            report.harness_baseline = item.stash.get(_COMPARED, [])
            report.harness_warnings = _age_warnings(runner)
            set_junit_properties(item, report)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "harness_properties") and _writes_xunit2(self._config):
            from harness.core.text import inert
            from harness.report.outputs import suite_properties

            properties = suite_properties(inert(report.nodeid), report.harness_properties)
            compat.add_suite_properties(self._config, properties)

    def add(self, report: pytest.TestReport) -> None:
        """Take in an eval's report, from this process or from a worker."""
        if compared := getattr(report, "harness_baseline", None):
            self._compared.setdefault(report.harness_eval, []).extend(compared)
        self._warnings |= dict.fromkeys(getattr(report, "harness_warnings", ()))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        say = terminalreporter.write_line
        if self._revision is not None:
            from harness.core.text import inert
            from harness.report.gates import comparison_line

            say(f"Against {self._revision.ref}:{'' if self._compared else ' nothing was compared'}")
            for test, compared in sorted(self._compared.items()):
                say("\n".join(f"  {inert(test)}: {comparison_line(comparison)}" for comparison in compared))
        for warning in sorted(self._warnings):
            say(f"Warning: {warning}", yellow=True)

    def _compare(self, runner: "Runner") -> list["Comparison"]:
        from harness.report.gates import compare
        from harness.runner.vcrpy_tools import with_tool_results
        from harness.store import cassettes
        from harness.store.drafts import newest

        assert self._revision is not None
        path, ref, compared = runner.cassette, self._revision.ref, []
        for run in runner.passed:
            mode, options = run.spec.mode, run.spec.options
            if mode.is_comparable_with_baseline:
                old = self._revision.cassette(path, options.redact)
                old = old and with_tool_results(old, run.spec.declared, options)
                made = cassettes.load(newest(path)) if old and mode.writes_cassette else None
                # A replay may follow renamed functions, but an acceptance is for the stored cassette.
                is_renamed = mode.cassette is not None and run.spec.declared.new_names
                new = cassettes.load(path) if is_renamed else mode.cassette
                journal, tools = run.result.journal, run.spec.declared.tools
                compared.append(compare(path, ref, old, new, journal, run.searches, options, tools, made))
        return compared


def set_junit_properties(item: pytest.Item, report: pytest.TestReport) -> None:
    """Put an eval's figures on its report, and among the test's own properties if JUnit allows those."""
    from harness.report.spend import evidence_of, usage_totals

    found: dict[str, object] = {}
    if runs := getattr(report, "harness_runs", None):
        found |= usage_totals(runs)
        found["evidence"] = evidence_of(runs)
    if row := getattr(report, "harness_scenario", {}).get("row"):
        found |= {"scenario": row["id"], "verdict": row["verdict"], "recovery": row["recovery"] or ""}
        found["failed_checks"] = ", ".join(row["failed_checks"])
        found["accepted"] = str(row["accepted"]).lower()
    for comparison in getattr(report, "harness_baseline", ()):
        found |= {
            f"baseline.{gate['name']}": gate["before"].replace("$", "").replace(",", "")
            for gate in comparison["gates"]
        }
    if trials := getattr(report, "harness_trials", None):
        found |= {"trials": trials["judged"], "pass_rate": trials["pass_rate"]}
        found |= dict(zip(("pass_rate.low", "pass_rate.high"), trials["interval"], strict=True))
    others = [pair for pair in item.user_properties if not pair[0].startswith("harness.")]
    ours = [(f"harness.{name}", "unknown" if value is None else str(value)) for name, value in found.items()]
    vars(report)["harness_properties"] = ours
    if not _writes_xunit2(item.config):
        # JUnit takes them from the item, through the teardown report.
        item.user_properties[:] = report.user_properties = [*others, *ours]


def _writes_xunit2(config: pytest.Config) -> bool:
    """Return whether pytest writes a JUnit file whose schema allows no properties inside a test case."""
    return bool(config.getoption("xmlpath", None)) and config.getini("junit_family") == "xunit2"


def _age_warnings(runner: "Runner") -> list[str]:
    warnings = []
    for run in runner.passed:
        mode, max_age = run.spec.mode, run.spec.options.max_age
        if max_age is not None and mode.cassette is not None and not mode.writes_cassette:
            from harness.report.gates import too_old

            warnings.append(too_old(runner.cassette, mode.cassette.header, max_age))
    return list(dict.fromkeys(filter(None, warnings)))
