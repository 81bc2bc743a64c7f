"""What the harness raises. Each message names the cause and the next step."""

from typing import Any


class HarnessError(Exception):
    """Bad usage or a bad file: the run could not be judged at all."""


class UsageError(HarnessError, ValueError):
    """An option, a fault or a command is wrong."""


class FileError(HarnessError):
    """A cassette or a journal cannot be read or written."""


class CheckFailed(AssertionError):
    """A check judged the run and did not pass it."""

    trials: Any = None
    """The `Trials`, if it is their gate that failed."""


class Mismatch(CheckFailed):
    """The run does not match the cassette."""


class Inconclusive(CheckFailed):
    """A fault took the run off the recording, so the evidence ran out."""


class CannotFire(UsageError, CheckFailed):
    """A fault can never strike this run, so a test of it would prove nothing."""


class NotRun(CannotFire):
    """A sweep's scenario needs an option that the run was not given."""


class AgentFailed(CheckFailed):
    """A command did not exit with 0. It stands where a callable's own exception would."""

    def __init__(self, message: str, returncode: int) -> None:
        super().__init__(message)
        self.returncode = returncode


class UnseenTool(UserWarning):
    """A tool that the harness cannot see will really run."""


# Tracebacks and journals name them as users import them, wherever this file may move.
for _class in (
    HarnessError,
    UsageError,
    FileError,
    CheckFailed,
    Mismatch,
    Inconclusive,
    CannotFire,
    AgentFailed,
):
    _class.__module__ = "harness"
UnseenTool.__module__ = "harness"
