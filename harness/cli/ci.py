"""The commands for CI: report, which merges results, and gate, which compares cassettes with a git ref's."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from harness.cli.arguments import found_flag, option_flag, say


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="RESULTS.json...")
@click.option("--summary", type=click.Path(path_type=Path), metavar="FILE.md", help="Write Markdown here.")
@click.option(
    "--json", type=click.Path(path_type=Path), metavar="FILE.json", help="Write the merged JSON here."
)
@click.option("--junit", type=click.Path(path_type=Path), metavar="FILE.xml", help="Write JUnit XML here.")
def report(files: tuple[Path, ...], **named: Path | None) -> None:
    """Merge what pytest --harness-json wrote in each shard. With no flag, print the Markdown."""
    from harness.core.text import inert
    from harness.report import markdown, outputs, results

    paths = {kind: path for kind, path in named.items() if path is not None}
    for kind, path in paths.items():
        outputs.check_destination(kind, path)
    merged = results.merge(files)
    for kind, path in paths.items():
        outputs.write(kind, path, merged)
    if not paths:
        click.echo(markdown.render(merged), nl=False)
    for problem in merged.problems():
        say(inert(problem))
    totals = merged.totals()
    counts = [f"{totals[name]} {name}" for name in ("passed", "skipped", "failed")]
    say(", ".join([*counts, *merged.excused_counts()]))
    sys.exit(int(not merged.passed))


@click.command()
@click.argument("cassettes", nargs=-1, required=True, metavar="CASSETTE...")
@click.option("--baseline", required=True, metavar="REF", help="A git branch, tag or commit.")
@found_flag("What to look for in both stored outputs.")
@click.option(
    "--accept", is_flag=True, help="Accept today's changes of effects, in a file beside each cassette."
)
@option_flag("tolerance")
@option_flag("volatile")
@option_flag("reads")
@option_flag("effects")
@option_flag("max_age")
@option_flag("prices")
def gate(
    cassettes: tuple[str, ...], baseline: str, found: tuple[str, ...], accept: bool, **flags: Any
) -> None:
    """Fail if a cassette costs more, makes more calls, finds less or has other effects than at a git ref.

    A folder stands for the cassettes in it.
    """
    from harness.checks.output import targets_found
    from harness.cli.traces import TraceLoader
    from harness.core.errors import UsageError
    from harness.core.plain import plain
    from harness.core.text import clip, listed
    from harness.report import gates
    from harness.report.effect_changes import RecordingPair
    from harness.runner.spec import Search
    from harness.store import accepted_effects
    from harness.store.lines import display_path
    from harness.store.revisions import Revision

    loader, revision, is_worse = TraceLoader(**flags), Revision(baseline, Path.cwd()), False
    unseen = set(found)
    for path in _cassette_files(cassettes):
        trace, options = loader.trace(path), loader.options
        if trace.cassette is None or trace.status == "draft":
            raise UsageError(f"{trace.name} is not a finished cassette. Name one that git keeps.")
        sought = [Search(found, None, targets_found(plain(trace.output), found))] if found else []
        old = revision.cassette(path, options.redact)
        for output in (trace.output, old and old.outcome and old.outcome.output):
            unseen -= set(targets_found(plain(output), found))
        if accept and old:
            changes = RecordingPair(old, trace.cassette, loader.tools, options.volatile).effect_changes
            if texts := [change.text for change in changes]:
                file = accepted_effects.accept(path, old, trace.cassette, texts)
                say("\n".join([f"accepted in {display_path(file)}, which is to be committed:", *texts]))
        compared = gates.compare(
            path, revision.ref, old, trace.cassette, trace.journal, sought, options, loader.tools
        )
        click.echo(f"{compared['cassette']}: {gates.comparison_line(compared)}")
        complaint = gates.regression_message(compared)
        is_worse |= complaint is not None
        for message in filter(None, [complaint, gates.too_old(path, trace.cassette.header, options.max_age)]):
            say(message)
    if unseen:
        names = listed([clip(target) for target in sorted(unseen)])
        raise UsageError(
            f"--found {names}: in no stored output, now or at {revision.ref}, so its loss could never fail "
            "this gate. Check the spelling, or leave it out."
        )
    sys.exit(int(is_worse))


def _cassette_files(names: tuple[str, ...]) -> Iterator[Path]:
    from harness.cli.lookup import find_file
    from harness.core.errors import FileError
    from harness.store.lines import display_path

    for path in map(find_file, names):
        files = sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]
        if not files:
            raise FileError(f"{display_path(path)} holds no *.jsonl file. Check the path.")
        yield from files
