"""The commands that read and tidy files: show, verify, schema and prune."""

import json
import sys
from os.path import isdir
from pathlib import Path

import click

from harness.cli.arguments import say
from harness.cli.lookup import find_file
from harness.core.errors import FileError
from harness.core.text import count
from harness.store.lines import display_path


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Unknown figures are null.")
@click.option("--at", type=int, metavar="N", help="One step in full: what was sent, and the spend so far.")
def show(file: str, as_json: bool, at: int | None) -> None:
    """List the exchanges of a cassette, a draft or a journal, with their tokens and cost."""
    from harness.cli.traces import TraceLoader
    from harness.report import step_detail

    if at is not None:
        traces = TraceLoader().with_branches(file)
        if as_json:
            click.echo(json.dumps(step_detail.as_json(traces, at), indent=2))
        else:
            click.echo(step_detail.as_text(traces, at))
        return
    listed = TraceLoader().trace(file).listing
    click.echo(json.dumps(listed.as_json(), indent=2) if as_json else listed.as_text())


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
def verify(paths: tuple[str, ...]) -> None:
    """Check that cassettes and accepted findings are whole and valid. For a folder, check all below it."""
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
    from harness.store.json_schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(dry_run: bool) -> None:
    """Move the cassettes that the last pytest run listed as orphaned to .harness/pruned."""
    from harness.store import orphans

    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".harness").is_dir()), here)
    unused, changed = orphans.load_list(root)
    for path in unused:
        moved = "" if dry_run else f" -> {display_path(orphans.set_aside(root, path))}"
        click.echo(display_path(path) + moved)
    for path in changed:
        say(f"kept {display_path(path)}: it or its test file has changed since. Run pytest again.")
    if not unused and not changed:
        say("nothing to prune: the last pytest run here listed no orphaned cassette.")


def _cassettes_in(folder: Path) -> list[Path]:
    from harness.store import accepted, vcrpy

    def is_kept(path: Path) -> bool:
        return ".harness" not in path.relative_to(folder).parts

    found = sorted(
        path
        for path in folder.rglob("*")
        if is_kept(path)
        and (path.suffix == ".jsonl" or (path.suffix in vcrpy.SUFFIXES and vcrpy.begins_like_vcrpy(path)))
    )
    if not found:
        raise FileError(
            f"{display_path(folder)} holds no *.jsonl file, so nothing was verified. Check the path."
        )
    return found + sorted(filter(is_kept, folder.rglob(f"*{accepted.SUFFIX}")))


def _verified(path: Path) -> str:
    from harness.runner.acceptance import describe
    from harness.store import accepted, cassettes, importers, journals, vcrpy
    from harness.store.drafts import is_draft

    if path.name.endswith(accepted.SUFFIX):
        return f"{display_path(path)}: ok, accepts {describe(accepted.load(path))}"
    if journals.is_journal(path):
        return f"{display_path(path)}: ok, {count(len(journals.load(path).entries), 'exchange')} (a journal)"
    trunk = cassettes.load(path, draft=is_draft(path)).trunk
    line = f"{display_path(path)}: ok, {count(len(trunk), 'exchange')}"
    if importers.is_trace(path):
        return f"{line} (a trace)"
    if vcrpy.is_vcrpy(path):
        return f"{line} (a vcrpy file)"
    return f"{line} (a draft)" if is_draft(path) else line
