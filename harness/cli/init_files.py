"""The files that `harness init` writes."""

import json
import keyword
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.errors import UsageError
from harness.core.text import clip
from harness.core.tools import is_route
from harness.store.lines import display_path, replace_file, writing
from harness.store.project import settings
from harness.store.text_files import decode

_CONFIG = """\
[tool.harness]
max_calls = 200  # Model and tool calls at which a run is ended, so that a loop cannot go on paying.
max_age = 90  # Days after which a cassette gets a warning.
# max_spend = 1.00  # USD at which a run's model calls are refused. The model's price must be known.
# volatile = ["uuid", "date"]  # Values that differ from run to run.
# ignore = ["*.sentry.io"]  # Hosts that are neither called nor stored.
# prices = { "my-model" = { input = 0.5, output = 2 } }  # USD per million tokens, if the table lacks it.
"""
_EVAL = '''\
"""`pytest` replays this eval for free, and fails if the agent's calls, effects or output have changed.

Record it with `pytest --harness-record=missing`. After a change, the same command pays only for what is new.
"""

{imports}

pytestmark = pytest.mark.replay(
    "{name}",
    # Tools are found without being listed. Each counts as an effect until its name is under `reads`.
    reads=[{reads}],
    effects=[{effects}],
)


{task}


def test_outcome(replay):
    run = replay.run({agent})
    run.expect.completed()
{checks}


# Once that passes, try every fault at every step:
# @pytest.mark.sweep
# def test_survives_every_fault(replay):
#     replay.run({agent})
'''
_NO_CHECKS = """\
    assert run.output not in (None, "", [], {}) or run.effects, "The agent gave no answer and had no effect."
    # A recording of a wrong answer passes until you say what a right one is, as in:
    # run.expect.found(["A3"]).called("refund", times=1)"""
_WORKFLOW = Path(".github", "workflows", "evals.yml")
_NO_AGENT = 'raise NotImplementedError("Call your agent in task(), and return what it gives.")'


@dataclass(frozen=True)
class Scaffold:
    """A first eval, the [tool.harness] table and a GitHub workflow."""

    root: Path
    name: str
    agent: str | None
    task: str | None
    command: Sequence[str]
    reads: Sequence[str]
    effects: Sequence[str]
    found: Sequence[str]
    called: Sequence[str]

    def write(self) -> list[str]:
        """Write the files, after checking everything. Return lines on what was done and what comes next."""
        if not re.fullmatch(r"\w{1,60}", self.name, re.ASCII):
            raise UsageError(f"--name takes letters, digits and _, not {clip(self.name)!r}.")
        file, project = self.root / "evals" / f"test_{self.name}.py", self.root / "pyproject.toml"
        if file.exists() or file.is_symlink():
            raise UsageError(f"{display_path(file)} is there already. For another eval, give --name.")
        source, config = self._source(), _configured(project)
        if not file.parent.exists():  # For a package, pytest puts the project's folder on sys.path.
            replace_file(file.with_name("__init__.py"), [])
        replace_file(file, [source.encode(errors="backslashreplace")])
        lines = [f"wrote {display_path(file)}"]
        if config is not None:
            replace_file(project, [config])
            lines.append(f"added [tool.harness] to {display_path(project)}")
        lines += self._write_workflow()
        if not (self.agent or self.command):
            lines.append(f"next, call your agent in task() in {display_path(file)}")
        if not (self.found or self.called):
            lines.append("say in test_outcome what a right answer holds, so that a wrong recording fails too")
        return [
            *lines,
            f"record it once, with your key: python -m pytest {display_path(file)} --harness-record=missing",
            f"then commit the cassette, and replay it for free: python -m pytest {display_path(file)}",
        ]

    def _write_workflow(self) -> list[str]:
        workflow = self.root / _WORKFLOW
        if workflow.exists() or workflow.is_symlink():
            return []
        replace_file(workflow, [Path(__file__).with_name("github-workflow.yml").read_bytes()])
        lines = [f"wrote {display_path(workflow)}, which needs a requirements.txt: see its first lines"]
        if not (self.root / ".git").exists() and any((up / ".git").exists() for up in self.root.parents):
            lines.append(
                "GitHub reads it only at the top of the checkout: move it there, and adjust its paths"
            )
        return lines

    def _source(self) -> str:
        modules: set[str] = set()

        def named(text: str, flag: str) -> str:
            module, _, function = text.partition(":")
            parts = [*module.split("."), *function.split(".")]
            if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
                raise UsageError(f"{flag} takes module:function, such as shop.agent:ask, not {clip(text)!r}.")
            modules.add(module)
            return f"{module}.{function}"

        def tools(given: Sequence[str], flag: str) -> str:
            return ", ".join(
                _quoted(tool) if is_route(tool) or ":" not in tool else named(tool, flag) for tool in given
            )

        reads, effects = tools(self.reads, "--reads"), tools(self.effects, "--effects")
        checks = [f"    run.expect.called({tools([tool], '--called')})" for tool in self.called]
        if self.found:
            checks.append(f"    run.expect.found([{', '.join(map(_quoted, self.found))}])")
        if self.command and modules:
            raise UsageError(
                "A function cannot be passed to a command. Give the name that the model sees instead."
            )
        argument = "" if self.task is None else _quoted(self.task)
        body = f"return {named(self.agent, '--agent')}({argument})" if self.agent else _NO_AGENT
        command = f"COMMAND = [{', '.join(map(_quoted, self.command))}]"
        own = "".join(f"\nimport {module}" for module in sorted(modules))
        return _EVAL.format(
            imports="import pytest" + (f"\n{own}" if own else ""),
            name=self.name,
            reads=reads,
            effects=effects,
            checks="\n".join(checks) or _NO_CHECKS,
            task=command if self.command else f"def task():\n    {body}",
            agent="COMMAND" if self.command else "task",
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _configured(project: Path) -> bytes | None:
    """Return pyproject.toml with our table appended, or None if it already has the table."""
    with writing(project):
        old = project.read_bytes() if project.exists() else b""
    if old and settings(project.parent) is not None:
        return None
    line_end = b"\r\n" if b"\r\n" in old else b"\n"
    gap = line_end * (1 if old.endswith(b"\n") else 2) if old.strip() else b""
    new = old + gap + _CONFIG.encode().replace(b"\n", line_end)
    try:
        tomllib.loads(decode(new, display_path(project)))
    except ValueError as error:
        raise UsageError(
            f"[tool.harness] cannot be added to {display_path(project)}: {error}. Fix that line."
        ) from None
    return new
