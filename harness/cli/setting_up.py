"""harness init and harness doctor."""

import sys
from pathlib import Path

import click

from harness.cli.arguments import say
from harness.cli.running import COMMAND
from harness.core.errors import UsageError

_AGENT = click.option("--agent", metavar="MODULE:FUNCTION", help="The agent, if it is a Python function.")
_TASK = click.option("--task", metavar="TEXT", help="The argument to call that function with.")


@click.command()
@_AGENT
@_TASK
@click.option(
    "--reads", multiple=True, metavar="TOOL", help="A module:function or route that changes nothing."
)
@click.option("--effects", multiple=True, metavar="TOOL", help="One that changes the world.")
@click.option("--name", default="agent", metavar="NAME", help="Of the eval and its cassette.")
@COMMAND
def init(
    agent: str | None,
    task: str | None,
    reads: tuple[str, ...],
    effects: tuple[str, ...],
    name: str,
    command: tuple[str, ...],
) -> None:
    """Write a first eval, and [tool.harness] in pyproject.toml. No file is replaced."""
    from harness.cli.scaffold import Scaffold
    from harness.store.project import find_root

    _check(agent, task, command)
    for line in Scaffold(find_root(Path.cwd()), name, agent, task, command, reads, effects).write():
        say(line)


@click.command()
@_AGENT
@_TASK
@click.option(
    "--timeout", type=click.FloatRange(0, min_open=True), default=60, metavar="SECONDS", help="For CMD."
)
@COMMAND
def doctor(agent: str | None, task: str | None, timeout: float, command: tuple[str, ...]) -> None:
    """Say why traffic is not being captured.

    Given an agent, it runs it against an empty cassette: each call that is captured is refused, and costs
    nothing. A call that is not captured really goes out.
    """
    from harness.cli import doctor_agent, doctor_project
    from harness.core.text import inert

    _check(agent, task, command)
    sys.path.append(str(Path.cwd()))
    findings, options = doctor_project.of_project(Path.cwd())
    if options is not None and (agent or command):
        findings += (
            doctor_agent.of_function(agent, task) if agent else doctor_agent.of_command(command, timeout)
        )
    elif options is not None:
        how = "harness doctor -- python agent.py, or harness doctor --agent module:function"
        findings.append(
            doctor_project.Finding("note", f"No agent was run. To see what is captured of one: {how}")
        )
    for level, words in findings:
        click.echo(f"{level:<9}" + "\n         ".join(map(inert, words.split("\n"))))
    sys.exit(int(any(one.level == "problem" for one in findings)))


def _check(agent: str | None, task: str | None, command: tuple[str, ...]) -> None:
    if agent and command:
        raise UsageError("Give --agent or a command after --, not both.")
    if task is not None and not agent:
        raise UsageError("--task is the argument of a function. Name that with --agent module:function.")
