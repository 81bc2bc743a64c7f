"""Checks on what a run used: money, calls and tokens."""

from bisect import bisect_left
from collections.abc import Sequence
from decimal import Decimal

from harness.checks.verdict import PASS, Verdict, fail
from harness.core.journal import Entry, Journal, took_effect
from harness.core.mcp import asks_for_input, is_protocol
from harness.core.text import clip, count, dollars
from harness.core.tools import selects
from harness.core.usage import usages
from harness.engine.ceilings import why_no_usage, why_unknown


def spend_under(journal: Journal, limit: Decimal) -> Verdict:
    spend = journal.spend
    if spend is None:
        unknown = next(entry for entry in journal.entries if entry.cost is None)
        return fail(f"The spend cannot be shown to be under {dollars(limit)}: {why_unknown(unknown)}")
    if unread := _no_model_in_sight(journal):
        return fail(f"The spend cannot be shown to be under {dollars(limit)}: {unread}")
    if spend < limit:
        return PASS
    calls = journal.model_calls
    dearest = max(calls, key=lambda entry: entry.cost or 0, default=None)
    detail = f" The dearest, step {dearest.index}, cost {dollars(dearest.cost)}." if dearest else ""
    return fail(
        f"{count(len(calls), 'model call')} cost {dollars(spend)}, not under {dollars(limit)}.{detail}"
    )


def calls_under(journal: Journal, limit: int, target: str | None) -> Verdict:
    calls = calls_to(journal, target)
    if len(calls) < limit:
        return PASS
    models = sum(entry.kind == "model" for entry in calls)
    detail = f"to {clip(target)}" if target else f"({models} to the model, {len(calls) - models} to tools)"
    return fail(f"The agent made {count(len(calls), 'call')} {detail}, not under {limit}.")


def tokens_under(journal: Journal, limit: int) -> Verdict:
    if unread := _no_model_in_sight(journal):
        return fail(f"The tokens cannot be shown to be under {limit:,}: {unread}")
    counts = [tokens(entry) for entry in journal.model_calls]
    for entry, used in zip(journal.model_calls, counts, strict=True):
        if used is None:
            return fail(f"The tokens cannot be shown to be under {limit:,}: {why_no_usage(entry)}")
    read, written = (sum(used[side] for used in counts if used) for side in (0, 1))
    if read + written < limit:
        return PASS
    return fail(
        f"The run used {read + written:,} tokens ({read:,} in, {written:,} out), not under {limit:,}."
    )


def rate_under(journal: Journal, limit: int, seconds: float, target: str | None) -> Verdict:
    times = _live_times(journal.entries)
    calls = sorted((times[entry.index], entry.index) for entry in calls_to(journal, target))
    most, first = 0, 0
    for position, (at, index) in enumerate(calls):
        within = bisect_left(calls, (at + seconds, -1)) - position
        if within > most:
            most, first = within, index
    if most < limit:
        return PASS
    return fail(
        f"The agent made {count(most, 'call')} within {seconds:g} s from step {first}, not under {limit}."
    )


def calls_to(journal: Journal, target: str | None) -> list[Entry]:
    """What a tool does inside is no further tool call, unless it is asked for by its own name or route."""
    # An MCP call that is repeated with the input that it asked for is one call.
    entries = [entry for entry in journal.entries if not _is_repeated(entry)]
    if target in (None, "tool"):
        entries = [entry for entry in entries if not is_protocol(entry.request)]
        entries = [entry for entry in entries if entry.kind == "model" or entry.parent is None]
    return [entry for entry in entries if target is None or selects(target, entry.kind, entry.request)]


def _is_repeated(entry: Entry) -> bool:
    return entry.kind == "mcp" and (asks_for_input(entry.received) or entry.http_status in (307, 308))


def _no_model_in_sight(journal: Journal) -> str | None:
    """An agent whose model speaks an unknown format would otherwise seem to cost nothing."""
    if journal.model_calls or journal.started.faults:
        return None
    post = next((entry for entry in journal.entries if entry.target.startswith("POST ")), None)
    if post is None:
        return None
    return (
        f"the run made no call that the harness knows as a model's. If {clip(post.target)} is one, its "
        "usage cannot be read. If the agent uses no model, leave this check out."
    )


def tokens(entry: Entry) -> tuple[int, int] | None:
    """Input and output, sub-calls included. A call that was turned away used none."""
    answer = entry.answer
    if (
        answer is None
        or entry.reading is None
        or not (answer.estimated or took_effect(answer.reply, answer.ending))
    ):
        return 0, 0
    if entry.counted_elsewhere:
        return 0, 0
    read = written = 0
    for usage in usages(entry.reading):
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        read, written = read + usage.input_tokens, written + usage.output_tokens
    return read, written


def _live_times(entries: Sequence[Entry]) -> list[float]:
    """When each call would begin if replies took their recorded time, which in a replay they do not.

    A call waits for the replies that it followed in the recording, and is never put later than it
    was there. So the agent's own pauses count as they are today: taking one out raises the rate.
    """
    times: list[float] = []
    lag = 0.0
    pending: list[tuple[float, float]] = []  # A reply's end in the recording, and the lag behind it.
    for entry in entries:
        answer = entry.answer
        if answer is None or answer.recorded_at is None or answer.evidence == "live":
            times.append(entry.call.at + lag)
            continue
        began = answer.recorded_at + 0.002  # The cassette's times are rounded.
        lag = max([lag, *(behind for end, behind in pending if end <= began)])
        pending = [reply for reply in pending if reply[0] > began]
        waited = entry.delivery.at - entry.call.at if entry.delivery else 0
        pending.append((answer.recorded_at + answer.duration, lag + max(answer.duration - waited, 0)))
        is_child = entry.parent is not None and entries[entry.parent].evidence != "live"
        times.append(answer.recorded_at if is_child else min(entry.call.at + lag, answer.recorded_at))
    return times
