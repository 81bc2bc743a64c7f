"""The commands that run an agent: record, replay and serve."""

import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import cassette_argument, given, run_options, say
from harness.core.errors import UsageError

if TYPE_CHECKING:
    from harness.core.journal import Journal
    from harness.runner.replay import Replay

_COMMAND = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- CMD...")


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["all", "missing"]),
    default="all",
    help="missing replays what matches, goes on from a draft, and pays only for the rest.",
)
@run_options
@_COMMAND
def record(cassette: str, mode: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD behind the proxy, and record it."""
    with opened(cassette, command, {**flags, "record": mode}) as made:
        made.run(required(command))
        say(f"recorded {_shown(made)}")


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["none", "missing"]),
    default="none",
    help="missing goes live from the first miss, and records the result.",
)
@click.option("--update", is_flag=True, help="Refresh the cassette's stored outcome.")
@run_options
@_COMMAND
def replay(cassette: str, mode: str, update: bool, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD against the cassette, with no key and no network."""
    with opened(cassette, command, {**flags, "record": mode}, update=update) as made:
        made.run(required(command))


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["all", "missing"]),
    is_flag=False,
    flag_value="all",
    help="Record, and write the cassette when stopped.",
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any free one."
)
@run_options
def serve(cassette: str, mode: str | None, port: int, **flags: Any) -> None:
    """Stand as a proxy for agents that are started elsewhere, until Ctrl-C or SIGTERM.

    It prints the variables that an agent needs, as shell commands.
    """
    from harness.runner.serving import serve_until_interrupted

    def announce(variables: dict[str, str], base_url: str) -> None:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        say(f"for a client that ignores proxies, a base URL such as {base_url}")
        say(f"{'recording' if mode else 'replaying'} {_shown(made)}; Ctrl-C ends the run")

    with opened(cassette, None, {**flags, "record": mode or "none"}) as made:
        serve_until_interrupted(made, port, announce)
        if mode:
            say(f"recorded {_shown(made)}")


def required(command: Sequence[str]) -> list[str]:
    if not command:
        raise UsageError("The command to run is missing. Put it after --, as in: ... -- python agent.py")
    return list(command)


@contextmanager
def opened(
    cassette: str, command: Sequence[str] | None, flags: dict[str, Any], *, update: bool = False
) -> Iterator["Replay"]:
    from harness.runner.host import Host
    from harness.runner.project import find_root
    from harness.runner.replay import Replay

    def again(mode: str) -> str:
        if command is None:
            return shlex.join(["harness", "serve", cassette, f"--record={mode}"])
        return shlex.join(["harness", "record", cassette, *_repeated(flags, mode), "--", *command])

    here = Path.cwd()
    host = Host(find_root(here), here, "cli", again=again, on_run=_report, streams="pass", update=update)
    # So that the agent is ended, and the draft is accounted for, however we are asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Replay._hosted(cassette_argument(cassette), host, [(given(flags), "The command line")]) as made:
            yield made
    except KeyboardInterrupt as interrupt:
        say("\n".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        sys.exit(130)


def _repeated(flags: dict[str, Any], mode: str) -> Iterator[str]:
    for name, value in {**flags, "record": None if mode == "all" else mode}.items():
        for one in value if isinstance(value, tuple) else () if value is None else (value,):
            yield f"--{name.replace('_', '-')}={one}"


def _report(journal: "Journal") -> None:
    from harness.report.spend import drift_lines, one_line, summarise

    runs = [summarise(journal)]
    for line in drift_lines(runs):
        say(f"drift in {line}")
    say(f"{one_line(runs)} (evidence: {journal.evidence})")


def _shown(made: "Replay") -> str:
    from harness.store.lines import shown

    return shown(made.cassette)
