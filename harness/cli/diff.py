"""`harness diff`: compares two runs."""

import json
import sys
from typing import Any

import click

from harness.cli.arguments import option_flag


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Unknown figures are null.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the steps, outcomes or effects differ.")
@option_flag("volatile")
@option_flag("reads")
@option_flag("effects")
def diff(a: str, b: str, as_json: bool, exit_code: bool, **flags: Any) -> None:
    """Show where two runs diverge, and how they differ. Each is a cassette, a journal or a run's id."""
    from harness.cli.traces import TraceLoader
    from harness.report import diff as report
    from harness.report.comparison import compare

    loader = TraceLoader(**flags)
    comparison = compare(loader.trace(a), loader.trace(b), loader.options.volatile, loader.tools)
    click.echo(json.dumps(report.as_json(comparison), indent=2) if as_json else report.as_text(comparison))
    sys.exit(int(exit_code and not comparison.same))
