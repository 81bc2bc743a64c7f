"""Finds the cassettes that no test uses. It would rather miss one than name one that is in use.

These are never listed:

- the cassette of a skipped or deselected test;
- a named cassette, unless every file that might share it was collected;
- a cassette that pytest did not record;
- any cassette under --lf or --stepwise.
"""

import os
from fnmatch import fnmatch
from pathlib import Path

import pytest

from harness.pytest_plugin.cassette_names import case_of, cassette_of, default_name, node_id


class Orphans:
    """The pytest plugin that sees every test as it is collected, before any is deselected."""

    def __init__(self, config: pytest.Config, folder: Path) -> None:
        self.claims: set[Path] = set()
        """The cassettes that some test uses."""
        self._config = config
        self._root = config.rootpath
        self._folder = folder
        self._seen: set[str] = set()
        self._partly_seen: set[str] = set()
        self._without_fixture: set[str] = set()
        self._sweeps: set[tuple[Path, str]] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if path := cassette_of(item, self._root, self._folder):
            self.claims.add(path)
            if case := case_of(item):
                self._sweeps.add((path, case.test))
        else:
            self._without_fixture.add(node_id(item))  # It may still ask for the fixture while it runs.
        reasons = (str(mark.kwargs.get("reason")) for mark in item.own_markers)
        if any(reason.startswith("got empty parameter set") for reason in reasons):
            # Another machine may give the test parameters, so its file's cassettes are not called orphans.
            self._partly_seen.add(item.nodeid.partition("::")[0])

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        (self._seen if report.passed else self._partly_seen).add(report.nodeid.partition("::")[0])

    def find(self) -> dict[str, str]:
        """Return each orphan's path from the root, with the test file that recorded it."""
        unclaimed = [
            path for path in sorted(self._folder.rglob("*.jsonl")) if path.resolve() not in self.claims
        ]
        accepted_files = sorted(self._folder.rglob("*.accepted.json"))
        # These options leave tests out before they are collected.
        is_partial = any(self._config.getoption(name, False) for name in ("lf", "stepwise"))
        if is_partial or not (unclaimed or accepted_files):
            return {}
        from harness.store.cassettes import peek

        picked = (argument.partition("::")[0] for argument in self._config.args if "::" in argument)
        partly = {(self._config.invocation_params.dir / name).resolve() for name in picked}
        whole = {(self._root / name).resolve() for name in self._seen - self._partly_seen} - partly
        others_may_share: bool | None = None
        orphans = {}
        for path in unclaimed:
            header = peek(path)
            if header is None or header.recorder != "pytest" or header.task in self._without_fixture:
                continue
            test_file = header.task.partition("::")[0]
            if (self._root / test_file).exists() and (self._root / test_file).resolve() not in whole:
                continue
            if path.stem != default_name(header.task):
                if others_may_share is None:
                    others_may_share = self._has_unseen_evals(whole)
                if others_may_share:
                    continue
            orphans[path] = test_file
        orphans |= self._unused_accepted_files(accepted_files, whole, orphans)
        return {Path(os.path.relpath(path, self._root)).as_posix(): test for path, test in orphans.items()}

    def _unused_accepted_files(
        self, files: list[Path], whole: set[Path], orphans: dict[Path, str]
    ) -> dict[Path, str]:
        """Return the files of accepted findings whose sweep or cassette is gone, each with its test file."""
        from harness.store import accepted

        claims = {accepted.path_for(path, default_name(test)) for path, test in self._sweeps}
        unused = {}
        for path in files:
            if path.resolve() in claims or (sweep := accepted.sweep_of(path)) is None:
                continue
            if sweep != accepted.COMMAND_LINE:
                test_file = sweep.partition("::")[0]
                if not (self._root / test_file).exists() or (self._root / test_file).resolve() in whole:
                    unused[path] = test_file
            elif all(cassette in orphans for cassette in accepted.cassettes_beside(path)):
                unused[path] = os.path.relpath(path, self._root)
        return unused

    def _has_unseen_evals(self, whole: set[Path]) -> bool:
        patterns, skipped = self._config.getini("python_files"), self._config.getini("norecursedirs")
        for folder, folders, files in os.walk(self._root):
            if "pyvenv.cfg" in files:
                folders.clear()
            folders[:] = [name for name in folders if not any(fnmatch(name, pattern) for pattern in skipped)]
            for name in files:
                path = Path(folder, name)
                is_test = any(fnmatch(name, pattern) for pattern in patterns) and path.is_file()
                if is_test and path.resolve() not in whole and b"replay" in path.read_bytes():
                    return True
        return False
