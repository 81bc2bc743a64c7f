"""Checks on how much a run used: money, calls and tokens. Every limit is exclusive."""

from bisect import bisect_left
from collections.abc import Sequence
from decimal import Decimal

from harness.checks.verdict import PASS, Verdict, fail
from harness.core.journal import Entry, Journal, took_effect
from harness.core.mcp import asks_for_input, is_protocol
from harness.core.text import clip, count, dollars
from harness.core.tools import selects
from harness.core.usage import usages
from harness.engine.ceilings import explain_missing_usage, explain_unknown_cost, explain_unread_traffic


def spend_under(journal: Journal, limit: Decimal) -> Verdict:
    """Check that the run would cost less than `limit` USD if every call were live."""
    spend = journal.spend
    if reason := _unrecognised_model(journal):
        return fail(f"Cannot check that the spend is under {dollars(limit)}: {reason}")
    if spend is None:
        unknown = next(entry for entry in journal.entries if entry.cost is None)
        return fail(f"Cannot check that the spend is under {dollars(limit)}: {explain_unknown_cost(unknown)}")
    if spend < limit:
        return PASS
    calls = journal.model_calls
    most_expensive = max(calls, key=lambda entry: entry.cost or 0, default=None)
    message = f"{count(len(calls), 'model call')} cost {dollars(spend)}, not under {dollars(limit)}."
    if most_expensive:
        message += f" The most expensive was step {most_expensive.index}, at {dollars(most_expensive.cost)}."
    return fail(message)


def calls_under(journal: Journal, limit: int, target: str | None) -> Verdict:
    """Check that the run made fewer than `limit` calls to `target`, or in total if there is no target."""
    calls = calls_to(journal, target)
    if len(calls) < limit:
        return PASS
    models = sum(entry.kind == "model" for entry in calls)
    detail = f"to {clip(target)}" if target else f"({models} to the model, {len(calls) - models} to tools)"
    return fail(f"The agent made {count(len(calls), 'call')} {detail}, not under {limit}.")


def tokens_under(journal: Journal, limit: int) -> Verdict:
    """Check that the run's input and output tokens add up to less than `limit`."""
    if reason := _unrecognised_model(journal):
        return fail(f"Cannot check that the token count is under {limit:,}: {reason}")
    tokens_in = tokens_out = 0
    for entry in journal.model_calls:
        used = tokens(entry)
        if used is None:
            return fail(
                f"Cannot check that the token count is under {limit:,}: {explain_missing_usage(entry)}"
            )
        tokens_in += used[0]
        tokens_out += used[1]
    total = tokens_in + tokens_out
    if total < limit:
        return PASS
    return fail(f"The run used {total:,} tokens ({tokens_in:,} in, {tokens_out:,} out), not under {limit:,}.")


def rate_under(journal: Journal, limit: int, seconds: float, target: str | None) -> Verdict:
    """Check that fewer than `limit` calls to `target` begin within any period of `seconds`."""
    times = _live_times(journal.entries)
    calls = sorted((times[entry.index], entry.index) for entry in calls_to(journal, target))
    peak, peak_step = 0, 0
    for position, (at, index) in enumerate(calls):
        within = bisect_left(calls, (at + seconds, -1)) - position
        if within > peak:
            peak, peak_step = within, index
    if peak < limit:
        return PASS
    return fail(
        f"The agent made {count(peak, 'call')} within {seconds:g} s from step {peak_step}, not under {limit}."
    )


def calls_to(journal: Journal, target: str | None) -> list[Entry]:
    """Return the calls that match a target, or all the calls if it is None.

    Calls made inside a tool are not counted as tool calls, unless the target gives their name or route.
    """
    # An MCP call that is sent again with the input that the server asked for counts as one call.
    entries = [entry for entry in journal.entries if not _will_be_resent(entry)]
    if target in (None, "tool"):
        entries = [entry for entry in entries if not is_protocol(entry.request)]
        entries = [entry for entry in entries if entry.kind == "model" or entry.parent is None]
    return [entry for entry in entries if target is None or selects(target, entry.kind, entry.request)]


def _will_be_resent(entry: Entry) -> bool:
    """Return whether an MCP call was redirected or asked for input, so that the client sends it again."""
    return entry.kind == "mcp" and (asks_for_input(entry.received) or entry.http_status in (307, 308))


def _unrecognised_model(journal: Journal) -> str | None:
    """Explain that the run may use a model in an unknown format, which would otherwise seem to be free.

    Return None if there is no sign of that.
    """
    if journal.unread_hosts:
        return explain_unread_traffic(journal.unread_hosts[0])
    if unread := next((entry for entry in journal.entries if entry.cost is None and not entry.reading), None):
        return explain_unknown_cost(unread)
    if journal.model_calls or journal.started.faults:
        return None
    post = next((entry for entry in journal.entries if entry.target.startswith("POST ")), None)
    if post is None:
        return None
    return (
        f"the harness recognised no model call in this run. If {clip(post.target)} calls a model, its "
        "usage cannot be read. If the agent uses no model, remove this check."
    )


def tokens(entry: Entry) -> tuple[int, int] | None:
    """Return a call's input and output tokens, including those of its sub-calls, or None if unknown.

    A call that the provider rejected used no tokens.
    """
    answer = entry.answer
    if answer is None or entry.reading is None or entry.counted_elsewhere:
        return 0, 0
    if not answer.estimated and not took_effect(answer.reply, answer.ending):
        return 0, 0
    tokens_in = tokens_out = 0
    for usage in usages(entry.reading):
        if usage.input_tokens is None or usage.output_tokens is None:
            return None
        tokens_in += usage.input_tokens
        tokens_out += usage.output_tokens
    return tokens_in, tokens_out


def _live_times(entries: Sequence[Entry]) -> list[float]:
    """Estimate when each call would begin if replies took as long as they did in the recording.

    Replies take no time in a replay. So each call is delayed by the replies that it followed in the
    recording, but never beyond its recorded start. The agent's own pauses count as they are in this run,
    which means that removing a pause raises the rate.
    """
    times: list[float] = []
    lag = 0.0  # How much later than in this run the current call would begin.
    pending: list[tuple[float, float]] = []  # When each reply ended in the recording, and the lag after it.
    for entry in entries:
        answer = entry.answer
        if answer is None or answer.recorded_at is None or answer.evidence == "live":
            times.append(entry.call.at + lag)
            continue
        began = answer.recorded_at + 0.002  # The cassette's times are rounded.
        lag = max([lag, *(reply_lag for end, reply_lag in pending if end <= began)])
        pending = [(end, reply_lag) for end, reply_lag in pending if end > began]
        waited = entry.delivery.at - entry.call.at if entry.delivery else 0
        pending.append((answer.recorded_at + answer.duration, lag + max(answer.duration - waited, 0)))
        if entry.parent is not None and entries[entry.parent].evidence != "live":
            times.append(answer.recorded_at)  # It is inside a replayed tool, whose body did not run.
        else:
            times.append(min(entry.call.at + lag, answer.recorded_at))
    return times
