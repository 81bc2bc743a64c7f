"""Takes one run from its request to its result. A failing run is returned, not raised."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from harness.checks.scenario import judge
from harness.core.cassette import Outcome, Status
from harness.core.errors import AgentFailed, CheckFailed, FileError, HarnessError, Mismatch, UsageError
from harness.core.events import Attempt, Checked, Ended, Problem, Rejected, Started
from harness.core.exchange import Raised
from harness.core.journal import Journal
from harness.core.text import clip
from harness.core.version import __version__
from harness.engine.matching.todays_date import todays_date_notes
from harness.engine.secrets.redaction import Redactor
from harness.runner.crash import mutation_tracking
from harness.runner.drivers import commands
from harness.runner.drivers.base_session import AgentResult
from harness.runner.drivers.leak_detection import check_threads_after_close
from harness.runner.modes import choose_mode, sweep_scenario, trial_request
from harness.runner.options import Options
from harness.runner.request import RESTARTING_FAULTS, RunRequest
from harness.runner.session import Session
from harness.runner.spec import FinishedRun, RunSpec
from harness.runner.verdict import RunResult, decide
from harness.store import journals
from harness.store.journals import JournalFile, new_id, runs_folder
from harness.store.lines import display_path
from harness.taps.dummy_keys import set_variable
from harness.taps.functions import describe
from harness.taps.inside.patches import Patches
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered
from harness.taps.platforms import need_posix

if TYPE_CHECKING:
    from harness.runner.crash.launcher import AgentLauncher

__tracebackhide__ = True


def execute(request: RunRequest, launcher: "AgentLauncher | None" = None) -> FinishedRun:
    """Make one run. `launcher` starts the agent in a process of its own, if a fault may kill it.

    Raises HarnessError only if the run cannot start.
    """
    with start(request) as session:
        if launcher is not None and _restarts(session):
            agent_result = _run_with_restarts(session, launcher)
        elif callable(request.agent):
            from harness.runner.drivers import callables  # A command needs none of this process's taps.

            with mutation_tracking.track(request.agent, request.frontend.patched_attributes()):
                agent_result = callables.call(session, request.agent)
        else:
            streams: commands.Streams = "pass" if request.shows_output else "capture"
            agent_result = commands.run(session, commands.validate(request.agent), streams)
        return finish(session, agent_result)


async def aexecute(request: RunRequest, launcher: "AgentLauncher | None" = None) -> FinishedRun:
    """Make one run of a callable on the running event loop."""
    from harness.runner.drivers import callables

    assert callable(request.agent)
    with start(request) as session:
        if launcher is not None and _restarts(session):
            agent_result = await _arun_with_restarts(session, launcher)
        else:
            with mutation_tracking.track(request.agent, request.frontend.patched_attributes()):
                agent_result = await callables.acall(session, request.agent)
        return finish(session, agent_result)


@contextmanager
def start(request: RunRequest) -> Iterator[Session]:
    """Open the run's session. Whatever can be refused is refused here, before the agent starts."""
    root, options = request.frontend.root, request.options
    with ExitStack() as stack:
        with entered(OUTSIDE), journal_if_refused(root, request.cassette, request.task, options):
            mode = choose_mode(request, stack)
            if mode.has_deadline:
                need_posix("A run with a fault or a stalled call", "the clock that skips its waits")
            if callable(request.agent):  # Commands may run side by side, so each gets its own environment.
                patches = Patches()
                stack.callback(patches.undo)
                set_variable("HARNESS_SCRATCH", str(request.scratch), patches)
            series = (request.cassette, request.task) if sweep_scenario(request.purpose) else None
            spec = RunSpec(
                mode, options, mode.declared, request.task, root, request.scratch, datetime.now(UTC), series
            )
            session = Session(spec)
            session.pipeline.note(Attempt(session.now(), 1))
        yield session
    for work in spec.afterwards:
        work()


def finish(session: Session, agent_result: AgentResult) -> FinishedRun:
    """Complete the journal, decide the verdict, and let the mode store what it stores."""
    with entered(OUTSIDE):
        agent_error = _complete_journal(session, agent_result)
        result = _decide_and_store(session, agent_error)
    path, parts = session.storage.journal_file.path, session.pipeline.parts
    note = partial(note_after_end, result.journal, path)
    if result.error is not None:
        note(_rejection(session, result))
    output, scrubber = agent_result.output, parts.scrubber
    return FinishedRun(session.spec, result, output, agent_error, path, scrubber, parts.tool_registry, note)


def note_after_end(journal: Journal, path: Path, event: Rejected | Checked) -> None:
    """Add an event to the journal of a run that is over. If its file is gone or full, the verdict stands."""
    with entered(OUTSIDE), suppress(FileError):
        journal.apply(event)
        if path.exists():
            journals.append(path, event)


def _rejection(session: Session, result: RunResult) -> Rejected:
    error, mode, scrub = result.error, session.spec.mode, session.pipeline.parts.scrubber.text
    is_ours = isinstance(error, CheckFailed | HarnessError)
    message = str(error) if is_ours else f"{type(error).__name__}: {error}"
    verdict: Literal["fail", "inconclusive"] = "inconclusive" if result.verdict == "inconclusive" else "fail"
    frontend, rerun, record = mode.request.frontend, None, None
    if not (mode.writes_cassette or mode.is_in_sweep or trial_request(mode.request.purpose)):
        rerun = frontend.replay_command()
    if isinstance(error, Mismatch) and frontend.name != "python":
        record = scrub(frontend.record_command("missing"))
    return Rejected(session.now(), verdict, scrub(message), rerun and scrub(rerun), record)


@contextmanager
def journal_if_refused(root: Path, cassette: Path, task: str, options: Options) -> Iterator[None]:
    """Write a journal for a run that cannot start, so that `harness runs` shows why."""
    try:
        yield
    except HarnessError as error:
        with suppress(HarnessError):  # The first error is the one to report.
            redact, now = Redactor(dict(os.environ), options.redact).text, datetime.now(UTC)
            label = "replay" if options.record == "none" else f"record {options.record}"
            versions = {"harness": __version__}
            started = Started(
                new_id(now), redact(task), display_path(cassette), label, now, versions, os.getpid()
            )
            with closing(JournalFile(runs_folder(root), started)) as file:
                file.add(Ended(0.0, "failed", redact(f"it could not start: {error}")))
        raise


def _restarts(session: Session) -> bool:
    return any(fault.name in RESTARTING_FAULTS for fault in session.spec.mode.faults)


def _run_with_restarts(session: Session, launcher: "AgentLauncher") -> AgentResult:
    from harness.runner.crash import attempts

    return attempts.run(session, launcher)


async def _arun_with_restarts(session: Session, launcher: "AgentLauncher") -> AgentResult:
    """Supervise the agent from a thread, since the test's event loop may be serving it."""
    import asyncio

    running = asyncio.ensure_future(asyncio.to_thread(_run_with_restarts, session, launcher))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError as error:
        session.cut("stopped", "it was interrupted")
        await running
        session.cut_short = None
        return AgentResult(error=error)


def _decide_and_store(session: Session, agent_error: BaseException | None) -> RunResult:
    mode, journal = session.spec.mode, session.journal
    result = decide(journal, agent_error, mode.policy())
    try:
        note = mode.finish(result)
    except FileError as error:
        if not result.is_sound:
            raise
        journal.apply(Problem(session.now(), "storage", str(error)))
        result = decide(journal, agent_error, mode.policy())
        note = mode.finish(result)
    if note and isinstance(result.error, CheckFailed | HarnessError):
        result.error.args = (f"{result.error}\n{note}",)
    elif note and result.error is not None:
        result.error.add_note(note)
    result.notes.extend([*mode.notes(), *session.storage.notes])
    if not mode.is_in_sweep:
        result.notes.extend(note for workspace in session.spec.workspaces for note in workspace.notes)
    if result.is_sound:
        result.notes.extend(todays_date_notes(journal, session.spec.options.volatile))
    return result


def _complete_journal(session: Session, agent_result: AgentResult) -> BaseException | None:
    """Write the journal's last events. Return the error of the agent, or of the `outcome` function."""
    pipeline, scrubber = session.pipeline, session.pipeline.parts.scrubber
    mode, options = session.spec.mode, session.spec.options
    session.close(agent_result)
    check_threads_after_close(session)
    session.end_watching()

    cut_short = session.cut_short if session.result is None else None
    error = agent_result.error
    if cut_short or isinstance(error, RunEnded):
        error = None
    try:
        status, reason = cut_short or _status(session, agent_result)
    except Exception as outcome_error:
        status, reason, error = "failed", "the `outcome` function failed", outcome_error
        # The error is not raised under a fault, and `failed` would count as an honest failure.
        if mode.faults:
            cause = f"{type(outcome_error).__name__}: {clip(scrubber.text(str(outcome_error)), 200)}"
            pipeline.problem(
                "callback", f"`outcome` raised {cause}. Make it return a status for every output."
            )
    if tools_found := session.tools.summary(session.now(), session.journal):
        tools = (
            replace(tool, touches=tool.touches and scrubber.text(tool.touches)) for tool in tools_found.tools
        )
        pipeline.note(replace(tools_found, tools=tuple(tools)))
    for required in pipeline.parts.tool_registry.requirements(session.now(), session.journal.entries):
        pipeline.note(required)
    _note_final_problems(session)

    raised = None if error is None else scrubber.raised(Raised(type(error).__name__, str(error)))
    output = scrubber.json(agent_result.described or describe(agent_result.output))
    baseline = mode.baseline(session.now(), session.journal, Outcome(status, output))
    pipeline.note(replace(baseline, racing=session.racing_calls.threads_by_step()))
    pipeline.note(Ended(session.now(), status, scrubber.text(reason), output, raised))
    session.remove_late_secrets()
    if mode.is_scenario:
        pipeline.note(
            judge(session.journal, options.checks, options.waive, options.max_tries, options.allow_rework)
        )
    return error


def _status(session: Session, agent_result: AgentResult) -> tuple[Status, str]:
    """Return the status of a run whose agent ended by itself, and the reason for it."""
    error, outcome = agent_result.error, session.spec.options.outcome
    if isinstance(error, KeyboardInterrupt):
        return "stopped", "it was interrupted"
    if session.stopper.has_stopped:
        return "stopped", f"it {'returned' if error is None else 'ended with an error'} after the stop"
    if isinstance(error, AgentFailed):
        return "died" if agent_result.killed else "failed", str(error).partition("\n")[0]
    if error is not None:
        message = session.pipeline.parts.scrubber.text(str(error))
        return "failed", f"the agent raised {type(error).__name__}: {clip(message, 200)}"
    status: Status = "completed" if outcome is None else outcome(agent_result.output)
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


def _note_final_problems(session: Session) -> None:
    pipeline, journal, mode = session.pipeline, session.journal, session.spec.mode
    for kind, message in list(mode.problems(journal)):
        pipeline.problem(kind, message)
    kinds = {problem.kind for problem in journal.problems}
    if "ceiling" not in kinds and (exceeded := pipeline.parts.ceilings.violation()):
        pipeline.problem("ceiling", exceeded)
    if not kinds and (shortfall := mode.shortfall(journal)):
        pipeline.problem(*shortfall)
