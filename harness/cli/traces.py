"""Loads the runs that `show`, `diff`, `view` and `gate` are given by path, cassette name or run id."""

from pathlib import Path
from typing import Any

from harness.cli.arguments import options_from_flags
from harness.cli.lookup import find_file
from harness.core.tools import Role, Tool
from harness.engine.tool_registry import ToolRegistry
from harness.report import traces
from harness.runner.options import project_options


class TraceLoader:
    """Loads traces with the project's options, and these flags on top."""

    def __init__(self, **flags: Any) -> None:
        project = project_options(Path.cwd())
        self.options = project.with_(options_from_flags(flags), "The command line")
        roles: dict[Role, tuple[Any, ...]] = {"read": self.options.reads, "effect": self.options.effects}
        # Tools are known by name only, so that looking at a file imports none of the user's code.
        self.tools = [
            Tool(name, role) for role, names in roles.items() for name in names if isinstance(name, str)
        ]

    def trace(self, file: str | Path) -> traces.Trace:
        """Load one cassette or journal."""
        return traces.load(
            find_file(str(file)), self.options.prices, ToolRegistry(self.tools), self.options.redact
        )

    def with_branches(self, file: str | Path) -> list[traces.Trace]:
        """Load one cassette or journal, followed by a trace for each of its branches."""
        trace = self.trace(file)
        return [trace, *traces.branch_traces(trace, self.options.prices, ToolRegistry(self.tools))]
