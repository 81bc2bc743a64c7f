"""The commands that call a live model from a recording: fork and trials; and forks, which compares."""

import json
import shlex
import sys
import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import (
    cassette_argument,
    found_option,
    run_options,
    say,
    status_options,
    together,
)
from harness.cli.running import COMMAND, Invocation, opened, required
from harness.core.errors import UnseenTool, UsageError
from harness.core.text import clip, count, dollars

if TYPE_CHECKING:
    from harness.core.journal import Journal
    from harness.runner.run import Run
    from harness.runner.trials import Check

_shared_options = together(
    click.option(
        "--prompt", nargs=2, multiple=True, metavar="OLD NEW", help="Replace this text in the prompt."
    ),
    click.option("--model", metavar="NAME", help="Ask another model of the same provider."),
    click.option("--param", multiple=True, metavar="NAME=VALUE", help="Such as temperature=0.7."),
    click.option("--allow-effects", is_flag=True, default=None, help="Let new effects really run."),
    status_options,
)


@click.command()
@click.argument("cassette")
@click.option("--at", type=int, required=True, metavar="N", help="The first step that is not replayed.")
@click.option("-o", "--output", required=True, metavar="NEW", help="The cassette to write.")
@click.option("--reply", metavar="TEXT", help="What the model says at step N.")
@click.option("--call", nargs=2, multiple=True, metavar="TOOL JSON", help="What it calls at step N.")
@click.option("--result", metavar="VALUE", help="What the tool returns at step N: JSON, or else text.")
@click.option("--recorded-reads", is_flag=True, help="Replay later reads too, where the cassette has them.")
@click.option(
    "--record", type=click.Choice(["all", "missing"]), default="all", help="missing goes on from a draft."
)
@_shared_options
@run_options
@COMMAND
def fork(cassette: str, at: int, output: str, command: tuple[str, ...], **flags: Any) -> None:
    """Replay the steps before N for free, change something, and go on live."""
    from harness.store.lines import shown

    given = _edits(flags) | {name: flags.pop(name) for name in ("reply", "recorded_reads", "record")}
    given["calls"] = [(name, _value(arguments)) for name, arguments in flags.pop("call")]
    if (result := flags.pop("result")) is not None:
        given["result"] = _value(result)
    with opened(Invocation(cassette, required(command), flags)) as made, warnings.catch_warnings():
        warnings.simplefilter("always", UnseenTool)
        warnings.showwarning = lambda message, *_, **__: say(str(message))
        made._host = replace(made._host, on_run=_report, again=_fork_again)
        done = made.fork(list(command), at=at, to=cassette_argument(output), **given)
        say(f"wrote {shown(done.cassette)}: {count(len(done.exchanges), 'exchange')}")
        say(f"to compare: {shlex.join(['harness', 'diff', cassette, output])}")


@click.command()
@click.argument("cassettes", nargs=-1, required=True, metavar="CASSETTE...")
@click.option("--json", "as_json", is_flag=True, help="For programs. Unknown figures are null.")
def forks(cassettes: tuple[str, ...], as_json: bool) -> None:
    """Compare forks in one table. One cassette alone stands for itself and the forks beside it."""
    from harness.cli.files import located
    from harness.cli.sources import Sources
    from harness.report import forks as report
    from harness.store.cassettes import peek

    sources = Sources()
    paths = [located(one) for one in cassettes]
    if len(paths) == 1:
        beside = ((one, peek(one)) for one in sorted(paths[0].parent.glob("*.jsonl*")))
        paths += [one for one, header in beside if header and header.fork and header.fork.of == paths[0].name]
    runs = [sources.trace(str(path)) for path in paths]
    click.echo(json.dumps(report.as_json(runs), indent=2) if as_json else report.as_text(runs))


@click.command()
@click.argument("cassette")
@click.option("-n", "--trials", "n", type=click.IntRange(1), required=True, metavar="N", help="How many.")
@click.option(
    "--min-pass-rate", type=float, default=1.0, metavar="SHARE", help="By default 1: all must pass."
)
@found_option("What the output must hold.")
@click.option("--check", metavar="MODULE:FUNCTION", help="It takes a Run, and raises to fail it.")
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@_shared_options
@run_options
@COMMAND
def trials(cassette: str, n: int, as_json: bool, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD N times with a live model and recorded tools. --max-spend is for them all."""
    given = _edits(flags) | {"min_pass_rate": flags.pop("min_pass_rate")}
    found, named = flags.pop("found"), flags.pop("check")
    with opened(Invocation(cassette, required(command), flags)) as made:
        made._host = replace(made._host, on_run=_progress, streams="capture")
        tried = made._tried(list(command), _check(found, named), n, given).figures()
    click.echo(str(tried), err=True)
    if as_json:
        click.echo(json.dumps(tried._as_json(), indent=2))
    if tried.complaint:
        say(tried.complaint)
        sys.exit(1)


def _check(found: tuple[str, ...], named: str | None) -> "Check | None":
    from harness.runner.options import imported

    own = imported(named) if named else lambda run: None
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
        params[name] = _value(value)
    return {"prompt": dict(flags.pop("prompt")), "model": flags.pop("model"), "params": params}


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _fork_again(mode: str) -> str:
    return f"run the same fork with --record={mode}"


def _report(journal: "Journal") -> None:
    from harness.runner.experiments.departures import saved_by

    live = sum(entry.evidence == "live" for entry in journal.entries)
    free = sum(entry.evidence not in ("live", None) for entry in journal.entries)
    say(
        f"paid {dollars(journal.billed)} for {count(live, 'live step')}, saved {dollars(saved_by(journal))} "
        f"on {count(free, 'other step')} (evidence: {journal.evidence})"
    )


def _progress(journal: "Journal") -> None:
    assert journal.ended is not None
    say(f"run {journal.started.run_id}: {journal.ended.status}, billed {dollars(journal.billed)}")
