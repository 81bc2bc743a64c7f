"""`harness fork` and `harness trials`, which call a live model, and `harness forks`, which compares forks."""

import json
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import (
    cassette_argument,
    command_argument,
    found_flag,
    option_flag,
    option_flags,
    record_flag,
    required_command,
    say,
    together,
)
from harness.core.errors import UsageError
from harness.core.text import clip, count, dollars

if TYPE_CHECKING:
    from harness.core.journal import Journal
    from harness.runner.run import Run
    from harness.runner.trials import Check

_shared_flags = together(
    click.option(
        "--prompt", nargs=2, multiple=True, metavar="OLD NEW", help="Replace this text in the prompt."
    ),
    click.option("--model", metavar="NAME", help="Ask another model of the same provider."),
    click.option(
        "--param", multiple=True, metavar="NAME=VALUE", help="Set a request field, as in temperature=0.7."
    ),
    option_flag("allow_effects"),
    option_flags("status", "run"),
)


@click.command()
@click.argument("cassette")
@click.option("--at", type=int, required=True, metavar="N", help="The first step that is not replayed.")
@click.option("-o", "--output", required=True, metavar="NEW", help="The cassette to write.")
@click.option("--reply", metavar="TEXT", help="What the model says at step N.")
@click.option("--call", nargs=2, multiple=True, metavar="TOOL JSON", help="What the model calls at step N.")
@click.option("--result", metavar="VALUE", help="What the tool returns at step N: JSON, or else text.")
@click.option("--recorded-reads", is_flag=True, help="Replay later reads too, where the cassette has them.")
@record_flag("all", "missing", default="all", help="missing continues from a draft.")
@_shared_flags
@command_argument
def fork(cassette: str, at: int, output: str, command: tuple[str, ...], **flags: Any) -> None:
    """Replay the steps before N for free, change something, and go on live."""
    from harness.cli.frontend import Invocation, open_runner
    from harness.store.lines import display_path

    given = _edits(flags) | {name: flags.pop(name) for name in ("reply", "recorded_reads", "record")}
    given["calls"] = [(name, _json_or_text(arguments)) for name, arguments in flags.pop("call")]
    if (result := flags.pop("result")) is not None:
        given["result"] = _json_or_text(result)
    invocation = Invocation(cassette, required_command(command), flags)
    with open_runner(invocation, on_journal=_print_fork) as runner:
        finished = runner.run(command, *runner.plan_fork(command, at, cassette_argument(output), given))
        exchanges = count(len(finished.result.journal.entries), "exchange")
        say(f"wrote {display_path(finished.spec.mode.path)}: {exchanges}")
        say(f"to compare: {shlex.join(['harness', 'diff', cassette, output])}")


@click.command()
@click.argument("cassettes", nargs=-1, required=True, metavar="CASSETTE...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON. Unknown figures are null.")
def forks(cassettes: tuple[str, ...], as_json: bool) -> None:
    """Compare forks in one table. Given one cassette, compare it with the forks in its folder."""
    from harness.cli.lookup import find_file
    from harness.cli.traces import TraceLoader
    from harness.report import forks as report
    from harness.store.cassettes import peek

    loader = TraceLoader()
    paths = list(map(find_file, cassettes))
    if len(paths) == 1:
        beside = ((path, peek(path)) for path in sorted(paths[0].parent.glob("*.jsonl*")))
        paths += [
            path for path, header in beside if header and header.fork and header.fork.of == paths[0].name
        ]
    runs = [loader.trace(str(path)) for path in paths]
    click.echo(json.dumps(report.as_json(runs), indent=2) if as_json else report.as_text(runs))


@click.command()
@click.argument("cassette")
@click.option(
    "-n", "--trials", "n", type=click.IntRange(1), required=True, metavar="N", help="The number of trials."
)
@click.option(
    "--min-pass-rate", type=float, default=1.0, metavar="SHARE", help="The share that must pass. Default: 1."
)
@found_flag("What the output must hold.")
@click.option(
    "--check", metavar="MODULE:FUNCTION", help="A function that takes a Run, and raises to fail it."
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@_shared_flags
@command_argument
def trials(cassette: str, n: int, as_json: bool, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD N times with a live model and recorded tools. --max-spend limits their total."""
    from harness.cli.frontend import Invocation, open_runner
    from harness.runner.trials import trials_as_json

    given = _edits(flags) | {"min_pass_rate": flags.pop("min_pass_rate")}
    found, named = flags.pop("found"), flags.pop("check")
    invocation = Invocation(cassette, required_command(command), flags)
    with open_runner(invocation, on_journal=_print_trial, shows_output=False) as runner:
        figures = runner.run_trials(command, _check(found, named), n, given).figures()
    click.echo(str(figures), err=True)
    if as_json:
        click.echo(json.dumps(trials_as_json(figures), indent=2))
    if figures.complaint:
        say(figures.complaint)
        sys.exit(1)


def _check(found: tuple[str, ...], named: str | None) -> "Check | None":
    from harness.runner.options import import_object

    own = import_object(named) if named else lambda run: None
    if not callable(own):
        raise UsageError(f"--check names {clip(str(named))}, which is not a function.")

    def check(run: "Run") -> object:
        if found:
            run.expect.completed().found(found)
        return own(run)

    return check if found or named else None


def _edits(flags: dict[str, Any]) -> dict[str, Any]:
    params = {}
    for text in flags.pop("param"):
        name, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--param takes NAME=VALUE, such as temperature=0.7, not {clip(text)}.")
        params[name] = _json_or_text(value)
    return {"prompt": dict(flags.pop("prompt")), "model": flags.pop("model"), "params": params}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _print_fork(journal: "Journal") -> None:
    from harness.runner.forks import saved_by

    live = sum(entry.evidence == "live" for entry in journal.entries)
    free = sum(entry.evidence not in ("live", None) for entry in journal.entries)
    say(
        f"paid {dollars(journal.billed)} for {count(live, 'live step')}, saved {dollars(saved_by(journal))} "
        f"on {count(free, 'other step')} (evidence: {journal.evidence})"
    )


def _print_trial(journal: "Journal") -> None:
    assert journal.ended is not None
    say(f"run {journal.started.run_id}: {journal.ended.status}, billed {dollars(journal.billed)}")
