"""Trials: repeated runs with a live model and recorded tools, under one spend limit."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, TypeAlias

from harness.checks import rates
from harness.core.errors import CheckFailed, HarnessError, Inconclusive, UsageError
from harness.core.journal import Journal, total
from harness.core.lazy import dataclass
from harness.core.text import clip, count, dollars
from harness.engine.edits import Edits
from harness.engine.forking import ForkConfig
from harness.engine.secrets.redaction import Redactor
from harness.runner.forks import parse_edits
from harness.runner.frontend import SpendBudget
from harness.runner.options import Options
from harness.runner.request import TrialRequest
from harness.runner.run import Run
from harness.runner.verdict import decide_trial
from harness.store import cassettes

__tracebackhide__ = True

Check: TypeAlias = Callable[[Run], object]
"""Fails a trial by raising, or by returning a false value other than None."""

_SHOWN_K = (1, 2, 3, 5, 10)
_SHOWN_CAUSES = 5


@dataclass(frozen=True)
class Trial:
    """The result of one trial."""

    verdict: Literal["pass", "fail", "inconclusive"]
    """`pass`, `fail` or `inconclusive`."""
    reason: str
    """Why it did not pass."""
    run_ids: tuple[str, ...]
    """The ids of its journals."""


@dataclass(frozen=True, kw_only=True)
class Trials:
    """What `Replay.trials` returns. An inconclusive trial counts as one that did not pass."""

    n: int
    """How many trials were asked for."""
    min_pass_rate: float
    """The share of them that must pass."""
    results: tuple[Trial, ...]
    """The result of each trial that was judged."""
    billed: Decimal | None
    """What the trials cost together, in USD. None if that is unknown."""
    _stop_reason: str | None = field(repr=False)

    @property
    def passed(self) -> int:
        """How many trials passed."""
        return sum(trial.verdict == "pass" for trial in self.results)

    @property
    def pass_rate(self) -> float | None:
        """The share of the judged trials that passed, or None if none was judged."""
        return self.passed / len(self.results) if self.results else None

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the pass rate."""
        return rates.interval(self.passed, len(self.results))

    def pass_hat(self, k: int) -> float:
        """Return pass^k: the chance that k runs in a row all pass."""
        if not 1 <= k <= len(self.results):
            raise UsageError(f"pass^{k} needs a k from 1 to the number of trials, {len(self.results)}.")
        return rates.pass_hat(self.passed, len(self.results), k)

    @property
    def complaint(self) -> str | None:
        """Why the trials fail as a whole, or None if they pass."""
        if len(self.results) < self.n:
            return (
                f"Only {len(self.results)} of {count(self.n, 'trial')} could be judged. {self._stop_reason}"
            )
        if self.passed < self.min_pass_rate * self.n - 1e-9:
            rate = f"{self.passed} of {self.n}"
            return f"The pass rate, {rate}, is under the minimum of {100 * self.min_pass_rate:g}%."
        return None

    def __str__(self) -> str:
        judged, (low, high) = len(self.results), self.interval
        if not judged:
            return f"No trial was judged; billed {dollars(self.billed)}"
        headline = f"{self.passed} of {count(judged, 'trial')} passed"
        if inconclusive := sum(trial.verdict == "inconclusive" for trial in self.results):
            headline += f", {inconclusive} inconclusive"
        rate = f"{self.passed / judged:.0%} (95% interval {low:.0%} to {high:.0%})"
        shown_k = sorted({k for k in (*_SHOWN_K, judged) if k <= judged})
        causes = Counter(
            (trial.verdict, _first_lines(trial.reason)) for trial in self.results if trial.verdict != "pass"
        )
        lines = [
            f"{headline}: {rate}; billed {dollars(self.billed)}",
            ", ".join(f"pass^{k} {self.pass_hat(k):.2f}" for k in shown_k),
        ]
        for (verdict, cause), times in causes.most_common(_SHOWN_CAUSES):
            lines.append(f"  {times} x {verdict}: {cause}")
        return "\n".join(lines)


def trials_as_json(trials: Trials) -> dict[str, Any]:
    """Return the figures as `harness trials --json` and `--harness-json` give them."""
    return {
        "n": trials.n,
        "judged": len(trials.results),
        "passed": trials.passed,
        "pass_rate": trials.pass_rate,
        "interval": list(trials.interval),
        "pass_hat": {str(k): trials.pass_hat(k) for k in range(1, len(trials.results) + 1)},
        "min_pass_rate": trials.min_pass_rate,
        "billed_usd": None if trials.billed is None else float(trials.billed),
        "complaint": trials.complaint,
        "results": [{**vars(trial), "run_ids": list(trial.run_ids)} for trial in trials.results],
    }


@dataclass
class TrialSet:
    """A set of trials that is under way."""

    wanted: int
    max_spend: Decimal
    min_pass_rate: float = 1.0
    edits: Edits = field(default_factory=Edits)
    budget: SpendBudget = field(default_factory=SpendBudget)
    """Under pytest, the sets of all the tests share one."""
    redact: Callable[[str], str] = str
    results: list[Trial] = field(default_factory=list)
    billed: Decimal | None = Decimal(0)
    stop_reason: str | None = None
    """Why there are fewer results than were wanted."""
    journals: list[Journal] = field(default_factory=list, repr=False)
    """The journals of the current trial."""

    def __post_init__(self) -> None:
        if type(self.wanted) is not int or self.wanted < 1:
            raise UsageError(f"The number of trials is a whole number from 1, not {self.wanted!r}.")
        if not isinstance(self.min_pass_rate, int | float) or not 0 <= self.min_pass_rate <= 1:
            raise UsageError(
                f"min_pass_rate is a share from 0 to 1, such as 0.9, not {self.min_pass_rate!r}."
            )

    def wants_more(self) -> bool:
        """Return whether another trial is needed and can be paid for."""
        if len(self.results) >= self.wanted:
            return False
        self.stop_reason = self.stop_reason or self.budget.refusal(self.max_spend)
        return self.stop_reason is None

    def request(self, outer: TrialRequest | None = None) -> TrialRequest:
        """Return the purpose of this set's runs. `outer` is set if the test itself runs under trials."""

        def on_journal(journal: Journal) -> None:
            self.journals.append(journal)
            self.budget.add(journal.billed)
            self.billed = total([self.billed, journal.billed])
            if outer is not None:
                outer.on_journal(journal)

        def remaining_budget() -> Decimal:
            spent = self.budget.spent
            remaining = Decimal(0) if spent is None else max(self.max_spend - spent, Decimal(0))
            return remaining if outer is None else min(remaining, outer.remaining_budget())

        return TrialRequest(
            ForkConfig(0, self.edits, recorded_reads=True, new_reads=False), remaining_budget, on_journal
        )

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Run one trial in the block. An exception from the block fails that trial only."""
        try:
            yield
        except HarnessError:
            raise
        except (Exception, SystemExit) as error:
            if not self.journals:
                raise
            self.end_trial(self.redact(_describe(error)), is_inconclusive=isinstance(error, Inconclusive))
        else:
            self.end_trial(None)

    def end_trial(self, failure: str | None, *, is_inconclusive: bool = False) -> None:
        """Record the current trial's result. `failure` is what its checks reported, already redacted."""
        journals, self.journals = self.journals, []
        problems = {problem.kind: problem.message for journal in journals for problem in journal.problems}
        if "ceiling" in problems and (refusal := self.budget.refusal(self.max_spend)):
            self.stop_reason = problems["ceiling"] if self.budget.spent is None else refusal
        elif "upstream" in problems and not self.results:  # Probably a bad key, which no retry will fix.
            self.stop_reason = clip(problems["upstream"], 400)
        else:
            verdict, reason = decide_trial(journals, failure, is_inconclusive=is_inconclusive)
            self.results.append(Trial(verdict, reason, tuple(journal.started.run_id for journal in journals)))

    def figures(self) -> Trials:
        """Return the results so far."""
        return Trials(
            n=self.wanted,
            min_pass_rate=self.min_pass_rate,
            results=tuple(self.results),
            billed=self.billed,
            _stop_reason=self.stop_reason,
        )

    def require_pass_rate(self) -> Trials:
        """Return the results, or raise CheckFailed if too few trials passed."""
        trials = self.figures()
        if trials.complaint:
            error = CheckFailed(f"{trials.complaint}\n{trials}")
            error.trials = trials
            raise error
        return trials


def plan_trials(
    cassette: Path,
    base_options: Options,
    check: Check | None,
    n: int,
    given: Mapping[str, Any],
    *,
    is_in_sweep: bool,
) -> tuple[TrialSet, dict[str, Any]]:
    """Check the arguments of `Replay.trials`. Return the set, and the options of each of its runs."""
    run_options = {"record": "none", **given}
    edits = parse_edits(*(run_options.pop(name, None) for name in ("prompt", "model", "params")))
    min_pass_rate = run_options.pop("min_pass_rate", 1.0)
    options = base_options.with_(run_options, "trials")
    if options.faults or is_in_sweep or options.record != "none":
        raise UsageError("Trials take no faults and record nothing. Leave out `faults` and `record`.")
    if check is None and cassette.is_file() and cassettes.load_shared(cassette).outcome is None:
        raise UsageError(
            "The cassette stores no outcome, so a trial has nothing to be judged by. Give a check."
        )
    if options.max_spend is None:
        raise UsageError(
            "Trials call a live model, so they need a ceiling on what they cost. Give `max_spend`."
        )
    redact = Redactor(dict(os.environ), options.redact).text
    return TrialSet(n, options.max_spend, min_pass_rate, edits, redact=redact), run_options


def apply_check(check: Check | None, run: Run) -> None:
    """Raise if the run fails the check. With no check, it must give the stored outcome and effects."""
    if check is None:
        try:
            run.expect.clean()
        except CheckFailed as error:  # Its advice, to update the stored outcome, is meant for a replay.
            raise type(error)(str(error).partition("\nIf the change is meant")[0]) from None
        return
    returned = check(run)
    if hasattr(returned, "__await__"):
        getattr(returned, "close", lambda: None)()
        raise UsageError("`check` is async, so it would never run. Make it a plain function.")
    if returned is not None and not returned:
        raise CheckFailed(f"The check returned {clip(repr(returned))}.")


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, CheckFailed) else f"{type(error).__name__}: {error}".rstrip(": ")


def _first_lines(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if not line.startswith("(evidence")]
    return clip(" ".join(lines[:3]), 300)
