"""`harness diff`: compares two runs, or reviews every cassette that has changed since a git ref."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import option_flag, say

if TYPE_CHECKING:
    from harness.cli.traces import TraceLoader


@click.command()
@click.argument("files", nargs=-1, metavar="A B | --baseline REF [PATH]...")
@click.option("--baseline", metavar="REF", help="Review what has changed since this branch left a git ref.")
@click.option("--markdown", is_flag=True, help="Print that review as a pull request's comment.")
@click.option("--all", "is_whole", is_flag=True, help="Print that review with nothing left out.")
@click.option(
    "--report", "page_path", type=Path, metavar="HTML", help="Also write that review as a web page."
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Unknown figures are null.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the steps, outcomes or effects differ.")
@option_flag("volatile")
@option_flag("reads")
@option_flag("effects")
@option_flag("prices")
def diff(
    files: tuple[str, ...],
    baseline: str | None,
    markdown: bool,
    is_whole: bool,
    page_path: Path | None,
    as_json: bool,
    exit_code: bool,
    **flags: Any,
) -> None:
    """Show how two runs differ, or review a whole pull request.

    A and B are each a cassette, a journal or a run's id. With --baseline, every cassette that differs from
    git's is reviewed, or only those under each PATH.
    """
    from harness.cli.traces import TraceLoader

    if markdown + is_whole + as_json > 1:
        raise click.UsageError("Give only one of --markdown, --all and --json.")
    if baseline is None and (markdown or is_whole or page_path):
        raise click.UsageError("--markdown, --all and --report are forms of a review. Add --baseline REF.")
    if baseline is None and len(files) != 2:
        raise click.UsageError("Name two runs to compare, or give --baseline REF to review a pull request.")
    loader = TraceLoader(**flags)
    if baseline is None:
        is_same = _compare(loader, files[0], files[1], as_json)
    else:
        is_same = _review(
            loader, baseline, files, page_path, markdown=markdown, is_whole=is_whole, as_json=as_json
        )
    sys.exit(int(exit_code and not is_same))


def _compare(loader: "TraceLoader", a: str, b: str, as_json: bool) -> bool:
    from harness.report import diff as report
    from harness.report.comparison import compare

    comparison = compare(loader.trace(a), loader.trace(b), loader.options.volatile, loader.tools)
    click.echo(json.dumps(report.as_json(comparison), indent=2) if as_json else report.as_text(comparison))
    return comparison.same


def _review(
    loader: "TraceLoader",
    ref: str,
    files: tuple[str, ...],
    page_path: Path | None,
    *,
    markdown: bool,
    is_whole: bool,
    as_json: bool,
) -> bool:
    from harness.core.errors import FileError
    from harness.core.text import count, inert
    from harness.report import review_text
    from harness.report.review import review
    from harness.store.revisions import Revision

    revision = Revision(ref, Path.cwd(), merge_base=True)
    paths = loader.reviewed_paths(files, revision)
    result = review(revision, paths, loader.options, loader.tools)
    if page_path:
        from harness.report.viewer import review as review_page

        review_page.write(page_path, result, revision, paths, loader.options, loader.tools)
        say(f"wrote the review to {inert(str(page_path))}")
    if as_json:
        click.echo(json.dumps(result.as_json(), indent=2))
    elif markdown:
        click.echo(review_text.as_markdown(result), nl=False)
    else:
        click.echo(review_text.as_text(result, is_whole=is_whole))
    if result.errors:
        for error in result.errors[:3]:
            say(inert(error))
        raise FileError(f"The review lacks {count(len(result.errors), 'file')} that cannot be read.")
    return result.same
