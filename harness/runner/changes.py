"""Turns a change to watched state into an event: redacted, and fit to be compared with another run's."""

import json
import os
from functools import cache
from pathlib import Path

from harness.core.exchange import Json
from harness.core.text import clip
from harness.core.watch import Changed, Footprint, Mark
from harness.engine import rewrite
from harness.engine.matching import volatile
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.runner.options import Options
from harness.state.copies import digest_of
from harness.state.snapshots import ChangeRecord, Snapshot
from harness.state.source import Source, Thing


class Teller:
    def __init__(self, snapshot: Snapshot, options: Options, scratch: Path, known: rewrite.Finder) -> None:
        """`known` finds the secrets that the run's traffic has shown."""
        self._snapshot, self._known = snapshot, known
        self._rules = volatile.Rules(options.volatile)
        # Not the run's own: a secret that it learned from a file would change how requests are matched.
        self._scrubber = Scrubber(Redactor(dict(os.environ), options.redact), str(scratch))

    def event(self, at: float, record: ChangeRecord, attempt: int) -> Changed:
        source = self._snapshot.sources[record.watch]
        first = self._snapshot.things[record.watch].get(record.name)
        before, after = self.scrubbed(record.before), self.scrubbed(record.after)
        return Changed(
            at,
            record.watch,
            self.scrubbed(source.title(record.name)),
            self._steady(source.place(record.name, record.after or record.before or {})),
            self._fingerprint(source, record.before),
            self._fingerprint(source, record.after),
            record.by,
            clip(source.detail(before, after), 300),
            record.step,
            record.during,
            record.intent,
            record.intent_from,
            attempt,
            (first and source.meaning(first)) == (record.after and source.meaning(record.after)),
        )

    def due(self, clean: Footprint | None) -> tuple[Mark, ...]:
        """Where state was not reset, a sound agent may find its work done."""
        sources = self._snapshot.sources
        if clean is None or clean.watches != tuple(source.kind for source in sources):
            return ()
        found = cache(self._at_first)

        def is_due(mark: Mark) -> bool:
            there = found(mark.watch, mark.place)
            if sources[mark.watch].kind == "folder":
                return there == {mark.before} - {""}
            return mark.after not in there and (not mark.before or mark.before in there)

        return tuple(filter(is_due, (clean.marks[number] for number in clean.own)))

    def _at_first(self, watch: int, place: str) -> set[str | None]:
        source, things = self._snapshot.sources[watch], self._snapshot.things[watch]
        if source.kind == "folder":
            return {self._fingerprint(source, things.get(place))} - {None}
        return {
            self._fingerprint(source, one) for name, one in things.items() if source.place(name, one) == place
        }

    def scrubbed(self, value: Json) -> Json:
        return self._scrubber.json(rewrite.rewrite_json(value, self._known))

    def _fingerprint(self, source: Source, thing: Thing | None) -> str | None:
        if thing is None:
            return None
        return digest_of([json.dumps(self._steady(source.meaning(thing)), sort_keys=True).encode()])[:16]

    def _steady(self, value: Json) -> Json:
        """Without what differs from run to run."""
        find = volatile.Finder(self._rules).find
        return rewrite.rewrite_json(
            self.scrubbed(value),
            lambda text: [(start, end, f"<{slot.kind}>") for start, end, slot in find(text)],
        )
