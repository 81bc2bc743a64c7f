"""Supports xdist workers that have a copy of the project of their own, perhaps on another machine.

Recording and updating are refused, because the result would stay in a worker's copy. Each worker needs the
baseline's git ref, which --rsyncdir does not copy. Socket workers on loopback are tested, and ssh is not.
"""

import os
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

_STARTED_IN = "harness_started_in"
CANNOT_WRITE = (
    "A remote worker would change only its own copy of a cassette, which xdist may then overwrite. "
    "Record and update without --tx: -n works."
)


def is_distributed(config: pytest.Config) -> bool:
    """Return whether this is the controller of any workers, by -n or by --tx."""
    return config.getoption("dist", "no") != "no" and bool(config.getoption("tx", None))


def is_remote(config: pytest.Config) -> bool:
    """Return whether this is a worker with its own copy of the project."""
    return _STARTED_IN in getattr(config, "workerinput", ())


def started_in(config: pytest.Config) -> Path:
    """Return the folder where the user started pytest, or the same folder in this worker's copy."""
    if is_remote(config):
        return Path(config.rootpath, config.workerinput[_STARTED_IN])  # type: ignore[attr-defined]
    return config.invocation_params.dir


class Controller:
    """The pytest plugin on the controller: it marks remote workers, and saves the journals that they send."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        option = self._config.getoption
        writes = option("harness_record") not in (None, "none") or option("harness_update")
        if writes and not all(map(_is_local, specs)):
            raise pytest.UsageError(CANNOT_WRITE)

    def pytest_configure_node(self, node: Any) -> None:
        if not _is_local(node.gateway.spec):
            folder = os.path.relpath(self._config.invocation_params.dir, self._config.rootpath)
            node.workerinput[_STARTED_IN] = Path(folder).as_posix()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for run_id, text in vars(report).pop("harness_journals", {}).items():
            from harness.core.errors import FileError
            from harness.store.lines import replace_file

            path = _journal(self._config, run_id)
            if not path.exists():
                with suppress(FileError):  # The page says which runs it lacks.
                    replace_file(path, [text.encode()])


class JournalSender:
    """Sends a remote worker's journals to the controller, for --harness-report."""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        for run in getattr(report, "harness_runs", ()):
            from harness.core.errors import FileError
            from harness.store.journals import whole_text

            with suppress(FileError):  # The page says which runs it lacks.
                text = whole_text(_journal(item.config, run["run_id"]))
                vars(report).setdefault("harness_journals", {})[run["run_id"]] = text
        return report


def _is_local(spec: Any) -> bool:
    return bool(spec.popen) and not (spec.chdir or spec.via)


def _journal(config: pytest.Config, run_id: str) -> Path:
    from harness.store.journals import runs_folder

    return runs_folder(config.rootpath) / f"{Path(run_id).name}.jsonl"
