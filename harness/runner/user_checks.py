"""A user's own checks: what they are given, and how what they do becomes a verdict."""

import inspect
import os
import traceback
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Literal

from harness.checks.causes import generalised
from harness.checks.scenario import NAMES
from harness.checks.verdict import PASS, Verdict, fail, inconclusive
from harness.core.cassette import Status
from harness.core.errors import Inconclusive
from harness.core.events import Evidence
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.core.plain import plain
from harness.core.text import clip
from harness.core.watch import lasting_changes
from harness.engine.secrets.redaction import Redactor
from harness.runner.views import Exchange, StateChange, exchange_view, state_change_view

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


@dataclass(frozen=True, kw_only=True)
class CheckedRun:
    """What a check of your own is given: a finished run as its journal has it, already redacted."""

    status: Status
    output: Json
    """The output as plain data."""
    faults: tuple[str, ...]
    """The faults of the scenario. A clean run has none."""
    exchanges: list[Exchange]
    effects: list[Exchange]
    """Every effect that was attempted. Each says whether it was `applied` and `acknowledged`."""
    changes: list[StateChange]
    """What changed in watched state."""
    spend: Decimal | None
    evidence: Evidence


@dataclass(frozen=True)
class UserCheck:
    """A user's function, as a check that takes a journal."""

    name: str
    function: Callable[[CheckedRun], object]

    def __call__(self, journal: Journal) -> Verdict:
        redact = Redactor(dict(os.environ), ()).text
        try:
            returned = self.function(_checked_run(journal))
        except Inconclusive as error:
            return inconclusive(redact(str(error)))
        except Exception as error:
            message = without_expansion(redact(str(error))) or f"This is not true: {failing_line(error)}"
            if not isinstance(error, AssertionError):
                message = f"The check itself raised {error!r} at `{failing_line(error)}`. Fix the check."
            return fail(redact(message), cause=cause_of_error(error, redact), rests_on=whose_choice(journal))
        if returned is None or returned is True:
            return PASS
        if returned is False:
            return fail("The check returned False.", rests_on=whose_choice(journal))
        return fail(
            f"The check returned a {type(returned).__name__}, which is no verdict. "
            "Make it assert, or return True or False."
        )


def user_check(function: object) -> UserCheck:
    """Return a function as a check, or raise ValueError with why it cannot be one."""
    name = getattr(function, "__name__", "")
    if not callable(function) or not name.isidentifier():
        raise ValueError("a check of your own must be a function with a name, so that `waive` can name it")
    if name in NAMES:
        raise ValueError(f"a built-in check is called {name} already. Rename your function")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise ValueError(f"{name} is async or a generator, so it would never run. Make it a plain function")
    return UserCheck(name, function)


def whose_choice(journal: Journal) -> Literal["agent", "stand-in"]:
    """Return what a user's assertion rests on. It may read anything, so any reply of the stand-in counts."""
    return "stand-in" if any(entry.evidence == "stand-in" for entry in journal.model_calls) else "agent"


def cause_of_error(error: BaseException, redact: Callable[[str], str]) -> str:
    """Return the root cause of a failure in the user's code: the assertion's message, or else its line."""
    message = generalised(redact(str(error)))
    # pytest gives a bare assertion a message with the values in it, which differ between scenarios.
    if isinstance(error, AssertionError) and (not message or message.startswith("assert ")):
        return redact(failing_line(error))
    return message if isinstance(error, AssertionError) else f"{type(error).__name__}: {message}"


def failing_line(error: BaseException) -> str:
    """Return the line of the user's code at which an error was raised."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.line or frame.name for frame in frames if not frame.filename.startswith(_PACKAGE)]
    return clip(lines[-1], 200) if lines else type(error).__name__


def without_expansion(message: str) -> str:
    """Return an assertion's own message, or else the first line of what pytest made of it."""
    if message.startswith("assert "):
        return message.partition("\n")[0]
    return message.partition("\nassert ")[0]


def _checked_run(journal: Journal) -> CheckedRun:
    assert journal.ended is not None
    return CheckedRun(
        status=journal.ended.status,
        output=plain(journal.ended.output),
        faults=journal.started.faults,
        exchanges=[exchange_view(entry) for entry in journal.entries],
        effects=[exchange_view(entry) for entry in journal.effects],
        changes=[state_change_view(event) for event in lasting_changes(journal.events)],
        spend=journal.spend,
        evidence=journal.evidence,
    )
