"""The click group of `harness`, which loads a command and checks which side of `--` its arguments are on."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click


class Commands(UserDict[str, Any]):
    """Maps each command's name to "module:function" in this package, and imports it when it is looked up."""

    def __getitem__(self, name: str) -> Any:
        module, _, function = self.data[name].partition(":")
        return getattr(import_module(f"harness.cli.{module}"), function)


class Group(click.Group):
    """click drops `--`, so without this check a misplaced word would become the cassette or the program."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        names = {param.name for param in command.params} if command else set()
        if command and "--" in rest and {"cassette", "command"} <= names and not ctx.resilient_parsing:
            _check(command, name, rest[: rest.index("--")], ctx)
        return name, command, rest


def _check(command: click.Command, name: str | None, ours: list[str], parent: click.Context) -> None:
    context = click.Context(command, parent, name)
    values, _, _ = command.make_parser(context).parse_args(ours)
    if values.get("help") is True:
        return
    if not isinstance(values.get("cassette"), str):
        raise click.UsageError(f"Name the cassette before --, as in: harness {name} demo -- CMD", context)
    if isinstance(stray := values.get("command"), tuple) and stray:
        raise click.UsageError(
            f"{stray[0]!r} comes before --, where it belongs to no option. "
            "To give an option several values, repeat the option.",
            context,
        )
