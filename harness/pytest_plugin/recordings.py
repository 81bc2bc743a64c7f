"""Decides, when the tests are over, which new recordings replace their cassettes."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness.core.errors import FileError
from harness.core.text import listed
from harness.report.numbers import describe_size


@dataclass
class _Recording:
    file: Path
    """The draft that holds the recording, or else the cassette."""
    tests: set[str] = field(default_factory=set)
    """The tests that must pass. One with faults tests the agent's recovery, not the recording."""
    command: str = ""
    """The command that records again, without its mode at the end."""


class Recordings:
    """The pytest plugin that tracks which tests ran on each new recording, and whether they passed."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._recordings: dict[str, _Recording] = {}
        self._finished: set[str] = set()
        self._failed: set[str] = set()

    def add(self, report: pytest.TestReport) -> None:
        """Take in the report of a test that made runs."""
        for cassette, file, vouches, command in getattr(report, "harness_recorded", ()):
            recording = self._recordings.setdefault(cassette, _Recording(Path(file), command=command))
            if vouches:
                recording.tests.add(report.nodeid)
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.when == "call":
            self._finished.add(report.nodeid)

    def store(self) -> bool:
        """Replace the cassettes whose tests passed. Return whether every file could be read and written."""
        passed = self._finished - self._failed
        is_stored = True
        for name, recording in sorted(self._recordings.items()):
            try:
                self.lines += _store(
                    Path(name), recording.file, sorted(recording.tests - passed), recording.command
                )
            except FileError as error:
                self.lines.append(str(error))
                is_stored = False
        return is_stored


def _store(path: Path, file: Path, failed: list[str], command: str) -> list[str]:
    from harness.store import cassettes, drafts
    from harness.store.lines import display_path, writing

    if file == path:
        return []  # It replaced nothing, so it was written at once.
    if failed:
        return [
            f"Not recorded: {display_path(path)} is as it was, because {listed(failed, 3)} did not pass.",
            f"  {display_path(file)} keeps the new recording. "
            f"To use it without paying again: {command}missing",
            f"  To ask the model again: {command}all",
        ]
    lock = drafts.recording_lock(path)
    with writing(Path(lock.lock_file)), lock:
        if not file.exists():
            return [
                f"Not recorded: another recording of {display_path(path)} began later, and has replaced it."
            ]
        size, before = len(cassettes.load(file).trunk), cassettes.size(path)
        drafts.promote(file, path)
    return [f"Recorded {display_path(path)}: {describe_size(size, before)}."]
