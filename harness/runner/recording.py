"""Writes a recording: to a draft while it runs, and to the cassette once it has succeeded."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from harness.core.cassette import Cassette, Declared, Forked, Header, Outcome
from harness.core.errors import FileError
from harness.core.events import Answered, Event
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, header
from harness.core.journal import Journal
from harness.core.prices import Price
from harness.core.text import count, distinct
from harness.core.tools import DiscoveredTool, Tool
from harness.core.usage import usages
from harness.core.watch import footprint
from harness.engine.matching.machine import facts_in
from harness.engine.refresh.logins import MUST_LOG_IN
from harness.engine.secrets.rules import signing_variables
from harness.engine.sources import is_reusable
from harness.store import cassettes
from harness.store.drafts import Draft, recording_lock, remove_drafts, save_draft
from harness.store.lines import display_path, writing
from harness.store.price_table import table_version
from harness.taps.inside.scope import OUTSIDE, entered


class Writer(Protocol):
    """Stores a run's exchanges while it runs."""

    def add(self, event: Event, journal: Journal, *, is_behind: bool) -> None:
        """Store the journal's newest event. `is_behind` says that all must be written again."""

    def secrets_removed(self, journal: Journal) -> None:
        """Make sure that what was stored loses the secrets which this new journal no longer has."""


def git_commit(root: Path) -> str | None:
    """Return the project's current commit, or None if there is none."""
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    with suppress(OSError, subprocess.SubprocessError), entered(OUTSIDE):
        done = subprocess.run(
            command, cwd=root, capture_output=True, encoding="ascii", errors="replace", timeout=10
        )
        return done.stdout.strip() or None
    return None


@contextmanager
def locked_for_recording(path: Path) -> Iterator[None]:
    """Hold the cassette's lock. If another recording has it, say so and wait."""
    from filelock import Timeout

    lock = recording_lock(path)
    with writing(Path(lock.lock_file)):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"harness: waiting for another recording of {display_path(path)} to end", file=sys.stderr)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


class CassetteWriter:
    """Appends each finished exchange to a draft, and then commits or abandons that draft."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._header = header
        self.draft = Draft(path, header)
        self._is_draft_stale = False
        """Whether the draft has an old header or holds a secret, and so must be rewritten if it is kept."""

    def set_fork(self, facts: Forked) -> None:
        """Put the final facts about a fork in the header."""
        self._header = replace(self._header, fork=facts)
        self._is_draft_stale = True

    def add(self, event: Event, journal: Journal, *, is_behind: bool) -> None:
        if is_behind:
            self.draft.replace(self._header, finished_exchanges(journal))
        elif isinstance(event, Answered):
            self.draft.add(journal.entries[event.index].as_exchange())

    def secrets_removed(self, journal: Journal) -> None:
        self._is_draft_stale = True  # It stays so if the next line fails.
        self.draft.replace(self._header, finished_exchanges(journal))

    def commit(
        self,
        journal: Journal,
        prices: Mapping[str, Price],
        variables: set[str],
        finish: Callable[[Cassette], Cassette],
        *,
        keep_as_draft: bool,
    ) -> None:
        """Write the cassette. With `keep_as_draft`, write it to the draft if it would replace a cassette.

        `finish` adds what the new cassette keeps from the old one.
        """
        assert journal.ended is not None
        requests = [entry.request for entry in journal.entries if isinstance(entry.request, HttpRequest)]
        readings = [entry.reading for entry in journal.entries if entry.reading]
        complete = replace(
            self._with_tools(journal),
            task=journal.started.task,
            clients=distinct(header(request.headers, "user-agent") for request in requests),
            models=distinct(usage.model for reading in readings for usage in usages(reading)),
            prices=prices,
            price_table=table_version() if readings else None,
            secret_variables=distinct(
                [*variables, *signing_variables(requests), *self._header.secret_variables]
            ),
        )
        outcome = Outcome(journal.ended.status, journal.ended.output, footprint(journal.events))
        stays_a_draft = keep_as_draft and self._path.exists()
        self.draft.close()
        cassette = finish(Cassette(complete, tuple(finished_exchanges(journal)), outcome))
        cassette = replace(cassette, header=replace(cassette.header, machine=facts_in(cassette)))
        cassettes.save(self.draft.path if stays_a_draft else self._path, cassette)
        if not stays_a_draft:
            self.discard()

    def discard(self) -> None:
        """Delete every draft of this cassette."""
        self.draft.close()
        remove_drafts(self._path)

    def abandon(self, journal: Journal, unusable: Mapping[int, str]) -> tuple[str, bool]:
        """Keep what was paid for. Return a sentence on where it is, and whether there is anything.

        `unusable` says of some steps why the next attempt must not take them from the draft.
        """
        self.draft.close()
        exchanges = [
            replace(exchange, detail=unusable.get(exchange.index, exchange.detail))
            for exchange in finished_exchanges(journal)
        ]
        self._is_draft_stale |= bool(unusable)
        untouched = f"{display_path(self._path)} is {'as it was' if self._path.exists() else 'not written'}."
        if not any(is_reusable(exchange) or exchange.detail == MUST_LOG_IN for exchange in exchanges):
            self.draft.discard()
            return untouched, False
        keeps = f"{untouched} The draft {display_path(self.draft.path)} keeps"
        header = replace(self._with_tools(journal), task=journal.started.task)
        try:
            is_stale = self._is_draft_stale or header.tools != self._header.tools
            if is_stale or any(problem.kind == "storage" for problem in journal.problems):
                self.draft.replace(header, exchanges)
        except FileError:
            if copy := self._save_elsewhere(header, exchanges):
                return f"{untouched} The whole draft is in {copy}: move it beside the cassette", True
            return f"{keeps} the exchanges that fitted", True
        return f"{keeps} {count(len(exchanges), 'finished exchange')}", True

    def _with_tools(self, journal: Journal) -> Header:
        if self._header.tools is None:
            return self._header
        return replace(self._header, tools=called_tools(journal))

    def _save_elsewhere(self, header: Header, exchanges: list[Exchange]) -> Path | None:
        with suppress(OSError):
            copy = Path(tempfile.mkdtemp(prefix="harness-"), self.draft.path.name)
            with suppress(FileError):
                save_draft(copy, header, exchanges)
                return copy
            copy.parent.rmdir()
        return None


def declared_options(
    tools: Sequence[Tool], volatile: Sequence[str | re.Pattern[str]], scrub: Callable[[str], str]
) -> Declared | None:
    """Return what a review needs of a run's options, without any entry that holds a secret."""
    latest = {tool.target: tool for tool in tools if scrub(tool.target) == tool.target}.values()
    rules = (rule if isinstance(rule, str) else _as_text(rule) for rule in volatile)
    declared = Declared(
        reads=tuple(tool.target for tool in latest if tool.role == "read"),
        effects=tuple(tool.target for tool in latest if tool.role != "read"),
        keys=tuple((tool.target, tool.key) for tool in latest if tool.key),
        volatile=tuple(rule for rule in rules if scrub(rule) == rule),
    )
    return None if declared == Declared() else declared


def _as_text(rule: re.Pattern[str]) -> str:
    """Return a compiled regex as text that keeps its flags, and that cannot be taken for a rule's name."""
    flags = "".join(name.lower() for name in "AIMSX" if rule.flags & re.RegexFlag[name])
    return f"(?{flags or 'u'}){rule.pattern}"


def called_tools(journal: Journal) -> tuple[DiscoveredTool, ...]:
    """Return the discovered tools that the run called, which are those that its cassette lists."""
    if journal.tools_found is None:
        return ()
    called = {entry.request.name for entry in journal.entries if isinstance(entry.request, FunctionRequest)}
    tools = (tool for tool in journal.tools_found.tools if tool.function in called)
    return tuple(sorted(tools, key=lambda tool: (tool.name, tool.function)))


def finished_exchanges(journal: Journal) -> list[Exchange]:
    """Return the calls that have been answered, in the form that a cassette stores."""
    return [entry.as_exchange() for entry in journal.entries if entry.answer is not None]
