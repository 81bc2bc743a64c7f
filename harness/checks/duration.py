"""`time_under`: the check on how long a run takes."""

from collections.abc import Sequence

from harness.checks.verdict import PASS, Verdict, fail
from harness.core.events import Returned, TurnBegan
from harness.core.journal import Entry, Journal

_ROUNDING = 0.002
"""The cassette's times are rounded."""


def time_under(journal: Journal, limit: float) -> Verdict:
    """Check that the run would end in less than `limit` seconds if each reply took its recorded time."""
    ended = journal.ended
    if ended is None or ended.status == "hung":
        return fail(f"The run never ended, so it is not under {limit:g} s. Add a timeout to each wait.")
    returned = next((event for event in reversed(journal.events) if isinstance(event, Returned)), None)
    on_clock = returned.at - returned.cpu_wait if returned else ended.at
    if journal.events and isinstance(journal.events[0], TurnBegan):  # This is the journal of one turn.
        on_clock -= journal.events[0].at
    replies = _time_saved_on_replies(journal)
    if on_clock + replies < limit:
        return PASS
    message = f"The run took {on_clock + replies:.1f} s, not under {limit:g} s."
    if replies >= 0.05:
        message += f" That includes {replies:.1f} s for replies, as they were recorded."
    advice = "Shorten its waits, make fewer calls or run them in parallel."
    if any(entry.disrupted for entry in journal.entries):
        advice = "Give its timeouts and retries one shared deadline."
    return fail(
        f"{message}{_describe_longest_wait(journal.entries)} {advice}", cause="the run takes too long"
    )


def _time_saved_on_replies(journal: Journal) -> float:
    """Return how much later the run would have ended if no reply had come sooner than it was recorded.

    A call is held up by those that ended before it began, unless the recording has them side by side.
    """
    delay = 0.0
    pending: list[tuple[Entry, float]] = []  # The calls that nothing has waited for yet, with their delays.
    for entry in journal.entries:
        parent = None if entry.parent is None else journal.entries[entry.parent]
        if entry.answer is None or (parent is not None and parent.evidence != "live"):
            continue  # The time of a replayed tool includes the calls inside it.
        delay = max([delay, *(late for call, late in pending if _waits_for(entry, call))])
        pending = [(call, late) for call, late in pending if late > delay]
        if entry.evidence != "live" and entry.delivery and entry.delivery.ending != "stalled":
            # Only a tool or a fault takes time on purpose. The rest of a call's time depends on the machine.
            waited = entry.delivery.at - entry.started if entry.kind != "model" or entry.struck else 0
            pending.append((entry, delay + max(entry.answer.duration - waited, 0)))
    return max([delay, *(late for _, late in pending)])


def _waits_for(later: Entry, earlier: Entry) -> bool:
    first, second = earlier.answer, later.answer
    assert first is not None and second is not None and earlier.ended is not None
    if first.recorded_at is None or second.recorded_at is None or first.recorded == second.recorded:
        return earlier.ended <= later.started
    return (
        first.recorded_at + first.duration <= second.recorded_at + _ROUNDING
        or second.recorded_at + second.duration <= first.recorded_at + _ROUNDING
    )


def _describe_longest_wait(entries: Sequence[Entry]) -> str:
    waits = [(0.0, "")]
    previous_end = None
    for entry in entries:
        if previous_end is not None:
            waits.append((entry.started - previous_end, f"before step {entry.index}"))
        end = entry.started if entry.ended is None else entry.ended
        waits.append(
            (max(end - entry.started, entry.answer.duration if entry.answer else 0), f"at step {entry.index}")
        )
        previous_end = max(end, previous_end or 0)
    seconds, where = max(waits)
    return f" The longest wait was {seconds:.1f} s, {where}." if seconds >= 0.05 else ""
