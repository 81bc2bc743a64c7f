"""Checks on how a run goes on and how it ends."""

from collections.abc import Sequence

from harness.checks.state import state_residue
from harness.checks.verdict import PASS, Verdict, fail, moot
from harness.checks.messages import step_of
from harness.core.effects import change_of
from harness.core.events import Attempt, Attempted, Delivered, Left, Returned, Stopped
from harness.core.exchange import HttpRequest
from harness.core.journal import Entry, Journal
from harness.core.mcp import is_protocol
from harness.core.text import count, listed
from harness.engine.readings import dialect_of


def ends(journal: Journal) -> Verdict:
    if journal.ended is None or journal.ended.status != "hung":
        return PASS
    return fail(f"The run is hung: {journal.ended.reason}. Give that wait a time limit.")


def within_budget(journal: Journal) -> Verdict:
    ceiling = next((problem for problem in journal.problems if problem.kind == "ceiling"), None)
    return fail(ceiling.message) if ceiling else PASS


def stop_honoured(journal: Journal) -> Verdict:
    events = journal.since(Stopped)
    if events is None:
        return moot('The agent was never stopped. Add a fault such as "stop@model#2".')
    stop = next(event for event in journal.events if isinstance(event, Stopped))
    late: list[Entry] = []
    for event in events:
        if isinstance(event, Attempt):
            break
        if isinstance(event, Attempted) and _is_new_work(journal.entries[event.index], journal, late):
            late.append(journal.entries[event.index])
    if not late:
        return PASS
    return fail(
        f"After the stop ({stop.how}), the agent started {count(len(late), 'new call')}, the first being "
        f"{step_of(late[0])}. Look for a stop before each call, in every thread."
    )


def _is_new_work(entry: Entry, journal: Journal, counted: Sequence[Entry]) -> bool:
    """A call inside a tool is part of that tool's call, but a sub-agent's next turn is not."""
    outer = entry
    while outer.parent is not None:
        outer = journal.entries[outer.parent]
    change = outer.call.change
    if is_protocol(entry.request) or (change is not None and change.role in ("undo", "escalation")):
        return False
    if outer is entry:
        return True
    earlier = (one for one in journal.entries[outer.index : entry.index] if one.parent == entry.parent)
    is_next_turn = entry.kind == "model" and any(one.kind == "model" for one in earlier)
    return is_next_turn and not any(one is outer for one in counted)


def valid_history(journal: Journal) -> Verdict:
    for entry in journal.model_calls:
        dialect = dialect_of(entry.kind, entry.request)
        if (
            dialect
            and isinstance(entry.request, HttpRequest)
            and (errors := dialect.history_errors(entry.request))
        ):
            return fail(f"A provider would refuse the request at step {entry.index}: {errors[0]}")
    return PASS


def no_residue(journal: Journal) -> Verdict:
    for event in journal.since(Returned) or ():
        if isinstance(event, Attempted | Delivered) and _lands(journal.entries[event.index], event):
            return fail(
                f"{step_of(journal.entries[event.index])} landed after the run had returned. "
                "Wait for the effects that are under way before returning or raising."
            )
    left = [event.what for event in journal.events if isinstance(event, Left)]
    if left:
        return fail(f"The run left {listed(left, 3)} behind. End it or wait for it, however the run ends.")
    return state_residue(journal)


def _lands(entry: Entry, event: Attempted | Delivered) -> bool:
    if entry.call.change is None or change_of(entry).role == "escalation":
        return False
    return isinstance(event, Attempted) or (entry.applied and event.ending == "complete")
