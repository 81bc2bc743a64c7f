"""The commands that read and tidy files: show, verify, schema and prune."""

import json
import re
import sys
from os.path import exists, isdir, isfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from harness.cli.arguments import say
from harness.core.errors import FileError
from harness.core.text import count
from harness.store.lines import shown
from harness.store.project import cassette_path, find_root

if TYPE_CHECKING:
    from harness.runner.options import Options

_RUN_ID = re.compile(r"\d{8}T\d+-\w+")


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Unknown figures are null.")
@click.option("--at", type=int, metavar="N", help="One step in full: what was sent, and the spend so far.")
def show(file: str, as_json: bool, at: int | None) -> None:
    """List the exchanges of a cassette, a draft or a journal, with their tokens and cost."""
    from harness.cli.traces import TraceLoader
    from harness.report import moment

    if at is not None:
        traces = TraceLoader().with_branches(file)
        click.echo(
            json.dumps(moment.as_json(traces, at), indent=2) if as_json else moment.as_text(traces, at)
        )
        return
    listed = TraceLoader().trace(file).listed
    click.echo(json.dumps(listed.as_json(), indent=2) if as_json else listed.as_text())


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def verify(paths: tuple[str, ...]) -> None:
    """Check that cassettes are whole and valid. For a folder, check every such file below it."""
    files = [file for path in paths for file in (_cassettes_in(Path(path)) if isdir(path) else [path])]
    bad = 0
    for file in files:
        try:
            click.echo(_verified(find_file(str(file))))
        except FileError as error:
            say(str(error))
            bad += 1
    if bad:
        sys.exit(2)


@click.command()
def schema() -> None:
    """Print the JSON Schema of a cassette's lines."""
    from harness.store.records import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(dry_run: bool) -> None:
    """Move the cassettes that the last pytest run listed as orphaned to .harness/pruned."""
    from harness.store import orphans

    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".harness").is_dir()), here)
    unused, changed = orphans.listed(root)
    for path in unused:
        moved = "" if dry_run else f" -> {shown(orphans.set_aside(root, path))}"
        click.echo(shown(path) + moved)
    for path in changed:
        say(f"kept {shown(path)}: it or its test file has changed since. Run pytest again.")
    if not unused and not changed:
        say("nothing to prune: the last pytest run here listed no orphaned cassette.")


def project_options() -> "Options":
    """Return the options of the project around the working directory."""
    from harness.runner import options

    return options.project_options(Path.cwd())


def find_file(file: str) -> Path:
    """Return the file for a path, a cassette's name or a run's id."""
    from harness.store.drafts import drafts_of
    from harness.store.journals import KEPT, runs_folder

    if isfile(file):
        return Path(file)
    if _RUN_ID.fullmatch(file):
        if isfile(journal := runs_folder(find_root(Path.cwd())) / f"{file}.jsonl"):
            return journal
        raise FileError(f"This project has no run {file}. It keeps the newest {KEPT}: see `harness runs`.")
    folder = find_root(Path.cwd()) / project_options().cassettes
    named = cassette_path(file, folder, Path())
    for path in (named, folder / file, Path(file)):
        if exists(path):
            return path
        if path.name and isdir(path.parent) and (drafts := drafts_of(path)):
            raise FileError(f"There is no {shown(path)} yet, but there is a draft: name {shown(drafts[0])}.")
    places = dict.fromkeys([shown(Path(file)), shown(named)])
    raise FileError(f"There is no file at {' or '.join(places)}. Check the path.")


def _cassettes_in(folder: Path) -> list[Path]:
    from harness.store import vcrpy

    found = sorted(
        path
        for path in folder.rglob("*")
        if ".harness" not in path.relative_to(folder).parts
        and (path.suffix == ".jsonl" or (path.suffix in vcrpy.SUFFIXES and vcrpy.begins_like_vcrpy(path)))
    )
    if not found:
        raise FileError(f"{shown(folder)} holds no *.jsonl file, so nothing was verified. Check the path.")
    return found


def _verified(path: Path) -> str:
    from harness.store import cassettes, journals, vcrpy
    from harness.store.drafts import is_draft

    if journals.is_journal(path):
        return f"{shown(path)}: ok, {count(len(journals.load(path).entries), 'exchange')} (a journal)"
    line = f"{shown(path)}: ok, {count(len(cassettes.load(path, draft=is_draft(path)).trunk), 'exchange')}"
    if vcrpy.is_vcrpy(path):
        return f"{line} (a vcrpy file)"
    return f"{line} (a draft)" if is_draft(path) else line
