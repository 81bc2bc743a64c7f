"""Checks on watched state: the folders, databases and commands that the `watch` option names."""

from collections import Counter
from collections.abc import Iterable, Sequence

from harness.checks.messages import indented_list
from harness.checks.verdict import PASS, Verdict, fail, inconclusive, not_applicable
from harness.core.fault import parse_fault
from harness.core.journal import Entry, Journal
from harness.core.litter import is_litter
from harness.core.text import clip, count, listed
from harness.core.tools import short_name
from harness.core.watch import Changed, Mark, Watching, change_verb, mark_of, net_changes

_NO_CLEAN_RUN = (
    "The cassette does not say what the clean run does to this watched state. To store that, replay with "
    "the same `watch` and no faults: pytest --harness-update, or harness replay --update."
)


def state_residue(journal: Journal) -> Verdict:
    """Check that the run leaves no change in watched state that the clean run does not leave.

    Every change counts, whoever made it, because a writer that the harness did not see may be the agent.
    """
    watching, changes = _watching_event(journal), net_changes(journal.events)
    is_clean_recording = journal.started.mode.startswith("record") and not journal.started.faults
    if watching and not changes and (skipped := _skipped_writers(journal, watching)):
        return inconclusive(
            "Tools changed the watched state in the recording, but were answered from the cassette here. "
            f"List those that change it under `live`, from: {listed(skipped)}."
        )
    if watching and (entry := _repeated_writer(journal, only_if_adding=True)):
        return inconclusive(_explain_repeat(entry))
    if watching is None or not changes or is_clean_recording or watching.replaces_clean:
        return PASS
    if watching.clean is None or watching.clean.watches != watching.watches:
        return inconclusive(_NO_CLEAN_RUN)

    allowed = Counter(_end_state(mark, watching) for mark in watching.clean.marks)
    extra = []
    for change in changes:
        end_state = _end_state(mark_of(change), watching)
        if allowed[end_state]:
            allowed[end_state] -= 1
        elif not _is_litter_tidied(change, watching):
            extra.append(change)
    if not extra:
        return PASS

    # A file that the clean run also changes may end differently only because it started differently.
    clean_starts = {(mark.watch, mark.place, mark.before) for mark in watching.clean.marks}
    clean_files = {(watch, place) for watch, place, _ in clean_starts if watching.watches[watch] == "folder"}
    residue = [
        change
        for change in extra
        if (change.watch, change.place) not in clean_files
        or (change.watch, change.place, change.before or "") in clean_starts
    ]
    if residue:
        return fail(
            f"Watched state has {count(len(residue), 'change')} that the clean run does not make:"
            f"{indented_list(residue)}\nFinish or undo such work however the run ends, for example by "
            "writing to a temporary file and renaming it. If a value differs in every run, list it under "
            "`volatile`.",
            cause="watched state is left with changes that the clean run does not make",
        )
    return inconclusive(
        f"{clip(extra[0].what)} did not start in the same state as in the clean run, so the two runs cannot "
        "be compared. Reset the watched state before each run, or work in $HARNESS_SCRATCH."
    )


def _is_litter_tidied(change: Changed, watching: Watching) -> bool:
    """Return whether a change only deletes litter or makes a folder for it, which not every machine needs."""
    is_tidying = change.after is None or (change.before is None and change.detail == "folder")
    return is_tidying and watching.watches[change.watch] == "folder" and is_litter(change.place)


def missing_changes(journal: Journal) -> list[str]:
    """Describe the watched changes that the agent makes in the clean run but not in this one.

    A change with the wrong content is not missing. `state_residue` reports it.
    """
    watching = _watching_event(journal)
    if watching is None:
        return []
    made = Counter((change.watch, change.place) for change in net_changes(journal.events))
    missing = []
    for mark in watching.due:
        if made[mark.watch, mark.place]:
            made[mark.watch, mark.place] -= 1
        else:
            verb = change_verb(mark.before or None, mark.after or None)
            missing.append(f"a watched change ({clip(mark.place)} {verb})")
    return missing


def idempotent(journal: Journal) -> Verdict:
    """Check that running the task twice leaves the same watched state as running it once."""
    watching = _watching_event(journal)
    if watching is None:
        return not_applicable("No state is watched. Name the agent's folders and databases in `watch`.")
    if len(journal.attempts) < 2:
        return not_applicable('The task ran only once. Add a fault such as "redeliver@model".')
    if entry := _repeated_writer(journal, only_if_adding=False):
        return inconclusive(_explain_repeat(entry))
    changes = [event for event in journal.events if isinstance(event, Changed)]
    faults = [parse_fault(entry.fault) for entry in journal.entries if entry.fault]
    if all(fault.name == "redeliver" and fault.argument != "during" for fault in faults):
        # The first attempt finished undisturbed, so the later ones should change nothing.
        later_changes = [change for change in changes if change.attempt > 1]
        return _compare_with_one_run(later_changes, (), "Running the task again does not leave")

    # The first attempt was disturbed, so only the clean run shows what one run does.
    if watching.clean is None or watching.clean.watches != watching.watches:
        return inconclusive(_NO_CLEAN_RUN)
    tools_were_skipped = any(entry.evidence not in ("live", None) for entry in journal.effects)
    if tools_were_skipped and _has_unreplayed_marks(watching) and not changes and not watching.due:
        return inconclusive(
            "The recording changed watched state, but a replay skips the tools that do so. "
            "List them under `live`."
        )
    return _compare_with_one_run(
        net_changes(changes), watching.clean.marks, "Two attempts at the task do not leave"
    )


def _compare_with_one_run(changes: Sequence[Changed], expected: Sequence[Mark], opening: str) -> Verdict:
    """Check that the changes add up to the expected ones. `opening` begins the failure message."""
    balance = _content_balance(map(mark_of, changes))
    balance.subtract(_content_balance(expected))
    unbalanced = {key for key, number in balance.items() if number}
    if not unbalanced:
        return PASS
    culprits = [
        change
        for change in changes
        if (change.watch, change.place, change.before) in unbalanced
        or (change.watch, change.place, change.after) in unbalanced
    ]
    _, place, _ = min(unbalanced)
    detail = indented_list(culprits) or f" a change to {clip(place)} is missing."
    return fail(
        f"{opening} the same state as running it once:{detail}\n"
        "Check whether the work is already done before doing it, or write by key instead of appending.",
        cause="running the task again changes watched state",
    )


def _content_balance(marks: Iterable[Mark]) -> Counter[tuple[int, str, str]]:
    """Count how often each fingerprint was added, minus how often it was removed.

    A row that is deleted and inserted again under an ignored key therefore cancels out.
    """
    balance: Counter[tuple[int, str, str]] = Counter()
    for mark in marks:
        if mark.after:
            balance[mark.watch, mark.place, mark.after] += 1
        if mark.before:
            balance[mark.watch, mark.place, mark.before] -= 1
    return balance


def _watching_event(journal: Journal) -> Watching | None:
    return next((event for event in journal.events if isinstance(event, Watching)), None)


def _end_state(mark: Mark, watching: Watching) -> tuple[int, str, str]:
    """Return a key for the state in which a change leaves its item."""
    # A path identifies a deleted file, but only its old content identifies a deleted row or line.
    deleted = "-" if watching.watches[mark.watch] == "folder" else f"-{mark.before}"
    return mark.watch, mark.place, mark.after or deleted


def _skipped_writers(journal: Journal, watching: Watching) -> list[str]:
    """Return the discovered tools that did not run under a fault, if tools change the watched state."""
    found = journal.tools_found
    if not journal.started.faults or found is None or not _has_unreplayed_marks(watching, of_tools=True):
        return []
    answered = {entry.target for entry in journal.entries if entry.evidence != "live"}
    return [clip(tool.name) for tool in found.tools if tool.touches and short_name(tool.function) in answered]


def _has_unreplayed_marks(watching: Watching, *, of_tools: bool = False) -> bool:
    """Return whether the clean run changes state for which the cassette does not hold the tools' changes."""
    clean = watching.clean
    if clean is None:
        return False
    own = set(clean.own) if of_tools else ()
    return any(
        number not in own and mark.watch not in watching.replayed for number, mark in enumerate(clean.marks)
    )


def _repeated_writer(journal: Journal, *, only_if_adding: bool) -> Entry | None:
    """Return a call that repeats one whose changes to files were replayed, unless a repeat is harmless.

    The recording shows what the call does once. One that adds to a file would probably add to it again.
    """
    made = set()
    for entry in journal.entries:
        files, effect = entry.answer.files if entry.answer else (), entry.call.change
        changes = [change for folder in files for change in folder.changes]
        if not changes or entry.recorded is None or (effect and (effect.idempotent or effect.key)):
            continue
        adds = any(change.edits and not any(edit.removed for edit in change.edits) for change in changes)
        if entry.recorded in made and (adds or not only_if_adding):
            return entry
        made.add(entry.recorded)
    return None


def _explain_repeat(entry: Entry) -> str:
    return (
        f"Step {entry.index} repeats a call of {clip(entry.target)} that changes watched files, and the "
        "recording does not show what a second call does to them. List the tool under `live`, or declare it "
        "with Effect(..., idempotent=True) if a second call changes nothing."
    )
