"""The arguments and flags that several commands share. The flags of options are built from `OPTIONS`."""

import json
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from harness.core.errors import UsageError
from harness.core.text import as_typed
from harness.runner.options import OPTIONS

F = TypeVar("F", bound=Callable[..., Any])

command_argument = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- CMD...")


def together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine click decorators into one."""

    def add(command: F) -> F:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return add


def option_flag(name: str, **overrides: Any) -> Callable[[F], F]:
    """Return the flag of an option. `overrides` go to `click.option`, for a command that narrows it."""
    option = OPTIONS[name]
    assert option.flag is not None
    settings: dict[str, Any] = {"help": option.help}
    if option.choices:
        settings["type"] = click.Choice(option.choices)
    elif option.flag.metavar is None:
        settings |= {"is_flag": True, "default": None}
    else:
        settings |= {
            "metavar": option.flag.metavar,
            "type": option.flag.type,
            "multiple": option.flag.repeats,
        }
    if name == "watch":
        settings["callback"] = _absolute_watches
    return click.option(f"--{option.flag_name}", name, **settings | overrides)


def option_flags(*groups: str) -> Callable[[F], F]:
    """Return the flags of every option in these groups."""
    names = [
        name
        for group in groups
        for name, option in OPTIONS.items()
        if option.flag and option.flag.group == group
    ]
    return together(*map(option_flag, names))


def record_flag(*modes: str, **overrides: Any) -> Callable[[F], F]:
    """Return `--record` for a command that takes only these modes."""
    return option_flag("record", type=click.Choice(modes), **overrides)


def found_flag(help: str) -> Callable[[F], F]:
    """Return `--found`, which names text that an output must hold."""

    def checked(context: click.Context, option: click.Parameter, targets: tuple[str, ...]) -> tuple[str, ...]:
        if not all(target.strip() for target in targets):
            raise click.BadParameter("a blank target would prove nothing. Give the text to look for.")
        return tuple(map(as_typed, targets))

    return click.option("--found", multiple=True, metavar="TARGET", callback=checked, help=help)


def options_from_flags(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the options that these flags give, converted from their syntax on a command line."""
    options = {name: value for name, value in flags.items() if value not in (None, ())}
    return {name: _FROM_TEXT[name](value) if name in _FROM_TEXT else value for name, value in options.items()}


def cassette_argument(text: str) -> str | Path:
    """Return a cassette's name or path. Anything that looks like a path is one, and a bare word is a name."""
    path = Path(text)
    return path if text and (len(path.parts) > 1 or path.suffix or path.is_file() or "/" in text) else text


def required_command(command: Sequence[str]) -> list[str]:
    """Return the agent's command, or refuse an empty one."""
    if not command:
        raise UsageError("The command to run is missing. Put it after --, as in: ... -- python agent.py")
    return list(command)


def say(message: str) -> None:
    """Print one of the harness's own messages, on standard error."""
    click.echo(f"harness: {message}", err=True)


def _absolute_watches(_context: object, _option: object, watches: tuple[str, ...]) -> tuple[str, ...]:
    """On a command line, a path starts from the working directory instead of the project's."""

    def absolute(watch: str) -> str:
        prefix = "sqlite:" if watch.startswith("sqlite:") else ""
        path = watch.removeprefix(prefix)
        if not path or path.startswith(("cmd:", "db:", "$", "~")) or "://" in path:
            return watch
        return f"{prefix}{Path(path).absolute()}"

    return tuple(map(absolute, watches))


def _rules(texts: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(as_typed, texts))


def _prices(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        raise UsageError('--prices takes JSON, such as {"my-model": {"input": 1, "output": 4}}.') from None


def _resume(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise click.UsageError(f"--resume cannot be split into words: {error}. Check its quotes.") from None


def _requirements(texts: Sequence[str]) -> dict[str, str]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(effect and tool for effect, _, tool in pairs):
        raise UsageError("--requires takes an effect and the tool that approves it, as in refund=approve.")
    return {effect: tool for effect, _, tool in pairs}


def _waivers(texts: Sequence[str]) -> dict[str, dict[str, str]]:
    waivers: dict[str, dict[str, str]] = {}
    for text in texts:
        named, _, reason = text.partition("=")
        check, _, scenario = named.partition("@")
        waivers.setdefault(check, {})[scenario or "*"] = reason
    return waivers


_FROM_TEXT: dict[str, Callable[[Any], object]] = {
    "redact": _rules,
    "volatile": _rules,
    "prices": _prices,
    "requires": _requirements,
    "resume": _resume,
    "waive": _waivers,
}
