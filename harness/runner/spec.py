"""The description of a run before it starts, and the record of it once it has ended."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.core.events import Checked
from harness.core.lazy import dataclass
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.tool_registry import ToolRegistry
from harness.runner.modes import Mode
from harness.runner.options import Options
from harness.runner.tools import Declarations
from harness.runner.verdict import RunResult

if TYPE_CHECKING:
    from harness.runner.workspace import RunWorkspace


@dataclass(frozen=True)
class RunSpec:
    """Everything about a run that is decided before its agent starts."""

    mode: Mode
    """The kind of run, which also holds the cassette."""
    options: Options
    declared: Declarations
    task: str
    root: Path
    scratch: Path
    started_at: datetime
    series: Hashable = None
    """What the scenarios of one sweep have in common, or None for any other run."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """What to do once the run's cassette is stored and unlocked, such as adding the judge of a turn."""
    workspaces: list["RunWorkspace"] = field(default_factory=list)
    """The run's watched folders, which outlast it. It is empty if the run watches nothing."""


class Search(NamedTuple):
    """What one `expect.found` looked for. The baseline gate searches the baseline's output for it too."""

    targets: Sequence[str]
    of: Callable[[Any], object] | None
    found: Sequence[str]


@dataclass(frozen=True, eq=False)
class FinishedRun:
    """A run that has ended, as the front ends see it. Users see it through `Run`."""

    spec: RunSpec
    result: RunResult
    output: Any
    agent_error: BaseException | None
    journal_path: Path
    scrubber: Scrubber
    tool_registry: ToolRegistry
    note_check: Callable[[Checked], None]
    """Adds the result of a check to the run's journal."""
    searches: list[Search] = field(default_factory=list)

    def reset_workspace(self) -> None:
        """Put the folders that tools write to back as the run found them, so that another run can start."""
        for workspace in self.spec.workspaces:
            workspace.reset()
