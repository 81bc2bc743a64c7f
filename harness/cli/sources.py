"""Finds and opens what `show --at`, `diff` and `view` are given: a file, a cassette's name or a run's id."""

from pathlib import Path
from typing import Any

from harness.cli.arguments import given
from harness.cli.files import located, project_options
from harness.core.tools import Role, Tool
from harness.engine.toolbox import Toolbox
from harness.report import traces


class Sources:
    def __init__(self, **flags: Any) -> None:
        project = project_options()
        self.options = project.with_(given(flags), "The command line")
        roles: dict[Role, tuple[Any, ...]] = {"read": self.options.reads, "effect": self.options.effects}
        # By name alone: looking at a file imports none of the user's code.
        self.tools = [
            Tool(one, role) for role, named in roles.items() for one in named if isinstance(one, str)
        ]

    def trace(self, file: str | Path) -> traces.Trace:
        return traces.load(located(str(file)), self.options.prices, Toolbox(self.tools), self.options.redact)

    def with_branches(self, file: str | Path) -> list[traces.Trace]:
        trace = self.trace(file)
        return [trace, *traces.branches_of(trace, self.options.prices, Toolbox(self.tools))]
