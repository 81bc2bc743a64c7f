"""`harness sweep`: its flags, and what it prints and writes."""

import json
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import command_argument, option_flags, record_flag, required_command, say
from harness.core.text import count, dollars

if TYPE_CHECKING:
    from harness.report.viewer.runs import RunCollection
    from harness.runner.replay import Runner
    from harness.runner.sweep import Sweep
    from harness.runner.sweep_policy import Row


@click.command()
@click.argument("cassette")
@click.option("--accept", is_flag=True, help="Store today's findings, so that only new ones fail.")
@click.option("--require-conclusive", is_flag=True, help="Fail on accepted inconclusive scenarios too.")
@click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Scenarios to run at once. Default: one per core.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdicts as JSON.")
@click.option("--report", "page_path", type=Path, metavar="HTML", help="Write one page that shows every run.")
@record_flag("none", "branches", default="none", help="With branches, record what follows each fault.")
@option_flags("sweep", "faults", "status", "run")
@command_argument
def sweep(
    cassette: str,
    accept: bool,
    require_conclusive: bool,
    jobs: int | None,
    as_json: bool,
    page_path: Path | None,
    command: tuple[str, ...],
    **flags: Any,
) -> None:
    """Run CMD once for each fault at each step, and judge each run."""
    from harness.cli.frontend import Invocation, open_runner
    from harness.cli.sweep_log import SweepLog
    from harness.cli.sweep_runner import SweepRunner
    from harness.core.journal import total
    from harness.report import sweep as report
    from harness.runner.findings import findings_of
    from harness.runner.sweep_policy import fails_the_sweep, sweep_problems
    from harness.store.lines import display_path

    invocation = Invocation(cassette, required_command(command), flags)
    if page_path:
        _clear_page(page_path, invocation.command_line("sweep"))
    bills: list[Decimal | None] = []
    with open_runner(
        invocation, on_journal=lambda journal: bills.append(journal.billed), shows_output=False
    ) as runner:
        sweep_runner = SweepRunner(
            runner, invocation, jobs, accept=accept, require_conclusive=require_conclusive
        )
        log = SweepLog(runner.frontend.root, invocation, len(sweep_runner.sweep.scenarios))
        rows = sweep_runner.run()
        runs = _read_runs(runner, rows) if page_path else None  # Before old journals are deleted.

    plan, accept_command = sweep_runner.sweep, invocation.command_line("sweep", "--accept")
    problems = sweep_problems(rows, plan.waivers(), [] if accept else plan.expected, accept_command)
    record_branches = invocation.command_line("sweep", "--record=branches", "--max-spend=USD")
    lines = [*report.summary(rows), *report.findings(rows, record_branches, accept_command)]
    click.echo("\n".join(lines), err=True)
    if accept:
        say(_write_accepted(plan, rows))
    if (billed := total(bills)) != 0:
        say(f"billed {dollars(billed)} for the live model calls of the whole sweep")
    for problem in problems:
        say(problem)
    if as_json:
        result = {"findings": findings_of(rows), "scenarios": [*map(report.as_json, rows)]}
        click.echo(json.dumps({**result, "totals": report.totals(rows), "problems": problems}))
    exit_code = sweep_runner.exit_code or int(any(map(fails_the_sweep, rows)) or bool(problems))
    log.end(rows, problems, exit_code, record=record_branches, accept=accept_command)
    if page_path and runs is not None:
        from harness.report.viewer import page

        page.write(page_path, runs, [log.session])
        say(f"wrote {count(len(runs.runs), 'run')} to {display_path(page_path)}")
    sys.exit(exit_code)


def _clear_page(path: Path, command: str) -> None:
    """Replace an earlier sweep's page, which would stand for this one if it is killed or cannot start."""
    from harness.report.viewer import page
    from harness.report.viewer.runs import RunCollection
    from harness.store.sessions import new_session

    page.check_destination(path)
    if path.exists():
        session = new_session("harness sweep", [], None)
        session["command"] = command
        page.write(path, RunCollection(), [session])


def _write_accepted(plan: "Sweep", rows: "Sequence[Row]") -> str:
    from harness.runner.acceptance import update_file
    from harness.runner.sweep_policy import entries_of, stops_the_sweep, unneeded_entries
    from harness.store.accepted import COMMAND_LINE

    if any(map(stops_the_sweep, rows)):
        return "Nothing was accepted: fix the clean run first."
    unneeded = unneeded_entries(rows, plan.expected)
    return update_file(plan.accepted_path, COMMAND_LINE, entries_of(rows), unneeded)


def _read_runs(runner: "Runner", rows: "Sequence[Row]") -> "RunCollection":
    from harness.report.viewer.runs import RunCollection
    from harness.store.journals import runs_folder

    runs = RunCollection(runner.options.volatile)
    run_ids = filter(None, (row["run_id"] for row in rows))
    for warning in runs.add_journals(runs_folder(runner.frontend.root), run_ids):
        say(warning)
    return runs
