"""Checks on watched state."""

from collections import Counter
from collections.abc import Iterable, Sequence

from harness.checks.verdict import PASS, Verdict, fail, inconclusive, moot
from harness.core.fault import parse_fault
from harness.core.journal import Journal
from harness.core.text import clip, count
from harness.core.watch import Changed, Mark, Watching, mark_of, net, verb

_MOST = 5
_NO_CLEAN_RUN = (
    "The cassette does not say what the clean run does to this watched state. Store that with a replay "
    "that has the same `watch` and no fault: pytest --harness-update, or harness replay --update."
)


def state_residue(journal: Journal) -> Verdict:
    """Whoever made a change, it counts: a writer that the harness could not see may still be the agent."""
    watching, changes = _watching(journal), net(journal.events)
    is_the_clean_run = journal.started.mode.startswith("record") and not journal.started.faults
    if watching is None or not changes or is_the_clean_run or watching.replaces_clean:
        return PASS
    if watching.clean is None or watching.clean.watches != watching.watches:
        return inconclusive(_NO_CLEAN_RUN)
    allowed = Counter(_result(mark, watching) for mark in watching.clean.marks)
    extra = []
    for change in changes:
        allowed[result := _result(mark_of(change), watching)] -= 1
        extra += [change] if allowed[result] < 0 else []
    if not extra:
        return PASS
    starts = {(mark.watch, mark.place, mark.before) for mark in watching.clean.marks}
    files = {(watch, place) for watch, place, _ in starts if watching.watches[watch] == "folder"}
    if certain := [
        one
        for one in extra
        if (one.watch, one.place) not in files or (one.watch, one.place, one.before or "") in starts
    ]:
        return fail(
            f"Watched state has {count(len(certain), 'change')} that the clean run does not make:"
            f"{_lines(certain)}\nFinish or undo such work however the run ends, for instance by writing "
            "under another name and renaming. If a value differs in every run, list it under `volatile`."
        )
    return inconclusive(
        f"{clip(extra[0].what)} did not begin as it did in the clean run, so the two cannot be compared. "
        "Reset the watched state before each run, or work in $HARNESS_SCRATCH."
    )


def omitted(journal: Journal) -> list[str]:
    """The changes that the agent makes in the clean run and not in this one. A wrong one is residue."""
    watching = _watching(journal)
    made = Counter((one.watch, one.place) for one in net(journal.events))
    lacking = []
    for mark in watching.due if watching else ():
        made[mark.watch, mark.place] -= 1
        lacking += [mark] if made[mark.watch, mark.place] < 0 else []
    return [
        f"a watched change ({clip(one.place)} {verb(one.before or None, one.after or None)})"
        for one in lacking
    ]


def idempotent(journal: Journal) -> Verdict:
    watching = _watching(journal)
    if watching is None:
        return moot("No state is watched. Name the agent's folders and databases in `watch`.")
    if len(journal.attempts) < 2:
        return moot('The task ran only once. Add a fault such as "redeliver@model".')
    changes = [event for event in journal.events if isinstance(event, Changed)]
    faults = [parse_fault(entry.fault) for entry in journal.entries if entry.fault]
    if all(fault.name == "redeliver" and fault.argument != "during" for fault in faults):
        again = [one for one in changes if one.attempt > 1]
        return _as_once(again, (), "Running the task again does not leave")
    if watching.clean is None or watching.clean.watches != watching.watches:
        return inconclusive(_NO_CLEAN_RUN)
    skipped = any(one.evidence not in ("live", None) for one in journal.effects)
    if skipped and watching.clean.marks and not changes and not watching.due:
        return inconclusive(
            "The recording changed watched state, but a replay skips the tools that do so. "
            "List them under `live`."
        )
    # The first attempt did not finish undisturbed, so the clean run says what once is.
    return _as_once(net(changes), watching.clean.marks, "Two attempts at the task do not leave")


def _as_once(changes: Sequence[Changed], once: Sequence[Mark], lead: str) -> Verdict:
    balance = _balance(map(mark_of, changes))
    balance.subtract(_balance(once))
    off = {key for key, number in balance.items() if number}
    if not off:
        return PASS
    culprits = [
        one for one in changes if off & {(one.watch, one.place, to) for to in (one.before, one.after)}
    ]
    missing = f" a change to {clip(min(off)[1])} is missing."
    return fail(
        f"{lead} the state that running it once does:{_lines(culprits) or missing}\n"
        "Look for finished work before doing it, or write by key instead of appending."
    )


def _balance(marks: Iterable[Mark]) -> Counter[tuple[int, str, str]]:
    """A row that is deleted and put in again under an ignored key comes to nothing."""
    balance: Counter[tuple[int, str, str]] = Counter()
    for mark in marks:
        balance[mark.watch, mark.place, mark.after] += bool(mark.after)
        balance[mark.watch, mark.place, mark.before] -= bool(mark.before)
    return balance


def _watching(journal: Journal) -> Watching | None:
    return next((event for event in journal.events if isinstance(event, Watching)), None)


def _result(mark: Mark, watching: Watching) -> tuple[int, str, str]:
    """A path names one file, but only its contents say which row or line has gone."""
    gone = "-" if watching.watches[mark.watch] == "folder" else f"-{mark.before}"
    return mark.watch, mark.place, mark.after or gone


def _lines(changes: Sequence[Changed]) -> str:
    more = [f"and {len(changes) - _MOST} more"] if len(changes) > _MOST else []
    return "".join(f"\n  {line}" for line in [*map(str, changes[:_MOST]), *more])
