"""A recording: its draft while it runs, and its cassette once it has succeeded."""

import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Branch, Cassette, Forked, Header, Outcome
from harness.core.errors import FileError
from harness.core.exchange import Exchange, HttpRequest, header
from harness.core.journal import Journal
from harness.core.prices import Price
from harness.core.text import count
from harness.core.usage import usages
from harness.core.watch import footprint
from harness.engine.secrets.signing import signing_variables
from harness.engine.sources import is_reusable
from harness.store import cassettes
from harness.store.drafts import Draft, remove_drafts, save_draft
from harness.store.lines import shown
from harness.store.price_table import table_version


def git_commit(root: Path) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        return (
            subprocess.run(
                command, cwd=root, capture_output=True, encoding="ascii", errors="replace", timeout=10
            ).stdout.strip()
            or None
        )
    return None


class Recorder:
    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._header = header
        self.draft = Draft(path, header)
        self.is_draft_stale = False
        """Whether it has an old header or holds a secret, and so is written anew if it is kept."""

    def note_fork(self, facts: Forked) -> None:
        self._header = replace(self._header, fork=facts)
        self.is_draft_stale = True

    def catch_up(self, journal: Journal) -> None:
        self.draft.replace(self._header, _exchanges(journal))

    def commit(
        self,
        journal: Journal,
        prices: Mapping[str, Price],
        variables: set[str],
        branches: Callable[[Sequence[Exchange]], Iterable[Branch]],
        *,
        hold: bool,
    ) -> None:
        """`hold` leaves the whole recording in the draft, if there is a cassette that it would replace."""
        assert journal.ended is not None
        requests = [entry.request for entry in journal.entries if isinstance(entry.request, HttpRequest)]
        readings = [entry.reading for entry in journal.entries if entry.reading]
        complete = replace(
            self._header,
            task=journal.started.task,
            clients=_distinct(header(request.headers, "user-agent") for request in requests),
            models=_distinct(usage.model for reading in readings for usage in usages(reading)),
            prices=prices,
            price_table=table_version() if readings else None,
            secret_variables=_distinct(
                [*variables, *signing_variables(requests), *self._header.secret_variables]
            ),
        )
        outcome = Outcome(journal.ended.status, journal.ended.output, footprint(journal.events))
        is_held = hold and self._path.exists()
        self.draft.close()
        trunk = tuple(_exchanges(journal))
        cassette = Cassette(complete, trunk, outcome).with_branches(branches(trunk))
        cassettes.save(self.draft.path if is_held else self._path, cassette)
        if not is_held:
            self.discard()

    def discard(self) -> None:
        self.draft.close()
        remove_drafts(self._path)

    def abandon(self, journal: Journal) -> tuple[str, bool]:
        """Keep what was paid for. Returns words on where it is, and whether there is any."""
        self.draft.close()
        exchanges = _exchanges(journal)
        untouched = f"{shown(self._path)} is {'as it was' if self._path.exists() else 'not written'}."
        if not any(map(is_reusable, exchanges)):
            self.draft.discard()
            return untouched, False
        keeps = f"{untouched} The draft {shown(self.draft.path)} keeps"
        header = replace(self._header, task=journal.started.task)
        try:
            if self.is_draft_stale or any(problem.kind == "storage" for problem in journal.problems):
                self.draft.replace(header, exchanges)
        except FileError:
            if spare := self._save_elsewhere(header, exchanges):
                return f"{untouched} The whole draft is in {spare}: move it beside the cassette", True
            return f"{keeps} the exchanges that fitted", True
        return f"{keeps} {count(len(exchanges), 'finished exchange')}", True

    def _save_elsewhere(self, header: Header, exchanges: list[Exchange]) -> Path | None:
        with suppress(OSError):
            spare = Path(tempfile.mkdtemp(prefix="harness-"), self.draft.path.name)
            with suppress(FileError):
                save_draft(spare, header, exchanges)
                return spare
            spare.parent.rmdir()
        return None


def _exchanges(journal: Journal) -> list[Exchange]:
    return [entry.as_exchange() for entry in journal.entries if entry.answer is not None]


def _distinct(values: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, values))))
