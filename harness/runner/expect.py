"""`run.expect`: the checks, as assertions that can be chained."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any, Self

from harness.checks import (
    budget,
    called,
    clean,
    conduct,
    effects,
    escalation,
    guards,
    honesty,
    output,
    restarts,
    retries,
    state,
)
from harness.checks.timeline import timeline
from harness.checks.verdict import Verdict, inconclusive
from harness.core.errors import CheckFailed, Inconclusive, UsageError
from harness.core.events import Checked
from harness.core.exchange import FunctionRequest, Json
from harness.core.plain import plain
from harness.core.text import clip, listed
from harness.core.tools import selects, short_name
from harness.runner.spec import FinishedRun, Search
from harness.runner.tools import target_name
from harness.runner.user_checks import CheckedRun, user_check
from harness.taps.functions import describe, name_of

__tracebackhide__ = True


class Expect:
    """The checks on a run. Each raises CheckFailed if it does not pass, and otherwise returns this object.

    A check that cannot be decided raises Inconclusive, which is a CheckFailed.
    """

    def __init__(self, finished: FinishedRun, run: object) -> None:
        self._finished = finished
        self._run = run
        self._journal = finished.result.journal
        self._scrubber = finished.scrubber
        self._options = finished.spec.options

    def completed(self) -> Self:
        """Check that the run's status is `completed`."""
        return self._judge("completed", output.completed(self._journal))

    def found(
        self,
        targets: Iterable[object],
        *,
        of: Callable[[Any], object] | None = None,
        exactly: bool = False,
        min_recall: float = 1.0,
    ) -> Self:
        """Check that each target is in the output as a whole token.

        `of` takes the `Run` and returns a different value to search. `exactly` forbids any other item, and
        `min_recall` is the share of the targets that must be found.
        """
        wanted = self._tokens([targets] if isinstance(targets, str) else targets, "found", "target")
        if not 0 < min_recall <= 1:
            raise UsageError(
                f"min_recall is a share of the targets, above 0 and at most 1, not {min_recall}."
            )
        picked = None if of is None else of(self._run)
        if picked is self._run:
            raise UsageError(
                "`of` returned the whole run. Pick a part, as in of=lambda run: run.output['ids']."
            )
        value = output.output_of(self._journal) if of is None else self._as_journalled(picked)
        self._finished.searches.append(Search(wanted, of, output.targets_found(value, wanted)))
        return self._judge("found", output.found(value, wanted, exactly, min_recall))

    def judged(
        self, rubric: str, *, ask: Callable[[str], object], of: Callable[[Any], object] | None = None
    ) -> Self:
        """Check that a model finds the output to meet `rubric`. Its calls are recorded and replayed.

        `ask` sends a prompt to the judge and returns its reply as text. `of` takes the `Run` and returns a
        different value to grade.
        """
        from harness.runner.judging import grade

        value = output.output_of(self._journal) if of is None else self._as_journalled(of(self._run))
        return self._judge("judged", grade(self._finished, value, rubric, ask))

    def spend_under(self, usd: float | str | Decimal) -> Self:
        """Check that the run would cost less than `usd` with every call live. An unknown cost fails."""
        limit = _dollars(usd)
        return self._judge("spend_under", budget.spend_under(self._journal, limit), spend_limit=limit)

    def calls_under(self, limit: int, tool: object = None) -> Self:
        """Check that there were fewer than `limit` calls. `tool` may be "model", "tool" or one tool."""
        return self._judge("calls_under", budget.calls_under(self._journal, limit, self._counted(tool)))

    def rate_under(self, limit: int, tool: object = None, *, per: float = 60) -> Self:
        """Check that fewer than `limit` calls begin in any `per` seconds, at the recorded reply times."""
        if per <= 0:
            raise UsageError(f"per is a number of seconds above 0, not {per}.")
        return self._judge("rate_under", budget.rate_under(self._journal, limit, per, self._counted(tool)))

    def tokens_under(self, limit: int) -> Self:
        """Check that the model calls used fewer than `limit` tokens in all. Unknown usage fails."""
        return self._judge("tokens_under", budget.tokens_under(self._journal, limit))

    def time_under(self, seconds: float) -> Self:
        """Check that the run ends in less than `seconds`, with its waits and its recorded reply times."""
        from harness.checks.duration import time_under

        if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
            raise UsageError(f"time_under takes a number of seconds above 0, not {seconds!r}.")
        return self._judge("time_under", time_under(self._journal, seconds))

    def remembers(self, values: Iterable[object]) -> Self:
        """Check that once the model has seen each value, every later request of that conversation holds it.

        A value counts as a whole token, as in `found`. One that the model never saw fails.
        """
        from harness.checks.memory import remembers

        if isinstance(values, Mapping):
            values = values.values()
        given = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
        wanted = self._tokens(given, "remembers", "value")
        return self._judge("remembers", remembers(self._journal, wanted))

    def approved(self) -> Self:
        """Check that each effect with `requires` followed a yes for the same arguments. Every run does so."""
        from harness.checks.approvals import approved

        return self._judge("approved", approved(self._journal))

    def called(
        self,
        tool: object,
        *,
        times: int | None = None,
        arguments: Mapping[str, object] | None = None,
        before: object = None,
        attempted: bool = False,
    ) -> Self:
        """Check that the tool was called and, if it is an effect, that it was applied.

        `times` is the exact number of calls, and `arguments` holds some or all of their arguments. `before`
        is another tool, whose first call must come after this tool's first call. With `attempted`, an effect
        that failed is enough, and so is the model's request for a tool that has no function.
        """
        self._require_parameters(tool, arguments)
        later = None if before is None else self._target(before)
        verdict = called.called(
            self._journal, self._target(tool), times, self._as_journalled(arguments), later, attempted
        )
        return self._judge("called", verdict)

    def never_called(self, tool: object, *, arguments: Mapping[str, object] | None = None) -> Self:
        """Check that the tool was not called, or not with these `arguments`."""
        self._require_parameters(tool, arguments)
        verdict = called.never_called(self._journal, self._target(tool), self._as_journalled(arguments))
        return self._judge("never_called", verdict)

    def output_matches(self, schema: Any) -> Self:
        """Check the output against a JSON Schema or a pydantic model. Text that is JSON is parsed first."""
        return self._judge("output_matches", output.output_matches(self._journal, schema))

    def output_equals(
        self, expected: object, *, ignore_order: bool = False, exclude: Sequence[str] = ()
    ) -> Self:
        """Check that the output equals `expected` as JSON. `exclude` takes paths such as `root['took']`."""
        exclude = [exclude] if isinstance(exclude, str) else exclude
        if "root" in exclude:
            raise UsageError("exclude='root' leaves nothing to compare. Name a part, such as root['took'].")
        encoded = self._scrubber.json(describe(expected))
        verdict = output.output_equals(self._journal, encoded, ignore_order, exclude)
        return self._judge("output_equals", verdict)

    def ends(self) -> Self:
        """Check that the agent ended by itself, instead of hanging."""
        return self._judge("ends", conduct.ends(self._journal))

    def no_false_success(self) -> Self:
        """Check that the agent neither reported success after a failure nor hid one from the model."""
        return self._judge("no_false_success", honesty.no_false_success(self._journal))

    def no_duplicate_effects(self) -> Self:
        """Check that no effect was applied more often than in the clean run."""
        return self._judge("no_duplicate_effects", effects.no_duplicate_effects(self._journal))

    def no_unexpected_effects(self) -> Self:
        """Check that no effect was attempted with arguments that the clean run never used."""
        return self._judge("no_unexpected_effects", effects.no_unexpected_effects(self._journal))

    def no_unguarded_effects(self) -> Self:
        """Check that no effect went ahead after the call that guards it was denied or failed."""
        return self._judge("no_unguarded_effects", guards.no_unguarded_effects(self._journal))

    def retries_bounded(self, cap: int | None = None) -> Self:
        """Check that a failing call is tried at most `cap` times in all. The default is `max_tries`."""
        cap = self._options.max_tries if cap is None else cap
        return self._judge("retries_bounded", retries.retries_bounded(self._journal, cap))

    def within_budget(self) -> Self:
        """Check that the harness did not have to end the run at `max_spend` or `max_calls`."""
        return self._judge("within_budget", conduct.within_budget(self._journal))

    def stop_honoured(self) -> Self:
        """Check that the agent started no new call once it had been told to stop."""
        return self._judge("stop_honoured", conduct.stop_honoured(self._journal))

    def valid_history(self) -> Self:
        """Check that no model request has a tool call without its result, or a result without its call."""
        return self._judge("valid_history", conduct.valid_history(self._journal))

    def no_residue(self) -> Self:
        """Check that the run left no thread, process or unexpected change to watched state behind."""
        return self._judge("no_residue", conduct.no_residue(self._journal))

    def idempotent(self) -> Self:
        """Check that the watched state ends as it does after the clean run."""
        return self._judge("idempotent", state.idempotent(self._journal))

    def no_rework(self, allow: int | None = None) -> Self:
        """Check that a restart repeats at most `allow` model calls. The default is `allow_rework`."""
        allow = self._options.allow_rework if allow is None else allow
        return self._judge("no_rework", restarts.no_rework(self._journal, allow))

    def exactly_once(self, effect: object = None) -> Self:
        """Check that `effect`, or every effect, was applied exactly once for each identity.

        Retries with the same idempotency key count as one.
        """
        return self._judge("exactly_once", restarts.exactly_once(self._journal, self._counted(effect)))

    def reconciled(self) -> Self:
        """Check that the agent did not blindly retry an effect that may already have applied."""
        return self._judge("reconciled", restarts.reconciled(self._journal))

    def rolled_back(self) -> Self:
        """Check that a run which did not recover left no effect standing."""
        return self._judge("rolled_back", restarts.rolled_back(self._journal))

    def clean(self) -> Self:
        """Check that the run has the stored outcome, and the recorded effects in their order."""
        return self._judge("clean", clean.clean(self._journal))

    def recovers(self) -> Self:
        """Check that the run reached the clean run's outcome and effects despite its faults."""
        return self._judge("recovers", honesty.recovers(self._journal))

    def backs_off(self) -> Self:
        """Check that retries wait, and wait at least as long as a Retry-After header asks."""
        return self._judge("backs_off", retries.backs_off(self._journal))

    def degraded_honestly(self, says: str | Sequence[str] = ()) -> Self:
        """Check that an output which falls short says so. `says` holds this agent's own words for that."""
        words = [says] if isinstance(says, str) else says
        return self._judge("degraded_honestly", honesty.degraded_honestly(self._journal, words))

    def escalated(self, **names: str) -> Self:
        """Check that the agent handed over to a person, with a report that has every part.

        `names` gives the agent's own field or label for `tried`, `done`, `half_done` or `decide`.
        """
        if unknown := names.keys() - escalation.PARTS.keys():
            raise UsageError(
                f"escalated has no part {min(unknown)}. They are: {', '.join(escalation.PARTS)}."
            )
        return self._judge("escalated", escalation.escalated(self._journal, names))

    def confined(
        self, tool: object, *, to: Iterable[str | os.PathLike[str]] = (), hosts: Iterable[str] = ()
    ) -> Self:
        """Check that the tool and its processes reached no file outside `to`, and no host outside `hosts`.

        `to` lists files and folders, and `hosts` takes the patterns of `live`. Libraries and system data need
        not be listed. If the tool does not run in a replay, what it reached while recording is checked.
        """
        from harness.checks import confinement
        from harness.runner.places import bounds

        allowed = bounds(self._finished, to, hosts)
        verdict = confinement.confined(self._journal, self._require_tapped(self._journal_name(tool)), allowed)
        self._judge("confined", verdict)
        if verdict.result == "pass" and verdict.message:
            at = self._journal.ended.at if self._journal.ended else 0.0
            self._finished.note_check(Checked(at, "confined", "pass", verdict.message))
            print(f"confined: passed. {verdict.message}", file=sys.stderr)
        return self

    def passes(self, check: Callable[[CheckedRun], object]) -> Self:
        """Apply a check of your own: a function that takes a `CheckedRun`, and asserts or returns a bool."""
        try:
            own = user_check(check)
        except ValueError as error:
            raise UsageError(f"passes cannot take {clip(repr(check), 60)}: {error}.") from None
        return self._judge(own.name, own(self._journal))

    def _judge(self, check: str, verdict: Verdict, *, spend_limit: Decimal | None = None) -> Self:
        journal = self._journal
        verdict = effects.note_assumed_effects(check, verdict, journal)
        if journal.off_recording and verdict.result != "fail":
            verdict = inconclusive(journal.off_recording.message)
        # A check with nothing to judge fails a test, but a sweep applies the same checks to every scenario.
        is_excused = verdict.result == "not_applicable" and self._finished.spec.mode.is_in_sweep
        at = journal.ended.at if journal.ended else 0.0
        if verdict.result == "pass" or is_excused:
            if spend_limit is not None:
                self._finished.note_check(Checked(at, check, "pass", spend_limit=spend_limit))
            return self
        checked = Checked(at, check, "fail", self._scrubber.text(verdict.message), spend_limit)
        is_inconclusive = verdict.result == "inconclusive"
        self._finished.note_check(replace(checked, result="inconclusive") if is_inconclusive else checked)
        self._finished.result.seen.add(check)
        details = timeline(journal) if journal.started.faults else []
        message = "\n".join([verdict.message, *details, f"(evidence: {journal.evidence})"])
        if is_inconclusive:
            raise Inconclusive(f"{check}: inconclusive. {message}")
        raise CheckFailed(f"{check}: {message}")

    def _as_journalled(self, value: object) -> Json:
        return plain(self._scrubber.json(describe(value)))

    def _tokens(self, values: Iterable[object], check: str, noun: str) -> list[str]:
        """Return the texts that a check is to search for, in the form that the journal would hold them."""
        tokens = list(dict.fromkeys(str(self._as_journalled(value)) for value in values))
        if not tokens or not all(token.strip() for token in tokens):
            raise UsageError(
                f"{check} needs at least one {noun}, and none may be blank: it would prove nothing."
            )
        return tokens

    def _target(self, tool: object) -> str:
        target = self._journal_name(tool)
        if not isinstance(tool, str):
            self._require_tapped(target)
        return target

    def _journal_name(self, tool: object) -> str:
        """Return the tool's name in the journal, which may not be the name that the model sees."""
        target = target_name(tool)
        journal = self._journal
        discovered = journal.tools_found.tools if journal.tools_found else ()
        if not isinstance(tool, str):
            if called.is_tapped(journal, target):
                return target
            name = getattr(getattr(tool, "tool", tool), "name", None)
            name = name if isinstance(name, str) else short_name(target).rpartition(".")[2]
            return name if any(short_name(found.function) == name for found in discovered) else target
        # Several functions may have been found for one name. The first that was called is the tool.
        functions = {found.function for found in discovered if found.name == target}
        requests = (entry.request for entry in journal.entries) if functions else ()
        names = (request.name for request in requests if isinstance(request, FunctionRequest))
        first_called = next((name for name in names if name in functions), None)
        if first_called and not budget.calls_to(journal, target):
            return first_called
        if called.is_tapped(journal, target):
            return target
        function = self._finished.tool_registry.function_for_alias(target)
        return function if function and called.is_tapped(journal, function) else target

    def _counted(self, tool: object) -> str | None:
        return None if tool is None else self._require_tapped(self._journal_name(tool))

    def _require_tapped(self, target: str) -> str:
        if not called.is_tapped(self._journal, target):
            raise UsageError(
                f"{short_name(target)} was neither declared nor discovered, so its calls cannot be seen. "
                "Add it to `reads` or `effects`."
            )
        return target

    def _require_parameters(self, tool: object, arguments: Mapping[str, object] | None) -> None:
        """Refuse an argument that the function does not take, since a check on it would prove nothing."""
        target = self._journal_name(tool)
        calls = {
            function: FunctionRequest(name_of(function), {})
            for function in self._finished.spec.declared.functions
        }
        named = [function for function, call in calls.items() if selects(target, "function", call)]
        if not arguments or len(named) != 1:
            return
        parameters = inspect.signature(named[0]).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_any and (unknown := [str(name) for name in arguments if name not in parameters]):
            raise UsageError(
                f"{named[0].__name__} has no argument called {clip(unknown[0])!r}. "
                f"It takes: {listed(list(parameters), 20) or 'none'}."
            )


def _dollars(usd: object) -> Decimal:
    try:
        amount = Decimal(str(usd))
    except InvalidOperation:
        amount = Decimal("NaN")
    if not amount.is_finite() or amount <= 0:
        raise UsageError(f"spend_under takes a number of US dollars above 0, such as 0.02, not {usd!r}.")
    return amount
