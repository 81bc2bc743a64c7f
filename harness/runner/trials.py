"""Equivalent replay: trials of a live model with recorded tools, under one spend ceiling."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from decimal import Decimal

from harness.checks.effects import no_duplicate_effects
from harness.core.errors import CheckFailed, HarnessError, Inconclusive, UsageError
from harness.core.journal import Journal
from harness.core.text import clip, dollars
from harness.engine.edits import Edits
from harness.engine.forking import Course
from harness.runner.experiments.departures import Departure
from harness.runner.experiments.figures import Trial, Trials
from harness.runner.host import Host, Purse
from harness.runner.run import Run

__tracebackhide__ = True

Check = Callable[[Run], object]


@dataclass
class TrialSet:
    """Trials that are under way."""

    wanted: int
    max_spend: Decimal
    min_pass_rate: float = 1.0
    edits: Edits = field(default_factory=Edits)
    purse: Purse = field(default_factory=Purse)
    """Several sets may share one."""
    results: list[Trial] = field(default_factory=list)
    paid: Decimal | None = Decimal(0)
    stopped: str | None = None
    """Why there are fewer results than were wanted."""
    journals: list[Journal] = field(default_factory=list, repr=False)
    """Of the trial that is under way."""

    def __post_init__(self) -> None:
        if type(self.wanted) is not int or self.wanted < 1:
            raise UsageError(f"The number of trials is a whole number from 1, not {self.wanted!r}.")
        if not isinstance(self.min_pass_rate, int | float) or not 0 <= self.min_pass_rate <= 1:
            raise UsageError(
                f"min_pass_rate is a share from 0 to 1, such as 0.9, not {self.min_pass_rate!r}."
            )

    def figures(self) -> Trials:
        return Trials(
            n=self.wanted,
            min_pass_rate=self.min_pass_rate,
            results=tuple(self.results),
            billed=self.paid,
            _stopped=self.stopped,
        )

    def wants_more(self) -> bool:
        if len(self.results) < self.wanted and self.stopped is None:
            self.stopped = self._out_of_money()
        return len(self.results) < self.wanted and self.stopped is None

    def hosted(self, host: Host) -> Host:
        """Under which a run with no faults is a trial."""

        def on_run(journal: Journal) -> None:
            if journal.started.mode == "trial":
                self.journals.append(journal)
                self.purse.add(billed := journal.billed)
                self.paid = None if billed is None or self.paid is None else self.paid + billed
            host.on_run(journal)

        def left() -> Decimal | None:
            """A test that has trials of its own may itself be under trials."""
            return host.departure.ceiling(self._left()) if host.departure else self._left()

        course = Course(0, self.edits, recorded_reads=True, new_reads=False)
        return replace(host, departure=Departure(course, left=left), on_run=on_run, update=False)

    def judge(self, failure: str | None, *, is_open: bool = False) -> None:
        """Ends a trial. `failure` is what its checks said, already redacted."""
        journals, self.journals = self.journals, []
        problems = {one.kind: one.message for journal in journals for one in journal.problems}
        if "ceiling" in problems and (reason := self._out_of_money()):
            self.stopped = reason if self.purse.paid is not None else problems["ceiling"]
        elif "upstream" in problems and not self.results:
            self.stopped = clip(problems["upstream"], 400)
        else:
            # The journal comes first: a test may have caught what the run raised.
            off = next((one.off_recording.message for one in journals if one.off_recording), None)
            open_ = problems.get("upstream") or off or (failure if is_open else None)
            own = None if failure is None else failure or "It failed, and gave no reason."
            failure = _repeat_in(journals) or own or next(iter(problems.values()), None)
            ids = tuple(one.started.run_id for one in journals)
            if open_:
                self.results.append(Trial("inconclusive", open_, ids))
            else:
                self.results.append(Trial("pass" if failure is None else "fail", failure or "", ids))

    @contextmanager
    def judged(self, redact: Callable[[str], str]) -> Iterator[None]:
        try:
            yield
        except HarnessError:
            raise
        except (Exception, SystemExit) as error:
            if not self.journals:
                raise
            self.judge(redact(_words_of(error)), is_open=isinstance(error, Inconclusive))
        else:
            self.judge(None)

    def gate(self) -> Trials:
        trials = self.figures()
        if trials.complaint:
            error = CheckFailed(f"{trials.complaint}\n{trials}")
            error.trials = trials
            raise error
        return trials

    def _left(self) -> Decimal:
        return Decimal(0) if self.purse.paid is None else max(self.max_spend - self.purse.paid, Decimal(0))

    def _out_of_money(self) -> str | None:
        if self.purse.paid is None:
            return (
                f"The ceiling of {dollars(self.max_spend)} cannot be held, as a cost is unknown. "
                f"Give `prices`."
            )
        if self.purse.paid < self.max_spend:
            return None
        return (
            f"They have cost {dollars(self.purse.paid)}, which reaches the ceiling of "
            f"{dollars(self.max_spend)}. Raise `max_spend`, or ask for fewer."
        )


def ceiling_of(max_spend: Decimal | None) -> Decimal:
    if max_spend is None:
        raise UsageError(
            "Trials call a live model, so they need a ceiling on what they cost. Give `max_spend`."
        )
    return max_spend


def apply(check: Check | None, run: Run) -> None:
    """With no check of the user's, a trial has to give the stored outcome and the recorded effects."""
    if check is None:
        try:
            run.expect.clean()
        except CheckFailed as error:  # Its advice, to refresh the stored outcome, is for a replay.
            raise type(error)(str(error).partition("\nIf the change is meant")[0]) from None
        return
    said = check(run)
    if hasattr(said, "__await__"):
        getattr(said, "close", lambda: None)()
        raise UsageError("`check` is async, so it would never run. Make it a plain function.")
    if said is not None and not said:
        raise CheckFailed(f"The check returned {clip(repr(said))}.")


def _words_of(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}".rstrip(": ")


def _repeat_in(journals: list[Journal]) -> str | None:
    """Whatever the checks are: a replay would have failed for the call too many."""
    verdicts = map(no_duplicate_effects, journals)
    return next((f"no_duplicate_effects: {one.message}" for one in verdicts if one.result == "fail"), None)
