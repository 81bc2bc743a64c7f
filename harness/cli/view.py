"""`harness view`: writes the viewer's page."""

from collections.abc import Iterator
from os.path import isdir
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import option_flag, say
from harness.core.errors import FileError
from harness.core.text import count
from harness.store.lines import display_path
from harness.store.project import find_root

if TYPE_CHECKING:
    from harness.store.sessions import Session


@click.command()
@click.argument("files", nargs=-1, metavar="[FILE]...")
@click.option("-o", "--output", metavar="HTML", help="Where to write it. Default: .harness/view.html.")
@option_flag("volatile")
def view(files: tuple[str, ...], output: str | None, **flags: Any) -> None:
    """Write one offline page that shows how the latest tests went, and what each run did.

    With no FILE, it has this project's results and runs. A FILE is a cassette, a journal, a run's id, or a
    folder of them.
    """
    from harness.cli.traces import TraceLoader
    from harness.report.viewer import page
    from harness.report.viewer.runs import RunCollection
    from harness.store import sessions
    from harness.store.journals import runs_folder, state_folder

    root = find_root(Path.cwd())
    path = state_folder(root) / "view.html" if output is None else Path(output)
    page.check_destination(path)
    results = [] if files else sessions.load_all(state_folder(root))
    found = list(_expanded(files)) if files else [(str(file), False) for file in _files_in(runs_folder(root))]
    if not found and not results:
        raise FileError("There has been no run in this project yet. Name a cassette or a journal to view.")
    loader = TraceLoader(**flags)
    runs = RunCollection(loader.options.volatile, loader.tools)
    for file, was_named in found:
        try:
            traces = loader.with_branches(file)
            for trace in traces:
                runs.add(trace, is_alone=len(found) == len(traces) == 1)
        except FileError as error:
            if was_named:
                raise
            runs.unreadable.append(str(error))
            say(f"left out: {error}")
    if not runs.runs and not results:
        raise FileError("None of those files can be read, so no page was written.")
    if files:
        results = _sessions_for(files, {name for name, run in runs.runs.items() if run["mode"] != "cassette"})
    page.write(path, runs, results)
    say(f"wrote {count(len(runs.runs), 'run')} to {display_path(path)}")
    click.echo(path.absolute().as_uri())


def _expanded(files: tuple[str, ...]) -> Iterator[tuple[str, bool]]:
    """Yield each file, and whether the user named it."""
    for file in files:
        if not isdir(file):
            yield file, True
            continue
        found = _files_in(Path(file))
        if not found:
            raise FileError(f"{display_path(Path(file))} holds no *.jsonl file. Check the path.")
        yield from ((str(path), False) for path in found)


def _files_in(folder: Path) -> list[Path]:
    """Return a folder's cassettes and journals, the newest journal first."""
    return sorted(folder.rglob("*.jsonl"), reverse=True)


def _sessions_for(files: tuple[str, ...], run_ids: set[str]) -> "list[Session]":
    """Return the sessions that made these runs, and all those of a `.harness` folder that was named.

    Their results are looked for beside the journals, which may have come from another machine.
    """
    from harness.cli.lookup import find_file
    from harness.store import sessions

    found: dict[tuple[str, str], Session] = {}
    for file in files if run_ids else ():
        path = (Path(file) if isdir(file) else find_file(file)).resolve()
        if path.is_dir():
            beside = {journal.parent.parent for journal in path.rglob("runs/*.jsonl")}
            folders = beside | ({path.parent} if path.name == "runs" else set())
        else:
            folders = {path.parent.parent}
        for session in (session for folder in folders for session in sessions.load_all(folder)):
            made = {run["run_id"] for test in session["tests"] for run in test["runs"]}
            if path.is_dir() or made & run_ids:
                found[session["started"], session["command"]] = session
    return [found[key] for key in sorted(found)]
