"""Decides what revert may undo. When in doubt it leaves a thing alone, and says why."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness.state.histories import History
from harness.state.snapshots import ChangeRecord
from harness.state.source import Thing


class LeftAlone(Exception):
    """Its words are the reason."""


@dataclass(frozen=True)
class Consent:
    """What the user says is the run's, beyond what it was seen to do."""

    likely: bool = False
    also: Sequence[str] = ()

    def covers(self, change: ChangeRecord, title: str) -> bool:
        if change.by == "later":
            return False
        named = any(glob == title or fnmatchcase(title, glob) for glob in self.also)
        return change.by == "run" or named or (self.likely and change.by == "likely")


@dataclass
class Undo:
    history: History
    target: Thing | None = None
    left: str | None = None
    """Why it is left alone, if it is."""
    done: bool = False

    @property
    def now(self) -> Thing | None:
        return self.history.now


_CHANGED_AGAIN = "the run changed it, but it has changed again since"
_DOUBTS = {
    "later": "it changed after the run had ended",
    "likely": "it changed while the run was acting, but the writer was not seen (--likely reverts it)",
    "unknown": "nothing shows that the run changed it (--also NAME reverts it)",
}


def decide(history: History, consent: Consent) -> Undo | None:
    """None if there is nothing to do or to say."""
    if history.is_back:
        return None
    changes = list(history.changes)
    if history.revert and history.is_fresh:
        changes = _without_own_work(history, changes, consent)
    mine = _last_own(changes, history, consent)
    if not mine:
        earlier = any(consent.covers(change, history.title) for change in changes)
        return Undo(history, left=_CHANGED_AGAIN if earlier else _DOUBTS[changes[-1].by])
    if history.now == mine[0].before:
        return Undo(history, left="the run's part is undone, but it had changed before the run came to it")
    if history.revert == "reverted" and not (history.is_fresh and mine[-1].by == "unknown"):
        return Undo(history, left="it has changed again since it was reverted")
    return Undo(history, mine[0].before)


def _last_own(changes: Sequence[ChangeRecord], history: History, consent: Consent) -> list[ChangeRecord]:
    """Only these can be undone: before them lies somebody else's version, which is what comes back."""
    start = len(changes)
    while start and consent.covers(changes[start - 1], history.title):
        start -= 1
    return list(changes[start:])


def _without_own_work(history: History, changes: list[ChangeRecord], consent: Consent) -> list[ChangeRecord]:
    """The last change may be an earlier revert's, finished or not."""
    mine = _last_own(changes[:-1], history, consent)
    if mine and (history.now == mine[0].before or _is_half_way(history, mine[0].before, mine[-1].after)):
        return changes[:-1]
    return changes


def _is_half_way(history: History, target: Thing | None, left_by_run: Thing | None) -> bool:
    """A folder and a file cannot replace one another in one move, and a folder gets its mode last."""
    if history.revert != "reverting" or target is None:
        return False
    if history.now is not None:
        return is_folder(history.now) and is_folder(target) and history.now["mode"] == target["mode"] | 0o700
    return left_by_run is not None and is_folder(left_by_run) != is_folder(target)


def is_folder(thing: Thing | None) -> bool:
    return thing is not None and thing["kind"] == "folder"
