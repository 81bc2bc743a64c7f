"""The harness command."""

import sys

import click

from harness.cli import files, running
from harness.core.errors import CheckFailed, HarnessError, Mismatch
from harness.core.version import __version__


@click.group(
    commands=[running.record, running.replay, running.serve, files.show, files.verify, files.prune],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 all is well; 1 a check or the agent failed; 2 bad usage or a bad file; "
    "3 the run does not match the cassette.",
)
@click.version_option(__version__, prog_name="harness")
def harness() -> None:
    """Record an AI agent once, then replay it for $0.00."""


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # Recorded text can hold any character, and the locale may not.
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    try:
        harness(prog_name="harness")
    except (HarnessError, CheckFailed) as error:
        click.echo(f"harness: {error}", err=True)
        sys.exit(2 if isinstance(error, HarnessError) else 3 if isinstance(error, Mismatch) else 1)
