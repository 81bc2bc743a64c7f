"""The end of a run: its status, and its last journal lines."""

from dataclasses import replace
from typing import get_args

from harness.checks.scenario import judge
from harness.core.cassette import Outcome, Status
from harness.core.errors import (
    AgentFailed,
    UsageError,
)
from harness.core.events import Baseline, Ended, ProblemKind
from harness.core.exchange import Raised
from harness.core.journal import Journal
from harness.core.text import clip
from harness.core.watch import footprint
from harness.engine.recovery.baseline import baseline, own_baseline
from harness.engine.sources import Source
from harness.runner.driving.aftermath import note_threads
from harness.runner.driving.mcp import close_servers
from harness.runner.driving.result import Result
from harness.runner.plan import Plan
from harness.runner.scenarios.arming import unfired
from harness.runner.scenarios.branches import why_not_recorded
from harness.runner.session import Session
from harness.taps.functions import describe
from harness.taps.inside.scope import RunEnded

_NO_TRAFFIC = (
    "No traffic: the agent made no call that the harness could see. Check that it calls the model while it "
    "runs, with a client that honours HTTPS_PROXY, and that its function tools are in `reads` or `effects`."
)


def conclude(session: Session, result: Result) -> tuple[Journal, BaseException | None]:
    """Close the session. Returns its journal, and the agent's error or the `outcome` option's."""
    pipeline, scrubber = session.pipeline, session.pipeline.parts.scrubber
    if session.owner.clock is not None:
        session.owner.clock.stop()
    session.owner.close_proxy()
    close_servers(session, result)
    with pipeline.lock:
        session.owner.closed = True
        pipeline.close_calls()
    session.over.set()
    session.owner.close()
    note_threads(session)
    if session.lookout is not None:
        session.lookout.end()
    cut_short = session.cut_short if session.result is None else None
    error = None if isinstance(result.error, RunEnded) or cut_short else result.error
    try:
        status, reason = cut_short or _status(session, result)
    except Exception as broken:
        status, reason, error = "failed", "the `outcome` function failed", broken
        if session.plan.armed:  # Under a fault the error is not raised, and `failed` would pass for honest.
            cause = f"{type(broken).__name__}: {clip(scrubber.text(str(broken)), 200)}"
            pipeline.problem("callback", f"`outcome` raised {cause}. Have it give a status for every output.")
    _note_problems(session)
    raised = None if error is None else scrubber.raised(Raised(type(error).__name__, str(error)))
    output = scrubber.json(result.described or describe(result.output))
    pipeline.note(_baseline(session, Outcome(status, output)))
    pipeline.note(Ended(session.now(), status, scrubber.text(reason), output, raised))
    session.take_out_late_secrets()
    if session.plan.is_scenario:
        options = session.plan.options
        pipeline.note(
            judge(session.journal, options.checks, options.waive, options.max_tries, options.allow_rework)
        )
    return session.journal, error


def _baseline(session: Session, outcome: Outcome) -> Baseline:
    cassette, matcher, toolbox = session.plan.cassette, session.matcher, session.pipeline.parts.toolbox
    if (session.plan.recording and not session.plan.departure) or cassette is None or matcher is None:
        return own_baseline(session.now(), session.journal, outcome)
    stored = baseline(session.now(), cassette, matcher, toolbox, session.journal)
    return replace(stored, status=outcome.status, output=outcome.output) if session.plan.updates else stored


def _status(session: Session, result: Result) -> tuple[Status, str]:
    error, outcome = result.error, session.plan.options.outcome
    if isinstance(error, KeyboardInterrupt):
        return "stopped", "it was interrupted"
    if session.stopper.has_stopped:
        return "stopped", f"it {'returned' if error is None else 'ended with an error'} after the stop"
    if isinstance(error, AgentFailed):
        return "died" if result.killed else "failed", str(error).partition("\n")[0]
    if error is not None:
        words = session.pipeline.parts.scrubber.text(str(error))
        return "failed", f"the agent raised {type(error).__name__}: {clip(words, 200)}"
    status: Status = "completed" if outcome is None else outcome(result.output)
    changes = (entry.call.change for entry in session.journal.effects if entry.applied)
    if status == "completed" and any(change and change.role == "escalation" for change in changes):
        return "escalated", "the agent handed over to a person"
    if outcome is None:
        return "completed", "the agent returned"
    if status not in get_args(Status):
        raise UsageError(
            f"`outcome` returned {status!r}. It must return one of: {', '.join(get_args(Status))}."
        )
    return status, f"`outcome` calls its output {status}"


def _note_problems(session: Session) -> None:
    pipeline, journal, plan = session.pipeline, session.journal, session.plan
    for message in session.answers.broken:
        pipeline.problem("callback", message)
    if plan.purse is not None and (cause := why_not_recorded(journal)):
        pipeline.problem("upstream", cause)
    if plan.departure and (cause := plan.departure.unanswered(journal)):
        pipeline.problem("upstream", cause)
    kinds = {problem.kind for problem in journal.problems}
    if "ceiling" not in kinds and (broken := pipeline.parts.ceilings.broken()):
        pipeline.problem("ceiling", broken)
    if not kinds and (shortfall := _shortfall(plan, pipeline.parts.source, journal)):
        pipeline.problem(*shortfall)


def _shortfall(plan: Plan, source: Source, journal: Journal) -> tuple[ProblemKind, str] | None:
    """Why a run in which nothing went wrong still proves less than it was meant to."""
    if message := unfired(plan, journal):
        return "unfired", message
    if message := source.left_over(len(journal.entries)):
        return "left_over", message
    if not journal.entries:
        return "no_traffic", _NO_TRAFFIC
    if plan.departure and (message := plan.departure.untried(source, journal)):
        return "no_traffic", message
    return None


def outcome_as_recorded(session: Session) -> Outcome:
    ended, matcher = session.journal.ended, session.matcher
    assert ended is not None and matcher is not None
    return Outcome(ended.status, matcher.json_as_recorded(ended.output), footprint(session.journal.events))
