"""The commands that run an agent: record, replay and serve."""

import os
import shlex
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from harness.cli.arguments import cassette_argument, given, run_options, say, status_options, together
from harness.core.errors import UsageError
from harness.core.fault import CLEAN
from harness.core.text import inert
from harness.report.numbers import resized

if TYPE_CHECKING:
    from harness.core.journal import Journal
    from harness.runner.replay import Replay

COMMAND = click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- CMD...")
fault_options = together(
    click.option("--then", type=click.Choice(["retry", "carry_on"]), help="The stand-in for the model."),
    status_options,
    click.option("--checks", multiple=True, metavar="NAME", help="One more check: clean, recovers..."),
    click.option("--waive", multiple=True, metavar="CHECK[@SCENARIO]=REASON", help="A check not to apply."),
    click.option("--max-tries", type=int, metavar="N", help="The cap of retries_bounded."),
    click.option("--resume", metavar="'CMD'", help="What starts the agent after a crash. By default, CMD."),
    click.option(
        "--allow-rework", type=int, metavar="N", help="Model calls that a restart may pay for again."
    ),
    click.option("--allow-effects", is_flag=True, default=None, help="Let a new branch run new effects."),
)
_OF_A_SWEEP = ("faults", "crash", "second_fault", "budget", "seed")
_OF_A_SCENARIO = (
    "then",
    "checks",
    "waive",
    "max_tries",
    "allow_effects",
    "resume",
    "allow_rework",
    *_OF_A_SWEEP,
)


@dataclass(frozen=True)
class Invocation:
    """What was typed, so that a message can give a command that differs from it in one thing."""

    cassette: str
    command: Sequence[str] | None
    flags: dict[str, Any]

    def again(self, mode: str) -> str:
        if self.command is None:
            return shlex.join(["harness", "serve", self.cassette, f"--record={mode}"])
        if mode == "branches":
            return self.command_line("replay", "--record=branches")
        return self.command_line("record", *[f"--record={mode}"] * (mode != "all"), without=_OF_A_SCENARIO)

    def rerun(self, scenario: str) -> str:
        faults = [f"--fault={fault}" for fault in scenario.split(" & ")]
        then = [] if self.flags.get("then") else ["--then=retry"]
        if scenario == CLEAN:
            return self.command_line("sweep")
        return self.command_line("replay", *faults, *then, without=_OF_A_SWEEP)

    def command_line(self, verb: str, *words: str, without: Sequence[str] = ()) -> str:
        replaced = {word.partition("=")[0] for word in words} - {"--fault"}
        kept = []
        for name, value in self.flags.items():
            flag = "--fault" if name == "faults" else f"--{name.replace('_', '-')}"
            if name not in ("record", *without) and flag not in replaced and value is not None:
                values = value if isinstance(value, tuple) else (value,)
                kept += [flag if one is True else f"{flag}={one}" for one in values]
        line = ["harness", verb, self.cassette, *kept, *words, "--", *(self.command or ())]
        return shlex.join(_redacted(line, self.flags.get("redact", ())))


def _redacted(words: list[str], rules: Sequence[str]) -> list[str]:
    """A command ends up in logs and in JSON, and the shell has put keys in the place of their variables."""
    from harness.engine.secrets.redaction import Redactor
    from harness.runner.options import project_options

    redactor = Redactor(dict(os.environ), [*project_options(Path.cwd()).redact, *rules])
    return list(map(redactor.text, words))


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["all", "missing"]),
    default="all",
    help="missing replays what matches, goes on from a draft, and pays only for the rest.",
)
@status_options
@run_options
@COMMAND
def record(cassette: str, mode: str, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD behind the proxy, and record it."""
    with opened(Invocation(cassette, command, {**flags, "record": mode})) as made, _telling(made, mode):
        made.run(required(command))


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["none", "missing", "branches"]),
    default="none",
    help=(
        "missing goes live from the first miss, and records the result. "
        "branches records what follows --fault."
    ),
)
@click.option("--fault", "faults", multiple=True, metavar="SPEC", help="NAME[:ARG]@TARGET[#N][+]")
@fault_options
@click.option("--update", is_flag=True, help="Refresh the cassette's stored outcome.")
@run_options
@COMMAND
def replay(cassette: str, mode: str, update: bool, command: tuple[str, ...], **flags: Any) -> None:
    """Run CMD against the cassette, with no key and no network."""
    invocation = Invocation(cassette, command, {**flags, "record": mode})
    with opened(invocation, update=update) as made, _telling(made, mode):
        if not made._options.faults:
            _refuse_idle_checks(flags["checks"])
        if mode == "branches":
            say(_estimate(made))
        made.run(required(command))


@click.command()
@click.argument("cassette")
@click.option(
    "--record",
    "mode",
    type=click.Choice(["all", "missing"]),
    is_flag=False,
    flag_value="all",
    help="Record, and write the cassette when stopped.",
)
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="By default, any free one."
)
@run_options
def serve(cassette: str, mode: str | None, port: int, **flags: Any) -> None:
    """Stand as a proxy for agents that are started elsewhere, until Ctrl-C or SIGTERM.

    It prints the variables that an agent needs, as shell commands.
    """
    from harness.runner.serve import serve_until_interrupted

    def announce(variables: dict[str, str], base_url: str) -> None:
        click.echo("\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items()))
        say(f"for a client that ignores proxies, a base URL such as {base_url}")
        say(f"{'recording' if mode else 'replaying'} {_shown(made)}; Ctrl-C ends the run")

    with (
        opened(Invocation(cassette, None, {**flags, "record": mode or "none"})) as made,
        _telling(made, mode),
    ):
        serve_until_interrupted(made, port, announce)


def required(command: Sequence[str]) -> list[str]:
    if not command:
        raise UsageError("The command to run is missing. Put it after --, as in: ... -- python agent.py")
    return list(command)


@contextmanager
def opened(invocation: Invocation, *, update: bool = False) -> Iterator["Replay"]:
    from harness.runner.host import Host
    from harness.runner.housekeeping import forget_old
    from harness.runner.replay import Replay
    from harness.store.project import find_root

    here = Path.cwd()
    host = Host(
        find_root(here),
        here,
        "cli",
        again=invocation.again,
        on_run=_report,
        streams="pass",
        update=update,
        judges=True,
    )
    options = _with_resume(_with_waivers(given(invocation.flags)))
    sys.path.append(str(here))  # So that an option's "module:function" finds the project's own code.
    # So that the agent is ended, and the draft is accounted for, however we are asked to stop.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Replay._hosted(
            cassette_argument(invocation.cassette), host, [(options, "The command line")]
        ) as made:
            yield made
    except KeyboardInterrupt as interrupt:
        say("\n".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        sys.exit(130)
    finally:
        forget_old(host.root)


def _with_resume(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return {**options, "resume": shlex.split(options["resume"])} if "resume" in options else options
    except ValueError as error:
        raise click.UsageError(f"--resume cannot be split into words: {error}. Check its quotes.") from None


def _with_waivers(options: dict[str, Any]) -> dict[str, Any]:
    waivers: dict[str, dict[str, str]] = {}
    for text in options.get("waive", ()):
        named, _, reason = text.partition("=")
        check, _, scenario = named.partition("@")
        waivers.setdefault(check, {})[scenario or "*"] = reason
    return {**options, "waive": waivers} if waivers else options


def _refuse_idle_checks(names: Sequence[str]) -> None:
    from harness.checks.scenario import WITHOUT_FAULTS

    if idle := [name for name in names if name not in WITHOUT_FAULTS]:
        raise UsageError(
            f"--checks {idle[0]} judges what follows a fault, so here it could never fail. "
            f"Give --fault, or one of: {', '.join(WITHOUT_FAULTS)}."
        )


def _estimate(made: "Replay") -> str:
    from harness.runner.sweep import plan_sweep

    if not made._options.faults:
        raise UsageError(
            "A branch is what follows a fault. Give --fault, or record them all with harness sweep."
        )
    sweep = plan_sweep(made.cassette, made._options, functions=False, only=[" & ".join(made._options.faults)])
    return sweep.estimate(sweep.scenarios)


def _report(journal: "Journal") -> None:
    from harness.report.spend import drift_lines, one_line, summarise

    runs = [summarise(journal)]
    for line in drift_lines(runs):
        say(f"drift in {line}")
    say(f"{one_line(runs)} (evidence: {journal.evidence})")
    if (judged := journal.judged) and judged.verdict == "pass":
        how = f"{judged.recovery}, and " if judged.recovery else ""
        say(f"{inert(judged.scenario)}: {how}every check passes")


@contextmanager
def _telling(made: "Replay", mode: str | None) -> Iterator[None]:
    """Says what a recording made of the cassette, so that none shrinks unnoticed."""
    from harness.store.cassettes import size

    records = mode in ("all", "missing")
    before = size(made.cassette) if records else None
    yield
    if records:
        say(f"recorded {_shown(made)}: {resized(size(made.cassette) or 0, before)}")


def _shown(made: "Replay") -> str:
    from harness.store.lines import shown

    return shown(made.cassette)
