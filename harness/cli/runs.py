"""`harness runs`: lists the project's latest runs."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from harness.cli.arguments import say
from harness.core.text import clip, inert
from harness.store.project import find_root


@click.command()
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=20, metavar="N", help="How many to list. Default: 20."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def runs(limit: int, as_json: bool) -> None:
    """List this project's latest runs, newest first: running, died, or how each ended."""
    from tabulate import tabulate

    from harness.store.journals import runs_folder
    from harness.store.runs import state_of

    paths = sorted((runs_folder(find_root(Path.cwd()))).glob("*.jsonl"), reverse=True)
    states = [state_of(path) for path in paths[:limit]]
    if as_json:
        listed = [{**asdict(state), "journal": str(path)} for state, path in zip(states, paths, strict=False)]
        click.echo(json.dumps({"runs": listed}, indent=2))
    elif not states:
        say("there has been no run in this project yet.")
    else:
        rows = [
            (
                state.run_id,
                state.status,
                state.steps,
                clip(" ".join([state.task, *state.faults]), 60),
                inert(state.reason),
            )
            for state in states
        ]
        click.echo(tabulate(rows, ("run", "status", "steps", "task", "reason"), disable_numparse=True))
