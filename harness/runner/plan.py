"""What a run is going to do, worked out before the agent starts."""

import os
import platform
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from harness.core.cassette import Cassette, Header
from harness.core.events import Started
from harness.core.fault import Fault, scenario_id
from harness.core.journal import Journal
from harness.core.version import __version__
from harness.engine.ceilings import Ceilings
from harness.engine.forking import Forking, PaidCeilings
from harness.engine.intake import Intake
from harness.engine.matching.keys import Keyer
from harness.engine.matching.matcher import Matcher
from harness.engine.matching.volatile import Rules
from harness.engine.meter import Meter
from harness.engine.pipeline import Parts
from harness.engine.recovery.injector import Armed, Injector
from harness.engine.recovery.source import Detours, Recovering
from harness.engine.recovery.stand_ins import Then
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Recording, Replaying, Source
from harness.runner.experiments.departures import Departure
from harness.runner.host import Purse
from harness.runner.options import Options
from harness.runner.recording import git_commit
from harness.runner.scenarios.answers import Answers
from harness.runner.tools import Declarations
from harness.store.journals import new_id
from harness.store.lines import shown
from harness.store.price_table import look_up
from harness.taps.functions import name_of

_LEAST_MAX_CALLS = 100


@dataclass(frozen=True)
class Plan:
    path: Path
    root: Path
    options: Options
    declared: Declarations
    task: str
    recorder: Literal["pytest", "cli", "python"]
    record: Literal["none", "missing", "all"]
    """For this run: a cassette is recorded once, whatever the option says."""
    cassette: Cassette | None
    drafts: tuple[Cassette, ...] = ()
    armed: tuple[Armed, ...] = ()
    is_scenario: bool = False
    """Whether it runs on a clock that skips, is watched after it returns, and is judged."""
    then: Then | None = None
    purse: Purse | None = None
    """Set if what follows its faults is to be recorded."""
    departure: Departure | None = None
    updates: bool = False
    """Whether its outcome is to replace the stored one, and so is not judged by it."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def recording(self) -> bool:
        return self.record != "none"

    @property
    def faults(self) -> tuple[Fault, ...]:
        return tuple(one.fault for one in self.armed)

    @property
    def goes_live(self) -> bool:
        return self.recording or self.purse is not None or self.departure is not None

    @property
    def known(self) -> list[Cassette]:
        return [*self.drafts, *filter(None, [self.cassette])]

    @property
    def may_wait(self) -> bool:
        """Whether some call may be held, as one that stalled in the recording is."""
        trunk = self.cassette.trunk if self.cassette and not self.departure else ()
        return self.is_scenario or any(one.ending == "stalled" for one in trunk)

    @property
    def secret_variables(self) -> tuple[str, ...]:
        return tuple(name for cassette in self.known for name in cassette.header.secret_variables)

    @property
    def drops_reasoning(self) -> bool:
        return "drop" in (self.options.reasoning, *(cassette.header.reasoning for cassette in self.known))

    @property
    def _mode(self) -> str:
        if self.departure:
            return "fork" if self.recording else "trial"
        return f"record {self.record if self.recording else 'branches'}" if self.goes_live else "replay"

    def started(self, scrubber: Scrubber) -> Started:
        return Started(
            run_id=new_id(self.now),
            task=scrubber.text(self.task),
            cassette=shown(self.path),
            mode=self._mode,
            started_at=self.now,
            versions={"harness": __version__, "python": platform.python_version()},
            pid=os.getpid(),
            functions=tuple(map(name_of, self.declared.functions)),
            faults=tuple(map(str, self.faults)),
            has_outcome=self.options.outcome is not None,
            max_spend=None if self.purse or self.departure else self.options.max_spend,
        )

    def header(self, task: str) -> Header:
        assert self.record != "none"
        return Header(
            self.now,
            __version__,
            task,
            self.recorder,
            # A draft that goes on from one of `all` must not bring the old cassette back either.
            "all" if self.cassette is None else self.record,
            git_commit(self.root),
            secret_variables=self.secret_variables,
            reasoning="drop" if self.drops_reasoning else "keep",
            note=self.options.note or (self.cassette.header.note if self.cassette else None),
            fork=self.departure.facts if self.departure else None,
        )

    def scrubber(self, scratch: Path) -> Scrubber:
        first_number = max((cassette.highest_secret for cassette in self.known), default=0) + 1
        return Scrubber(Redactor(dict(os.environ), self.options.redact, first_number), str(scratch))

    def parts(self, scrubber: Scrubber, journal: Journal, answers: Answers) -> tuple[Parts, Matcher | None]:
        options, toolbox = self.options, self.declared.toolbox()
        rules = Rules(options.volatile, filtered=any(one.header.recorder == "vcrpy" for one in self.known))
        keyer = Keyer(rules, toolbox)
        matcher = Matcher(self.cassette, rules, toolbox, keyer) if self.cassette else None
        source: Source
        max_calls, injector = options.max_calls, None
        drafts = [Matcher(one, rules, toolbox, keyer) for one in self.drafts]
        if self.departure:
            assert matcher is not None
            course, allowed = self.departure.course, options.allow_effects
            source = Forking(
                course, matcher, drafts, scrubber, toolbox, journal, answers, allow_effects=allowed
            )
        elif self.recording:
            source = Recording(matcher, drafts, scrubber)
        else:
            assert matcher is not None and self.cassette is not None
            source = Replaying(matcher, scrubber, relaxed=options.match == "relaxed")
            if self.is_scenario:
                source = Recovering(source, matcher, scrubber, toolbox, journal, self._detours(answers))
                trunk = self.cassette.trunk
                injector = Injector(self.armed, trunk, toolbox, journal, source.fresh_id, source.struck)
        if max_calls is None and self.cassette and (self.departure or not self.recording):
            max_calls = max(_LEAST_MAX_CALLS, 10 * len(self.cassette.trunk))
        pinned = self.cassette.header.prices if self.cassette else {}
        goes_live = self.goes_live or self.declared.live or self.declared.live_hosts
        meter = Meter(
            options.prices, pinned, (lambda usage, url: look_up(usage, url, self.now)) if goes_live else None
        )
        intake = Intake(scrubber, drop_reasoning=self.drops_reasoning)
        ceilings = Ceilings(journal.started.max_spend, max_calls)
        if self.departure:
            ceilings = PaidCeilings(self.departure.ceiling(options.max_spend), max_calls)
        prepare = source.prepare if isinstance(source, Forking) else None
        return Parts(scrubber, intake, keyer, toolbox, source, meter, ceilings, injector, prepare), matcher

    def _detours(self, answers: Answers) -> Detours:
        assert self.cassette is not None
        branch = self.cassette.branch(scenario_id(self.faults))
        records = partial(self.purse.refuses, self.options.max_spend) if self.purse else None
        return Detours(branch, answers, self.then, records, self.options.allow_effects)
