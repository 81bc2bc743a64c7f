"""What differs between the three ways of starting a run: pytest, the command line and plain Python."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from harness.core.journal import Journal


class Ledger(Protocol):
    def __contains__(self, path: object, /) -> bool: ...

    def add(self, path: Path, /) -> None: ...


def _in_python(record: str) -> str:
    return f'run it with record="{record}"'


@dataclass(frozen=True)
class Host:
    root: Path
    """The project's folder."""
    base: Path
    """Where a relative path to a cassette starts from."""
    name: Literal["pytest", "cli", "python"] = "python"
    task: str | None = None
    again: Callable[[str], str] = _in_python
    """How to run the same again under another `record` mode."""
    recorded: Ledger = field(default_factory=set[Path])
    """The cassettes that have had their one recording."""
    on_run: Callable[[Journal], None] = lambda journal: None
    streams: Literal["capture", "pass"] = "capture"
    update: bool = False
    """Whether a replay refreshes the stored outcome."""
    holds_back: bool = False
    """Whether a recording that would replace a cassette stays a draft, for the host to promote."""
