"""Implements --harness-shard, and writes the results of a shard for --harness-json and --harness-summary."""

import zlib
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import HarnessError
from harness.pytest_plugin.cassette_names import node_id
from harness.pytest_plugin.session_log import Report, shard_of, tests_in
from harness.report import outputs
from harness.report.results import Results, Shard, Test


class Sharding:
    """The pytest plugin that deselects the tests of other shards."""

    def __init__(self, config: pytest.Config) -> None:
        self._number, self._size = shard_of(config)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Choose by the id alone, so that shards agree whatever order each collects in."""
        kept: dict[bool, list[pytest.Item]] = {True: [], False: []}
        for item in items:
            place = zlib.crc32(node_id(item).encode(errors="backslashreplace")) % self._size
            kept[place == self._number - 1].append(item)
        config.hook.pytest_deselected(items=kept[False])
        items[:] = kept[True]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A shard may get no test. If none gets any, merging them says so."""
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._size > 1:
            session.exitstatus = pytest.ExitCode.OK


class ResultsWriter:
    """The pytest plugin that writes the files when the session ends, from the `reports` of every worker."""

    def __init__(self, config: pytest.Config, reports: Sequence[Report]) -> None:
        self._reports = reports
        self._shard = shard_of(config)
        named = {kind: config.getoption(f"harness_{kind}") for kind in ("json", "summary")}
        folder = config.invocation_params.dir
        self._paths = {
            kind: folder / Path(name).expanduser() for kind, name in named.items() if name is not None
        }
        self._errors: list[str] = []
        for kind, path in self._paths.items():
            try:
                outputs.check_destination(kind, path)
            except HarnessError as error:
                raise pytest.UsageError(f"--harness-{kind}: {error}") from None

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Write last, since other hooks may still fail the session."""
        yield
        shard = Shard(number=self._shard[0], of=self._shard[1], exit_code=int(session.exitstatus))
        evals = [Test.model_validate(test) for test in tests_in(self._reports).values() if test["eval"]]
        results = Results.of([shard], evals)
        for kind, path in self._paths.items():
            try:
                outputs.write(kind, path, results)
            except HarnessError as error:
                self._errors.append(f"--harness-{kind}: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._errors:
            terminalreporter.write_line(line, red=True)
