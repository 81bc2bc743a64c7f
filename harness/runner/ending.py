"""The end of a run: its status, its last journal lines, its cassette, and what it raises."""

from collections.abc import Callable
from dataclasses import replace
from typing import get_args

from harness.core.cassette import Outcome, Status
from harness.core.errors import AgentFailed, CheckFailed, FileError, HarnessError, Mismatch, UsageError
from harness.core.events import Ended, Problem
from harness.core.exchange import Raised
from harness.core.journal import Journal
from harness.core.text import clip, count
from harness.engine.late_secrets import without_late_secrets
from harness.engine.sources import Recording
from harness.runner.result import Result
from harness.runner.session import Session
from harness.store import cassettes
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
    "ceiling",
    "late",
    "left_over",
    "no_traffic",
)


def conclude(session: Session, result: Result) -> tuple[Journal, BaseException | None]:
    """Close the session. Returns its journal, and the agent's error or the `outcome` option's."""
    pipeline, scrubber = session.pipeline, session.pipeline.parts.scrubber
    if session.owner.clock is not None:
        session.owner.clock.stop()
    session.owner.close_proxy()
    with pipeline.lock:
        session.owner.closed = True
        pipeline.close_calls()
    session.over.set()
    session.owner.close()
    error = None if isinstance(result.error, RunEnded) or session.cut_short else result.error
    try:
        status, reason = _status(session, result)
    except Exception as broken:
        status, reason, error = "failed", "the `outcome` function failed", broken
    _note_problems(session)
    raised = None if error is None else scrubber.raised(Raised(type(error).__name__, str(error)))
    output = scrubber.json(describe(result.output))
    pipeline.note(Ended(session.now(), status, scrubber.text(reason), output, raised))
    if scrubber.redactor.learned > session.secrets_at_first:
        _take_out_late_secrets(session)
    return session.journal, error


def _status(session: Session, result: Result) -> tuple[Status, str]:
    error, outcome = result.error, session.plan.options.outcome
    if session.cut_short is not None:
        return session.cut_short
    if isinstance(error, KeyboardInterrupt):
        return "stopped", "it was interrupted"
    if isinstance(error, AgentFailed):
        return "died" if result.killed else "failed", str(error).partition("\n")[0]
    if error is not None:
        words = session.pipeline.parts.scrubber.text(str(error))
        return "failed", f"the agent raised {type(error).__name__}: {clip(words, 200)}"
    if outcome is None:
        return "completed", "the agent returned"
    status = outcome(result.output)
    if status not in get_args(Status):
        raise UsageError(
            f"`outcome` returned {status!r}. It must return one of: {', '.join(get_args(Status))}."
        )
    return status, f"`outcome` calls its output {status}"


def _note_problems(session: Session) -> None:
    pipeline, journal = session.pipeline, session.journal
    kinds = {problem.kind for problem in journal.problems}
    if "ceiling" not in kinds and (broken := pipeline.parts.ceilings.broken()):
        pipeline.problem("ceiling", broken)
    if kinds:
        return
    if left_over := pipeline.parts.source.left_over(len(journal.entries)):
        pipeline.problem("left_over", left_over)
    elif not journal.entries:
        pipeline.problem("no_traffic", _NO_TRAFFIC)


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


def keep_recording(session: Session, succeeded: bool, again: Callable[[str], str], hold: bool) -> str | None:
    """Turn the draft into the cassette, or else say what became of it."""
    recorder, journal, parts = session.recorder, session.journal, session.pipeline.parts
    assert recorder is not None and isinstance(parts.source, Recording)
    damaged = any(problem.kind == "storage" for problem in journal.problems)
    if succeeded:
        try:
            if parts.source.changed_nothing:
                recorder.discard()
            else:
                recorder.commit(journal, parts.meter.used, parts.scrubber.redactor.variables, hold=hold)
            return None
        except FileError as error:
            journal.apply(Problem(session.now(), "storage", str(error)))
    kept, resumable = recorder.abandon(journal, rewrite=damaged or session.had_late_secrets)
    return f"{kept}. To go on without paying for them again: {again('missing')}" if resumable else kept


def update_outcome(session: Session) -> None:
    """Store this replay's outcome, in the recording's own values."""
    cassette, ended, matcher = session.plan.cassette, session.journal.ended, session.matcher
    assert cassette is not None and ended is not None and matcher is not None
    outcome = Outcome(ended.status, matcher.json_as_recorded(ended.output))
    if outcome != cassette.outcome:
        cassettes.save(session.plan.path, replace(cassette, outcome=outcome))


def failure(
    journal: Journal, error: BaseException | None, again: Callable[[str], str]
) -> BaseException | None:
    """What the run raises. The journal comes first: the agent may have swallowed a refusal."""
    assert journal.ended is not None
    if isinstance(error, HarnessError) or not isinstance(error, Exception | SystemExit | None):
        return error
    problems = sorted(journal.problems, key=lambda problem: _ORDER.index(problem.kind))
    first = problems[0] if problems else None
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
    if problem.kind not in ("miss", "left_over"):
        return CheckFailed("\n".join(lines))
    lines.append(f"If the change is meant, record {journal.started.cassette} again: {again('missing')}")
    return Mismatch("\n".join(lines))
