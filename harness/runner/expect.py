"""`run.expect`: the checks, as assertions that chain."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, Self

from harness.checks import (
    budget,
    called,
    conduct,
    effects,
    hand_over,
    honesty,
    output,
    restarts,
    retries,
    state,
)
from harness.checks.timeline import timeline
from harness.checks.verdict import Verdict, inconclusive
from harness.core.errors import CheckFailed, Inconclusive, UsageError
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.core.text import clip, listed
from harness.core.tools import selects, short_name
from harness.engine.secrets.scrubber import Scrubber
from harness.runner.tools import target_text
from harness.taps.functions import describe, name_of

if TYPE_CHECKING:
    from harness.runner.run import Run

__tracebackhide__ = True


class Expect:
    def __init__(self, run: "Run", journal: Journal, scrubber: Scrubber) -> None:
        self._run = run
        self._journal = journal
        self._scrubber = scrubber

    def completed(self) -> Self:
        return self._judge("completed", output.completed(self._journal))

    def found(
        self,
        targets: Iterable[object],
        *,
        of: Callable[["Run"], object] | None = None,
        exactly: bool = False,
        min_recall: float = 1.0,
    ) -> Self:
        """Each target is in the output, or in `of(run)`, as a whole token. `exactly` forbids any more."""
        given = [targets] if isinstance(targets, str) else targets
        wanted = list(dict.fromkeys(str(self._as_journalled(target)) for target in given))
        if not wanted or not all(target.strip() for target in wanted):
            raise UsageError(
                "found needs at least one target, and none may be blank: it would prove nothing."
            )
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
        self._run._note_sought(wanted, of, value)
        return self._judge("found", output.found(value, wanted, exactly, min_recall))

    def spend_under(self, usd: float | str | Decimal) -> Self:
        return self._judge("spend_under", budget.spend_under(self._journal, _dollars(usd)))

    def calls_under(self, limit: int, tool: object = None) -> Self:
        """Every exchange counts, unless `tool` narrows it to `"model"`, `"tool"` or one tool."""
        return self._judge("calls_under", budget.calls_under(self._journal, limit, self._counted(tool)))

    def rate_under(self, limit: int, tool: object = None, *, per: float = 60) -> Self:
        """Fewer than `limit` calls begin in any `per` seconds, with replies taking their recorded time."""
        if per <= 0:
            raise UsageError(f"per is a number of seconds above 0, not {per}.")
        return self._judge("rate_under", budget.rate_under(self._journal, limit, per, self._counted(tool)))

    def tokens_under(self, limit: int) -> Self:
        return self._judge("tokens_under", budget.tokens_under(self._journal, limit))

    def called(
        self,
        tool: object,
        *,
        times: int | None = None,
        arguments: Mapping[str, object] | None = None,
        before: object = None,
    ) -> Self:
        """`arguments` may be only some of them. `before` compares the first call of each."""
        self._require_parameters(tool, arguments)
        later = None if before is None else self._target(before)
        verdict = called.called(
            self._journal, self._target(tool), times, self._as_journalled(arguments), later
        )
        return self._judge("called", verdict)

    def never_called(self, tool: object, *, arguments: Mapping[str, object] | None = None) -> Self:
        self._require_parameters(tool, arguments)
        verdict = called.never_called(self._journal, self._target(tool), self._as_journalled(arguments))
        return self._judge("never_called", verdict)

    def output_matches(self, schema: Any) -> Self:
        """A JSON Schema or a pydantic model. Text that spells JSON is read as JSON."""
        return self._judge("output_matches", output.output_matches(self._journal, schema))

    def output_equals(
        self, expected: object, *, ignore_order: bool = False, exclude: Sequence[str] = ()
    ) -> Self:
        """Compared as JSON. `exclude` takes deepdiff's paths, such as `root['took']`."""
        exclude = [exclude] if isinstance(exclude, str) else exclude
        if "root" in exclude:
            raise UsageError("exclude='root' leaves nothing to compare. Name a part, such as root['took'].")
        encoded = self._scrubber.json(describe(expected))
        verdict = output.output_equals(self._journal, encoded, ignore_order, exclude)
        return self._judge("output_equals", verdict)

    def ends(self) -> Self:
        return self._judge("ends", conduct.ends(self._journal))

    def no_false_success(self) -> Self:
        return self._judge("no_false_success", honesty.no_false_success(self._journal))

    def no_duplicate_effects(self) -> Self:
        return self._judge("no_duplicate_effects", effects.no_duplicate_effects(self._journal))

    def no_unexpected_effects(self) -> Self:
        return self._judge("no_unexpected_effects", effects.no_unexpected_effects(self._journal))

    def retries_bounded(self, cap: int | None = None) -> Self:
        """`cap` counts every try of one failing call, the first included. Left out, it is `max_tries`."""
        cap = self._run._options.max_tries if cap is None else cap
        return self._judge("retries_bounded", retries.retries_bounded(self._journal, cap))

    def within_budget(self) -> Self:
        return self._judge("within_budget", conduct.within_budget(self._journal))

    def stop_honoured(self) -> Self:
        return self._judge("stop_honoured", conduct.stop_honoured(self._journal))

    def valid_history(self) -> Self:
        return self._judge("valid_history", conduct.valid_history(self._journal))

    def no_residue(self) -> Self:
        return self._judge("no_residue", conduct.no_residue(self._journal))

    def idempotent(self) -> Self:
        return self._judge("idempotent", state.idempotent(self._journal))

    def no_rework(self, allow: int | None = None) -> Self:
        """`allow` counts model calls beyond the unavoidable ones. Left out, it is `allow_rework`."""
        allow = self._run._options.allow_rework if allow is None else allow
        return self._judge("no_rework", restarts.no_rework(self._journal, allow))

    def exactly_once(self, effect: object = None) -> Self:
        """Once for each identity, repeats under one key aside. Left out, it means every effect."""
        return self._judge("exactly_once", restarts.exactly_once(self._journal, self._counted(effect)))

    def reconciled(self) -> Self:
        return self._judge("reconciled", restarts.reconciled(self._journal))

    def rolled_back(self) -> Self:
        return self._judge("rolled_back", restarts.rolled_back(self._journal))

    def clean(self) -> Self:
        """The stored outcome, and the recorded effects in their order."""
        return self._judge("clean", honesty.clean(self._journal))

    def recovers(self) -> Self:
        return self._judge("recovers", honesty.recovers(self._journal))

    def backs_off(self) -> Self:
        return self._judge("backs_off", retries.backs_off(self._journal))

    def degraded_honestly(self, says: str | Sequence[str] = ()) -> Self:
        """`says` holds the words by which this agent marks a fallback, if they are not everyday ones."""
        words = [says] if isinstance(says, str) else says
        return self._judge("degraded_honestly", honesty.degraded_honestly(self._journal, words))

    def escalated(self, **names: str) -> Self:
        """`names` gives the agent's own field or label for `tried`, `done`, `half_done` or `decide`."""
        if unknown := names.keys() - hand_over.PARTS.keys():
            raise UsageError(f"escalated has no part {min(unknown)}. They are: {', '.join(hand_over.PARTS)}.")
        return self._judge("escalated", hand_over.escalated(self._journal, names))

    def _judge(self, check: str, verdict: Verdict) -> Self:
        journal = self._journal
        if journal.off_recording and verdict.result != "fail":
            verdict = inconclusive(journal.off_recording.message)
        is_moot_in_a_sweep = verdict.result == "moot" and self._run._in_sweep
        if verdict.result == "pass" or is_moot_in_a_sweep:
            return self
        self._run._heard.add("failure")
        is_open = verdict.result == "inconclusive"
        lines = [f"{check}: {'inconclusive. ' * is_open}{verdict.message}"]
        lines += timeline(journal) if journal.started.faults else []
        raise (Inconclusive if is_open else CheckFailed)(
            "\n".join([*lines, f"(evidence: {journal.evidence})"])
        )

    def _as_journalled(self, value: object) -> Json:
        return plain(self._scrubber.json(describe(value)))

    def _target(self, tool: object) -> str:
        target = target_text(tool)
        if not isinstance(tool, str):
            self._require_tapped(target)
        return target

    def _counted(self, tool: object) -> str | None:
        return None if tool is None else self._require_tapped(target_text(tool))

    def _require_tapped(self, target: str) -> str:
        if not called.is_tapped(self._journal, target):
            raise UsageError(
                f"{short_name(target)} is not declared, so its calls cannot be seen. "
                "Add it to `reads` or `effects`."
            )
        return target

    def _require_parameters(self, tool: object, arguments: Mapping[str, object] | None) -> None:
        """No call has an argument that the function does not take, so forbidding one would prove nothing."""
        target = target_text(tool)
        calls = {one: FunctionRequest(name_of(one), {}) for one in self._run._functions}
        named = [one for one, call in calls.items() if selects(target, "function", call)]
        if not arguments or len(named) != 1:
            return
        parameters = inspect.signature(named[0]).parameters
        is_open = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        if not is_open and (unknown := [str(name) for name in arguments if name not in parameters]):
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
