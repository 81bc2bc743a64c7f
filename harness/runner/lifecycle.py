"""One run from start to end, around whatever drives its agent."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.errors import CheckFailed, FileError, HarnessError, Mismatch
from harness.core.events import Attempt, Problem
from harness.engine.sources import Recording
from harness.runner.driving.result import Result
from harness.runner.ending import conclude, outcome_as_recorded
from harness.runner.experiments.departures import Departure, refuse_unfit
from harness.runner.failures import failure
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.plan import Plan
from harness.runner.run import Run
from harness.runner.scenarios.arming import as_scenario, trunk_mode, verdict_error
from harness.runner.scenarios.branches import surviving
from harness.runner.session import Session
from harness.runner.sweep import refuse_unseen_tools
from harness.runner.tools import declare
from harness.runner.unstarted import starting
from harness.runner.updates import in_place_of, store_outcome
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import cassettes, vcrpy
from harness.store.drafts import drafts_of, newest, recording_lock
from harness.store.lines import shown, writing
from harness.taps.dummy_keys import dummy_keys, set_variable
from harness.taps.inside.patches import Patches
from harness.taps.inside.scope import OUTSIDE, entered
from harness.taps.platforms import need_posix

__tracebackhide__ = True

_RECORDED_ONCE = (
    "An earlier run has just recorded this cassette, and it holds one run. "
    "If this run has another task, give it a cassette of its own."
)


@contextmanager
def begin(
    path: Path, options: Options, host: Host, task: str, scratch: Path, *, functions: bool
) -> Iterator[Session]:
    """Everything that can be refused is refused here, before the agent starts."""
    departure = None if host.scenario is not None or options.faults else host.departure
    if departure and not departure.to and options.record != "none":  # The test itself asks to record.
        departure = None
    path = (departure and departure.to) or path
    with ExitStack() as stack:
        with entered(OUTSIDE), starting(host.root, path, host.task or task, options):
            is_scenario = host.scenario is not None or bool(options.faults)
            record = trunk_mode(options, host)
            if options.record != "none":
                vcrpy.refuse_writing(path)
            if record != "none" and not host.recorded.get(path):
                stack.enter_context(_locked(path))
            if held := host.recorded.get(path):  # Perhaps by whoever held the lock.
                record = "none"
                path = held if held.exists() else path
            cassette, drafts = _load(path, record, host, options, shared=is_scenario)
            if departure and departure.origin:
                cassette, drafts = departure.origin, departure.own(drafts)
            variables = [name for one in (cassette, *drafts) if one for name in one.header.secret_variables]
            if record == "none" and options.record != "branches" and not departure:
                stack.enter_context(dummy_keys(variables))
            declared = declare(options, functions=functions)
            cassette = cassette and with_tool_results(cassette, declared, options)
            plan = Plan(
                path, host.root, options, declared, host.task or task, host.name, record, cassette, drafts
            )
            plan = as_scenario(plan, host) if is_scenario and record == "none" else plan
            plan = _departing(plan, departure) if departure else plan
            is_plain_replay = record == "none" and not (is_scenario or departure or held)
            plan = replace(plan, updates=host.update and is_plain_replay and not vcrpy.is_vcrpy(path))
            if plan.may_wait:
                need_posix("A run with a fault or a stalled call", "the clock that skips its waits")
            patches = Patches()
            stack.callback(patches.undo)
            if functions:  # Commands run side by side, and each has an environment of its own.
                set_variable("HARNESS_SCRATCH", str(scratch), patches)
            session = Session(plan, scratch)
            session.pipeline.note(Attempt(session.now(), 1))
        yield session


def finish(session: Session, result: Result, host: Host) -> Run:
    """The run, or else what it raises."""

    def again(record: str) -> str:
        return session.pipeline.parts.scrubber.text(_import_first(session.plan.path) + host.again(record))

    with entered(OUTSIDE):
        journal, error = conclude(session, result)
        raised = failure(journal, error, again)
        assert journal.ended is not None
        if session.plan.recording:
            failed = journal.ended.status not in ("completed", "degraded", "escalated")
            if draft := _keep_recording(session, raised is None and not failed, again, host.holds_back):
                raised = failure(journal, error, again) or CheckFailed(
                    f"The run failed: {journal.ended.reason}."
                )
                _append(raised, draft)
            else:
                path = session.plan.path
                host.recorded[path] = newest(path) if host.holds_back else path
        elif isinstance(raised, Mismatch) and session.plan.options.record in ("missing", "all"):
            _append(raised, _RECORDED_ONCE)
        elif raised is None and not journal.started.faults and not session.plan.departure:
            _note_outcome(session, host)
        host.on_run(journal)
        raised = raised or verdict_error(journal, session.plan, host, again)
    if raised is not None:
        raise raised
    scrubber = session.pipeline.parts.scrubber
    return Run(
        result.output,
        error,
        session.scratch,
        session.file.path,
        _journal=journal,
        _scrubber=scrubber,
        _options=session.plan.options,
        _functions=tuple(session.plan.declared.functions),
        _in_sweep=host.scenario is not None,
    )


def _keep_recording(session: Session, succeeded: bool, again: Callable[[str], str], hold: bool) -> str | None:
    """Turn the draft into the cassette, or else say what became of it."""
    recorder, journal, parts = session.recorder, session.journal, session.pipeline.parts
    assert recorder is not None and isinstance(parts.source, Recording)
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
    kept, resumable = recorder.abandon(journal)
    return f"{kept}. To go on without paying for them again: {again('missing')}" if resumable else kept


def _departing(plan: Plan, departure: Departure) -> Plan:
    assert plan.cassette is not None
    refuse_unfit(departure.course, plan.cassette, plan.declared.toolbox())
    if not plan.recording:
        refuse_unseen_tools(plan.cassette, plan.declared, "trials")
    return replace(plan, departure=departure)


def _note_outcome(session: Session, host: Host) -> None:
    cassette = session.plan.cassette
    assert cassette is not None
    path = session.plan.path
    if session.plan.updates:
        outcome = outcome_as_recorded(session)
        (host.on_update or store_outcome)(path, outcome)
        host.outcomes[path] = in_place_of(host.outcomes.get(path, cassette.outcome), outcome)
    elif cassette.outcome is None and not (host.update and path in host.outcomes):
        host.outcomes[path] = outcome_as_recorded(session)


def _import_first(path: Path) -> str:
    if not vcrpy.is_vcrpy(path):
        return ""
    return f"first {vcrpy.import_command(path)}, then, with NAME in the place of that file, "


def _append(error: BaseException, words: str) -> None:
    if isinstance(error, CheckFailed | HarnessError):
        error.args = (f"{error}\n{words}",)
    else:
        error.add_note(words)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import Timeout

    lock = recording_lock(path)
    with writing(Path(lock.lock_file)):
        try:
            lock.acquire(timeout=0)
        except Timeout:
            print(f"harness: waiting for another recording of {shown(path)} to end", file=sys.stderr)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _load(
    path: Path, record: str, host: Host, options: Options, *, shared: bool
) -> tuple[Cassette | None, tuple[Cassette, ...]]:
    if path.is_dir():
        raise FileError(f"{shown(path)} is a folder. Name a file, such as {shown(path / 'run.jsonl')}.")
    if record == "all":
        return None, ()
    if record == "none":
        if not path.exists():
            raise cassettes.missing(path, host.again("missing" if drafts_of(path) else "all"))
        return (cassettes.load_shared if shared else cassettes.load)(path, redact=options.redact), ()
    drafts = tuple(cassettes.load(draft, draft=True) for draft in drafts_of(path) if draft.stat().st_size)
    # A recording that set out to replace every answer goes on without the old ones.
    replaces = any(draft.header.record == "all" and draft.trunk for draft in drafts)
    return (cassettes.load(path) if path.exists() and not replaces else None), drafts
