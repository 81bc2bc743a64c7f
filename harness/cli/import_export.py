"""The commands that convert from and to other tools' files: import and export."""

import os
import sys
from contextlib import closing
from pathlib import Path

import click

from harness.cli.arguments import cassette_argument, option_flag
from harness.cli.lookup import find_file
from harness.core.errors import FileError
from harness.core.text import as_typed
from harness.runner.options import project_options
from harness.store.lines import display_path
from harness.store.project import cassette_path, find_root


@click.command("import")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="CASSETTE",
    help="A cassette's name or path, or FOLDER/ for one cassette for each trace.",
)
@click.option("--trace", metavar="ID", help="Import only the trace with this id.")
@click.option("--query", metavar="SQL", help="The SELECT to run, if FILE is a PostgreSQL URL or SQLite.")
@click.option("--importer", multiple=True, metavar="MODULE", help="A module that defines an Importer.")
@option_flag("redact")
@click.option("--force", is_flag=True, help="Replace a cassette that exists.")
def import_(
    files: tuple[str, ...],
    output: str,
    trace: str | None,
    query: str | None,
    importer: tuple[str, ...],
    redact: tuple[str, ...],
    force: bool,
) -> None:
    """Turn traces, rows of messages or a vcrpy file into cassettes, without their secrets."""
    from harness.cli import importing
    from harness.store.importers.batch import Batch

    options, is_folder = project_options(Path.cwd()), output.endswith(("/", os.sep))
    for module in importer:
        importing.load_importers(module)
    with closing(Batch([*options.redact, *map(as_typed, redact)])) as batch:
        importing.read_sources(batch, files, query, skip_bad_files=is_folder)
        if not is_folder:
            path = cassette_path(cassette_argument(output), find_root(Path.cwd()) / options.cassettes, Path())
            importing.write_cassette(batch.only_cassette(trace), path, force=force)
        elif not importing.write_folder(batch, trace, Path(output), force=force):
            sys.exit(1)


@click.command()
@click.argument("cassette")
@click.option(
    "--format",
    "form",
    type=click.Choice(["vcrpy", "otlp"]),
    default="vcrpy",
    help="vcrpy (the default) is JSON if FILE ends in .json, else YAML. otlp is OpenTelemetry spans as JSON.",
)
@click.option("-o", "--output", metavar="FILE", help="The file to write. Default: stdout.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def export(cassette: str, form: str, output: str | None, force: bool) -> None:
    """Write a cassette as a vcrpy file, or a cassette or a run as OpenTelemetry spans."""
    from harness.cli import exporting

    source, path = find_file(cassette), None if output in (None, "-") else Path(output or "")
    if path and path.exists() and (not force or path.samefile(source)):
        remedy = "Choose another name." if force else "Choose another name, or pass --force."
        raise FileError(f"{display_path(path)} exists. {remedy}")
    if form == "otlp":
        exporting.write_spans(source, path)
    else:
        exporting.write_vcrpy(source, path)
