"""The command line's front end: it prints each run's result, and gives the commands to repeat a run."""

import os
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.cli.arguments import cassette_argument, options_from_flags, say
from harness.core.errors import UnseenTool
from harness.core.fault import CLEAN
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.core.text import inert
from harness.engine.secrets.redaction import Redactor
from harness.report.spend import drift_lines, summarise, totals_line, uncompared_lines
from harness.runner.found_tools import found_tool_lines
from harness.runner.frontend import BaseFrontend, FrontendName
from harness.runner.options import OPTIONS, project_options
from harness.runner.replay import Runner, remove_old_runs
from harness.runner.verdict import RunResult
from harness.store.project import find_root


@dataclass(frozen=True)
class Invocation:
    """What the user typed, so that a message can give the same command with other flags."""

    cassette: str
    command: Sequence[str] | None
    """None for `harness serve`, which starts no agent."""
    flags: dict[str, Any]

    def record_command(self, mode: str) -> str:
        """Return the command that repeats the run with this `record` mode."""
        if self.command is None:
            return shlex.join(["harness", "serve", self.cassette, f"--record={mode}"])
        if mode == "branches":
            return self.command_line("replay", "--record=branches")
        extra = [] if mode == "all" else [f"--record={mode}"]
        return self.command_line("record", *extra, without=_options_in("faults", "sweep"))

    def scenario_command(self, scenario: str) -> str:
        """Return the command that runs one scenario of this sweep."""
        if scenario == CLEAN:
            return self.command_line("sweep")
        extra = [f"--fault={fault}" for fault in scenario.split(" & ")]
        if not self.flags.get("then"):
            extra.append("--then=retry")
        return self.command_line("replay", *extra, without=["faults", *_options_in("sweep")])

    def command_line(self, verb: str, *extra: str, without: Sequence[str] = ()) -> str:
        """Return `harness VERB` with the flags that were typed, except `without`, followed by `extra`."""
        replaced = {flag.partition("=")[0] for flag in extra} - {"--fault"}
        kept = []
        for name, value in self.flags.items():
            flag = f"--{OPTIONS[name].flag_name}"
            if name not in ("record", *without) and flag not in replaced and value is not None:
                values = value if isinstance(value, tuple) else (value,)
                kept += [flag if item is True else f"{flag}={item}" for item in values]
        words = ["harness", verb, self.cassette, *kept, *extra, "--", *(self.command or ())]
        # The command ends up in logs and JSON, and the shell has already expanded any variable with a key.
        rules = [*project_options(Path.cwd()).redact, *self.flags.get("redact", ())]
        return shlex.join(map(Redactor(dict(os.environ), rules).text, words))


def _options_in(*groups: str) -> list[str]:
    return [name for name, option in OPTIONS.items() if option.flag and option.flag.group in groups]


def print_result(journal: Journal) -> None:
    """Print a run's spend and evidence, and its verdict if it is a scenario that passed."""
    runs = [summarise(journal)]
    for line in drift_lines(runs):
        say(f"drift in {line}")
    for line in found_tool_lines(journal, as_flags=True):
        say(inert(line))
    say(f"{totals_line(runs)} (evidence: {journal.evidence})")
    for line in uncompared_lines(runs):
        say(line)
    if (judged := journal.judged) and judged.verdict == "pass":
        recovery = f"{judged.recovery}, and " if judged.recovery else ""
        say(f"{inert(judged.scenario)}: {recovery}every check passes")


@dataclass(kw_only=True)
class CliFrontend(BaseFrontend):
    """The front end of the commands that run an agent."""

    invocation: Invocation
    on_journal: Callable[[Journal], None]
    name: FrontendName = "cli"

    def record_command(self, mode: str) -> str:
        return self.invocation.record_command(mode)

    def replay_command(self) -> str | None:
        if self.invocation.command is None:
            return None
        return self.invocation.command_line("replay", without=_options_in("sweep"))

    def fork_command(self, mode: str) -> str:
        return f"run the same fork with --record={mode}"

    def run_finished(self, result: RunResult) -> None:
        for note in result.notes:
            say(inert(note))
        self.on_journal(result.journal)


@contextmanager
def open_runner(
    invocation: Invocation,
    *,
    on_journal: Callable[[Journal], None] = print_result,
    shows_output: bool = True,
    update: bool = False,
) -> Iterator[Runner]:
    """Yield the runner for a command, and exit with 130 if the command is interrupted."""
    here = Path.cwd()
    frontend = CliFrontend(
        root=find_root(here),
        base=here,
        invocation=invocation,
        on_journal=on_journal,
        shows_output=shows_output,
        updates_outcomes=update,
    )
    layers = [(options_from_flags(invocation.flags), "The command line")]
    # Treat SIGTERM like Ctrl-C, so that the agent is ended and the draft is saved.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        runner = Runner.open(cassette_argument(invocation.cassette), frontend, layers)
        with runner, warnings.catch_warnings():
            warnings.simplefilter("always", UnseenTool)
            warnings.showwarning = lambda message, *_, **__: say(str(message))
            yield runner
    except KeyboardInterrupt as interrupt:
        say("\n".join(["interrupted", *getattr(interrupt, "__notes__", ())]))
        sys.exit(130)
    finally:
        remove_old_runs(frontend.root)
