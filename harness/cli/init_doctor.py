"""`harness init`, which writes a first eval, and `harness doctor`, which checks a project's set-up."""

import sys
from pathlib import Path

import click

from harness.cli.arguments import command_argument, found_flag, option_flag, say
from harness.core.errors import UsageError

_agent_flag = click.option(
    "--agent", metavar="MODULE:FUNCTION", help="The agent, if it is a Python function."
)
_task_flag = click.option("--task", metavar="TEXT", help="The argument to call that function with.")


@click.command()
@_agent_flag
@_task_flag
@option_flag("reads")
@option_flag("effects")
@found_flag("Text that a right answer holds.")
@click.option("--called", multiple=True, metavar="TOOL", help="A tool that a right run calls.")
@click.option("--name", default="agent", metavar="NAME", help="The name of the eval and its cassette.")
@command_argument
def init(
    agent: str | None,
    task: str | None,
    reads: tuple[str, ...],
    effects: tuple[str, ...],
    found: tuple[str, ...],
    called: tuple[str, ...],
    name: str,
    command: tuple[str, ...],
) -> None:
    """Write a first eval, [tool.harness] in pyproject.toml, and a GitHub workflow. No file is replaced."""
    from harness.cli.init_files import Scaffold
    from harness.store.project import find_root

    _check(agent, task, command)
    scaffold = Scaffold(find_root(Path.cwd()), name, agent, task, command, reads, effects, found, called)
    for line in scaffold.write():
        say(line)


@click.command()
@_agent_flag
@_task_flag
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
    metavar="SECONDS",
    help="When to end CMD.",
)
@command_argument
def doctor(agent: str | None, task: str | None, timeout: float, command: tuple[str, ...]) -> None:
    """Say why traffic is not being captured.

    Given an agent, it runs it against an empty cassette: each call that is captured is refused, and costs
    nothing. On Linux the kernel blocks any other call of a command. Elsewhere such a call may really go out.
    """
    from harness.cli import doctor_agent, doctor_project
    from harness.core.text import inert

    _check(agent, task, command)
    findings, options = doctor_project.check_project(Path.cwd())
    if options is not None and (agent or command):
        findings += (
            doctor_agent.check_function(agent, task)
            if agent
            else doctor_agent.check_command(command, timeout)
        )
    elif options is not None:
        how = "harness doctor -- python agent.py, or harness doctor --agent module:function"
        findings.append(
            doctor_project.Finding("note", f"No agent was run. To see which calls are captured: {how}")
        )
    for level, text in findings:
        click.echo(f"{level:<9}" + "\n         ".join(map(inert, text.split("\n"))))
    sys.exit(int(any(finding.level == "problem" for finding in findings)))


def _check(agent: str | None, task: str | None, command: tuple[str, ...]) -> None:
    if agent and command:
        raise UsageError("Give --agent or a command after --, not both.")
    if task is not None and not agent:
        raise UsageError("--task is the argument of a function. Name that with --agent module:function.")
