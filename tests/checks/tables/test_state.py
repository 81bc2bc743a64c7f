"""Edge cases of the checks on watched state."""

from harness.checks import state
from harness.core.watch import Changed, Footprint, Mark, Watching
from tests.checks.tables.journals import FIRST, LOOK, PAY, REDELIVERY, RESTART, run, table

KINDS = ("folder", "database")
MADE, EDITED, ROW = Mark(0, "a.txt", "", "new"), Mark(0, "a.txt", "old", "new"), Mark(1, "orders", "", "r1")


def watching(*marks, **more):
    return Watching(0, KINDS, Footprint(KINDS, marks), **more)


def file(before, after, attempt=1, name="a.txt"):
    return Changed(0, 0, name, name, before, after, "run", attempt=attempt)


def row(before, after, attempt=1, key=1):
    return Changed(0, 1, f"row {key}", "orders", before, after, "run", attempt=attempt)


NEW, UNKNOWN, OTHERS = file(None, "new"), Watching(0, KINDS), Watching(0, KINDS, Footprint(("folder",), ()))

test_state_residue = table(
    state.state_residue,
    {
        "not watched": ("pass", run(NEW)),
        "no change": ("pass", run(UNKNOWN)),
        "as the clean run": ("pass", run(watching(MADE), NEW)),
        "one more": ("fail: 1 change that", run(watching(MADE), file(None, "x", name="b.txt"), NEW)),
        "other contents": ("fail", run(watching(MADE), file(None, "ne"))),
        "other contents of an old file": ("fail", run(watching(EDITED), file("old", "ne"))),
        "which began otherwise": (
            "inconclusive: did not start in the same state",
            run(watching(EDITED), file("older", "ne")),
        ),
        "a row twice": ("fail", run(watching(ROW), row(None, "r1"), row(None, "r1", key=2))),
        "another row is edited": ("fail", run(watching(ROW), row("r5", "r6"))),
        "another row is deleted": ("fail", run(watching(Mark(1, "orders", "r1", "")), row("r2", None))),
        "the same file is": ("pass", run(watching(Mark(0, "a.txt", "old", "")), file("older", None))),
        "no clean run": ("inconclusive: does not say", run(UNKNOWN, NEW)),
        "it watched other things": ("inconclusive: does not say", run(OTHERS, NEW)),
        "this is the recording": ("pass", run(UNKNOWN, NEW, mode="record all", faults=())),
        "this is to be stored": ("pass", run(watching(replaces_clean=True), NEW)),
        "a branch is recorded": ("fail", run(watching(), NEW, mode="record branches")),
        "a replay with no fault": ("fail", run(watching(), NEW, faults=())),
    },
)


def test_missing_changes_counts_the_changes_of_each_place():
    due = watching(due=(ROW, ROW, EDITED))
    assert state.missing_changes(run(due, row(None, "r1"), row(None, "r2", key=2), NEW)) == []
    assert state.missing_changes(run(due, row(None, "r1"))) == [
        "a watched change (orders created)",
        "a watched change (a.txt modified)",
    ]


def again(*changes, fault="redeliver"):
    return run(watching(), FIRST, LOOK, LOOK.struck(fault, False), REDELIVERY, *changes)


def crashed(watched, *steps):
    return run(watched, FIRST, LOOK.struck("crash"), RESTART, *steps)


test_idempotent = table(
    state.idempotent,
    {
        "not watched": ("not_applicable: No state", run(FIRST, RESTART)),
        "only once": ("not_applicable: only once", run(watching(), FIRST)),
        "nothing the second time": ("pass", again(NEW)),
        "one more row": ("fail: row 2 created", again(row(None, "r1"), row(None, "r1", 2, key=2))),
        "a row goes": ("fail: row 1 deleted", again(row("r1", None, 2))),
        "and comes back": ("pass", again(row("r1", None, 2), row(None, "r1", 2, key=2))),
        "two come and go": ("pass", again(*[row(None, "r1", 2)] * 2, *[row("r1", None, 2)] * 2)),
        "two deliveries at once": ("fail: Two attempts", again(NEW, fault="redeliver:during")),
        "as once, over a crash": ("pass", crashed(watching(MADE), file(None, "ne"), file("ne", "new", 2))),
        "less than once": (
            "fail: a change to a.txt is missing",
            crashed(watching(MADE, ROW), row(None, "r1")),
        ),
        "no clean run": ("inconclusive: does not say", crashed(UNKNOWN)),
        "it watched other things": ("inconclusive: does not say", crashed(OTHERS)),
        "the writer is skipped": ("inconclusive: under `live`", crashed(watching(MADE), PAY)),
        "it is live": ("fail", crashed(watching(MADE), PAY(evidence="live"), PAY(evidence=None))),
        "it is the agent": ("fail", crashed(watching(MADE, due=(MADE,)), PAY)),
        "it wrote all the same": ("pass", crashed(watching(MADE), PAY, NEW)),
        "there is none": ("pass", crashed(watching(), PAY)),
    },
)
