"""Turns the cassette of a trace into an ordinary one, once a replay has shown the agent's real requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Cassette, Outcome
from harness.core.prices import Price
from harness.core.trace import TraceOrigin
from harness.core.watch import footprint
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.traces.tools import is_traced_cassette
from harness.runner.recording import called_tools, finished_exchanges
from harness.runner.verdict import RunResult
from harness.store import cassettes
from harness.store.amendments import amend
from harness.store.lines import display_path


def store_real_requests(
    path: Path, result: RunResult, prices: Mapping[str, Price], scrubber: Scrubber
) -> Outcome:
    """Replace a trace's exchanges with those of a sound replay of it, and return the stored outcome."""
    journal = result.journal
    assert journal.ended is not None
    outcome = Outcome(journal.ended.status, journal.ended.output, footprint(journal.events))

    def with_real_requests(old: Cassette) -> Cassette:
        if not is_traced_cassette(old):  # Another test has got there first.
            return old
        header = replace(
            old.header,
            recorded_at=journal.started.started_at,
            recorder="python",
            prices={**old.header.prices, **prices},
            secret_variables=tuple(sorted({*old.header.secret_variables, *scrubber.redactor.variables})),
            tools=called_tools(journal),
        )
        if old.branches:
            result.notes.append("Its branches followed the trace's steps, so record them again.")
        trunk = tuple(finished_exchanges(journal))
        return replace(old, header=header, trunk=trunk, outcome=outcome, branches=())

    if amend(path, path, with_real_requests):
        result.notes.insert(0, f"Stored the real requests in {display_path(path)}, so matching is now exact.")
    return outcome


def origin_of(known: Sequence[Cassette], path: Path) -> TraceOrigin | None:
    """Return the trace that a new recording descends from. A data set takes the case's input from it."""
    if origin := next((cassette.header.trace for cassette in known if cassette.header.trace), None):
        return origin
    header = cassettes.peek(path)
    return header.trace if header else None
