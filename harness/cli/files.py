"""The commands that read and tidy files: show, verify and prune."""

import json
import sys
from pathlib import Path

import click

from harness.cli.arguments import cassette_argument, say
from harness.core.errors import FileError
from harness.core.text import count, inert
from harness.runner.project import cassette_path, find_root, settings


@click.command()
@click.argument("file")
@click.option("--json", "as_json", is_flag=True, help="For programs. Unknown figures are null.")
def show(file: str, as_json: bool) -> None:
    """List the exchanges of a cassette, a draft or a journal, with their tokens and cost."""
    from harness.report import listing
    from harness.runner.options import Options
    from harness.store import cassettes, journals
    from harness.store.drafts import is_draft

    root = find_root(Path.cwd())
    options = Options().with_(settings(root) or {}, "[tool.harness] in pyproject.toml")
    path = cassette_path(cassette_argument(file), root / options.cassettes, Path())
    if journals.is_journal(path):
        listed = listing.of_journal(journals.load(path))
    else:
        listed = listing.of_cassette(cassettes.load(path, draft=is_draft(path)), options.prices)
    click.echo(json.dumps(listed.as_json(), indent=2) if as_json else listed.as_text())


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH...")
def verify(paths: tuple[Path, ...]) -> None:
    """Check that cassettes are whole and valid. A folder stands for every *.jsonl below it."""
    files = [file for path in paths for file in (_cassettes_in(path) if path.is_dir() else [path])]
    bad = 0
    for file in files:
        try:
            click.echo(f"{inert(str(file))}: ok, {count(_verified(file), 'exchange')}")
        except FileError as error:
            say(str(error))
            bad += 1
    if bad:
        sys.exit(2)


@click.command()
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(dry_run: bool) -> None:
    """Move the cassettes that the last pytest run listed as orphaned to .harness/pruned."""
    from harness.store import orphans
    from harness.store.lines import shown

    here = Path.cwd()
    root = next((one for one in (here, *here.parents) if (one / ".harness").is_dir()), here)
    unused, changed = orphans.listed(root)
    for path in unused:
        moved = "" if dry_run else f" -> {shown(orphans.set_aside(root, path))}"
        click.echo(inert(shown(path) + moved))
    for path in changed:
        say(f"kept {inert(shown(path))}: it or its test file has changed since. Run pytest again.")
    if not unused and not changed:
        say("nothing to prune: the last pytest run here listed no orphaned cassette.")


def _cassettes_in(folder: Path) -> list[Path]:
    found = sorted(
        path for path in folder.rglob("*.jsonl") if ".harness" not in path.relative_to(folder).parts
    )
    if not found:
        raise FileError(f"{folder} holds no *.jsonl file, so nothing was verified. Check the path.")
    return found


def _verified(path: Path) -> int:
    from harness.store import cassettes, journals
    from harness.store.drafts import is_draft

    if journals.is_journal(path):
        return len(journals.load(path).entries)
    return len(cassettes.load(path, draft=is_draft(path)).trunk)
