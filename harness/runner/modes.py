"""The five kinds of run, and the choice between them.

| Mode        | Calls are answered by                              | It writes                             |
|-------------|----------------------------------------------------|---------------------------------------|
| `Replaying` | The cassette                                       | The outcome, if it is being updated   |
| `Recording` | The real world, unless a draft or the cassette can | A draft, and then the cassette        |
| `Scenario`  | The cassette and its faults, a branch, a stand-in  | A branch, if branches are recorded    |
| `Forking`   | The cassette up to a step, and then a live model   | A new cassette                        |
| `Trialling` | A live model and the recorded tools                | Nothing                               |

A mode object serves one run. Only this module may ask which kind of run it has: the rest of the runner uses
the members of `Mode`. `store.run_files` loads a run's files, and `advice` and `refresh` word its next steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

from harness.checks.clean import is_reordered
from harness.core.cassette import Branch, Cassette, Forked, Header, Outcome
from harness.core.changes import Accepted
from harness.core.errors import UsageError
from harness.core.events import Baseline, Judged, Problem, ProblemKind
from harness.core.exchange import Exchange
from harness.core.fault import CLEAN, Fault, scenario_id
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.core.plain import plain
from harness.core.version import __version__
from harness.core.watch import footprint
from harness.engine.accepting import AcceptingSource
from harness.engine.ceilings import Ceilings, PaidCeilings, SharedCeilings
from harness.engine.forking import ForkConfig, ForkSource
from harness.engine.intake import Intake
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.machine import MachineChanges
from harness.engine.matching.matcher import Matcher
from harness.engine.matching.volatile import Rules
from harness.engine.meter import Meter
from harness.engine.outputs import OutputAligner, Times, Traffic
from harness.engine.pipeline import PipelineParts
from harness.engine.recovery.baseline import baseline, own_baseline
from harness.engine.recovery.injector import Injector
from harness.engine.recovery.live_effects import with_live_values
from harness.engine.refresh.pins import Pin, Pins
from harness.engine.refresh.restoring import with_recorded_details
from harness.engine.refresh.source import RefreshSource
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import ReplaySource, Source
from harness.engine.traces.matcher import TraceMatcher
from harness.engine.traces.outcome import with_final_answer
from harness.engine.traces.source import TraceSource
from harness.engine.traces.tools import is_traced_cassette
from harness.engine.verifying import VerifyingSource
from harness.runner import advice, forks, refresh
from harness.runner.change_advice import describe_accepted
from harness.runner.failed_recordings import explain_denied_access, explain_failed_recording
from harness.runner.frontend import FrontendName
from harness.runner.machine import machine_facts
from harness.runner.pins import lost_pins, read_pins
from harness.runner.recording import (
    CassetteWriter,
    Writer,
    called_tools,
    declared_options,
    git_commit,
    locked_for_recording,
)
from harness.runner.request import ForkRequest, Purpose, RunRequest, SweepScenario, TrialRequest
from harness.runner.scenarios.answers import Answers
from harness.runner.scenarios.branches import BranchWriter, surviving_branches, unanswered_model_call
from harness.runner.scenarios.targets import Targets, fault_kinds
from harness.runner.suite_budget import SUITE_BUDGETS
from harness.runner.tools import Declarations, declare, refuse_undeclared_functions
from harness.runner.traces import origin_of, store_real_requests
from harness.runner.vcrpy_tools import OUTSIDE_RECORDERS, with_tool_results
from harness.runner.verdict import Policy, RunResult
from harness.store import cassettes, importers, vcrpy
from harness.store.drafts import newest
from harness.store.lines import display_path
from harness.store.outcomes import is_same_outcome, merge_outcomes
from harness.store.price_table import look_up
from harness.store.run_files import load_for_recording, load_for_replay
from harness.taps.dummy_keys import dummy_keys
from harness.taps.inside.clock import real
from harness.taps.unseen_model import explain_unseen_model

FoundProblem: TypeAlias = tuple[ProblemKind, str]
RecordMode: TypeAlias = Literal["missing", "all"]

_MIN_DEFAULT_MAX_CALLS = 100


@dataclass(frozen=True)
class Inputs:
    """The files and tools that a run starts from."""

    path: Path
    """The cassette that the run reads or writes."""
    declared: Declarations
    cassette: Cassette | None
    drafts: tuple[Cassette, ...] = ()
    replaced: Cassette | None = None
    """The cassette that a recording from scratch replaces, if it keeps some pinned steps of that."""


class Mode(ABC):
    """Everything that depends on the kind of run."""

    goes_live = False
    """Whether a call that nothing recorded can answer may reach the real world."""
    writes_cassette = False
    is_scenario = False
    """Whether tools take time, the agent is watched after it returns, and the run is judged."""
    observes_tools = False
    """Whether discovered tools may do anything, so that the run can learn what they do."""
    is_in_sweep = False
    is_comparable_with_baseline = True
    """Whether the run is the cassette's clean run, and so can be compared with an earlier version of it."""
    updates_outcome = False
    """Whether the run's outcome replaces the stored one, and so is not compared with it."""
    seconds_skipped = 0.0
    """How far the agent's clock is ahead of real time."""
    faults: tuple[Fault, ...] = ()
    _verifier: VerifyingSource | None = None
    _trace_source: TraceSource | None = None

    def __init__(self, request: RunRequest, inputs: Inputs) -> None:
        self.path, self.declared, self.cassette = inputs.path, inputs.declared, inputs.cassette
        self.known_cassettes = [*inputs.drafts, *filter(None, [inputs.cassette, inputs.replaced])]
        self._drafts = inputs.drafts
        self._request, self._options, self._frontend = request, request.options, request.frontend

    @property
    def request(self) -> RunRequest:
        """What the run was asked to do, with its options and its front end."""
        return self._request

    @property
    @abstractmethod
    def label(self) -> str:
        """The mode's name in the journal."""

    @property
    def has_deadline(self) -> bool:
        """Whether a call may be left waiting for ever, as one that stalled in the recording is."""
        return self.cassette is not None and any(step.ending == "stalled" for step in self.cassette.trunk)

    @property
    def learns_tools(self) -> bool:
        """Whether the agent's tools are known only once it has run. A trace may not list them."""
        return self.writes_cassette or is_traced_cassette(self.cassette)

    @property
    def max_spend(self) -> Decimal | None:
        """The limit on this run's own spend, in which replayed calls count too."""
        return self._options.max_spend

    @property
    def secret_variables(self) -> tuple[str, ...]:
        """The environment variables that held secrets when the cassette was recorded."""
        return tuple(name for cassette in self.known_cassettes for name in cassette.header.secret_variables)

    def build_parts(self, scrubber: Scrubber, journal: Journal, started_at: datetime) -> PipelineParts:
        """Assemble the pipeline's parts. The methods below may be used only after this one."""
        self._scrubber, self._journal, self._started_at = scrubber, journal, started_at
        self._tool_registry = self.declared.tool_registry()
        is_filtered = any(cassette.header.recorder == "vcrpy" for cassette in self.known_cassettes)
        if self.cassette is not None:
            self._tool_registry.note_calls_inside_reads(self.cassette.trunk)
        machines = [cassette.header.machine for cassette in self.known_cassettes]
        self._machine = machine_facts(self._request) if self.writes_cassette or any(machines) else {}
        changes = MachineChanges(machines, self._machine)
        self._rules = Rules(self._options.volatile, filtered=is_filtered, machine=changes)
        self._key_builder = KeyBuilder(self._rules, self._tool_registry)
        if self.cassette is not None and not self.writes_cassette:
            self.note_commands(self.cassette.trunk)
        self._matcher = self._matcher_for(self.cassette) if self.cassette else None
        self._source = self._build_source(journal)
        if any(cassette.header.trace for cassette in self.known_cassettes):
            self._source = self._trace_source = TraceSource(self._source, self._matcher, journal)
        if self._options.verify_reads and not self.faults:
            if self.goes_live:
                raise UsageError("Reads are verified only in a replay. Record first, and then verify them.")
            self._source = self._verifier = VerifyingSource(
                self._source, self._tool_registry, self._rules, journal, self.declared.without_role
            )
        may_pay = self.goes_live or self.declared.live or self.declared.live_hosts
        self._meter = Meter(
            self._options.prices,
            self.cassette.header.prices if self.cassette else {},
            (lambda usage, url: look_up(usage, url, started_at)) if may_pay else None,
        )
        intake = Intake(scrubber, drop_reasoning=self._drops_reasoning)
        parts = PipelineParts(
            scrubber,
            intake,
            self._key_builder,
            self._tool_registry,
            self._source,
            self._meter,
            self._ceilings(),
        )
        if may_pay and SUITE_BUDGETS:
            parts.ceilings.suite = SUITE_BUDGETS[-1]
        return self._extend(parts, journal)

    def note_commands(self, exchanges: Sequence[Exchange]) -> None:
        """Count the shell commands that changed nothing as reads. A recording calls this once it ends."""
        key = KeyBuilder(self._rules, self._tool_registry).key
        self._tool_registry.note_commands(exchanges, lambda request: key("function", request).digest)

    def open_writer(self, task: str) -> Writer | None:
        """Return what stores the run's exchanges as they come, if the mode stores any."""
        return None

    def problems(self, journal: Journal) -> Iterator[FoundProblem]:
        """Yield the problems that show only once the run has ended."""
        return iter(())

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        """Return why a run in which nothing went wrong still proves less than it was meant to."""
        if self._verifier and (message := self._verifier.failure(is_updating=self.updates_outcome)):
            return "upstream", message
        expects_model = not (self._options.allow_no_model or self.faults or journal.off_recording)
        if expects_model and (message := explain_unseen_model(journal, self._tool_registry)):
            return "no_traffic", message
        if message := self._source.left_over(len(journal.entries)):
            return "left_over", message
        if not journal.entries:
            return "no_traffic", advice.NO_TRAFFIC
        return None

    def baseline(self, at: float, journal: Journal, outcome: Outcome) -> Baseline:
        """Return the clean run that the checks compare this run with."""
        assert self.cassette is not None and self._matcher is not None
        uncompared = self._trace_source.settle() if self._trace_source else ()
        stored = baseline(at, self.cassette, self._matcher, self._tool_registry, journal)
        if uncompared:
            stored = replace(stored, uncompared=uncompared)
        if is_traced_cassette(self.cassette) and self.cassette.outcome is None and not self.faults:
            return with_final_answer(stored, journal, outcome)
        if self._has_nothing_to_compare():
            return replace(stored, output=outcome.output)
        output = self._scrubber.with_dummies(stored.output)
        aligner = self._aligner(at, journal)
        stored = with_live_values(stored, journal, aligner)
        return replace(stored, output=aligner.stored_today(output, outcome.output))

    def policy(self) -> Policy:
        """Return what the run is held to."""
        return Policy(options=self._options, checks=self._options.checks, on_mismatch=self._mismatch_advice)

    def finish(self, result: RunResult) -> str | None:
        """Store what the mode stores at the end. Return a note to add to the run's error, if any."""
        if result.is_sound or self.cassette is None:
            return None
        frontend = self._frontend.name
        return advice.for_blocked_tool(result.journal, self.cassette, frontend, self._record_command)

    def notes(self) -> list[str]:
        """Return what the user should know about the run, whether or not it passed."""
        return self._verifier.notes() if self._verifier else []

    @abstractmethod
    def _build_source(self, journal: Journal) -> Source: ...

    def _extend(self, parts: PipelineParts, journal: Journal) -> PipelineParts:
        return parts

    def _has_nothing_to_compare(self) -> bool:
        """Return whether this run or the recording was made by `harness serve`, which sees no output."""
        assert self.cassette is not None
        header, stored = self.cassette.header, self.cassette.outcome
        was_served = (header.recorder, header.task) == ("cli", "serve") and not (stored and stored.output)
        return was_served or not (callable(self._request.agent) or self._request.agent)

    def _aligner(self, at: float, journal: Journal) -> OutputAligner:
        cassette, matcher = self.cassette, self._matcher
        assert cassette is not None and matcher is not None

        def traffic() -> Iterator[Traffic]:
            for entry in journal.entries:
                yield Traffic(entry.kind, entry.request, entry.reply, entry.reading)
            for exchange in filter(matcher.is_replayed, matcher.unserved()):
                yield Traffic(exchange.kind, None, exchange.reply, None)

        uptime = real.monotonic() + self.seconds_skipped
        times = Times(cassette.header.recorded_at, cassette.duration, self._started_at, at, uptime)
        return OutputAligner(times, self._rules, traffic)

    def _outcome_to_store(self, journal: Journal) -> Outcome:
        """Return a replay's outcome with the recording's ids and times, so that only real changes show."""
        assert journal.ended is not None and self._matcher is not None and self.cassette is not None
        output = self._matcher.json_as_recorded(journal.ended.output)
        if stored := self.cassette.outcome:
            output = self._aligner(journal.ended.at, journal).output_as_stored(output, stored.output)
        return Outcome(journal.ended.status, output, footprint(journal.events))

    def _ceilings(self) -> Ceilings:
        return Ceilings(self.max_spend, self._max_calls)

    @property
    def _max_calls(self) -> int | None:
        if self._options.max_calls is not None or self.cassette is None:
            return self._options.max_calls
        return max(_MIN_DEFAULT_MAX_CALLS, 10 * len(self.cassette.trunk))

    @property
    def _drops_reasoning(self) -> bool:
        stored = (cassette.header.reasoning for cassette in self.known_cassettes)
        return "drop" in (self._options.reasoning, *stored)

    def _matcher_for(self, cassette: Cassette) -> Matcher:
        matcher = TraceMatcher if is_traced_cassette(cassette) else Matcher
        return matcher(cassette, self._rules, self._tool_registry, self._key_builder, self._started_at)

    def _replay_source(self) -> ReplaySource:
        assert self._matcher is not None
        return ReplaySource(self._matcher, self._scrubber, relaxed=self._options.match == "relaxed")

    def _record_command(self, mode: str) -> str:
        command = self._frontend.record_command(mode)
        if importers.is_foreign(self.path):
            command = (
                f"first {vcrpy.import_command(self.path)}, then, with NAME instead of that file, {command}"
            )
        return self._scrubber.text(command)

    def _mismatch_advice(self, problem: Problem) -> list[str]:
        return advice.for_mismatch(
            problem,
            self._journal,
            path=self.path,
            cassette=self.cassette,
            likely_names=self.declared.likely_names,
            frontend=self._frontend.name,
            record_command=self._record_command,
            is_just_recorded=self._options.record in ("missing", "all") and not self.writes_cassette,
        )


class Replaying(Mode):
    """Answers every call from the cassette."""

    label = "replay"

    def __init__(self, request: RunRequest, inputs: Inputs, *, is_just_recorded: bool) -> None:
        super().__init__(request, inputs)
        wants_update = request.frontend.updates_outcomes and not is_just_recorded
        self.updates_outcome = wants_update and not importers.is_foreign(self.path)

    def baseline(self, at: float, journal: Journal, outcome: Outcome) -> Baseline:
        stored = super().baseline(at, journal, outcome)
        if self.updates_outcome:
            return replace(stored, status=outcome.status, output=outcome.output)
        return stored

    def policy(self) -> Policy:
        return replace(super().policy(), checks=(CLEAN, *self._options.checks))

    def finish(self, result: RunResult) -> str | None:
        assert self.cassette is not None
        if not result.is_sound:
            return super().finish(result)
        outcomes = self._frontend.shared.outcomes
        if self.updates_outcome and is_traced_cassette(self.cassette):
            outcomes[self.path] = store_real_requests(self.path, result, self._meter.used, self._scrubber)
        elif self.updates_outcome:
            outcome = self._outcome_to_store(result.journal)
            accepted = self._accepted()
            self._frontend.store_outcome(self.path, outcome, accepted)
            if not self._frontend.defers_storing:
                result.notes.extend(describe_accepted(accepted, display_path(self.path)))
            outcomes[self.path] = merge_outcomes(outcomes.get(self.path, self.cassette.outcome), outcome)
        elif self.cassette.outcome is None and not (
            self._frontend.updates_outcomes and self.path in outcomes
        ):
            outcomes[self.path] = self._outcome_to_store(result.journal)  # For scenarios to compare with.
        return None

    def _build_source(self, journal: Journal) -> Source:
        assert self._matcher is not None
        self._accepting = AcceptingSource(self._matcher, self._scrubber, self._tool_registry)
        if (
            self.updates_outcome
            and self._options.match == "relaxed"
            and not is_traced_cassette(self.cassette)
        ):
            return self._accepting
        return self._replay_source()

    def _accepted(self) -> Accepted:
        requests = {request["index"]: request for request in self._accepting.requests}
        for index, difference in self._verifier.outdated.items() if self._verifier else ():
            requests.setdefault(index, {"index": index, "fields": {}})["stale"] = difference
        return Accepted(list(requests.values()), self.declared.new_names)


class _WritesCassette(Mode):
    """What `Recording` and `Forking` share: a draft, which becomes the cassette if the run succeeds."""

    goes_live = True
    writes_cassette = True
    _record: RecordMode

    @property
    def _keeps_old_format(self) -> bool:
        """Whether this is a fork of a cassette that has no exchanges for discovered tools."""
        return not self.observes_tools and self.cassette is not None and self.cassette.header.tools is None

    def _open_draft(self, task: str, recorder: FrontendName, fork: Forked | None = None) -> CassetteWriter:
        header = Header(
            self._started_at,
            __version__,
            task,
            recorder,
            # A draft that continues one from `all` must not bring the old cassette back either.
            "all" if self.cassette is None else self._record,
            git_commit(self._frontend.root),
            secret_variables=self.secret_variables,
            reasoning="drop" if self._drops_reasoning else "keep",
            note=self._options.note or (self.cassette.header.note if self.cassette else None),
            declared=declared_options(self.declared.tools, self._options.volatile, self._scrubber.text),
            fork=fork,
            tools=None if self._keeps_old_format else (),
            trace=origin_of(self.known_cassettes, self.path),
            machine={name: fact for name, fact in self._machine.items() if self._scrubber.text(fact) == fact},
        )
        self._writer = CassetteWriter(self.path, header)
        return self._writer

    def _commit(self, journal: Journal, *, keep_as_draft: bool) -> None:
        variables = self._scrubber.redactor.variables
        self._writer.commit(
            journal, self._meter.used, variables, self._with_old_parts, keep_as_draft=keep_as_draft
        )

    def _with_old_parts(self, new: Cassette) -> Cassette:
        """Return the new cassette with the branches of the old one that still apply."""
        return new.with_branches(surviving_branches(self.path, new.trunk, self._rules, self._tool_registry))

    def _abandon(self, journal: Journal, unusable: Mapping[int, str]) -> str:
        whereabouts, can_resume = self._writer.abandon(journal, unusable)
        if not can_resume:
            return whereabouts
        return f"{whereabouts}. To go on without paying for them again: {self._record_command('missing')}"


class Recording(_WritesCassette):
    """Makes calls for real and stores them. With `missing` and a cassette, it is a refresh of that."""

    observes_tools = True

    def __init__(self, request: RunRequest, inputs: Inputs, record: RecordMode) -> None:
        super().__init__(request, inputs)
        self._record = record
        self._is_replay = False
        """Whether the cassette answered every call and stays as it is, so that the run is held to it."""
        self._pinned_cassette = inputs.cassette or inputs.replaced
        self._pins: list[Pin] = []
        self._dropped_branches: list[Branch] = []

    @property
    def label(self) -> str:
        return f"record {self._record}"

    def open_writer(self, task: str) -> Writer:
        return self._open_draft(task, self._frontend.name)

    def problems(self, journal: Journal) -> Iterator[FoundProblem]:
        if journal.problems and journal.problems[0].kind in ("miss", "ceiling"):
            return  # The calls that failed after a refusal say nothing about the server.
        logins = self._refresh_source.logins
        if message := explain_failed_recording(journal, self.path) or (
            logins.were_replayed and explain_denied_access(journal)
        ):
            logins.distrust()
            yield "upstream", message

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        if problem := super().shortfall(journal):
            return problem
        if not self._pins or any(entry.answer is None for entry in journal.entries):
            return None
        trunk = [entry.as_exchange() for entry in journal.entries]
        lost = next(lost_pins(self._pins, trunk, self._tool_registry), None)
        return None if lost is None else ("unfired", lost)

    def baseline(self, at: float, journal: Journal, outcome: Outcome) -> Baseline:
        self._is_replay = self._refresh_source.changed_nothing
        if not self._is_replay:
            return own_baseline(at, journal, outcome)
        stored = super().baseline(at, journal, outcome)
        if self._frontend.updates_outcomes:
            is_same = is_same_outcome(outcome, stored.status and Outcome(stored.status, stored.output))
            self._is_replay = is_same and not is_reordered(replace(journal, baseline=stored))
        return stored if self._is_replay else own_baseline(at, journal, outcome)

    def policy(self) -> Policy:
        checks = (CLEAN, *self._options.checks) if self._is_replay else self._options.checks
        return replace(super().policy(), checks=checks, must_succeed=True, on_mismatch=self._other_refusals)

    def finish(self, result: RunResult) -> str | None:
        if not result.is_sound:
            lines = self._failure_advice(result.journal)
            return "\n".join([*lines, self._abandon(result.journal, self._refresh_source.unusable())])
        is_deferred = self._frontend.defers_storing
        found = called_tools(result.journal)
        has_same_tools = self.cassette is not None and found == (self.cassette.header.tools or ())
        if self._is_replay and (has_same_tools or result.error is not None):
            self._writer.discard()
        else:
            self._commit(result.journal, keep_as_draft=is_deferred)
            result.notes.extend(self._success_notes(result.journal))
        self._frontend.shared.recorded[self.path] = newest(self.path) if is_deferred else self.path
        return None

    def _build_source(self, journal: Journal) -> Source:
        registry = self._tool_registry
        registry.refuses_new_effects = self.cassette is not None and not self._options.allow_effects
        drafts = [self._matcher_for(refresh.without_failed_functions(draft)) for draft in self._drafts]
        pins = None
        if self._options.pin and self._pinned_cassette is not None:
            matcher = self._matcher or self._matcher_for(self._pinned_cassette)
            self._pins = read_pins(self._options.pin, self._pinned_cassette.trunk, matcher, registry)
            pins = Pins(self._pins, matcher, self._scrubber)
        self._refresh_source = RefreshSource(
            self._matcher, drafts, pins, self._scrubber, registry, journal, refresh.send_login
        )
        return self._refresh_source

    def _extend(self, parts: PipelineParts, journal: Journal) -> PipelineParts:
        return replace(parts, prepare=self._refresh_source.prepare)

    def _with_old_parts(self, new: Cassette) -> Cassette:
        if self.cassette is None:
            return super()._with_old_parts(new)
        new = refresh.with_served_changes(new, self.cassette, self._journal)
        registry = self._tool_registry.with_discovered(new.header.tools or ())
        new = super()._with_old_parts(with_recorded_details(new, self.cassette, self._rules, registry))
        self._dropped_branches = [old for old in self.cassette.branches if not new.branch(old.scenario)]
        return replace(new, judges=self.cassette.judges)  # Each still answers if its output is the same.

    def _other_refusals(self, first: Problem) -> list[str]:
        """Return the other effects that were refused, so that the user sees all that a rerun would do."""
        steps = set(self._refresh_source.refused_effects) - {first.index}
        return [problem.message for problem in self._journal.problems if problem.index in steps]

    def _failure_advice(self, journal: Journal) -> list[str]:
        lines = refresh.blocked_tools(journal) if self._tool_registry.refuses_new_effects else []
        if lines or self._refresh_source.refused_effects:
            lines.append(refresh.refusal_advice(self._frontend.name))
        return lines + self._real_effects(journal)

    def _success_notes(self, journal: Journal) -> list[str]:
        lines = []
        if self.cassette is not None:
            if self._frontend.name != "pytest":  # It prints a line of progress instead.
                lines.append(refresh.summary(journal))
            lines += refresh.dropped_notes(
                self._refresh_source,
                self._tool_registry,
                self._dropped_branches,
                self._record_command("branches"),
            )
        return lines + self._real_effects(journal)

    def _real_effects(self, journal: Journal) -> list[str]:
        why = "as a recording from scratch does"
        if self._tool_registry.refuses_new_effects:
            why = "as a log-in or under `live`"
        elif self.cassette is not None:
            why = f"as {refresh.ALLOW_EFFECTS[self._frontend.name]} permits"
        return refresh.real_effects_note(journal, why)

    @property
    def _max_calls(self) -> int | None:
        return self._options.max_calls


class Scenario(Mode):
    """Replays the cassette with faults. A sweep's `clean` run is a scenario with no faults."""

    is_scenario = True
    has_deadline = True

    def __init__(self, request: RunRequest, inputs: Inputs, sweep: SweepScenario | None) -> None:
        cassette, options, frontend = inputs.cassette, request.options, request.frontend
        assert cassette is not None
        if cassette.outcome is None or frontend.updates_outcomes:
            cassette = replace(cassette, outcome=frontend.shared.outcomes.get(inputs.path, cassette.outcome))
        super().__init__(request, replace(inputs, cassette=cassette))
        self._sweep, self.is_in_sweep = sweep, sweep is not None
        targets = Targets(cassette.trunk, self.declared.tool_registry())
        kinds = fault_kinds(options.fault_kinds)
        faults = map(targets.parse, options.faults) if sweep is None else sweep.faults
        self._armed = tuple(targets.arm(fault, kinds, self.declared.live) for fault in faults)
        self.faults = tuple(armed.fault for armed in self._armed)
        self.is_comparable_with_baseline = not self.faults
        self.goes_live = options.record == "branches" and bool(self.faults)

    @property
    def label(self) -> str:
        return "record branches" if self.goes_live else "replay"

    @property
    def max_spend(self) -> Decimal | None:
        # While branches are recorded, the limit is on what all the scenarios pay together.
        return None if self._options.record == "branches" else self._options.max_spend

    def open_writer(self, task: str) -> Writer | None:
        if not self.goes_live:
            return None
        assert self.cassette is not None and self._matcher is not None
        return BranchWriter(
            path=self.path,
            scenario=scenario_id(self.faults),
            recorded_at=self._started_at,
            trunk_length=len(self.cassette.trunk),
            reload=lambda: with_tool_results(cassettes.load(self.path), self.declared, self._options),
            source=self._recovery,
            matcher=self._matcher,
            meter=self._meter,
            scrubber=self._scrubber,
            budget=self._frontend.shared.branch_budget,
        )

    def problems(self, journal: Journal) -> Iterator[FoundProblem]:
        for message in self._answers.errors:
            yield "callback", message
        if self.goes_live and (cause := unanswered_model_call(journal)):
            remedy = "Check the key and the server, and record it again."
            yield "upstream", f"The branch is not recorded: {cause}. {remedy}"

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        unfired = [armed.fault for armed in self._armed if not armed.fired]
        if not unfired or journal.off_recording:
            return super().shortfall(journal)
        return "unfired", advice.for_unfired_fault(unfired[0], len(journal.entries))

    def policy(self) -> Policy:
        return replace(
            super().policy(),
            on_failed_check=self._rerun_advice,
            on_leaving_the_recording=self._branch_advice,
        )

    def _build_source(self, journal: Journal) -> Source:
        from harness.engine.recovery.source import Fallbacks, RecoverySource

        assert self.cassette is not None and self._matcher is not None
        options = self._options
        self._answers = Answers(self.declared.answers, self._tool_registry, self._scrubber)
        stand_in = options.then
        if stand_in is None and (self._sweep or any(fault.name == "forget" for fault in self.faults)):
            stand_in = "retry"
        refusal: Callable[[], str | None] | None = None
        if self.goes_live:
            refusal = partial(self._frontend.shared.branch_budget.refusal, options.max_spend)
        branch = self.cassette.branch(scenario_id(self.faults))
        output = plain(self.cassette.outcome.output) if self.cassette.outcome else None
        fallbacks = Fallbacks(branch, self._answers, stand_in, refusal, options.allow_effects, output)
        self._recovery = RecoverySource(
            self._replay_source(), self._matcher, self._scrubber, self._tool_registry, journal, fallbacks
        )
        return self._recovery

    def _extend(self, parts: PipelineParts, journal: Journal) -> PipelineParts:
        assert self.cassette is not None
        source, trunk = self._recovery, self.cassette.trunk
        injector = Injector(
            self._armed,
            trunk,
            self._tool_registry,
            journal,
            source.fresh_id,
            source.on_fault,
            source.credentials,
        )
        return replace(parts, injector=injector)

    def _ceilings(self) -> Ceilings:
        if not self.goes_live:
            return super()._ceilings()
        budget = self._frontend.shared.branch_budget
        return SharedCeilings(self._options.max_spend, self._max_calls, lambda: budget.spent, budget.refusal)

    def _rerun_advice(self, judged: Judged) -> list[str]:
        if self._sweep is None:
            return []
        return [f"Run it again: {self._sweep.rerun(judged.scenario)}"]

    def _branch_advice(self, journal: Journal) -> list[str]:
        if self.goes_live:
            return []
        command = self._record_command("branches")
        return advice.for_missing_branch(journal, command, is_in_sweep=self.is_in_sweep)


class _AsksLiveModel(Mode):
    """What `Forking` and `Trialling` share: from some step on, a live model with recorded tools."""

    goes_live = True
    has_deadline = False
    is_comparable_with_baseline = False
    max_spend = None  # Replayed calls are free here, so the limit is applied by `PaidCeilings` instead.

    def __init__(self, request: RunRequest, inputs: Inputs, config: ForkConfig) -> None:
        assert inputs.cassette is not None
        forks.check_config(config, inputs.cassette, inputs.declared.tool_registry())
        super().__init__(request, inputs)
        self._config = config

    def problems(self, journal: Journal) -> Iterator[FoundProblem]:
        for message in self._answers.errors:
            yield "callback", message
        if cause := unanswered_model_call(journal):
            yield "upstream", f"The model could not be tested: {cause}. Check the key and the server."

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        if problem := super().shortfall(journal):
            return problem
        if not journal.off_recording and (unused := self._fork_source.editor.unused()):
            return "no_traffic", f"The change was never made: from step {self._config.at} on, {unused}."
        return None

    def policy(self) -> Policy:
        return replace(super().policy(), checks=())

    def _build_source(self, journal: Journal) -> Source:
        assert self._matcher is not None
        self._answers = Answers(self.declared.answers, self._tool_registry, self._scrubber)
        self._fork_source = ForkSource(
            self._config,
            self._matcher,
            [self._matcher_for(draft) for draft in self._drafts],
            self._scrubber,
            self._tool_registry,
            journal,
            self._answers,
            allow_effects=self._options.allow_effects,
        )
        return self._fork_source

    def _extend(self, parts: PipelineParts, journal: Journal) -> PipelineParts:
        return replace(parts, prepare=self._fork_source.prepare)

    def _ceilings(self) -> Ceilings:
        return PaidCeilings(self._paid_limit(), self._max_calls)

    def _paid_limit(self) -> Decimal | None:
        return self._options.max_spend


class Forking(_AsksLiveModel, _WritesCassette):
    """Replays the steps before one, continues live, and records the whole as a new cassette."""

    label = "fork"

    def __init__(self, request: RunRequest, inputs: Inputs, fork: ForkRequest, record: RecordMode) -> None:
        # The draft of a different fork may hold a reply that was made up for that fork.
        drafts = tuple(draft for draft in inputs.drafts if _is_same_fork(draft.header.fork, fork.facts))
        super().__init__(request, replace(inputs, drafts=drafts), fork.config)
        self._facts, self._record = fork.facts, record

    def open_writer(self, task: str) -> Writer:
        # pytest reports the cassettes that it recorded and no test uses, which would include every fork.
        name = self._frontend.name
        return self._open_draft(task, "python" if name == "pytest" else name, self._facts)

    def policy(self) -> Policy:
        return replace(super().policy(), must_succeed=True, on_mismatch=lambda problem: ())

    def finish(self, result: RunResult) -> str | None:
        self._writer.set_fork(forks.final_facts(self._facts, result.journal))
        if not result.is_sound:
            return self._abandon(result.journal, {})
        self._commit(result.journal, keep_as_draft=False)
        return None

    def _record_command(self, mode: str) -> str:
        return self._frontend.fork_command(mode)


class Trialling(_AsksLiveModel):
    """Runs the agent with a live model and the recorded tools, and stores nothing."""

    label = "trial"

    def __init__(self, request: RunRequest, inputs: Inputs, trial: TrialRequest) -> None:
        super().__init__(request, inputs, trial.config)
        self._trial = trial

    def shortfall(self, journal: Journal) -> FoundProblem | None:
        if problem := super().shortfall(journal):
            return problem
        if not journal.off_recording and not any(call.evidence == "live" for call in journal.model_calls):
            return "no_traffic", "The run made no call to a live model, so it does not count as a trial."
        return None

    def finish(self, result: RunResult) -> None:
        self._trial.on_journal(result.journal)

    def _paid_limit(self) -> Decimal:
        own, remaining = self._options.max_spend, self._trial.remaining_budget()
        return remaining if own is None else min(own, remaining)


def choose_mode(request: RunRequest, stack: ExitStack) -> Mode:
    """Decide what kind of run this is, and load its files. `stack` holds its lock and its dummy keys."""
    options, purpose = request.options, request.purpose
    record = options.record if options.record in ("missing", "all") else None
    if isinstance(purpose, ForkRequest):
        assert record is not None
        importers.refuse_writing(purpose.to)
        stack.enter_context(locked_for_recording(purpose.to))
        _, drafts = load_for_recording(purpose.to, from_scratch=record == "all")
        return Forking(request, _inputs(request, purpose.to, purpose.origin, drafts), purpose, record)

    path, shared = request.cassette, request.frontend.shared
    if options.record != "none":
        importers.refuse_writing(path)
    has_faults = injects_faults(request)
    if record is not None and not has_faults and not shared.recorded.get(path):
        stack.enter_context(locked_for_recording(path))
        if not shared.recorded.get(path):  # Whoever held the lock may have recorded it meanwhile.
            inputs = _inputs(request, path, *load_for_recording(path, from_scratch=record == "all"))
            if options.pin and inputs.cassette is None and path.exists():
                inputs = replace(inputs, replaced=cassettes.load(path))
            return Recording(request, inputs, record)

    recorded = shared.recorded.get(path)
    if recorded and recorded.exists():
        path = recorded
    remedy = partial(advice.for_missing_cassette, path, request)
    cassette = load_for_replay(path, remedy, redact=options.redact, is_shared=has_faults)
    # A test that itself asks to record, or to inject faults, is left as it is under trials.
    if isinstance(purpose, TrialRequest) and options.record == "none" and not has_faults:
        return Trialling(request, _inputs(request, path, cassette), purpose)
    if options.record != "branches":
        stack.enter_context(dummy_keys(cassette.header.secret_variables))
    inputs = _inputs(request, path, cassette)
    assert inputs.cassette is not None
    refuse_undeclared_functions(inputs.cassette, inputs.declared, request.frontend.name)
    if has_faults:
        return Scenario(request, inputs, sweep_scenario(purpose))
    return Replaying(request, inputs, is_just_recorded=recorded is not None)


def sweep_scenario(purpose: Purpose) -> SweepScenario | None:
    """Return the sweep's scenario that is asked for, or None outside a sweep."""
    return purpose if isinstance(purpose, SweepScenario) else None


def trial_request(purpose: Purpose) -> TrialRequest | None:
    """Return the trial that is asked for, or None outside trials."""
    return purpose if isinstance(purpose, TrialRequest) else None


def injects_faults(request: RunRequest) -> bool:
    """Return whether the request is for a `Scenario`."""
    return isinstance(request.purpose, SweepScenario) or bool(request.options.faults)


def requested_faults(request: RunRequest) -> Sequence[object]:
    """Return the faults as the user or the sweep gave them, before they are aimed at the cassette."""
    if isinstance(request.purpose, SweepScenario):
        return request.purpose.faults
    return request.options.faults


def needs_clean_run_first(request: RunRequest) -> bool:
    """Return whether a scenario needs a clean run, to record the cassette or to learn its outcome."""
    path, frontend, shared = request.cassette, request.frontend, request.frontend.shared
    if shared.recorded.get(path):
        return False
    if request.options.record in ("missing", "all"):
        return True
    if frontend.updates_outcomes and not requested_faults(request):
        return True
    if not path.is_file() or path in shared.outcomes:
        return False
    if frontend.updates_outcomes and frontend.defers_storing:  # The new outcome is not in the file yet.
        return True
    return cassettes.load_shared(path).outcome is None


def _inputs(
    request: RunRequest, path: Path, cassette: Cassette | None, drafts: tuple[Cassette, ...] = ()
) -> Inputs:
    declared = declare(request.options, functions=callable(request.agent))
    if cassette is not None and cassette.header.recorder in OUTSIDE_RECORDERS:  # A plain replay skips this.
        cassette = with_tool_results(cassette, declared, request.options)
    if cassette is not None and callable(request.agent):
        cassette = declared.follow_renames(cassette, is_confirmed=request.frontend.updates_outcomes)
    # A draft that lists its tools knows best which of them have reached outside, and so must not run again.
    known = sorted(
        [*filter(None, [cassette]), *drafts], key=lambda file: file is cassette or not file.header.tools
    )
    declared.add_stored_tools(known)
    return Inputs(path, declared, cassette, drafts)


def _is_same_fork(stored: Forked | None, facts: Forked) -> bool:
    return stored is not None and (stored.at, stored.changes) == (facts.at, facts.changes)
