"""What the commands have in common: a cassette, and the options that text can express."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from harness.core.errors import UsageError
from harness.core.text import as_typed

F = TypeVar("F", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def add(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def _from_here(_context: object, _option: object, watches: tuple[str, ...]) -> tuple[str, ...]:
    """On a command line a path starts from the working directory, not from the project's."""

    def absolute(watch: str) -> str:
        prefix = "sqlite:" if watch.startswith("sqlite:") else ""
        path = watch.removeprefix(prefix)
        is_other = not path or path.startswith(("cmd:", "db:", "$", "~")) or "://" in path
        return watch if is_other else f"{prefix}{Path(path).absolute()}"

    return tuple(map(absolute, watches))


watch_option = click.option(
    "--watch",
    multiple=True,
    metavar="WHAT",
    callback=_from_here,
    help="State to compare: a folder, cmd:COMMAND, sqlite:PATH, postgresql://... or db:module:function.",
)
volatile_option = click.option(
    "--volatile", multiple=True, metavar="RULE", help="uuid, date, timestamp, a regex or a JSON path."
)
status_options = together(
    click.option("--outcome", metavar="MODULE:FUNCTION", help="From the output to a status."),
    click.option("--escalation", metavar="ROUTE", help="The call that hands over to a person."),
)
run_options = together(
    click.option("--max-spend", metavar="USD", help="Refuse model calls once the spend reaches this."),
    click.option("--max-calls", type=int, metavar="N", help="End the run after this many calls."),
    click.option(
        "--reads", multiple=True, metavar="ROUTE", help='A call that changes nothing: "POST */search".'
    ),
    click.option("--effects", multiple=True, metavar="ROUTE", help="A call that changes the world."),
    click.option("--live", multiple=True, metavar="WHAT", help="A host, route or tool that really runs."),
    click.option("--ignore", multiple=True, metavar="HOST", help="A host that is neither called nor stored."),
    volatile_option,
    click.option(
        "--redact", multiple=True, metavar="RULE", help="One more secret: a name, a value or a regex."
    ),
    click.option(
        "--prices", metavar="JSON", help='USD per million tokens: {"m": {"input": 1, "output": 4}}.'
    ),
    click.option(
        "--match", type=click.Choice(["strict", "relaxed"]), help="relaxed serves the nearest exchange."
    ),
    click.option("--reasoning", type=click.Choice(["keep", "drop"]), help="drop stores no hidden reasoning."),
    watch_option,
    click.option("--note", metavar="TEXT", help="Words for the cassette's header."),
    click.option("--deadline", type=float, metavar="SECONDS", help="Real time that a held call may wait."),
)


def given(flags: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    for name in options.keys() & {"redact", "volatile"}:
        options[name] = tuple(map(as_typed, options[name]))
    if "prices" in options:
        try:
            options["prices"] = json.loads(options["prices"])
        except ValueError:
            raise UsageError(
                '--prices takes JSON, such as {"my-model": {"input": 1, "output": 4}}.'
            ) from None
    return options


def cassette_argument(text: str) -> str | Path:
    """In a shell, anything that looks like a path is one. Only a bare word is a cassette's name."""
    path = Path(text)
    return path if text and (len(path.parts) > 1 or path.suffix or path.is_file() or "/" in text) else text


def say(words: str) -> None:
    click.echo(f"harness: {words}", err=True)


def found_option(words: str) -> Callable[[F], F]:
    def checked(context: click.Context, option: click.Parameter, targets: tuple[str, ...]) -> tuple[str, ...]:
        if not all(target.strip() for target in targets):
            raise click.BadParameter("a blank target would prove nothing. Give the text to look for.")
        return tuple(map(as_typed, targets))

    return click.option("--found", multiple=True, metavar="TARGET", callback=checked, help=words)
