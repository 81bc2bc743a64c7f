"""Defines `CapturedRequest`, which a `capture` block hands to the thread that writes it."""

import re
from dataclasses import dataclass
from datetime import datetime

from harness.taps.passive.tape import Tape


@dataclass
class CapturedRequest:
    """A sampled request, and where its cassette goes."""

    tape: Tape
    folder: str
    name: str
    redact: tuple[str | re.Pattern[str], ...]
    started_at: datetime
    raised: str | None = None
    """The class of the exception that left the block."""

    @property
    def has_settled(self) -> bool:
        """Whether every call has ended, and so has each task or thread that was started to make one."""
        calls = self.tape.calls
        return all(call.is_finished and (call.has_ended is None or call.has_ended()) for call in calls)
