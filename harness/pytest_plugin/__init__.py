"""The pytest plugin. Every pytest run loads this file, so the rest waits until a test needs it."""

import os
import re
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from harness.pytest_plugin.suite import Suite
    from harness.runner.replay import Replay

_SUITE: "pytest.StashKey[Suite]" = pytest.StashKey()
_USES_HARNESS = rb"mark\.(?:replay|sweep)\b|\breplay\.a?(?:run|fork|trials)\(|\bReplay\("
_FOR_CI = (
    ("trials", "N", int, "Run each eval N times with a live model and recorded tools."),
    ("min-pass-rate", "SHARE", float, "The share of trials that must pass. By default, 1."),
    ("baseline", "REF", str, "Fail an eval that is worse than its cassette at this git ref."),
    ("max-age", "DAYS", float, "Warn of cassettes that are older."),
    ("json", "FILE.json", str, "Write the results, which `harness report` merges."),
    ("summary", "FILE.md", str, "Write a summary in Markdown."),
    ("shard", "I/N", str, "Run only one of N parts of the tests."),
)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest would compile each of our modules anew to rewrite its asserts, which takes over a second.
    getattr(getattr(pluginmanager, "rewrite_hook", None), "_must_rewrite", set()).discard("harness")
    group = parser.getgroup("harness", "replay-harness")
    group.addoption(
        "--harness-record",
        choices=("none", "missing", "all", "branches"),
        help="missing: replay what matches and go live from the first miss. all: record anew. "
        "branches: record what follows faults.",
    )
    group.addoption(
        "--harness-match", choices=("strict", "relaxed"), help="relaxed: serve the nearest exchange."
    )
    group.addoption("--harness-max-spend", metavar="USD", help="End any run whose spend reaches this.")
    group.addoption("--harness-update", action="store_true", help="Refresh stored outcomes by replay.")
    group.addoption(
        "--harness-require-conclusive", action="store_true", help="Fail a sweep's inconclusive scenarios."
    )
    group.addoption(
        "--harness-scenario",
        action="append",
        default=[],
        metavar="ID",
        help="What a sweep runs, in place of its plan.",
    )
    group.addoption(
        "--harness-allow-effects", action="store_true", default=None, help="Let a new branch run new effects."
    )
    group.addoption("--harness-report", metavar="FILE.html", help="Write one page that shows every run.")
    for flag, metavar, kind, words in _FOR_CI:
        group.addoption(f"--harness-{flag}", metavar=metavar, type=kind, help=words)
    group.addoption(
        "--harness-tolerance", action="append", metavar="GATE=AMOUNT", help="Such as spend=20%% or calls=2."
    )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    with _suite(early_config).dummy_keys() if _has_cassettes(early_config.rootpath) else nullcontext():
        return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "replay(cassette=None, **options): the `replay` fixture's cassette and options."
    )
    config.addinivalue_line("markers", "sweep(**options): run the test once for each fault at each step.")
    if config.getoption("tx", None):
        _configure_for_workers(config)
    if _has_cassettes(config.rootpath):
        _suite(config)
    config.pluginmanager.register(_Listener(config), "harness-listener")
    _configure_for_ci(config)
    if config.getoption("harness_report") and not hasattr(config, "workerinput"):
        from harness.pytest_plugin.html_report import Page

        config.pluginmanager.register(Page(config, config.getoption("harness_report")), "harness-page")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """An agent may build its client at import, and an SDK then insists on a key."""
    keys: AbstractContextManager[None] = nullcontext()
    config = collector.config
    # Not for every module: other tests may be skipped for want of a real key.
    if _uses_harness(collector.path) if isinstance(collector, pytest.Module) else _SUITE in config.stash:
        keys = _suite(config).dummy_keys()
    with keys:
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    if "replay" not in getattr(item, "fixturenames", ()):
        return (yield)
    with _suite(item.config).dummy_keys(item):
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "replay" in metafunc.fixturenames and metafunc.definition.get_closest_marker("sweep"):
        _suite(metafunc.config).sweeps.generate(metafunc)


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
    with _suite(request.config).replay_for(request.node) as made:
        yield made


class _Listener:
    """Under xdist, the controller may first hear of the harness from a worker."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, "harness_runs"):
            _suite(self._config).add_runs(report)
        if hasattr(report, "harness_scenario"):
            _suite(self._config).sweeps.add(report)


def _configure_for_workers(config: pytest.Config) -> None:
    from harness.pytest_plugin import remote

    if remote.is_distributed(config):
        if config.getoption("harness_record") == "branches":
            raise pytest.UsageError(
                "One ceiling cannot hold across workers. Record branches without -n or --tx."
            )
        config.pluginmanager.register(remote.Controller(config), "harness-controller")
    elif remote.is_remote(config) and config.getoption("harness_report"):
        config.pluginmanager.register(remote.Courier(), "harness-courier")


def _configure_for_ci(config: pytest.Config) -> None:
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
    if (option("harness_json"), option("harness_summary")) != (None, None) and not hasattr(
        config, "workerinput"
    ):
        from harness.pytest_plugin.results import Writer

        register(Writer(config), "harness-results")


def _suite(config: pytest.Config) -> "Suite":
    if _SUITE not in config.stash:
        from harness.pytest_plugin.suite import Suite

        config.stash[_SUITE] = Suite(config)
        config.pluginmanager.register(config.stash[_SUITE], "harness-suite")
    return config.stash[_SUITE]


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
