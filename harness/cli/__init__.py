"""The harness command."""

import errno
import os
import sys

import click

from harness.cli import (
    ci,
    converting,
    diff,
    files,
    forking,
    mcp,
    running,
    runs,
    setting_up,
    state,
    sweeping,
    view,
)
from harness.cli.separator import Group
from harness.core.errors import CheckFailed, FileError, HarnessError, Mismatch
from harness.core.version import __version__


@click.group(
    cls=Group,
    commands=[
        running.record,
        running.replay,
        sweeping.sweep,
        forking.fork,
        forking.forks,
        forking.trials,
        running.serve,
        files.show,
        diff.diff,
        view.view,
        ci.gate,
        ci.report,
        files.verify,
        converting.import_,
        converting.export,
        files.schema,
        files.prune,
        setting_up.init,
        setting_up.doctor,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 all is well; 1 a check or the agent failed; 2 bad usage or a bad file; "
    "3 the run does not match the cassette.",
)
@click.version_option(__version__, prog_name="harness")
def harness() -> None:
    """Record an AI agent once, then replay it for $0.00."""


harness.add_command(mcp.mcp)
harness.add_command(runs.runs)
harness.add_command(state.state)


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
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python tries again as it exits.
        if error.errno != errno.EPIPE:
            raise FileError(f"Cannot write the output: {error.strerror}. Make room for it.") from None
        if error.__context__:  # The reader has left, which does not change the verdict.
            raise error.__context__ from None


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Recorded text can hold any character, and the locale may not.
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    try:
        _run()
    except (HarnessError, CheckFailed) as error:
        click.echo(f"harness: {error}", err=True)
        sys.exit(2 if isinstance(error, HarnessError) else 3 if isinstance(error, Mismatch) else 1)
