"""The pytest plugin's hooks and its `replay` fixture.

Every pytest run loads this file, so it imports the rest of the plugin only when a test needs it. `suite`
holds the state of one invocation, `frontend` connects a test to the runner, and each other module adds one
feature.

Under xdist, tests run in workers and the controller sums them up. So whatever a summary needs travels as a
`harness_*` attribute of a test's report, in plain values.
"""

import copy
import os
import re
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.pytest_plugin import compat

if TYPE_CHECKING:
    from harness.pytest_plugin.datasets import Datasets
    from harness.pytest_plugin.session_log import Report, SessionLog
    from harness.pytest_plugin.suite import Suite
    from harness.runner.options import Option
    from harness.runner.replay import Replay

_SUITE: "pytest.StashKey[Suite]" = pytest.StashKey()
_SESSION_LOG = "harness-session-log"
_USES_HARNESS = rb"mark\.(?:replay|sweep)\b|\breplay\.a?(?:run|fork|trials)\(|\bReplay\("
# The flags that control pytest itself. Those of options come from `OPTIONS`.
_PLUGIN_FLAGS: dict[str, dict[str, Any]] = {
    "update": {"action": "store_true", "help": "Store each replay's output as the expected one."},
    "accept": {"action": "store_true", "help": "Store each sweep's findings, so that only new ones fail."},
    "require-conclusive": {"action": "store_true", "help": "Fail accepted inconclusive scenarios too."},
    "scenario": {"action": "append", "default": [], "metavar": "ID", "help": "Sweep this scenario only."},
    "report": {"metavar": "FILE.html", "help": "Write one page that shows every run."},
    "trials": {"metavar": "N", "type": int, "help": "Run each eval N times with a live model."},
    "min-pass-rate": {
        "metavar": "SHARE",
        "type": float,
        "help": "The share of trials that must pass. Default: 1.",
    },
    "baseline": {"metavar": "REF", "help": "Fail an eval that is worse than its cassette at this git ref."},
    "json": {"metavar": "FILE.json", "help": "Write the results, which `harness report` merges."},
    "summary": {"metavar": "FILE.md", "help": "Write a summary in Markdown."},
    "shard": {"metavar": "I/N", "help": "Run only one of N parts of the tests."},
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    compat.skip_assertion_rewriting(pluginmanager)
    from harness.runner.options import OPTIONS

    group = parser.getgroup("harness", "replay-harness")
    for option in OPTIONS.values():
        if option.flag and option.flag.pytest:
            group.addoption(f"--harness-{option.flag_name}", **_argparse_settings(option))
    for name, settings in _PLUGIN_FLAGS.items():
        group.addoption(f"--harness-{name}", **settings)


def _argparse_settings(option: "Option") -> dict[str, Any]:
    assert option.flag is not None
    settings: dict[str, Any] = {"dest": f"harness_{option.name}", "help": option.help.replace("%", "%%")}
    if option.choices:
        return settings | {"choices": option.choices}
    if option.flag.metavar is None:
        return settings | {"action": "store_true", "default": None}
    action = "append" if option.flag.repeats else "store"
    return settings | {"metavar": option.flag.metavar, "type": option.flag.type, "action": action}


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    early_config.add_cleanup(lambda: _log_failed_start(early_config))
    with _suite(early_config).dummy_keys() if _has_cassettes(early_config.rootpath) else nullcontext():
        return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "replay(cassette=None, **options): set the `replay` fixture's cassette and options."
    )
    config.addinivalue_line("markers", "sweep(**options): run the test once for each fault at each step.")
    config.addinivalue_line(
        "markers", "dataset(file, min_score=None, by=None): run the test once for each `case` in the file."
    )
    config.addinivalue_line(
        "markers", "harness_case(label): set by replay-harness on each case of a data set."
    )
    if config.getoption("tx", None):
        _configure_for_workers(config)
    if _has_cassettes(config.rootpath):
        _suite(config)
    config.pluginmanager.register(listener := _Listener(config), "harness-listener")
    _configure_for_ci(config, listener.reports)
    if config.getoption("harness_record") in ("missing", "all"):
        from harness.pytest_plugin.refresh import RecordingProgress

        config.pluginmanager.register(RecordingProgress(config), "harness-recording-progress")


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if (
        config.getoption("harness_update")
        or config.getoption("harness_record")
        or config.getoption("harness_match")
        or config.getoption("harness_verify_reads")
    ):
        _suite(config).pass_flags_to_own_replays()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Set dummy keys during collection, since an agent may build its SDK client at import."""
    keys: AbstractContextManager[None] = nullcontext()
    config = collector.config
    # Only for modules that use the harness: other tests may skip themselves when there is no real key.
    if _uses_harness(collector.path) if isinstance(collector, pytest.Module) else _SUITE in config.stash:
        keys = _suite(config).dummy_keys()
    with keys:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    if "replay" not in getattr(item, "fixturenames", ()):
        return (yield)
    suite = _suite(item.config)
    with suite.dummy_keys(item), suite.outside_calls.refused():
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "replay" in metafunc.fixturenames and metafunc.definition.get_closest_marker("sweep"):
        _suite(metafunc.config).sweeps.generate(metafunc)


@pytest.hookimpl(tryfirst=True, specname="pytest_generate_tests")
def pytest_generate_tests_from_dataset(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("dataset") and "replay" in metafunc.fixturenames:
        _datasets(metafunc.config).generate(metafunc)


def pytest_runtest_setup(item: pytest.Item) -> None:
    names = [mark.name for mark in item.own_markers if mark.name in ("replay", "sweep")]
    if names and "replay" not in getattr(item, "fixturenames", ()):
        pytest.fail(
            f"This test is marked `{names[0]}` but does not take the `replay` fixture, so its calls would be "
            "real. Add the argument, and run the agent with replay.run(agent).",
            pytrace=False,
        )


@pytest.fixture
def replay(request: pytest.FixtureRequest) -> Iterator["Replay"]:
    """A harness.Replay for this test's cassette. Give it options with @pytest.mark.replay."""
    with _suite(request.config).replay_for(request.node) as fixture:
        yield fixture


@pytest.fixture
def case(request: pytest.FixtureRequest) -> dict[str, Any]:
    """One case of the data set that @pytest.mark.dataset names: its fields, by name."""
    if not hasattr(request, "param"):
        pytest.fail(
            'The `case` fixture needs @pytest.mark.dataset("cases.csv") and the `replay` fixture. Add them.',
            pytrace=False,
        )
    fields: dict[str, Any] = request.param
    return copy.deepcopy(fields)  # A test may change it, and then be run again.


class _Listener:
    """Passes reports to the suite, and keeps them for the session's log.

    Under xdist, a worker's report may be the first sign that either is needed.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.reports: list[Report] = []
        self._config = config
        self._started = time.time()
        self._collected: list[str] = []
        self._deselected: list[str] = []
        self._needs_log = not hasattr(config, "workerinput")

    def new_log(self) -> "SessionLog":
        from harness.pytest_plugin.session_log import SessionLog

        return SessionLog(self._config, self._started, self.reports, self._collected, self._deselected)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._config.getoption("harness_report") or _has_runs(self._config.rootpath):
            self._start_log()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.reports.append(report)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._collected[:] = (item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._collected[:] = ids

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected += (item.nodeid for item in items)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["harness_deselected"] = self._deselected

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if deselected := getattr(node, "workeroutput", {}).get("harness_deselected"):
            self._deselected[:] = deselected

    def _start_log(self) -> None:
        if self._needs_log:
            self._needs_log = False
            self._config.pluginmanager.register(self.new_log(), _SESSION_LOG)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.reports.append(report)
        if hasattr(report, "harness_eval"):
            self._start_log()
        if hasattr(report, "harness_runs"):
            if hasattr(report, "harness_case"):  # A data set gets one row of the spend table.
                vars(report)["harness_test"] = report.harness_case["test"]
            _suite(self._config).add_runs(report)
        if hasattr(report, "harness_case"):
            _datasets(self._config).pytest_runtest_logreport(report)
        if hasattr(report, "harness_scenario"):
            _suite(self._config).sweeps.add(report)


def _log_failed_start(config: pytest.Config) -> None:
    """Log a session that stopped at a bad flag or conftest, so that the last result does not stand."""
    if sys.exception() is None or config.pluginmanager.has_plugin(_SESSION_LOG):
        return
    has_page = getattr(config.known_args_namespace, "harness_report", None)
    if (has_page or _has_runs(config.rootpath)) and not hasattr(config, "workerinput"):
        with suppress(pytest.UsageError):  # The page's name may be what was refused.
            _Listener(config).new_log().end(pytest.ExitCode.USAGE_ERROR)


def _configure_for_workers(config: pytest.Config) -> None:
    from harness.pytest_plugin import remote

    if remote.is_distributed(config):
        if config.getoption("harness_record") == "branches":
            raise pytest.UsageError(
                "max_spend cannot be enforced across workers. Record branches without -n or --tx."
            )
        config.pluginmanager.register(remote.Controller(config), "harness-controller")
    elif remote.is_remote(config) and config.getoption("harness_report"):
        config.pluginmanager.register(remote.JournalSender(), "harness-journal-sender")


def _configure_for_ci(config: pytest.Config, reports: "list[Report]") -> None:
    option, register = config.getoption, config.pluginmanager.register
    if option("harness_baseline") is not None:
        _suite(config)
    if option("harness_trials") is not None:
        from harness.pytest_plugin.trials import TrialRuns

        register(TrialRuns(config), "harness-trials")
    elif option("harness_min_pass_rate") is not None:
        raise pytest.UsageError("--harness-min-pass-rate gates trials. Give --harness-trials=N too.")
    if option("harness_shard") is not None:
        from harness.pytest_plugin.results import Sharding

        register(Sharding(config), "harness-sharding")
    writes_results = option("harness_json") is not None or option("harness_summary") is not None
    if writes_results and not hasattr(config, "workerinput"):
        from harness.pytest_plugin.results import ResultsWriter

        register(ResultsWriter(config, reports), "harness-results")


def _suite(config: pytest.Config) -> "Suite":
    if _SUITE not in config.stash:
        from harness.pytest_plugin.judges import JudgeSpend
        from harness.pytest_plugin.suite import Suite

        config.stash[_SUITE] = Suite(config)
        config.pluginmanager.register(config.stash[_SUITE], "harness-suite")
        config.pluginmanager.register(JudgeSpend(), "harness-judge-spend")
    return config.stash[_SUITE]


def _datasets(config: pytest.Config) -> "Datasets":
    from harness.pytest_plugin.datasets import Datasets

    if (plugin := config.pluginmanager.get_plugin("harness-datasets")) is None:
        _suite(config)
        config.pluginmanager.register(plugin := Datasets(config), "harness-datasets")
    assert isinstance(plugin, Datasets)
    return plugin


def _has_runs(root: Path) -> bool:
    return os.path.isdir(root / ".harness")


def _has_cassettes(root: Path) -> bool:
    with suppress(OSError):
        if any(name.endswith(".jsonl") for name in os.listdir(root / "cassettes")):
            return True
    try:
        return b"[tool.harness" in (root / "pyproject.toml").read_bytes()
    except OSError:
        return False


def _uses_harness(path: Path) -> bool:
    try:
        source = path.read_bytes()
    except OSError:
        return False
    return (b"eplay" in source or b"sweep" in source) and re.search(_USES_HARNESS, source) is not None
