"""The front ends from which a run can start: pytest, the command line and plain Python."""

import sys
from collections.abc import Sequence
from dataclasses import field
from decimal import Decimal
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

from harness.core.cassette import Outcome
from harness.core.changes import Accepted
from harness.core.journal import total
from harness.core.lazy import dataclass
from harness.core.text import dollars, inert
from harness.runner.verdict import RunResult, raise_for_late_calls

FrontendName: TypeAlias = Literal["pytest", "cli", "python"]


class RecordedCassettes(Protocol):
    """Maps each cassette that has been recorded to the file with the recording: itself, or a draft."""

    def get(self, cassette: Path, /) -> Path | None: ...

    def __setitem__(self, cassette: Path, file: Path, /) -> None: ...


@dataclass
class SpendBudget:
    """What several runs have spent against one shared `max_spend`."""

    spent: Decimal | None = Decimal(0)
    """None once the cost of any call is unknown."""

    def add(self, cost: Decimal | None) -> None:
        self.spent = total([self.spent, cost])

    def refusal(self, limit: Decimal | None) -> str | None:
        """Return why nothing more may be spent, or None if there is money left."""
        if limit is None:
            return None
        if self.spent is None:
            return (
                f"The cost of a call is unknown, so the max_spend of {dollars(limit)} cannot be enforced. "
                "Add the model's price to `prices`."
            )
        if self.spent < limit:
            return None
        return (
            f"These runs have cost {dollars(self.spent)}, which reaches the ceiling of {dollars(limit)}. "
            "Raise `max_spend` to continue."
        )


@dataclass
class SharedState:
    """What the runs of one pytest invocation, one command or one `Replay` have in common."""

    recorded: RecordedCassettes = field(default_factory=dict[Path, Path])
    """A cassette is recorded only once. Later runs replay that recording."""
    branch_budget: SpendBudget = field(default_factory=SpendBudget)
    failed_clean_runs: set[Path] = field(default_factory=set)
    """Cassettes whose clean run failed ahead of a scenario, so that the next does not pay again."""
    outcomes: dict[Path, Outcome] = field(default_factory=dict)
    """The outcome of a clean run, for cassettes that store none or are being updated."""


class Frontend(Protocol):
    """What the runner needs from the code that starts a run."""

    root: Path
    """The project's folder."""
    base: Path
    """The folder from which a relative path to a cassette starts."""
    shared: SharedState
    task: str | None
    """The name to store for the task. None means that it is named after the agent."""
    updates_outcomes: bool
    """Whether a replay replaces the cassette's stored outcome."""
    judge_runs: list[RunResult]
    """The run of each judge so far. They are counted apart from the agent's runs."""

    @property
    def name(self) -> FrontendName:
        """The name that a cassette stores as its recorder."""

    @property
    def shows_output(self) -> bool:
        """Whether a command shares our standard streams, instead of having its output captured."""

    @property
    def defers_storing(self) -> bool:
        """Whether the front end itself replaces cassettes and outcomes, once its own tests have passed."""

    def record_command(self, mode: str) -> str:
        """Return how to repeat the run with this `record` mode."""

    def replay_command(self) -> str | None:
        """Return the shell command that repeats a replay, unless a test or a program made it."""

    def fork_command(self, mode: str) -> str:
        """Return how to repeat a fork with this `record` mode."""

    def check_can_record(self) -> None:
        """Raise UsageError if no run may record here."""

    def patched_attributes(self) -> list[tuple[object, str]]:
        """Return the attributes of modules and classes that the test has replaced."""

    def store_outcome(self, cassette: Path, outcome: Outcome, accepted: Accepted) -> None:
        """Store the outcome of a replay and the changes that it accepted in its cassette, now or later."""

    def run_finished(self, result: RunResult) -> None:
        """Take note of a run that has ended, whether or not it passed."""

    def closed(self, results: Sequence[RunResult]) -> None:
        """Make the last checks on these runs, when their `Replay` is closed."""


@dataclass(kw_only=True)
class BaseFrontend(Frontend):
    """The behaviour that most front ends share."""

    root: Path
    base: Path
    shared: SharedState = field(default_factory=SharedState)
    task: str | None = None
    updates_outcomes: bool = False
    judge_runs: list[RunResult] = field(default_factory=list)

    name: FrontendName = "python"
    shows_output: bool = False
    defers_storing: bool = False

    def record_command(self, mode: str) -> str:
        return f'run it with record="{mode}"'

    def replay_command(self) -> str | None:
        return None

    def fork_command(self, mode: str) -> str:
        return f'fork again with record="{mode}"'

    def check_can_record(self) -> None:
        pass

    def patched_attributes(self) -> list[tuple[object, str]]:
        return []

    def store_outcome(self, cassette: Path, outcome: Outcome, accepted: Accepted) -> None:
        from harness.store.outcomes import store_outcome

        store_outcome(cassette, outcome, accepted)

    def run_finished(self, result: RunResult) -> None:
        pass

    def closed(self, results: Sequence[RunResult]) -> None:
        raise_for_late_calls(result.journal for result in results)


class PythonFrontend(BaseFrontend):
    """The front end of a `harness.Replay` that the user made."""

    def run_finished(self, result: RunResult) -> None:
        for note in result.notes:
            print(inert(note), file=sys.stderr)
        if (found := result.journal.tools_found) and found.unlisted:
            from harness.runner.found_tools import found_tool_lines

            print(*map(inert, found_tool_lines(result.journal)), sep="\n", file=sys.stderr)
