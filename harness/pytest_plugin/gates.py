"""What is added to each eval's own verdict: the baseline's gates, a cassette's age, and JUnit properties."""

import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import CheckFailed, HarnessError, Inconclusive
from harness.pytest_plugin.cassette_names import test_of

if TYPE_CHECKING:
    from harness.report.gates import Comparison
    from harness.runner.replay import Replay
    from harness.store.revisions import Revision

REPLAY = pytest.StashKey["Replay"]()
_COMPARED = pytest.StashKey[list["Comparison"]]()


class Gates:
    def __init__(self) -> None:
        self._compared: dict[str, list[Comparison]] = {}
        self._warnings: dict[str, None] = {}
        self._revision: Revision | None = None
        self._refusal: str | None = None

    def pytest_configure(self, config: pytest.Config) -> None:
        """Not sooner: the suite may be made before the command line has been read."""
        if (ref := config.getoption("harness_baseline")) is not None:
            from harness.store.revisions import Revision

            try:
                self._revision = Revision(ref, config.rootpath)
            except HarnessError as error:
                if not hasattr(config, "workerinput"):
                    raise pytest.UsageError(f"--harness-baseline: {error}") from None
                # xdist would take that for a crash, and start the worker again and again.
                self._refusal = f"--harness-baseline, in this worker's copy of the project: {error}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        yield
        if self._refusal is not None and REPLAY in item.stash:
            pytest.fail(self._refusal, pytrace=False)
        if self._revision is not None and REPLAY in item.stash:
            try:
                item.stash[_COMPARED] = self._compare(item.stash[REPLAY])
            except HarnessError as error:
                raise pytest.fail.Exception(str(error), pytrace=False) from None
            from harness.report.gates import complaint

            if complaints := dict.fromkeys(filter(None, map(complaint, item.stash[_COMPARED]))):
                pytest.fail("\n".join(complaints), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if "replay" not in getattr(item, "fixturenames", ()):
            return report
        replay, error = item.stash.get(REPLAY, None), call.excinfo and call.excinfo.value
        # Plain values only: a report's attributes travel from an xdist worker.
        report.harness_eval = test_of(item)
        if error is not None and not report.passed:
            report.harness_message = _redacted(error, replay)
            report.harness_is_open = isinstance(error, Inconclusive)
        if call.when == "call" and replay is not None:
            report.harness_baseline = item.stash.get(_COMPARED, [])
            report.harness_warnings = _ages(replay) + _fixed_seed(replay)
            put_properties(item, report)
        return report

    def add(self, report: pytest.TestReport) -> None:
        if compared := getattr(report, "harness_baseline", None):
            self._compared.setdefault(report.harness_eval, []).extend(compared)
        self._warnings |= dict.fromkeys(getattr(report, "harness_warnings", ()))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        say = terminalreporter.write_line
        if self._revision is not None:
            from harness.core.text import inert
            from harness.report.gates import line

            say(f"Against {self._revision.ref}:{'' if self._compared else ' nothing was compared'}")
            for test, compared in sorted(self._compared.items()):
                say("\n".join(f"  {inert(test)}: {line(one)}" for one in compared))
        for warning in sorted(self._warnings):
            say(f"Warning: {warning}", yellow=True)

    def _compare(self, replay: "Replay") -> list["Comparison"]:
        from harness.report.gates import compare
        from harness.runner.vcrpy_tools import with_tool_results

        assert self._revision is not None
        compared = []
        for run, plan in replay._finished:
            if not plan.faults and not plan.departure:
                old = self._revision.cassette(replay.cassette, plan.options.redact)
                old = old and with_tool_results(old, plan.declared, plan.options)
                ref = self._revision.ref
                compared.append(
                    compare(replay.cassette, ref, old, plan.cassette, run._journal, run._sought, plan.options)
                )
        return compared


def put_properties(item: pytest.Item, report: pytest.TestReport) -> None:
    """On the item, which is where the report of its teardown, and so JUnit, takes them from."""
    from harness.report.spend import evidence_of, figures

    found: dict[str, object] = {}
    if runs := getattr(report, "harness_runs", None):
        found |= figures(runs)
        found["evidence"] = evidence_of(runs)
    if row := getattr(report, "harness_scenario", {}).get("row"):
        found |= {"scenario": row["id"], "verdict": row["verdict"], "recovery": row["recovery"] or ""}
        found["failed_checks"] = ", ".join(row["failed_checks"])
    for comparison in getattr(report, "harness_baseline", ()):
        found |= {
            f"baseline.{gate['name']}": gate["before"].replace("$", "").replace(",", "")
            for gate in comparison["gates"]
        }
    if trials := getattr(report, "harness_trials", None):
        found |= {"trials": trials["judged"], "pass_rate": trials["pass_rate"]}
        found |= dict(zip(("pass_rate.low", "pass_rate.high"), trials["interval"], strict=True))
    others = [pair for pair in item.user_properties if not pair[0].startswith("harness.")]
    ours = [(f"harness.{name}", "unknown" if one is None else str(one)) for name, one in found.items()]
    item.user_properties[:] = report.user_properties = [*others, *ours]


def _ages(replay: "Replay") -> list[str]:
    plans = [plan for _, plan in replay._finished if plan.options.max_age is not None and not plan.recording]
    if not plans:
        return []
    from harness.report.gates import too_old

    ages = (
        too_old(replay.cassette, one.cassette.header, one.options.max_age) for one in plans if one.cassette
    )
    return list(dict.fromkeys(filter(None, ages)))


def _fixed_seed(replay: "Replay") -> list[str]:
    """Left as it is: production may set it too, and the recording may depend on it."""
    restarted = (run._journal for run, _ in replay._finished if run.attempts > 1)
    changes = (one.call.change for journal in restarted for one in journal.effects)
    if not os.environ.get("PYTHONHASHSEED", "").isdigit() or not any(one and one.key for one in changes):
        return []
    return [
        "PYTHONHASHSEED is set, so an idempotency key made from hash() looks stable across a restart. "
        "Unset it, unless production sets it too."
    ]


def _redacted(error: BaseException, replay: "Replay | None") -> str:
    """A plain `assert` shows the agent's real values, and a summary may be posted where anyone reads it."""
    from harness.engine.secrets.redaction import Redactor

    is_told = isinstance(error, CheckFailed | HarnessError | pytest.fail.Exception | pytest.skip.Exception)
    words = str(error) if is_told else f"{type(error).__name__}: {error}"
    for run, _ in replay._finished[-1:] if replay else ():
        words = run._scrubber.text(words)
    return Redactor(dict(os.environ), replay._options.redact if replay else ()).text(words)
