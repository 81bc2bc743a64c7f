"""`harness state`: snapshot, changes, revert and verify."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from harness.cli.arguments import option_flag, say
from harness.core.errors import CheckFailed, UsageError
from harness.core.text import clip, count, inert
from harness.store.project import find_root

if TYPE_CHECKING:
    from harness.state.snapshots import Snapshot

_run_argument = click.argument("run", required=False)
_connect_flag = click.option(
    "--connect",
    multiple=True,
    metavar="NAME=URL",
    help="How to reach a database: a URL or db:module:function.",
)
_check_flag = click.option(
    "--check", metavar="COMMAND", help="A shell command that exits 0 if the state is sound."
)


@click.group()
def state() -> None:
    """List and undo what a run did to watched files and rows.

    RUN is any part of an id from `harness runs` or `harness state snapshot`. The default is the newest.
    """


@state.command()
@option_flag("watch")
def snapshot(watch: tuple[str, ...]) -> None:
    """Take a snapshot outside a run, and print its id. A run with `watch` takes its own."""
    from harness.runner.options import project_options
    from harness.state import snapshots
    from harness.state.watches import WatchPaths, make_sources

    root = _root()
    watches = watch or project_options(root).watch
    if not watches:
        raise UsageError("There is nothing to watch. Give --watch FOLDER, or set `watch` in [tool.harness].")
    copies = snapshots.copies_in(root)
    taken = snapshots.take(copies, make_sources(watches, copies, WatchPaths(root)))
    for source, items in zip(taken.sources, taken.initial_items, strict=True):
        say(f"{inert(source.label)}: {count(len(items), 'item')}")
    click.echo(taken.id)


@state.command()
@_run_argument
@_connect_flag
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def changes(run: str | None, connect: tuple[str, ...], as_json: bool) -> None:
    """List what differs from the snapshot: by whom, at which step, and with what intent."""
    from harness.report.changes import change_rows, change_table
    from harness.state.revert import remaining

    loaded = _load_snapshot(run, connect)
    rows = change_rows(remaining(loaded))
    if as_json:
        click.echo(json.dumps({"snapshot": loaded.id, "changes": rows}, indent=2))
    elif rows:
        click.echo(change_table(rows))
    else:
        say(f"nothing differs from snapshot {loaded.id}.")


@state.command()
@_run_argument
@click.option("--dry-run", is_flag=True, help="Only say what would be done.")
@click.option("--likely", is_flag=True, help="Also undo the changes that are marked as likely.")
@click.option("--also", multiple=True, metavar="GLOB", help="Also undo unknown changes to these names.")
@_check_flag
@_connect_flag
def revert(
    run: str | None,
    dry_run: bool,
    likely: bool,
    also: tuple[str, ...],
    check: str | None,
    connect: tuple[str, ...],
) -> None:
    """Undo what the run was seen to do, keep a copy of what that overwrites, and verify."""
    from harness.report.changes import undo_line
    from harness.state import revert as reverting
    from harness.state.revert_plan import RevertScope
    from harness.store.lines import display_path

    loaded = _load_snapshot(run, connect)
    try:
        result = reverting.revert(loaded, RevertScope(likely, also), dry_run=dry_run)
    except KeyboardInterrupt:
        say("interrupted. Nothing is lost: run the same command again to finish.")
        sys.exit(130)
    for undo in result.undos:
        click.echo(undo_line(undo, dry_run))
    if result.kept:
        say(f"what was overwritten is kept in {display_path(result.kept)}")
    if dry_run:
        say(f"this was a dry run on snapshot {loaded.id}: nothing was changed.")
    else:
        _verify(loaded, check)


@state.command()
@_run_argument
@_check_flag
@_connect_flag
def verify(run: str | None, check: str | None, connect: tuple[str, ...]) -> None:
    """Exit 0 if the state is as it was at the snapshot, except for what changed after the run."""
    _verify(_load_snapshot(run, connect), check)


def _verify(loaded: "Snapshot", check: str | None) -> None:
    from harness.core.text import listed
    from harness.state.revert import remaining

    differing = remaining(loaded)
    left = [clip(change.title) for change in differing if not change.changed_only_after_run]
    problems = []
    if left:
        problems.append(
            f"the state is not back to snapshot {loaded.id}. Still different: {listed(left)}. "
            "`harness state changes` says more."
        )
    if check is not None and (code := subprocess.run(check, shell=True, stdout=sys.stderr).returncode):
        problems.append(f"the check `{clip(check)}` exited with status {code}.")
    if problems:
        raise CheckFailed("\n".join(problems))
    others = f", except for {count(len(differing), 'change')} made after the run" if differing else ""
    say(f"the state is as it was at snapshot {loaded.id}{others}{'; the check passed' if check else ''}.")


def _root() -> Path:
    root = find_root(Path.cwd())
    if os.fspath(root) not in sys.path:
        sys.path.append(os.fspath(root))  # For db:module:function.
    return root


def _load_snapshot(run: str | None, connect: Sequence[str]) -> "Snapshot":
    from harness.state import snapshots
    from harness.state.databases import POSTGRES, DatabaseSource

    loaded = snapshots.load(snapshots.find(snapshots.copies_in(_root()).folder, run))
    databases = [source for source in loaded.sources if isinstance(source, DatabaseSource)]
    for name, _, address in (pair.partition("=") for pair in connect):
        named = [source for source in databases if source.label == name]
        if len(named) != 1 or not address.startswith(("db:", *POSTGRES)):
            names = ", ".join(inert(source.label) for source in databases) or "none"
            raise UsageError(f"--connect takes NAME=URL or NAME=db:module:function. The names are: {names}.")
        named[0].address = address
    return loaded
