"""What a run is going to do, worked out before the agent starts."""

import os
import platform
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from harness.core.cassette import Cassette, Header
from harness.core.events import Started
from harness.core.version import __version__
from harness.engine.ceilings import Ceilings
from harness.engine.intake import Intake
from harness.engine.keys import Keyer
from harness.engine.matching import Matcher
from harness.engine.meter import Meter
from harness.engine.pipeline import Parts
from harness.engine.redaction import Redactor
from harness.engine.scrubber import Scrubber
from harness.engine.sources import Recording, Replaying, Source
from harness.engine.volatile import Rules
from harness.runner.declarations import Declarations
from harness.runner.options import Options
from harness.runner.recording import git_commit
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
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def recording(self) -> bool:
        return self.record != "none"

    @property
    def known(self) -> list[Cassette]:
        return [*self.drafts, *filter(None, [self.cassette])]

    @property
    def may_wait(self) -> bool:
        """Whether some call may be held, as one that stalled in the recording is."""
        return self.cassette is not None and any(one.ending == "stalled" for one in self.cassette.trunk)

    @property
    def secret_variables(self) -> tuple[str, ...]:
        return tuple(name for cassette in self.known for name in cassette.header.secret_variables)

    @property
    def drops_reasoning(self) -> bool:
        return "drop" in (self.options.reasoning, *(cassette.header.reasoning for cassette in self.known))

    def started(self, scrubber: Scrubber) -> Started:
        return Started(
            run_id=f"{self.now:%Y%m%dT%H%M%S%f}-{secrets.token_hex(3)}",
            task=scrubber.text(self.task),
            cassette=shown(self.path),
            mode=f"record {self.record}" if self.recording else "replay",
            started_at=self.now,
            versions={"harness": __version__, "python": platform.python_version()},
            pid=os.getpid(),
            functions=tuple(map(name_of, self.declared.functions)),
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
        )

    def parts(self, scratch: Path) -> tuple[Parts, Matcher | None]:
        options, toolbox = self.options, self.declared.toolbox()
        first_number = max((cassette.highest_secret for cassette in self.known), default=0) + 1
        scrubber = Scrubber(Redactor(dict(os.environ), options.redact, first_number), str(scratch))
        rules = Rules(options.volatile)
        keyer = Keyer(rules, toolbox)
        matcher = Matcher(self.cassette, rules, toolbox, keyer) if self.cassette else None
        source: Source
        max_calls = options.max_calls
        if self.recording:
            source = Recording(
                matcher, [Matcher(one, rules, toolbox, keyer) for one in self.drafts], scrubber
            )
        else:
            assert matcher is not None and self.cassette is not None
            source = Replaying(matcher, scrubber, relaxed=options.match == "relaxed")
            if max_calls is None:
                max_calls = max(_LEAST_MAX_CALLS, 10 * len(self.cassette.trunk))
        pinned = self.cassette.header.prices if self.cassette else {}
        goes_live = self.recording or self.declared.live or self.declared.live_hosts
        meter = Meter(
            options.prices, pinned, (lambda usage, url: look_up(usage, url, self.now)) if goes_live else None
        )
        intake = Intake(scrubber, drop_reasoning=self.drops_reasoning)
        ceilings = Ceilings(options.max_spend, max_calls)
        return Parts(scrubber, intake, keyer, toolbox, source, meter, ceilings), matcher
