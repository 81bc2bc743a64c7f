"""One pytest invocation's use of the harness: its fixtures, and what it says at the end."""

import os
import shlex
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.errors import HarnessError
from harness.pytest_plugin.cassette_names import case_of, from_here, marked, test_of
from harness.pytest_plugin.gates import REPLAY, Gates
from harness.pytest_plugin.orphans import Orphans
from harness.pytest_plugin.recordings import Recordings
from harness.pytest_plugin.remote import CANNOT_WRITE, is_remote
from harness.store.project import settings
from harness.taps.dummy_keys import dummy_keys, variables_named_in

if TYPE_CHECKING:
    from harness.core.events import Problem
    from harness.core.journal import Journal
    from harness.pytest_plugin.sweeps import Sweeps
    from harness.pytest_plugin.updates import Updates
    from harness.report.spend import Summary
    from harness.runner.host import Host, Ledger
    from harness.runner.options import Options
    from harness.runner.replay import Replay

_RUNS = pytest.StashKey[list["Summary"]]()
_RECORDED = pytest.StashKey[list[tuple[str, str, bool, str]]]()
_FLAGS = ("record", "match", "max_spend", "allow_effects", "tolerance", "max_age")


class Suite:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._root = config.rootpath
        try:
            self._settings = settings(self._root) or {}
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None
        self._folder = self._root / str(self._settings.get("cassettes", "cassettes"))
        self._finder = Orphans(config, self._folder)
        config.pluginmanager.register(self._finder, "harness-orphans")
        self._recordings = Recordings()
        config.pluginmanager.register(self._recordings, "harness-recordings")
        self.gates = Gates()
        config.pluginmanager.register(self.gates, "harness-gates")
        self._evals: dict[str, list[Summary]] = {}
        self._problems: list[tuple[str, list[Problem]]] = []
        self._late: list[list[str]] = []
        self._orphans: dict[str, str] | None = None

    @cached_property
    def sweeps(self) -> "Sweeps":
        from harness.pytest_plugin.sweeps import Sweeps
        from harness.runner.replay import resolved

        def resolve(test: str, marks: Sequence[pytest.Mark]) -> "tuple[Path, Options]":
            cassette, layers = self._layers(test, marks)
            return resolved(cassette, self._root, self._root, layers)

        sweeps = Sweeps(self._config, resolve)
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
        """None while recording: a dummy would keep a .env file from giving the real key."""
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
        try:
            replay = self._make(item)
        except HarnessError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        item.stash[REPLAY] = replay
        self._finder.claims.add(replay.cassette.resolve())
        try:
            with replay:
                yield replay
        finally:
            del item.stash[REPLAY]

    def add_runs(self, report: pytest.TestReport) -> None:
        self._evals.setdefault(report.harness_test, []).extend(report.harness_runs)
        self._recordings.add(report)
        if self._updates:  # It may only just have been registered.
            self._updates.pytest_runtest_logreport(report)
        self.gates.add(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        yield
        if REPLAY not in item.stash:
            return
        from harness.runner.unheard import unheard

        if not item.stash[REPLAY]._asked_to_run:
            message = (
                "This test takes `replay` but ran nothing, so nothing was replayed. Call replay.run(agent)."
            )
            pytest.fail(message, pytrace=False)
        for run, _ in item.stash[REPLAY]._finished:
            if words := unheard(run._journal, run._heard):
                pytest.fail(words, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if runs := item.stash.get(_RUNS, None):
            report.harness_runs = runs  # A report's attributes travel from an xdist worker.
            report.harness_test = test_of(item) if case_of(item) else item.nodeid
            recorded = item.stash.get(_RECORDED, [])
            judges = all(one[2] for one in recorded) and case_of(item) is None
            report.harness_recorded = [(*files, judges, again) for *files, _, again in recorded]
            del item.stash[_RUNS]
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        output = getattr(node, "workeroutput", {}).get("harness", {"late": [], "orphans": {}})
        self._late += output["late"]
        self._agree_on(output["orphans"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._late += [
            [test, one.message] for test, problems in self._problems for one in problems if one.kind == "late"
        ]
        if exitstatus not in (
            pytest.ExitCode.OK,
            pytest.ExitCode.TESTS_FAILED,
            pytest.ExitCode.NO_TESTS_COLLECTED,
        ):
            self._agree_on({})
        elif not self._config.pluginmanager.has_plugin("dsession"):
            self._agree_on(self._finder.find())
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["harness"] = {"late": self._late, "orphans": self._orphans}
            if is_remote(self._config):
                self._forget_old()
            return
        failures = {one[0]: one[1] for one in reversed(self._late)}
        failures |= self.sweeps.complaints() if "sweeps" in vars(self) else {}
        for test, message in failures.items():
            # The test has been reported already. A second report reaches the totals, --lf and JUnit too.
            place = (test.partition("::")[0], None, test.partition("::")[2])
            report = pytest.TestReport(test, place, {}, "failed", message, "teardown")
            self._config.hook.pytest_runtest_logreport(report=report)
        is_stored = self._recordings.settle()
        is_stored &= self._updates is None or self._updates.settle()
        if (failures or not is_stored) and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._orphans or (self._root / ".harness").is_dir():
            from harness.store import orphans

            orphans.remember(self._root, self._orphans or {})
        self._forget_old()

    def _forget_old(self) -> None:
        if self._evals:
            from harness.runner.housekeeping import forget_old

            forget_old(self._root)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._evals or self._orphans):
            return
        from harness.core.text import inert
        from harness.report.spend import drift_lines, table

        terminalreporter.section("replay-harness")
        say = terminalreporter.write_line
        for line in table(dict(sorted(self._evals.items()))) if self._evals else ():
            say(line)
        for test, runs in self._evals.items():
            if drift := drift_lines(runs):
                say(f"Stale evidence in {test}, whose requests have drifted from the cassette:", yellow=True)
                say("\n".join(f"  {line}" for line in drift))
        for line in self.sweeps.lines() if "sweeps" in vars(self) else ():
            say(line)
        for line in [*self._recordings.lines, *(self._updates.lines if self._updates else ())]:
            say(line, yellow=not line.startswith(("Recorded", "Updated")))
        if self._orphans:
            say("Orphaned cassettes, which no test uses. Rename them, or run `harness prune`:", yellow=True)
            say("\n".join(f"  {inert(name)}" for name in self._orphans))

    def _agree_on(self, orphans: dict[str, str]) -> None:
        """A cassette is an orphan only if every worker finds it one."""
        known = orphans if self._orphans is None else self._orphans
        self._orphans = {name: test for name, test in orphans.items() if name in known}

    @cached_property
    def _secret_variables(self) -> set[str]:
        return variables_named_in(self._folder)

    @cached_property
    def _ledger(self) -> "Ledger":
        if not hasattr(self._config, "workerinput"):
            return {}
        factory: pytest.TempPathFactory = self._config._tmp_path_factory  # type: ignore[attr-defined]
        return _SharedLedger(
            factory.getbasetemp().parent / f"harness-{self._config.workerinput['testrunuid']}"
        )

    def _make(self, item: pytest.Item) -> "Replay":
        from harness.report.spend import summarise
        from harness.runner.replay import Replay

        def on_run(journal: "Journal") -> None:
            item.stash.setdefault(_RUNS, []).append(summarise(journal))
            self._problems.append((item.nodeid, journal.problems))
            if self._updates:
                self._updates.ran(item, replay.cassette, has_faults=bool(journal.started.faults))
            if held := self._ledger.get(replay.cassette):
                judges = not journal.started.faults
                item.stash.setdefault(_RECORDED, []).append((str(replay.cassette), str(held), judges, again))

        test, case = test_of(item), case_of(item)
        again = f"pytest {shlex.quote(from_here(item))} --harness-record="
        host = replace(self._host, task=test, again=lambda record: again + record, on_run=on_run)
        on_update = partial(self._updates.offer, item) if self._updates else None
        host = replace(host, patches=lambda: _patched_by(item), on_update=on_update)
        host = self.sweeps.hosted(host, item, case) if case else host
        cassette, layers = self._layers(test, list(item.iter_markers()))
        layers += [(self.sweeps.settled(case), "The sweep")] if case else []
        replay = Replay._hosted(cassette, host, layers)
        return replay

    @cached_property
    def _host(self) -> "Host":
        """What all the tests of this invocation share."""
        from harness.runner.host import Host

        update = self._config.getoption("harness_update")
        host = Host(self._root, self._root, "pytest", recorded=self._ledger, update=update, holds_back=True)
        return replace(host, cannot_record=CANNOT_WRITE) if is_remote(self._config) else host

    def _layers(
        self, test: str, marks: Sequence[pytest.Mark]
    ) -> tuple[str | os.PathLike[str], list[tuple[dict[str, Any], str]]]:
        cassette, layers = marked(test, marks)
        flags = {
            name: value for name in _FLAGS if (value := self._config.getoption(f"harness_{name}")) is not None
        }
        return cassette, [*((layer, "The replay marker") for layer in layers), (flags, "The command line")]


def _patched_by(item: pytest.Item) -> list[tuple[object, str]]:
    done = getattr(getattr(item, "funcargs", {}).get("monkeypatch"), "_setattr", ())
    return [(target, name) for target, name, _ in done if isinstance(target, ModuleType | type)]


class _SharedLedger:
    """What any xdist worker of this invocation has recorded."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, cassette: Path) -> Path | None:
        mark = self._mark(cassette)
        return Path(os.fsdecode(mark.read_bytes())) if mark.exists() else None

    def __setitem__(self, cassette: Path, held: Path) -> None:
        from harness.store.lines import replace_file

        replace_file(self._mark(cassette), [os.fsencode(held)])

    def _mark(self, path: Path) -> Path:
        from harness.store.drafts import path_digest

        return self._folder / path_digest(path)
