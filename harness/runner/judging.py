"""Judges: `run.expect.judged` and `replay.judging()`.

Each judge is a run of its own, with its own journal, so no fault, check, gate or total of the agent's sees
its calls. Those calls are stored as one line of the cassette of the run that was judged.

| The judged run        | A request that no stored call matches                    |
|-----------------------|----------------------------------------------------------|
| A replay              | Is a miss                                                |
| A replay with a fault | Makes the scenario inconclusive                          |
| Any recording         | Goes to the live judge, and is stored                    |
| A trial               | Goes to the live judge, and is paid for from its ceiling |
"""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Literal

from harness.checks.grades import Grade, prompt_for, read_grade
from harness.checks.verdict import PASS, Verdict, fail, inconclusive, not_applicable
from harness.core.cassette import Cassette, Header, JudgeCalls, Outcome
from harness.core.changes import ChangeCause
from harness.core.errors import Inconclusive, Mismatch, UsageError
from harness.core.events import Attempt, Baseline, Graded, Problem
from harness.core.exchange import Exchange, HttpRequest, Json
from harness.core.fault import scenario_id
from harness.core.journal import Journal
from harness.core.text import clip
from harness.core.version import __version__
from harness.engine.ceilings import Ceilings, PaidCeilings
from harness.engine.matching.causes import cause_key
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.pipeline import PipelineParts
from harness.engine.recovery.baseline import own_baseline
from harness.engine.secrets.rules import signing_variables
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import (
    Found,
    Live,
    Miss,
    Source,
    is_reusable,
    miss_for,
    recorded_answer,
    take_match,
)
from harness.runner.change_advice import free_advice
from harness.runner.drivers.base_session import AgentResult
from harness.runner.drivers.callables import taps_installed
from harness.runner.execute import finish
from harness.runner.modes import FoundProblem, Inputs, Mode, trial_request
from harness.runner.recording import called_tools, finished_exchanges
from harness.runner.scenarios.branches import unanswered_model_call
from harness.runner.session import Session
from harness.runner.spec import FinishedRun
from harness.runner.verdict import Policy, RunResult
from harness.store import cassettes, drafts, journals
from harness.store.amendments import amend
from harness.store.lines import display_path
from harness.taps.dummy_keys import dummy_keys
from harness.taps.inside.compat import running_loop
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered

__tracebackhide__ = True

_AGENT_OPTIONS = {
    "faults": (),
    "watch": (),
    "checks": (),
    "outcome": None,
    "stop": None,
    "max_calls": None,
    "verify_reads": False,
}
"""The options that are about the agent, each with its value for a judge."""


@dataclass
class _Block:
    """What the code inside one judge's run has found."""

    rubric: str = ""
    grade: Grade | None = None


@contextmanager
def judging(judged: FinishedRun | None, note: Callable[[Graded], object] | None = None) -> Iterator[None]:
    """Run a block as a judge of a run. A failed assertion in it is its grade.

    If `judged` is a turn of a conversation that is still going on, `note` puts the grade in its journal.
    """
    if judged is None:
        raise UsageError("There is no run to judge yet. Call replay.run(agent) before replay.judging().")
    with _judge_run(judged, note):
        yield


def grade(judged: FinishedRun, output: Json, rubric: str, ask: Callable[[str], object]) -> Verdict:
    """Ask a judge whether a run's `output` meets `rubric`."""
    if not isinstance(rubric, str) or not rubric.strip():
        raise UsageError(f"judged needs a rubric that says what a good output is, not {clip(repr(rubric))}.")
    if not callable(ask):
        raise UsageError(
            "`ask` is a function that sends a prompt to the judge and returns its reply as text."
        )
    if output is None and judged.spec.mode.faults:
        return not_applicable("The fault left the run with no output to grade.")
    if output is None:
        return fail("The run has no output to grade.", cause="the run has no output to grade")
    with _judge_run(judged) as block:
        block.rubric = rubric
        reply = ask(prompt_for(rubric, output))
        if inspect.isawaitable(reply):
            reply = _awaited(reply)
        if not isinstance(reply, str | None):
            raise UsageError(
                f"`ask` returned a {type(reply).__name__}. Return the text of the judge's reply."
            )
        block.grade = found = read_grade(reply or "", output)
    reason = clip(judged.scrubber.text(found.reason), 400)
    if found.result == "unreadable":
        command = judged.spec.mode.request.frontend.record_command("missing")
        return inconclusive(
            f"The judge's reply cannot be read as a grade of its own: {reason!r}\n"
            f'It must be one JSON object with "reason" and "pass". Use a judge that can follow that, and '
            f"ask again: {command}"
        )
    if found.result == "fail":
        message = f"The judge failed the output: {reason}\nRubric: {clip(judged.scrubber.text(rubric), 400)}"
        return fail(message, cause="the judge failed the output")
    return PASS


def _awaited(reply: Awaitable[object]) -> object:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def main() -> object:
        return await reply

    def run() -> object:
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(main())

    if running_loop() is None:
        return run()
    with ThreadPoolExecutor(1) as pool:  # The test's own loop is blocked in this very check.
        return pool.submit(run).result()


@contextmanager
def _judge_run(judged: FinishedRun, note: Callable[[Graded], object] | None = None) -> Iterator[_Block]:
    """Make a run whose agent is the block. What the harness saw go wrong outranks the block's own error."""
    block, error = _Block(), None
    with ExitStack() as stack:
        with entered(OUTSIDE):
            mode = Judging(judged, block, is_between_turns=note is not None)
            if not mode.goes_live:
                stack.enter_context(dummy_keys(mode.secret_variables))
            spec = replace(judged.spec, mode=mode, options=mode.request.options, declared=mode.declared)
            session = Session(replace(spec, started_at=datetime.now(UTC), series=None))
            session.pipeline.note(Attempt(session.now(), 1))
        try:
            with taps_installed(session):
                yield block
        except BaseException as raised:
            error = raised
        block.grade = block.grade or _grade_of_block(error)
        agent_result = AgentResult({"grade": block.grade.result, "reason": block.grade.reason})
        session.returned(agent_result)
        finished = finish(session, agent_result)
    result = finished.result
    mode.request.frontend.judge_runs.append(result)
    if result.error is None:
        event = _graded(judged, finished, block.rubric, block.grade)
        with entered(OUTSIDE):
            if note is not None:
                note(event)
            else:
                judged.result.journal.apply(event)
                journals.append(judged.journal_path, event)
    elif not isinstance(error, KeyboardInterrupt):
        if isinstance(result.error, Mismatch) and judged.spec.mode.faults:
            raise Inconclusive(f"The judge has not graded what follows this fault. {result.error}") from None
        raise result.error from None
    if error is not None and not isinstance(error, RunEnded):
        raise error


def _grade_of_block(error: BaseException | None) -> Grade:
    if error is None:
        return Grade("pass", "")
    is_failure = isinstance(error, AssertionError) or type(error).__name__ == "Failed"  # From pytest.fail.
    result: Literal["fail", "unreadable"] = "fail" if is_failure else "unreadable"
    return Grade(result, f"{type(error).__name__}: {error}")


def _graded(judged: FinishedRun, judge: FinishedRun, rubric: str, found: Grade) -> Graded:
    journal, scrub = judged.result.journal, judge.scrubber.text
    at = journal.ended.at if journal.ended else 0.0
    return Graded(at, scrub(rubric), found.result, scrub(found.reason), judge.result.journal.started.run_id)


class Judging(Mode):
    """Answers a judge's calls from those that the judged run's cassette stores for judges."""

    label = "judge"
    has_deadline = False
    is_comparable_with_baseline = False
    max_spend = None  # Replayed calls are free, so the limit is applied by `PaidCeilings` instead.

    def __init__(self, judged: FinishedRun, block: _Block, *, is_between_turns: bool) -> None:
        agent = judged.spec.mode
        request, frontend = agent.request, agent.request.frontend
        self._judged, self._block = judged, block
        self._trial = trial_request(request.purpose)
        self._records = request.options.record != "none"
        self.goes_live = self.observes_tools = self._records or self._trial is not None
        self._cassette_path = agent.path.with_suffix("") if drafts.is_draft(agent.path) else agent.path
        self._is_early = agent.writes_cassette and is_between_turns
        """Whether this judges a turn of a conversation that is still being recorded."""
        self._place = (
            judged.result.journal.started.task,
            scenario_id(agent.faults),
            len(frontend.judge_runs),
        )
        self._stored = self._stored_judges()
        recordings = tuple(judge.recording for judge in self._stored)
        declared = replace(agent.declared.without_functions(), tools=[], bare_names={})
        declared.add_stored_tools(recordings)
        request = replace(request, options=request.options.replace(**_AGENT_OPTIONS))
        cassette = recordings[0] if recordings and not self.goes_live else None
        super().__init__(request, Inputs(self._cassette_path, declared, cassette, recordings))

    def build_parts(self, scrubber: Scrubber, journal: Journal, started_at: datetime) -> PipelineParts:
        scrubber.redactor.inherit(self._judged.scrubber.redactor)  # The judge reads what the agent wrote.
        prices = {model: price for known in self._drafts for model, price in known.header.prices.items()}
        self._options = self._options.replace(prices={**prices, **self._options.prices})
        return super().build_parts(scrubber, journal, started_at)

    def problems(self, journal: Journal) -> Iterator[FoundProblem]:
        if cause := unanswered_model_call(journal):
            yield "upstream", f"The judge could not be asked: {cause}. Check the key and the server."

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        return None  # A grader may decide without a model.

    def baseline(self, at: float, journal: Journal, outcome: Outcome) -> Baseline:
        return own_baseline(at, journal, outcome)

    def policy(self) -> Policy:
        return Policy(options=self._options, on_mismatch=self._mismatch_advice)

    def finish(self, result: RunResult) -> None:
        journal = result.journal
        if self._trial is not None:
            self._trial.on_journal(journal)
        elif self._options.record == "branches":
            self._frontend.shared.branch_budget.add(journal.billed)
        if self._records or (self._judge_source.has_accepted and result.is_sound):
            self._store(journal)

    def _newest_file(self) -> Path:
        """Return the draft that holds this session's recording, or else the cassette."""
        recorded = self._judged.spec.mode.request.frontend.shared.recorded.get(self._cassette_path)
        return recorded if recorded and recorded.exists() else self._cassette_path

    def _stored_judges(self) -> list[JudgeCalls]:
        """Return the judges whose calls may answer this one's, beginning with its own earlier recording."""
        agent = self._judged.spec.mode
        starts_afresh = agent.request.options.record == "all"
        judges = [judge for known in agent.known_cassettes for judge in known.judges if not starts_afresh]
        if self._records and not self._is_early:
            # Other tests and judges may have added to the files since the run read them.
            file, (task, scenario, number) = self._newest_file(), self._place
            if not starts_afresh and file != self._cassette_path:
                judges += cassettes.load(self._cassette_path).judges
            # Asking twice in one test is meant to give two opinions.
            asked = {(task, scenario, earlier) for earlier in range(number)}
            judges[:0] = [judge for judge in cassettes.load(file).judges if _place_of(judge) not in asked]
        if self.goes_live:
            judges = [judge for judge in judges if judge.is_reusable]
        distinct: list[JudgeCalls] = []
        for judge in sorted(judges, key=lambda judge: _place_of(judge) != self._place):
            if judge not in distinct:
                distinct.append(judge)
        return distinct

    def _build_source(self, journal: Journal) -> Source:
        matchers = [self._matcher_for(judge.recording) for judge in self._stored]
        accepts = self._frontend.updates_outcomes and self._options.match == "relaxed" and not self._trial
        self._judge_source = _JudgeSource(matchers, self._scrubber, goes_live=self.goes_live, accepts=accepts)
        return self._judge_source

    def _ceilings(self) -> Ceilings:
        limit = self._options.max_spend
        if self._trial is not None:
            limit = self._trial.remaining_budget()
        elif limit is not None:
            earlier = [self._judged.result, *self._frontend.judge_runs]
            spent = sum(result.journal.billed or Decimal(0) for result in earlier)
            if self._options.record == "branches":
                spent = self._frontend.shared.branch_budget.spent or Decimal(0)
            limit = max(limit - spent, Decimal(0))
        return PaidCeilings(limit, None)

    def _mismatch_advice(self, problem: Problem) -> list[str]:
        if advice := free_advice(problem.cause, {}, self._frontend.name):
            return [advice]
        agent = self._judged.spec.mode
        command = self._record_command("branches" if agent.is_in_sweep and agent.faults else "missing")
        return [
            "This call is a judge's, so its rubric or the output that it grades is new. To pay for the judge "
            f"alone, and store it in {display_path(self.path)}: {command}"
        ]

    def _store(self, journal: Journal) -> None:
        calls = _worth_storing(journal)
        if not calls:
            return
        task, scenario, number = self._place
        is_readable = self._block.grade is not None and self._block.grade.result != "unreadable"
        reused = self._judge_source.only_origin()
        if reused is not None and len(self._stored[reused].recording.trunk) == len(calls):
            recording = self._stored[reused].recording  # It keeps its times, so that git shows no change.
            recording = replace(recording, header=replace(recording.header, task=task))
        else:
            recording = Cassette(self._header(journal), calls)
        judge = JudgeCalls(scenario, number, recording, is_readable)

        def with_judge(cassette: Cassette) -> Cassette:
            others = [other for other in cassette.judges if _place_of(other) != self._place]
            return replace(cassette, judges=tuple(sorted([*others, judge], key=_place_of)))

        def store() -> None:
            if not self._is_early or self._frontend.shared.recorded.get(self._cassette_path):
                amend(self._newest_file(), self._cassette_path, with_judge)

        if self._is_early:
            self._judged.spec.afterwards.append(store)
        else:
            store()

    def _header(self, journal: Journal) -> Header:
        requests = [entry.request for entry in journal.entries if isinstance(entry.request, HttpRequest)]
        variables = {*self._scrubber.redactor.variables, *signing_variables(requests)}
        return Header(
            self._started_at,
            __version__,
            self._place[0],
            self._frontend.name,
            prices=self._meter.used,
            secret_variables=tuple(sorted(variables)),
            reasoning="drop" if self._drops_reasoning else "keep",
            note=self._options.note,
            tools=called_tools(journal),
        )


class _JudgeSource:
    """Answers from any of several stored judges.

    It never serves a reply to a text that the judge has not read. With `accepts`, it does pass over a change
    that the model cannot see, such as a field that a new SDK adds.
    """

    def __init__(
        self, matchers: Sequence[Matcher], scrubber: Scrubber, *, goes_live: bool, accepts: bool
    ) -> None:
        self._matchers, self._scrubber, self._goes_live = matchers, scrubber, goes_live
        self._accepts = accepts
        self.has_accepted = False
        self._origins: set[int | None] = set()

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Found | Live | Miss:
        for number, matcher in enumerate(() if is_live else self._matchers):
            if exchange := take_match(matcher, sent, self._scrubber):
                self._origins.add(number)
                return recorded_answer(matcher, exchange)
        for matcher in self._matchers if self._accepts and not is_live else ():
            nearest = matcher.nearest_relaxed(sent)
            if nearest and nearest.differences and matcher.bind_despite(nearest, sent):
                matcher.serve(nearest.exchange)
                self.has_accepted = True
                self._origins.add(None)
                return recorded_answer(matcher, nearest.exchange)
        if is_live or self._goes_live:
            self._origins.add(None)
            return Live()
        if self._matchers:
            return miss_for(self._matchers[0], index, sent)
        cause = ChangeCause(cause_key("a new judge"), "the test", "It has a new judge.", "record")
        return Miss("The cassette holds no call of a judge.", cause)

    def left_over(self, made: int) -> str | None:
        return None

    def only_origin(self) -> int | None:
        """Return the position of the matcher that answered every call, if one did."""
        return next(iter(self._origins)) if len(self._origins) == 1 else None


def _place_of(judge: JudgeCalls) -> tuple[str, str, int]:
    return judge.recording.header.task, judge.scenario, judge.number


def _worth_storing(journal: Journal) -> tuple[Exchange, ...]:
    """Return the judge's calls, numbered anew without the model calls that failed and were tried again."""
    exchanges = finished_exchanges(journal)
    kept = [exchange for exchange in exchanges if exchange.kind != "model" or is_reusable(exchange)]
    numbers: dict[int | None, int] = {exchange.index: number for number, exchange in enumerate(kept)}
    return tuple(
        replace(exchange, index=number, parent=numbers.get(exchange.parent), overlaps=0, ended=None)
        for number, exchange in enumerate(kept)
    )
