"""The commands that convert from and to vcrpy's files: import and export."""

from pathlib import Path

import click

from harness.cli.arguments import cassette_argument, option_flag, say
from harness.cli.lookup import find_file
from harness.core.errors import FileError
from harness.core.text import as_typed, count
from harness.runner.options import project_options
from harness.store.lines import display_path, replace_file
from harness.store.project import cassette_path, find_root


@click.command("import")
@click.argument("file")
@click.option("-o", "--output", required=True, metavar="CASSETTE", help="A cassette's name or path.")
@option_flag("redact")
@click.option("--force", is_flag=True, help="Replace a cassette that was recorded.")
def import_(file: str, output: str, redact: tuple[str, ...], force: bool) -> None:
    """Turn a vcrpy file, YAML or JSON, into a cassette, without its secrets."""
    from harness.store import cassettes, vcrpy
    from harness.store.drafts import check_replaceable

    options, source = project_options(Path.cwd()), find_file(file)
    if cassettes.peek(source):
        raise FileError(f"{display_path(source)} is a cassette already. Name a vcrpy file.")
    path = cassette_path(cassette_argument(output), find_root(Path.cwd()) / options.cassettes, Path())
    check_replaceable(path)
    # The header is also None for a cassette in a newer format, which must not be overwritten.
    old = cassettes.peek(path)
    if not force and path.exists() and path.stat().st_size and (old is None or old.recorder != "vcrpy"):
        raise FileError(f"{display_path(path)} holds a recording. Choose another name, or pass --force.")
    cassette = vcrpy.load(source, [*options.redact, *map(as_typed, redact)])
    cassettes.save(path, cassette)
    say(f"imported {count(len(cassette.trunk), 'exchange')} into {display_path(path)}")


@click.command()
@click.argument("cassette")
@click.option("-o", "--output", metavar="FILE", help="JSON if it ends in .json, else YAML. Default: stdout.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def export(cassette: str, output: str | None, force: bool) -> None:
    """Write a cassette's HTTP exchanges as a vcrpy file."""
    from harness.store import cassettes, vcrpy
    from harness.store.drafts import is_draft

    source, path = find_file(cassette), None if output in (None, "-") else Path(output or "")
    if path and path.exists() and (not force or path.samefile(source)):
        remedy = "Choose another name." if force else "Choose another name, or pass --force."
        raise FileError(f"{display_path(path)} exists. {remedy}")
    loaded = cassettes.load(source, draft=is_draft(source), redact=project_options(Path.cwd()).redact)
    exported = vcrpy.export(loaded, "json" if path and path.suffix == ".json" else "yaml")
    if path:
        replace_file(path, [exported.text.encode()])
    else:
        click.echo(exported.text, nl=False)
    say(f"exported {count(exported.written, 'exchange')}" + (f" to {display_path(path)}" if path else ""))
    for number, what in ((exported.not_http, "not HTTP"), (exported.unfinished, "unfinished")):
        if number:
            say(f"left out {count(number, 'exchange')} that vcrpy cannot hold: {what}")
