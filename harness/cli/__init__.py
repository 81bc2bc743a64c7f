"""The `harness` command.

Each module holds one command or a few related ones, and imports what they need only when they run, so that
`--help` is quick. `arguments` builds shared flags, and `frontend` connects commands to the runner.
"""

import atexit
import errno
import gc
import os
import sys
from contextlib import suppress

import click

from harness.cli.group import Commands, Group
from harness.core.errors import CheckFailed, FileError, HarnessError, Mismatch
from harness.core.version import __version__

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


@click.group(
    cls=Group,
    commands=Commands(
        {
            "record": "run:record",
            "replay": "run:replay",
            "sweep": "sweep:sweep",
            "fork": "forks:fork",
            "forks": "forks:forks",
            "trials": "forks:trials",
            "serve": "run:serve",
            "show": "files:show",
            "diff": "diff:diff",
            "view": "view:view",
            "gate": "ci:gate",
            "report": "ci:report",
            "verify": "files:verify",
            "import": "import_export:import_",
            "export": "import_export:export",
            "schema": "files:schema",
            "prune": "files:prune",
            "init": "init_doctor:init",
            "doctor": "init_doctor:doctor",
            "mcp": "mcp:mcp",
            "runs": "runs:runs",
            "state": "state:state",
        }
    ),
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 success; 1 a check or the agent failed; 2 bad usage or a bad file; "
    "3 the run does not match the cassette.",
)
@click.version_option(__version__, prog_name="harness")
def harness() -> None:
    """Record an AI agent once, then replay it for $0.00."""


def _run() -> None:
    try:
        try:
            harness(prog_name="harness")
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        if error.filename or error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python tries again as it exits.
        if error.errno != errno.EPIPE:
            raise FileError(f"Cannot write the output: {error.strerror}. Make room for it.") from None
        if error.__context__:  # The pipe's reader has exited, which does not change the verdict.
            raise error.__context__ from None


def _collect_garbage_rarely() -> None:
    """Keep the collector from scanning modules and classes, which are most of what a command creates."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python otherwise collects several times more as it exits.


def main() -> None:
    """Run the command, and turn the harness's errors into messages and exit codes."""
    _collect_garbage_rarely()
    for stream in (sys.stdout, sys.stderr):
        # Recorded text can hold any character, and the locale may not.
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    # Every command reads [tool.harness], which may name the project's functions.
    with suppress(FileNotFoundError):  # The working directory may have been removed.
        sys.path.append(os.getcwd())
    try:
        _run()
    except (HarnessError, CheckFailed) as error:
        click.echo(f"harness: {error}", err=True)
        if isinstance(error, HarnessError):
            sys.exit(2)
        sys.exit(3 if isinstance(error, Mismatch) else 1)
