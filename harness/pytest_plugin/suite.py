"""The state of one pytest invocation: it provides the fixtures, and stores and reports at the end."""

import os
import shlex
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError
from harness.pytest_plugin import compat
from harness.pytest_plugin.cassette_names import case_of, command_line_id, eval_id, read_markers
from harness.pytest_plugin.expected_failures import UNSOUND_RUNS, ExpectedFailures
from harness.pytest_plugin.folding import Folding, shared_causes
from harness.pytest_plugin.gates import RUNNER, Gates
from harness.pytest_plugin.late_failures import report_late_failure
from harness.pytest_plugin.orphans import Orphans
from harness.pytest_plugin.outside_calls import OutsideCalls
from harness.pytest_plugin.recordings import Recordings
from harness.pytest_plugin.redacted_reports import RedactedReports
from harness.pytest_plugin.remote import is_remote
from harness.runner.options import OPTIONS, Options
from harness.store.project import settings
from harness.taps.dummy_keys import dummy_keys, variables_named_in

if TYPE_CHECKING:
    from harness.core.events import Problem
    from harness.pytest_plugin.sweeps import Sweeps
    from harness.pytest_plugin.updates import Updates
    from harness.report.spend import Summary
    from harness.runner.frontend import SharedState
    from harness.runner.replay import Layer, Replay, Runner
    from harness.runner.verdict import RunResult

_RUNS = pytest.StashKey[list["Summary"]]()
_CAUSES = pytest.StashKey[list[tuple[BaseException, dict[str, Any]]]]()
"""The error of each run that a change has broken, with that change."""
_FOUND_TOOLS = pytest.StashKey[list[tuple[str, str]]]()
_NOTES = pytest.StashKey[list[list[str]]]()
"""The lines that each run has for the user."""
_RECORDED = pytest.StashKey[list[tuple[str, str, bool, str]]]()
"""For each run on a new recording: the cassette, its new file, whether the run was clean, and a command."""


class Suite:
    """The pytest plugin that is registered once a project is known to use the harness."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._root = config.rootpath
        try:
            self._settings = settings(self._root) or {}
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None
        self._folder = self._root / str(self._settings.get("cassettes", "cassettes"))
        self._orphan_finder = Orphans(config, self._folder)
        config.pluginmanager.register(self._orphan_finder, "harness-orphans")
        self._recordings = Recordings()
        config.pluginmanager.register(self._recordings, "harness-recordings")
        config.pluginmanager.register(RedactedReports(), "harness-redacted-reports")
        config.pluginmanager.register(ExpectedFailures(), "harness-expected-failures")
        config.pluginmanager.register(Folding(), "harness-folding")
        self.gates = Gates()
        config.pluginmanager.register(self.gates, "harness-gates")
        self.outside_calls = OutsideCalls()
        config.pluginmanager.register(self.outside_calls, "harness-outside-calls")
        self._evals: dict[str, list[Summary]] = {}
        self._found_tools: set[tuple[str, str]] = set()
        self._notes: dict[tuple[str, ...], set[str]] = {}
        """The tests that have each note, so that one which many share is shown once."""
        self._problems: list[tuple[str, list[Problem]]] = []
        self._late: list[tuple[str, str]] = []
        self._orphans: dict[str, str] | None = None

    @cached_property
    def sweeps(self) -> "Sweeps":
        """The plugin for sweeps, which is registered on first use."""
        from harness.pytest_plugin.sweeps import Sweeps
        from harness.runner.replay import resolve

        def resolve_test(test: str, marks: Sequence[pytest.Mark]) -> tuple[Path, Options]:
            cassette, layers = self._layers(test, marks)
            return resolve(cassette, self._root, self._root, layers)

        sweeps = Sweeps(self._config, resolve_test)
        self._config.pluginmanager.register(sweeps, "harness-sweeps")
        return sweeps

    @cached_property
    def _updates(self) -> "Updates | None":
        if not self._config.getoption("harness_update"):
            return None
        from harness.pytest_plugin.updates import Updates

        updates = Updates()
        self._config.pluginmanager.register(updates, "harness-updates")
        return updates

    def dummy_keys(self, item: pytest.Item | None = None) -> AbstractContextManager[None]:
        """Set dummy keys, except while recording, when they would keep a .env file from setting real ones."""
        marks = (mark for mark in item.iter_markers() if mark.name in ("replay", "sweep")) if item else ()
        by_marker = next((mark.kwargs["record"] for mark in marks if "record" in mark.kwargs), None)
        flag = getattr(self._config.known_args_namespace, "harness_record", None)
        record = (
            flag
            or self._config.getoption("harness_record", None)
            or by_marker
            or self._settings.get("record")
        )
        has_trials = getattr(self._config.known_args_namespace, "harness_trials", None) is not None
        goes_live = has_trials or record in ("missing", "all", "branches")
        return nullcontext() if goes_live else dummy_keys(self._secret_variables)

    @contextmanager
    def replay_for(self, item: pytest.Item) -> Iterator["Replay"]:
        """Provide the `replay` fixture of one test."""
        from harness.runner.replay import replay_for

        try:
            runner = self._runner_for(item)
        except HarnessError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        item.stash[RUNNER] = runner
        runner.defers_failures = True
        self._orphan_finder.claims.add(runner.cassette.resolve())
        try:
            with runner:
                yield replay_for(runner)
        finally:
            del item.stash[RUNNER]

    def pass_flags_to_own_replays(self) -> None:
        """Make the flags reach each `harness.Replay` that a fixture or a test makes for itself."""
        from harness.runner.replay import OUTER_FLAGS, OuterFlags

        if is_remote(self._config):
            return  # What it stored would stay in the worker's copy of the project.
        flags = OuterFlags(self._flags(), self._config.getoption("harness_update"), self._shared)
        OUTER_FLAGS.append(flags)
        self._config.add_cleanup(lambda: OUTER_FLAGS.remove(flags))

    def add_runs(self, report: pytest.TestReport) -> None:
        """Take in the report of a test that made runs, from this process or from a worker."""
        self._evals.setdefault(report.harness_test, []).extend(report.harness_runs)
        self._found_tools.update((name, fate) for name, fate in getattr(report, "harness_found_tools", ()))
        for lines in getattr(report, "harness_notes", ()):
            self._notes.setdefault(tuple(lines), set()).add(report.nodeid)
        self._recordings.add(report)
        if self._updates:  # It may only just have been registered.
            self._updates.pytest_runtest_logreport(report)
        self.gates.add(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        try:
            yield
        except (Exception, pytest.fail.Exception):
            if RUNNER in item.stash:
                item.stash[RUNNER].drop_deferred_failures()
            raise
        if RUNNER not in item.stash:
            return
        if not item.stash[RUNNER].was_used:
            message = (
                "This test takes `replay` but ran nothing, so nothing was replayed. Call replay.run(agent)."
            )
            pytest.fail(message, pytrace=False)
        item.stash[RUNNER].raise_deferred_failure()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        for error, cause in item.stash.get(_CAUSES, ()):
            if call.excinfo and call.excinfo.value is error:
                report.harness_cause = cause
        if runs := item.stash.get(_RUNS, None):
            report.harness_runs = runs  # An xdist worker sends a report's attributes along with it.
            report.harness_test = eval_id(item) if case_of(item) else item.nodeid
            report.harness_found_tools = item.stash.get(_FOUND_TOOLS, [])
            report.harness_notes = item.stash.get(_NOTES, [])
            recorded = item.stash.get(_RECORDED, [])
            vouches = case_of(item) is None and all(is_clean for _, _, is_clean, _ in recorded)
            report.harness_recorded = [(*files, vouches, command) for *files, _, command in recorded]
            del item.stash[_RUNS]
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {}).get("harness", {"late": [], "orphans": {}})
        self._late += output["late"]
        self._intersect_orphans(output["orphans"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        for test, problems in self._problems:
            from harness.runner.verdict import late_call

            if message := late_call(problems):
                self._late.append((test, message))
        if exitstatus not in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            self._intersect_orphans({})
        elif not self._config.pluginmanager.has_plugin("dsession"):
            self._intersect_orphans(self._orphan_finder.find())
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["harness"] = {"late": self._late, "orphans": self._orphans}
            if is_remote(self._config):
                self._remove_old_runs()
            return
        for test, message in dict(reversed(self._late)).items():
            report_late_failure(session, test, message, "teardown", is_group=False)
        if "sweeps" in vars(self):
            for test, message in self.sweeps.failures().items():
                report_late_failure(session, test, message, "teardown", is_group=True)
        is_stored = self._recordings.store()
        is_stored &= self._updates is None or self._updates.store()
        if not is_stored and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._orphans or (self._root / ".harness").is_dir():
            from harness.store import orphans

            orphans.save_list(self._root, self._orphans or {})
        self._remove_old_runs()

    def _remove_old_runs(self) -> None:
        if self._evals:
            from harness.runner.replay import remove_old_runs

            remove_old_runs(self._root)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._evals or self._orphans):
            return
        from harness.core.text import inert, listed
        from harness.report.causes import group_lines, stale_reports
        from harness.report.spend import table
        from harness.runner.found_tools import describe_found_tools

        terminalreporter.section("replay-harness")
        say = terminalreporter.write_line
        for line in table(dict(sorted(self._evals.items()))) if self._evals else ():
            say(line)
        for heading, *lines in stale_reports(self._evals):
            say(heading, yellow=True)
            say("\n".join(lines))
        for line in describe_found_tools(self._found_tools):
            say(inert(line))
        for tests, note in sorted((sorted(tests), note) for note, tests in self._notes.items()):
            say(f"{inert(tests[0])}:" if len(tests) == 1 else f"In each of {inert(listed(tests, 2))}:")
            say("\n".join(f"  {inert(line)}" for line in note))
        for line in self.sweeps.lines() if "sweeps" in vars(self) else ():
            say(line)
        for line in [*self._recordings.lines, *(self._updates.lines if self._updates else ())]:
            say(line, yellow=not line.startswith(("Recorded", "Updated")))
        if self._orphans:
            say("Orphaned cassettes, which no test uses. Rename them, or run `harness prune`:", yellow=True)
            say("\n".join(f"  {inert(name)}" for name in self._orphans))
        for group in shared_causes(terminalreporter.stats):
            heading, *lines = group_lines(group)
            say("")
            say(heading, red=True)
            say("\n".join(lines))

    def _intersect_orphans(self, orphans: dict[str, str]) -> None:
        """A cassette is an orphan only if every worker finds it one."""
        known = orphans if self._orphans is None else self._orphans
        self._orphans = {name: test for name, test in orphans.items() if name in known}

    @cached_property
    def _secret_variables(self) -> set[str]:
        return variables_named_in(self._folder)

    @cached_property
    def _shared(self) -> "SharedState":
        from harness.runner.frontend import SharedState

        if not hasattr(self._config, "workerinput"):
            return SharedState()
        name = f"harness-{self._config.workerinput['testrunuid']}"
        return SharedState(_RecordedByAnyWorker(compat.base_temporary_folder(self._config).parent / name))

    def _runner_for(self, item: pytest.Item) -> "Runner":
        from harness.pytest_plugin.frontend import PytestFrontend
        from harness.runner.replay import Runner

        test, case, updates = eval_id(item), case_of(item), self._updates
        frontend = PytestFrontend(
            root=self._root,
            base=self._root,
            shared=self._shared,
            task=test,
            updates_outcomes=updates is not None,
            item=item,
            on_result=lambda result: self._note_run(item, cassette, result),
            on_outcome=lambda *offer: updates.offer(item, *offer) if updates else None,
        )
        purpose = self.sweeps.purpose(item, case) if case else None
        name, layers = self._layers(test, list(item.iter_markers()))
        runner = Runner.open(name, frontend, layers, purpose)
        cassette = runner.cassette
        return runner

    def _note_run(self, item: pytest.Item, cassette: Path, result: "RunResult") -> None:
        from harness.report.spend import summarise
        from harness.runner.change_advice import failure_cause
        from harness.runner.found_tools import found_tools

        journal = result.journal
        has_faults = bool(journal.started.faults)
        item.stash.setdefault(_RUNS, []).append(summarise(journal))
        item.stash.setdefault(_FOUND_TOOLS, []).extend(found_tools(journal))
        if result.notes:
            item.stash.setdefault(_NOTES, []).append(result.notes)
        self._problems.append((item.nodeid, journal.problems))
        if result.error is not None and not result.is_sound and journal.problems:
            item.stash.setdefault(UNSOUND_RUNS, []).append(result.error)
        if result.error is not None and (cause := failure_cause(result)):
            file_name = command_line_id(item).partition("::")[0]
            item.stash.setdefault(_CAUSES, []).append((result.error, asdict(cause) | {"file": file_name}))
        if self._updates:
            self._updates.ran(item, cassette, has_faults=has_faults)
        if file := self._shared.recorded.get(cassette):
            command = f"pytest {shlex.quote(command_line_id(item))} --harness-record="
            item.stash.setdefault(_RECORDED, []).append((str(cassette), str(file), not has_faults, command))

    def _layers(
        self, test: str, marks: Sequence[pytest.Mark]
    ) -> "tuple[str | os.PathLike[str], list[Layer]]":
        """Return the test's cassette, and its options from each marker and then from the flags."""
        cassette, markers = read_markers(test, marks)
        return cassette, [*((marker, "The replay marker") for marker in markers), self._flags()]

    def _flags(self) -> "Layer":
        names = [name for name, option in OPTIONS.items() if option.flag and option.flag.pytest]
        flags = {
            name: value for name in names if (value := self._config.getoption(f"harness_{name}")) is not None
        }
        return flags, "The command line"


class _RecordedByAnyWorker:
    """The cassettes that any xdist worker of this invocation has recorded, kept in a shared folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, cassette: Path) -> Path | None:
        marker = self._marker_file(cassette)
        return Path(os.fsdecode(marker.read_bytes())) if marker.exists() else None

    def __setitem__(self, cassette: Path, file: Path) -> None:
        from harness.store.lines import replace_file

        replace_file(self._marker_file(cassette), [os.fsencode(file)])

    def _marker_file(self, path: Path) -> Path:
        from harness.store.drafts import path_digest

        return self._folder / path_digest(path)
