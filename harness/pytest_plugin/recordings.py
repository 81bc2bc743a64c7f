"""Decides, when the tests are over, which new recordings replace their cassettes."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from harness.core.errors import FileError
from harness.core.text import listed
from harness.report.numbers import resized


@dataclass
class _Recording:
    held: Path
    """The draft that holds it, or else the cassette."""
    tests: set[str] = field(default_factory=set)
    """Those that judge it. A test with faults judges the agent's recovery, not the trunk."""
    again: str = ""


class Recordings:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._recordings: dict[str, _Recording] = {}
        self._finished: set[str] = set()
        self._failed: set[str] = set()

    def add(self, report: pytest.TestReport) -> None:
        for cassette, held, judges, again in getattr(report, "harness_recorded", ()):
            recording = self._recordings.setdefault(cassette, _Recording(Path(held), again=again))
            if judges:
                recording.tests.add(report.nodeid)
        self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.when == "call":
            self._finished.add(report.nodeid)

    def settle(self) -> bool:
        """Returns whether every file could be read and written."""
        passed = self._finished - self._failed
        is_well = True
        for name, recording in sorted(self._recordings.items()):
            try:
                self.lines += _settled(
                    Path(name), recording.held, sorted(recording.tests - passed), recording.again
                )
            except FileError as error:
                self.lines.append(str(error))
                is_well = False
        return is_well


def _settled(path: Path, held: Path, failed: list[str], again: str) -> list[str]:
    from harness.store import cassettes, drafts
    from harness.store.lines import shown, writing

    if held == path:
        return []  # It replaced nothing, so it was written at once.
    if failed:
        return [
            f"Not recorded: {shown(path)} is as it was, because {listed(failed, 3)} did not pass.",
            f"  {shown(held)} keeps the new recording. To use it without paying again: {again}missing",
            f"  To ask the model anew: {again}all",
        ]
    lock = drafts.recording_lock(path)
    with writing(Path(lock.lock_file)), lock:
        if not held.exists():
            return [f"Not recorded: another recording of {shown(path)} began later, and has replaced it."]
        size, before = len(cassettes.load(held).trunk), cassettes.size(path)
        drafts.promote(held, path)
    return [f"Recorded {shown(path)}: {resized(size, before)}."]
