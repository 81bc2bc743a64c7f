"""The commands that make one run: `harness record`, `harness replay` and `harness serve`."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import (
    command_argument,
    option_flag,
    option_flags,
    record_flag,
    required_command,
    say,
)
from harness.core.errors import UsageError

if TYPE_CHECKING:
    from harness.runner.replay import Runner


@click.command()
@click.argument("cassette")
@record_flag(
    "all",
    "missing",
    default="all",
    help="missing pays only for what has changed, continues from a draft, and repeats no effect.",
)
@option_flag("allow_effects")
@option_flags("status", "run")
@command_argument
def record(cassette: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD behind the proxy, and record it."""
    from harness.cli.frontend import Invocation, open_runner

    with open_runner(Invocation(cassette, command, flags)) as runner, _reporting_new_size(runner):
        runner.run(required_command(command), {})


@click.command()
@click.argument("cassette")
@record_flag(
    "none",
    "missing",
    "branches",
    default="none",
    help="missing records what has changed, and repeats no effect. branches records what follows --fault.",
)
@click.option("--update", is_flag=True, help="Store this run's output as the expected one.")
@option_flags("faults", "status", "run")
@command_argument
def replay(cassette: str, update: bool, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD against the cassette, with no key and no network."""
    from harness.cli.frontend import Invocation, open_runner

    with (
        open_runner(Invocation(cassette, command, flags), update=update) as runner,
        _reporting_new_size(runner),
    ):
        if not runner.options.faults:
            _refuse_checks_that_need_faults(flags["checks"])
        if runner.options.record == "branches":
            say(_estimate_branch(runner))
        runner.run(required_command(command), {})


@click.command()
@click.argument("cassette")
@record_flag(
    "all", "missing", is_flag=False, flag_value="all", help="Record, and write the cassette when stopped."
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port to listen on. Default: any free one.",
)
@option_flag("allow_effects")
@option_flags("run")
def serve(cassette: str, port: int, **flags: Any) -> None:
    """Act as a proxy for agents that are started elsewhere, until Ctrl-C or SIGTERM.

    It prints the variables that an agent needs, as shell commands.
    """
    from harness.cli.frontend import Invocation, open_runner
    from harness.runner.serve import serve_until_interrupted
    from harness.store.lines import display_path

    activity = "recording" if flags["record"] else "replaying"
    flags["record"] = flags["record"] or "none"

    def announce(variables: dict[str, str], base_url: str) -> None:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        say(f"for a client that ignores proxies, a base URL such as {base_url}")
        say(f"{activity} {display_path(runner.cassette)}; Ctrl-C ends the run")

    with open_runner(Invocation(cassette, None, flags)) as runner, _reporting_new_size(runner):
        serve_until_interrupted(runner, port, announce)


def _refuse_checks_that_need_faults(names: Sequence[str]) -> None:
    from harness.checks.scenario import WITHOUT_FAULTS

    if unusable := [name for name in names if name not in WITHOUT_FAULTS]:
        raise UsageError(
            f"--checks {unusable[0]} judges what follows a fault, so here it could never fail. "
            f"Give --fault, or one of: {', '.join(WITHOUT_FAULTS)}."
        )


def _estimate_branch(runner: "Runner") -> str:
    from harness.runner.sweep import plan_sweep

    if not runner.options.faults:
        raise UsageError(
            "A branch is what follows a fault. Give --fault, or record them all with harness sweep."
        )
    sweep = plan_sweep(
        runner.cassette, runner.options, functions=False, only=[" & ".join(runner.options.faults)]
    )
    return sweep.estimate(sweep.scenarios)


@contextmanager
def _reporting_new_size(runner: "Runner") -> Iterator[None]:
    """After a recording, print the cassette's size, so that it cannot shrink unnoticed."""
    from harness.report.numbers import describe_size
    from harness.store.cassettes import size
    from harness.store.lines import display_path

    if runner.options.record not in ("all", "missing"):
        yield
        return
    before = size(runner.cassette)
    content = before is not None and runner.options.record == "missing" and runner.cassette.read_bytes()
    yield
    if content and content == runner.cassette.read_bytes():
        say(f"{display_path(runner.cassette)} still matches, and is unchanged")
        return
    say(f"recorded {display_path(runner.cassette)}: {describe_size(size(runner.cassette) or 0, before)}")
