"""`harness view`: writes the viewer's page."""

from collections.abc import Iterator
from os.path import isdir
from pathlib import Path
from typing import Any

import click

from harness.cli.arguments import option_flag, say
from harness.core.errors import FileError
from harness.core.text import count
from harness.store.lines import display_path
from harness.store.project import find_root


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("-o", "--output", metavar="HTML", help="Where to write it. Default: .harness/view.html.")
@option_flag("volatile")
def view(files: tuple[str, ...], output: str | None, **flags: Any) -> None:
    """Write one page that shows runs and works offline. With no FILE, it has this project's runs.

    A FILE is a cassette, a journal, a run's id, or a folder of them.
    """
    from harness.cli.traces import TraceLoader
    from harness.report.viewer import grids, page
    from harness.report.viewer.runs import RunCollection
    from harness.store.journals import runs_folder, state_folder

    root = find_root(Path.cwd())
    path = state_folder(root) / "view.html" if output is None else Path(output)
    page.check_destination(path)
    if not files and not any((runs_folder(root)).glob("*.jsonl")):
        raise FileError("There has been no run in this project yet. Name a cassette or a journal to view.")
    loader = TraceLoader(**flags)
    runs = RunCollection(loader.options.volatile, loader.tools)
    for file, was_named in _expanded(files or (str(runs_folder(root)),)):
        try:
            for trace in loader.with_branches(file):
                runs.add(trace)
        except FileError as error:
            if was_named:
                raise
            say(f"left out: {error}")
    if not runs.runs:
        raise FileError("None of those files can be read, so no page was written.")
    page.write(path, runs, list(grids.from_runs(runs.runs.values())))
    say(f"wrote {count(len(runs.runs), 'run')} to {display_path(path)}")
    click.echo(path.absolute().as_uri())


def _expanded(files: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Yield each file, and whether the user named it. A folder's journals come newest first."""
    for file in files:
        if not isdir(file):
            yield file, True
            continue
        found = sorted(Path(file).rglob("*.jsonl"), reverse=True)
        if not found:
            raise FileError(f"{display_path(Path(file))} holds no *.jsonl file. Check the path.")
        yield from ((str(path), False) for path in found)
