"""Checks that a run behaves well: it ends, stays within budget, obeys a stop and leaves nothing behind.

This module also checks that the message history in each model request is valid.
"""

from collections.abc import Sequence

from harness.checks.messages import format_step, tool_names
from harness.checks.state import state_residue
from harness.checks.verdict import PASS, Verdict, fail, not_applicable
from harness.core.effects import change_of
from harness.core.events import Attempt, Attempted, Delivered, Left, Returned, Stopped
from harness.core.exchange import HttpRequest
from harness.core.journal import Entry, Journal
from harness.core.mcp import is_protocol
from harness.core.text import count, listed
from harness.engine.model_calls import dialect_of


def ends(journal: Journal) -> Verdict:
    """Check that the run did not hang."""
    if journal.ended is None or journal.ended.status != "hung":
        return PASS
    stalled = [entry for entry in journal.entries if entry.struck and entry.struck.ending == "stalled"]
    return fail(
        f"The run hung: {journal.ended.reason}. Add a timeout to that wait.",
        cause=f"the run waits for ever on {tool_names(entry.target for entry in stalled) or 'its own work'}",
    )


def within_budget(journal: Journal) -> Verdict:
    """Check that the run did not reach a limit on its spend or its number of calls."""
    ceiling = next((problem for problem in journal.problems if problem.kind == "ceiling"), None)
    return fail(ceiling.message, cause="the run goes on until it reaches a ceiling") if ceiling else PASS


def stop_honoured(journal: Journal) -> Verdict:
    """Check that the agent starts no new work after a stop. It may still undo effects or escalate."""
    events = journal.since(Stopped)
    if events is None:
        return not_applicable('The agent was never stopped. Add a fault such as "stop@model#2".')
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
        f"After the stop ({stop.how}), the agent started {count(len(late), 'new call')}, beginning "
        f"with {format_step(late[0])}. Check for a stop before each call, in every thread.",
        cause="new calls start after a stop",
    )


def _is_new_work(entry: Entry, journal: Journal, counted: Sequence[Entry]) -> bool:
    """Return whether a call made after a stop is new work that is not among the `counted` calls.

    A call inside a tool is part of that tool's call, but the next turn of a sub-agent is new work.
    """
    if journal.is_only_its_calls(entry):
        return False
    outer = entry
    while enclosing := journal.enclosing_call(outer):
        outer = enclosing
    change = outer.call.change
    if is_protocol(entry.request) or (change is not None and change.role in ("undo", "escalation")):
        return False
    if outer is entry:
        return True
    earlier = (call for call in journal.entries[outer.index : entry.index] if call.parent == entry.parent)
    is_next_turn = entry.kind == "model" and any(call.kind == "model" for call in earlier)
    return is_next_turn and not any(call is outer for call in counted)


def valid_history(journal: Journal) -> Verdict:
    """Check that every model request has a message history that its provider would accept."""
    for entry in journal.model_calls:
        dialect = dialect_of(entry.kind, entry.request)
        if not dialect or not isinstance(entry.request, HttpRequest):
            continue
        if errors := dialect.history_errors(entry.request):
            return fail(
                f"A provider would refuse the request at step {entry.index}: {errors[0]}",
                cause="a model request has a history that its provider would refuse",
            )
    return PASS


def no_residue(journal: Journal) -> Verdict:
    """Check that the run leaves no late effect, running thread or process, or stray change to state."""
    for event in journal.since(Returned) or ():
        if isinstance(event, Attempted | Delivered) and _is_late_effect(journal.entries[event.index], event):
            late = journal.entries[event.index]
            return fail(
                f"{format_step(late)} ran after the agent had returned. "
                "Wait for all pending calls before returning or raising.",
                cause=f"{tool_names([late.target])} runs after the agent has returned",
            )
    left = [event.what for event in journal.events if isinstance(event, Left)]
    if left:
        return fail(
            f"The run left {listed(left, 3)} behind. Stop it or wait for it, even when the run fails.",
            cause="a thread or a process is left running",
        )
    return state_residue(journal)


def _is_late_effect(entry: Entry, event: Attempted | Delivered) -> bool:
    """Return whether an event that came after the agent returned begins or completes an effect."""
    if entry.call.change is None or change_of(entry).role == "escalation":
        return False
    return isinstance(event, Attempted) or (entry.applied and event.ending == "complete")
