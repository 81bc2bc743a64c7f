"""Whether a recorded read may be served, given the effects that stand."""

import json

import pytest

from harness.core.mcp import McpReply
from harness.engine.recovery.freshness import Freshness
from tests.checks.tables.journals import FIRST, RAISED, RESTART, effect, run, undo
from tests.engine.matching.bench import Bench, answered, call, chat, mcp, text_reply

LOOK, PAY, UNPAY = call("look"), call("pay"), call("unpay")
NEW = effect("pay", order="B7")


def paid(recorded):
    return effect("pay", recorded, order=recorded)


def asks_for(calls):
    asked = [{"id": f"c{n}", "function": {"name": "f", "arguments": "{}"}} for n in range(calls)]
    reply = json.dumps({"choices": [{"message": {"tool_calls": asked}}]})
    return answered(chat(), text_reply(reply, ("content-type", "application/json")))


AROUND, TOGETHER, AFTER = [LOOK, PAY, LOOK], [asks_for(2), LOOK, PAY], [asks_for(2), PAY, LOOK]
# The trunk, the run so far, and the reads that may be served.
CASES = {
    "nothing yet": (AROUND, [], [0]),
    "applied": (AROUND, [paid(1)], [2]),
    "twice": ([*AROUND, PAY, LOOK], [paid(1), paid(1)], [2]),
    "the second of two": ([*AROUND, PAY, LOOK], [paid(3)], []),
    "applied, but its reply was lost": (AROUND, [paid(1).lost], [2]),
    "never arrived": (AROUND, [paid(1).failed], [0]),
    "under way": (AROUND, [paid(1).struck("delay", False, early=True)(delivery=None)], [0, 2]),
    "beside another that is": (AROUND, [NEW(delivery=None, evidence=None)], [0]),
    "it was, before a restart": (AROUND, [FIRST, paid(1)(delivery=None), RESTART], [2]),
    "it is, after one": (AROUND, [FIRST, RESTART, paid(1)(delivery=None)], [0, 2]),
    "it failed when recorded": ([LOOK, answered(PAY, RAISED), LOOK], [], [0, 2]),
    "one that the trunk lacks": (AROUND, [NEW], []),
    "which is undone": (AROUND, [paid(1), NEW, undo("pay", order="B7")], [2]),
    "which outlasts an undo": (AROUND, [NEW, paid(1), undo("pay", order=1)], []),
    "undone": (AROUND, [paid(1), undo("pay", order=1)], [0]),
    "undone, and done again": (AROUND, [paid(1), undo("pay", order=1), paid(1)], [2]),
    "undone, as in the trunk": ([*AROUND, UNPAY, LOOK], [paid(1), undo("pay", 3, order=1)], [4]),
    "not so": ([*AROUND, UNPAY, LOOK], [paid(1), undo("pay", 3, order=1).failed, undo("mail")], [2]),
    "by an undo that failed there": (
        [*AROUND, answered(UNPAY, RAISED)],
        [paid(1), undo("pay", 3, order=1)],
        [0],
    ),
    "they overlapped": ([answered(LOOK, overlaps=1), PAY], [paid(1)], [0]),
    "asked for together": (TOGETHER, [paid(2)], [1]),
    "and the effect is disrupted": (TOGETHER, [paid(2).lost], [1]),
    "the read came second": (AFTER, [], [2]),
    "and would report one that failed": (AFTER, [paid(1).failed], []),
    "one call in that turn": ([asks_for(1), LOOK, PAY], [paid(2).lost], []),
    "another turn": ([asks_for(2), LOOK, asks_for(2), PAY], [paid(3)], []),
    "no turn before them": ([LOOK, PAY, asks_for(2)], [paid(1)], []),
    "the turn before them counts": ([asks_for(1), *TOGETHER], [paid(3)], [2]),
}


def freshness(bench, journal, in_branch=None):
    return Freshness(bench.matcher, bench.tool_registry, journal, in_branch or {})


@pytest.mark.parametrize(("trunk", "steps", "fresh"), CASES.values(), ids=CASES)
@pytest.mark.parametrize("is_asked_at_each_event", [False, True])
def test_the_reads_that_are_fresh(trunk, steps, fresh, is_asked_at_each_event):
    bench, journal = Bench(*trunk), run(status=None)
    tracker = freshness(bench, journal)
    for event in run(*steps).events:
        journal.apply(event)
        if is_asked_at_each_event and type(event).__name__ != "Answered":
            tracker.applied()
    assert [read.index for read in bench.trunk if read.request == LOOK and tracker.allows(read)] == fresh


def test_a_read_that_was_served_has_won_its_race():
    bench = Bench(*TOGETHER)
    assert bench.take(LOOK) == 1 and not freshness(bench, run(paid(2))).allows(bench.trunk[1])


def test_only_reads_go_stale():
    read = {"readOnlyHint": True}
    asks = answered(mcp("find"), McpReply({"resultType": "input_required"}))
    asks.request.hints.update(read)
    bench = Bench(answered(chat()), PAY, mcp("tools/list", "tools/list"), asks)
    assert all(map(freshness(bench, run(NEW)).allows, bench.trunk))


def test_a_branchs_read_goes_by_the_effects_that_it_saw():
    bench = Bench(LOOK, PAY)
    allowed = [freshness(bench, run(*steps), {0: (1,)}).allows(bench.trunk[0]) for steps in ([], [paid(1)])]
    assert allowed == [False, True]
