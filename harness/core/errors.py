"""The exceptions and warnings that the harness raises. Every message names the cause and the next step."""

from typing import Any


class HarnessError(Exception):
    """The run could not be judged at all, because of incorrect usage or a bad file."""


class UsageError(HarnessError, ValueError):
    """An option, a fault or a command is invalid."""


class FileError(HarnessError):
    """A cassette or a journal cannot be read or written."""


class CheckFailed(AssertionError):
    """The run did not pass a check. This is an `AssertionError`, so test runners report a failed test."""

    trials: Any = None
    """The `Trials` object if a set of trials failed, and otherwise None."""


class Mismatch(CheckFailed):
    """The run does not match the cassette."""


class Inconclusive(CheckFailed):
    """The recording does not hold enough evidence to pass or fail the run.

    The usual cause is a fault that led the agent to make a call that was never recorded.
    """


class CannotFire(UsageError, CheckFailed):
    """A fault can never fire in this run, so testing it would prove nothing."""


class NotRun(CannotFire):
    """A scenario of a sweep needs an option that the run was not given."""


class AgentFailed(CheckFailed):
    """An agent that runs as a command exited with a non-zero code.

    It takes the place of the exception that a Python callable would have raised.
    """

    def __init__(self, message: str, returncode: int) -> None:
        super().__init__(message)
        self.returncode = returncode
        """The exit code of the command."""


class UnseenTool(UserWarning):
    """A warning that a tool ran in a recording with nothing intercepting it, so that a replay will fail."""


# Tracebacks and journals should show the names that users import, such as harness.UsageError.
for _class in (
    HarnessError,
    UsageError,
    FileError,
    CheckFailed,
    Mismatch,
    Inconclusive,
    CannotFire,
    AgentFailed,
    UnseenTool,
):
    _class.__module__ = "harness"
