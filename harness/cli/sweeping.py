"""harness sweep."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from harness.cli.arguments import run_options, say
from harness.cli.running import COMMAND, Invocation, fault_options, opened, required


@click.command()
@click.argument("cassette")
@click.option(
    "--fault", "faults", multiple=True, metavar="NAME", help="Only these: timeout, status:429, *@model."
)
@click.option("--crash", is_flag=True, default=None, help="Also kill CMD at each step, and run it again.")
@click.option("--second-fault", is_flag=True, default=None, help="Also strike again during recovery.")
@click.option("--budget", type=int, metavar="N", help="Run a sample of this many fault scenarios.")
@click.option("--seed", type=int, metavar="N", help="Which sample.")
@click.option("--require-conclusive", is_flag=True, help="Fail on an inconclusive scenario.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="By default, one for each core.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdicts as JSON.")
@click.option("--report", "page", type=Path, metavar="HTML", help="Write one page that shows every run.")
@click.option("--record", type=click.Choice(["none", "branches"]), help="branches records the missing ones.")
@fault_options
@run_options
@COMMAND
def sweep(
    cassette: str,
    require_conclusive: bool,
    jobs: int | None,
    as_json: bool,
    page: Path | None,
    command: tuple[str, ...],
    **flags: Any,
) -> None:
    """Run CMD once for each fault at each step, and judge each run."""
    from harness.cli.sweep_page import SweepPage
    from harness.cli.sweeper import Sweeper
    from harness.report import sweep as report

    flags["record"] = flags["record"] or "none"
    invocation = Invocation(cassette, required(command), flags)
    sweep_page = SweepPage(page) if page else None
    with opened(invocation) as made:
        watched = (str(getattr(one, "path", one)) for one in made._options.watch)
        is_shared = made._options.live or not all("$HARNESS_SCRATCH" in one for one in watched)
        sweeper = Sweeper(made, invocation, jobs or (1 if is_shared else os.cpu_count() or 1))
        rows = sweeper.run()
        if sweep_page:
            sweep_page.read(made, rows)
    complaints = sweeper.complaints(rows)
    figures = report.totals(rows)
    if require_conclusive and figures["inconclusive"]:
        complaints.append("--require-conclusive was given, and some scenarios are inconclusive.")
    findings = report.findings(rows, invocation.command_line("sweep", "--record=branches", "--max-spend=USD"))
    click.echo("\n".join([*findings[1:], *[""] * bool(findings), *report.summary(rows)]), err=True)
    for complaint in complaints:
        say(complaint)
    if as_json:
        click.echo(
            json.dumps({"scenarios": [*map(report.as_json, rows)], "totals": figures, "problems": complaints})
        )
    if sweep_page:
        sweep_page.write(cassette, rows)
    sys.exit(sweeper.exit_code or int(bool(complaints or figures["fail"])))
