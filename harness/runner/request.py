"""What a front end asks the runner for. `modes.choose_mode` turns it into one of the five modes."""

import os
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeAlias

from harness.core.cassette import Cassette, Forked
from harness.core.fault import Fault
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.engine.forking import ForkConfig
from harness.runner.frontend import Frontend
from harness.runner.options import Options
from harness.runner.verdict import RunResult

Agent: TypeAlias = Callable[[], Any] | Sequence[str | os.PathLike[str]]
"""A callable with no arguments, or a command as a list of words."""

RESTARTING_FAULTS = frozenset({"crash", "redeliver"})
"""The faults that need the agent to run in a process of its own."""


@dataclass(frozen=True)
class Ordinary:
    """An ordinary run, whose options say whether it replays, records or injects faults."""


@dataclass(frozen=True)
class SweepScenario:
    """One scenario of a sweep. Its faults take the place of the `faults` option."""

    faults: tuple[Fault, ...]
    rerun: Callable[[str], str]
    """Returns the command that runs the scenario with this id."""
    on_result: Callable[[RunResult], bool]
    """Returns whether the run's failures are all accepted, so that the test goes on as after a pass."""
    on_shrunk: Callable[[RunResult], None]
    """Receives the run of a simpler scenario that fails in the same way."""
    check_options: Callable[[Options], None] = lambda options: None
    """Raises if the options that the test gave to `run` would have led to a different plan."""


@dataclass(frozen=True)
class ForkRequest:
    """Replay `origin` up to a step, continue live, and record the result as the cassette `to`."""

    config: ForkConfig
    origin: Cassette
    to: Path
    facts: Forked


@dataclass(frozen=True)
class TrialRequest:
    """One trial with a live model and recorded tools."""

    config: ForkConfig
    remaining_budget: Callable[[], Decimal]
    """Returns what earlier trials have left of the spend limit that they share."""
    on_journal: Callable[[Journal], None]


Purpose: TypeAlias = Ordinary | SweepScenario | ForkRequest | TrialRequest


@dataclass(frozen=True)
class RunRequest:
    """One run to make."""

    agent: Agent
    task: str
    cassette: Path
    options: Options
    purpose: Purpose
    frontend: Frontend
    scratch: Path
    shows_output: bool


def fault_name(fault: object) -> str:
    """Return the name of a fault as it was given: as text, as a sweep's pattern or as an object."""
    if isinstance(fault, str):
        return fault.strip().partition("@")[0].partition(":")[0]
    return getattr(fault, "name", "")
