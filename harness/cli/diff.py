"""`harness diff`."""

import json
import sys
from typing import Any

import click

from harness.cli.arguments import volatile_option


@click.command()
@click.argument("a")
@click.argument("b")
@click.option("--json", "as_json", is_flag=True, help="For programs. Unknown figures are null.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the steps, outcomes or effects differ.")
@volatile_option
@click.option("--reads", multiple=True, metavar="TOOL", help="A function or route that changes nothing.")
@click.option("--effects", multiple=True, metavar="TOOL", help="A function or route that changes the world.")
def diff(a: str, b: str, as_json: bool, exit_code: bool, **flags: Any) -> None:
    """Say where two runs part, and how they differ. Each is a cassette, a journal or a run's id."""
    from harness.cli.sources import Sources
    from harness.report import diff as report
    from harness.report.comparison import compare

    sources = Sources(**flags)
    comparison = compare(sources.trace(a), sources.trace(b), sources.options.volatile, sources.tools)
    click.echo(json.dumps(report.as_json(comparison), indent=2) if as_json else report.as_text(comparison))
    sys.exit(int(exit_code and not comparison.same))
