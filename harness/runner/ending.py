"""The end of a run: its status, its last journal lines, its cassette, and what it raises."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import get_args

from harness.checks.scenario import judge
from harness.core.cassette import Outcome, Status
from harness.core.errors import (
    AgentFailed,
    CannotFire,
    CheckFailed,
    FileError,
    HarnessError,
    Inconclusive,
    Mismatch,
    UsageError,
)
from harness.core.events import Baseline, Ended, Problem, Returned
from harness.core.exchange import Raised
from harness.core.journal import Journal
from harness.core.text import clip, count
from harness.core.watch import footprint
from harness.engine.recovery.baseline import baseline, own_baseline
from harness.engine.secrets.late import without_late_secrets
from harness.engine.sources import Recording
from harness.runner.driving.aftermath import note_threads
from harness.runner.driving.mcp import close_servers
from harness.runner.driving.result import Result
from harness.runner.scenarios.branches import save_branch, surviving, unanswered, why_not_recorded
from harness.runner.session import Session
from harness.taps.functions import describe
from harness.taps.inside.scope import RunEnded

_NO_TRAFFIC = (
    "No traffic: the agent made no call that the harness could see. Check that it calls the model while it "
    "runs, with a client that honours HTTPS_PROXY, and that its function tools are in `reads` or `effects`."
)
# What comes first explains what follows: a miss or a bypass is why exchanges are left over.
_ORDER = (
    "storage",
    "miss",
    "bypass",
    "unsupported",
    "upstream",
    "callback",
    "ceiling",
    "late",
    "unfired",
    "left_over",
    "no_traffic",
)


def conclude(session: Session, result: Result) -> tuple[Journal, BaseException | None]:
    """Close the session. Returns its journal, and the agent's error or the `outcome` option's."""
    pipeline, scrubber = session.pipeline, session.pipeline.parts.scrubber
    if session.owner.clock is not None:
        session.owner.clock.stop()
    session.owner.close_proxy()
    close_servers(session)
    with pipeline.lock:
        session.owner.closed = True
        pipeline.close_calls()
    session.over.set()
    session.owner.close()
    note_threads(session)
    if session.lookout is not None:
        session.lookout.end()
    was_cut = session.cut_short is not None and session.result is None
    error = None if isinstance(result.error, RunEnded) or was_cut else result.error
    try:
        status, reason = _status(session, result)
    except Exception as broken:
        status, reason, error = "failed", "the `outcome` function failed", broken
    _note_problems(session)
    raised = None if error is None else scrubber.raised(Raised(type(error).__name__, str(error)))
    output = scrubber.json(result.described or describe(result.output))
    pipeline.note(_baseline(session, Outcome(status, output)))
    pipeline.note(Ended(session.now(), status, scrubber.text(reason), output, raised))
    if scrubber.redactor.learned > session.secrets_at_first:
        _take_out_late_secrets(session)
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
    if session.cut_short is not None and session.result is None:
        return session.cut_short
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
    pipeline, journal = session.pipeline, session.journal
    for message in session.answers.broken:
        pipeline.problem("callback", message)
    if session.plan.purse is not None and (cause := why_not_recorded(journal)):
        pipeline.problem("upstream", cause)
    if session.plan.departure and (cause := unanswered(journal)):
        pipeline.problem(
            "upstream", f"The run says nothing of the model: {cause}. Check the key and the server."
        )
    kinds = {problem.kind for problem in journal.problems}
    if "ceiling" not in kinds and (broken := pipeline.parts.ceilings.broken()):
        pipeline.problem("ceiling", broken)
    if kinds:
        return
    unfired = [str(one.fault) for one in session.plan.armed if not one.fired]
    if unfired and journal.off_recording is None:
        pipeline.problem(
            "unfired",
            f"The fault {clip(unfired[0])} never fired: the run ended after "
            f"{count(len(journal.entries), 'call')} without reaching it, so it proves nothing about that "
            "fault. Aim it at a call that this run makes.",
        )
    elif left_over := pipeline.parts.source.left_over(len(journal.entries)):
        pipeline.problem("left_over", left_over)
    elif not journal.entries:
        pipeline.problem("no_traffic", _NO_TRAFFIC)
    elif session.plan.departure and (
        untried := session.plan.departure.untried(pipeline.parts.source, journal)
    ):
        pipeline.problem("no_traffic", untried)


def _take_out_late_secrets(session: Session) -> None:
    pipeline = session.pipeline
    clean = without_late_secrets(pipeline.journal, pipeline.parts.scrubber.redactor.known)
    if clean is not pipeline.journal:
        pipeline.journal = clean
        session.had_late_secrets = True
        try:
            session.file.replace(clean)
        except FileError:
            session.file.path.unlink(missing_ok=True)
        if session.plan.purse is not None:
            save_branch(session)


def keep_recording(session: Session, succeeded: bool, again: Callable[[str], str], hold: bool) -> str | None:
    """Turn the draft into the cassette, or else say what became of it."""
    recorder, journal, parts = session.recorder, session.journal, session.pipeline.parts
    assert recorder is not None and isinstance(parts.source, Recording)
    damaged = any(problem.kind == "storage" for problem in journal.problems)
    if departure := session.plan.departure:
        recorder.note_fork(departure.ended(journal))
    if succeeded:
        try:
            if parts.source.changed_nothing:
                recorder.discard()
            else:
                branches = partial(
                    surviving, session.plan.path, rules=parts.keyer.finder.rules, toolbox=parts.toolbox
                )
                variables = parts.scrubber.redactor.variables
                recorder.commit(journal, parts.meter.used, variables, branches, hold=hold)
            return None
        except FileError as error:
            journal.apply(Problem(session.now(), "storage", str(error)))
    kept, resumable = recorder.abandon(
        journal, rewrite=damaged or session.had_late_secrets or bool(departure)
    )
    return f"{kept}. To go on without paying for them again: {again('missing')}" if resumable else kept


def outcome_as_recorded(session: Session) -> Outcome:
    ended, matcher = session.journal.ended, session.matcher
    assert ended is not None and matcher is not None
    return Outcome(ended.status, matcher.json_as_recorded(ended.output), footprint(session.journal.events))


def failure(
    journal: Journal, error: BaseException | None, again: Callable[[str], str]
) -> BaseException | None:
    """What the run raises. The journal comes first: the agent may have swallowed a refusal."""
    assert journal.ended is not None
    is_faulted = bool(journal.started.faults)
    is_cancelled = (
        is_faulted and type(error).__name__ == "CancelledError" and journal.since(Returned) is not None
    )
    is_ours = isinstance(error, HarnessError)
    if is_ours or not (is_cancelled or isinstance(error, Exception | SystemExit | BaseExceptionGroup | None)):
        return error
    problems = sorted(journal.problems, key=lambda problem: _ORDER.index(problem.kind))
    if is_faulted:  # A ceiling, a hang and the agent's own error are for the checks to judge.
        problems = [problem for problem in problems if problem.kind != "ceiling"]
        return problem_error(problems[0], len(problems) - 1, journal, again) if problems else None
    first = problems[0] if problems else None
    if first is None and journal.off_recording:
        return Inconclusive(journal.off_recording.message)
    if first is None or first.kind in ("left_over", "no_traffic"):
        if journal.ended.status == "hung":
            return CheckFailed(f"The run is hung: {journal.ended.reason}.")
        if error is not None or first is None:
            return error
    return problem_error(first, len(problems) - 1, journal, again)


def problem_error(problem: Problem, others: int, journal: Journal, again: Callable[[str], str]) -> Exception:
    lines = [problem.message]
    if others:
        lines.append(f"({count(others, 'more problem')} followed.)")
    if problem.kind == "storage":
        return FileError(problem.message)
    if problem.kind == "unfired" and problem.index is not None:
        return CannotFire(problem.message)
    if problem.kind not in ("miss", "left_over"):
        return CheckFailed("\n".join(lines))
    if journal.started.mode != "fork":
        lines.append(f"If the change is meant, record {journal.started.cassette} again: {again('missing')}")
    return Mismatch("\n".join(lines))
