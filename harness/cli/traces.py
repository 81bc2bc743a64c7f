"""Loads the runs that `show`, `diff`, `view` and `gate` are given by path, cassette name or run id."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli.arguments import options_from_flags
from harness.cli.lookup import find_file
from harness.core.errors import FileError
from harness.core.text import clip
from harness.core.tools import Role, Tool
from harness.engine.tool_registry import ToolRegistry
from harness.report import traces
from harness.runner.options import project_options
from harness.store.project import cassette_path, find_root

if TYPE_CHECKING:
    from harness.store.revisions import Revision


class TraceLoader:
    """Loads traces with the project's options, and these flags on top."""

    def __init__(self, **flags: Any) -> None:
        project = project_options(Path.cwd())
        self.options = project.with_(options_from_flags(flags), "The command line")
        roles: dict[Role, tuple[Any, ...]] = {"read": self.options.reads, "effect": self.options.effects}
        # Tools are known by name only, so that reading a file imports none of the user's code.
        self.tools = [
            Tool(name, role) for role, names in roles.items() for name in names if isinstance(name, str)
        ]

    def trace(self, file: str | Path) -> traces.Trace:
        """Load one cassette or journal."""
        return traces.load(
            find_file(str(file)), self.options.prices, ToolRegistry(self.tools), self.options.redact
        )

    def reviewed_paths(self, files: Sequence[str], revision: "Revision") -> list[Path]:
        """Return the path of each file, folder or cassette's name, which may exist only in the revision.

        With none, the whole checkout is meant. It is an error if git cannot see the project's cassettes.
        """
        folder = find_root(Path.cwd()) / self.options.cassettes
        if not files and folder.exists():
            revision.require_visible(folder / "*.jsonl")
        paths = []
        for file in files:
            candidates = Path(file), cassette_path(file, folder, Path()), folder / file
            found = (path for path in candidates if path.exists() or revision.has(path))
            if (path := next(found, None)) is None:
                raise FileError(f"There is no {clip(file)}, now or at {revision.ref}. Check the path.")
            revision.require_visible(path)
            paths.append(path)
        return paths

    def with_branches(self, file: str | Path) -> list[traces.Trace]:
        """Load one cassette or journal, followed by a trace for each of its branches."""
        trace = self.trace(file)
        return [trace, *traces.branch_traces(trace, self.options.prices, ToolRegistry(self.tools))]
