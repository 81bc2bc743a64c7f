"""`Turn`: one turn of a conversation, and the checks that see only its calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from functools import wraps
from typing import Any, SupportsIndex

from harness.checks.output import output_of
from harness.core.errors import CheckFailed, UsageError
from harness.core.events import Checked, Ended, Stopped
from harness.core.exchange import Json
from harness.core.journal import Entry, Journal
from harness.runner.drivers.base_session import AgentResult
from harness.runner.execute import note_after_end
from harness.runner.expect import Expect
from harness.runner.run import Run
from harness.runner.session import Session
from harness.runner.spec import FinishedRun
from harness.runner.verdict import RunResult
from harness.runner.views import Exchange
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered

__tracebackhide__ = True

_ON_CALLS = ("called", "never_called", "calls_under", "rate_under", "spend_under", "tokens_under")
"""The checks that a call can still break after its turn has returned."""
_ON_A_GOOD_RUN = {*_ON_CALLS, "completed", "found", "judged", "output_equals", "output_matches", "time_under"}
"""The checks that describe a turn in which nothing fails, unless they forbid a call."""
_ON_ANY_RUN = {"passes", "remembers", "valid_history"}


class TurnLog:
    """What the harness knows about one turn. Its calls are those that begin before the next turn does."""

    def __init__(self, session: Session, number: int) -> None:
        self.session = session
        self.number = number
        self.result = AgentResult()
        self.value: Any = None
        """What stands for this turn in the run's output."""
        self.described: Json = None
        """That value as it was when the turn ended, since a later turn may change it."""
        self.returned_at: float | None = None
        self.passed_checks: list[Callable[[Expect], object]] = []
        self.run: FinishedRun | None = None
        """The whole conversation, once it has ended."""
        self.judgements: list[Callable[[FinishedRun], object]] = []
        """The checks that wait for the conversation to end, because a judge's calls go in its cassette."""
        self._first_step = len(session.journal.entries)
        self._first_event = len(session.journal.events)
        self._end_step: int | None = None
        self._end_event: int | None = None
        self._fewest_calls_checked: int | None = None

    @property
    def entries(self) -> list[Entry]:
        """The turn's calls."""
        return self.session.journal.entries[self._first_step : self._end_step]

    @property
    def is_faulted(self) -> bool:
        """Whether a fault has fired in this turn."""
        return any(entry.struck for entry in self.entries)

    def note_check(self, check: Callable[[Expect], object], calls: int) -> None:
        """Remember a check that passed when the turn had this many calls."""
        self.passed_checks.append(check)
        if self._fewest_calls_checked is None:
            self._fewest_calls_checked = calls

    def close(self) -> None:
        """End the turn's share of the journal, and repeat its checks if calls have come since."""
        if self._end_step is not None:
            return
        journal = self.session.journal
        self._end_step, self._end_event = len(journal.entries), len(journal.events)
        if self._fewest_calls_checked in (None, len(self.entries)):
            return
        finished = self.finished()
        try:
            for check in self.passed_checks:
                check(Expect(finished, Run(finished)))
        except CheckFailed as error:
            raise type(error)(
                f"{error}\nThat check passed when turn {self.number} returned, but more calls followed. They "
                "came from work that the turn left running, or from a call outside `chat.turn`."
            ) from None

    def finished(self) -> FinishedRun:
        """Return the turn so far, in the form of a finished run."""
        session, parts = self.session, self.session.pipeline.parts
        with entered(OUTSIDE):
            journal = self._journal()
        result = RunResult(journal, "pass", None, is_sound=True)
        path, output, error = session.storage.journal_file.path, self.result.output, self.result.error
        return FinishedRun(
            session.spec,
            result,
            output,
            error,
            path,
            parts.scrubber,
            parts.tool_registry,
            self._journal_check,
        )

    def _journal_check(self, checked: Checked) -> None:
        session, checked = self.session, replace(checked, turn=self.number)
        if session.journal.ended:
            note_after_end(session.journal, session.storage.journal_file.path, checked)
        else:
            with entered(OUTSIDE):
                session.pipeline.note(checked)

    def _journal(self) -> Journal:
        session, whole, entries = self.session, self.session.journal, self.entries
        events = whole.events[self._first_event : self._end_event]
        output = session.pipeline.parts.scrubber.json(self.described)
        ended = Ended(self.returned_at or session.now(), "completed", "the turn returned", output)
        outcome = session.spec.options.outcome
        if any(isinstance(event, Stopped) for event in events):
            ended = replace(ended, status="stopped", reason="it was stopped")
        elif error := self.result.error:
            ended = replace(ended, status="failed", reason=f"the agent raised {type(error).__name__}")
        elif outcome and (status := outcome([self.value])) != "completed":
            ended = replace(ended, status=status, reason=f"`outcome` calls its output {status}")
        tools_found = whole.tools_found or session.tools.summary(session.now(), whole)
        not_effects = tools_found.not_effects if tools_found else ()
        return replace(
            whole,
            events=events,
            entries=_Steps(entries, whole.entries),
            effects=[entry for entry in entries if entry.call.change and entry.index not in not_effects],
            tools_found=tools_found,
            baseline=None,
            ended=ended,
            judged=None,
        )


class _Steps(list[Entry]):
    """A turn's entries. A subscript is still a step of the whole run, as in `entries[entry.parent]`."""

    def __init__(self, own: list[Entry], whole: list[Entry]) -> None:
        super().__init__(own)
        self._whole = whole

    def __getitem__(self, key: SupportsIndex | slice) -> Any:
        return self._whole[key] if isinstance(key, int) and key >= 0 else super().__getitem__(key)


class Turn:
    """One turn of a conversation, as `Conversation.turn` returns it."""

    def __init__(self, log: TurnLog) -> None:
        self._log = log
        log.returned_at = log.session.now()

    @property
    def output(self) -> Any:
        """What the turn's function returned. An iterator is read into a list.

        If a sweep's fault made the turn raise, there is no output, and reading it ends the conversation.
        """
        session = self._log.session
        if self.error is not None and session.spec.mode.is_in_sweep and not session.owner.closed:
            raise RunEnded
        return self._log.result.output

    @property
    def error(self) -> BaseException | None:
        """The agent's exception after a fault. With no fault, `Conversation.turn` raises it instead."""
        return self._log.result.error

    @property
    def faulted(self) -> bool:
        """Whether a fault was injected in this turn."""
        return self._log.is_faulted

    @property
    def exchanges(self) -> list[Exchange]:
        """The turn's calls, in order."""
        return Run(self._log.finished()).exchanges

    @property
    def effects(self) -> list[Exchange]:
        """The effects that the turn attempted."""
        return Run(self._log.finished()).effects

    @property
    def spend(self) -> Decimal | None:
        """What the turn would cost with every call live, in USD. None if a usage or a price is unknown."""
        return Run(self._log.finished()).spend

    @property
    def expect(self) -> Expect:
        """The checks on this turn's output and calls, as assertions that can be chained."""
        return _TurnExpect(self._log, self)

    def __repr__(self) -> str:
        return f"<Turn {self._log.number}, {len(self._log.entries)} exchanges>"


class _TurnExpect(Expect):
    """An `Expect` whose public methods all go through `_apply`."""

    def __init__(self, log: TurnLog, turn: Turn) -> None:
        super().__init__(log.finished(), turn)
        self._log = log

    def _apply(self, name: str, *args: Any, **kwargs: Any) -> "_TurnExpect":
        log = self._log
        if name not in _ON_A_GOOD_RUN | _ON_ANY_RUN:
            raise UsageError(
                f"{name} judges a whole run, not a turn. Use chat.run.expect.{name}() after the `with` block."
            )
        forbids_a_call = name == "never_called" or kwargs.get("times") == 0
        is_swept = log.session.spec.mode.is_in_sweep and log.is_faulted
        if is_swept and name in _ON_A_GOOD_RUN and not forbids_a_call:
            return self

        if name == "judged":
            return self._judge_when_ended(*args, **kwargs)

        def check(expect: Expect) -> None:
            getattr(Expect, name)(expect, *args, **kwargs)

        # Tools are discovered at the first model call, so until then a tool's name means nothing.
        if not forbids_a_call or log.session.journal.entries:
            with _naming_turn(log.number):
                check(self)
        if name in _ON_CALLS:
            log.note_check(check, len(self._journal.entries))
        return self

    def _judge_when_ended(
        self, rubric: str, *, ask: Callable[[str], object], of: Callable[[Any], object] | None = None
    ) -> "_TurnExpect":
        log, value = self._log, output_of(self._journal) if of is None else of(self._run)

        def judgement(run: FinishedRun) -> None:
            with _naming_turn(log.number):
                Expect(run, None).judged(rubric, ask=ask, of=lambda _: value)

        if log.run is None:
            log.judgements.append(judgement)
        else:
            judgement(log.run)
        return self


@contextmanager
def _naming_turn(number: int) -> Iterator[None]:
    try:
        yield
    except CheckFailed as error:
        error.args = (f"{error}\n(in turn {number})",)
        raise


def _through_apply(name: str) -> Callable[..., Any]:
    @wraps(getattr(Expect, name))
    def method(self: _TurnExpect, *args: Any, **kwargs: Any) -> _TurnExpect:
        return self._apply(name, *args, **kwargs)

    return method


for _name in vars(Expect):
    if not _name.startswith("_"):
        setattr(_TurnExpect, _name, _through_apply(_name))
