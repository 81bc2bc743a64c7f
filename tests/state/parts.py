"""A run reduced to its watcher and its hooks, so that a test decides who writes when."""

import os
import stat
from contextlib import contextmanager

from harness.state import snapshots
from harness.state.revert import remaining, revert
from harness.state.revert_plan import Consent
from harness.state.tracker import Moment, Watcher
from harness.state.watches import Where, sources_of
from harness.taps.inside import witness
from harness.taps.inside.scope import Owner, Scope, entered


def take(root, *watches, run_id=None):
    copies = snapshots.copies_in(root)
    return snapshots.take(copies, sources_of(watches, copies, Where(root)), run_id)


class Watched:
    def __init__(self, root, *watches):
        self.watcher = Watcher(take(root, *watches, run_id="run"))

    @contextmanager
    def own(self):
        """What is done in here is the run's own."""
        owner = Owner()
        owner.watch = self.watcher.settings()
        owner.install(witness.install)
        try:
            with entered(Scope(owner)):
                yield
        finally:
            owner.close()

    def look(self, acting=False, last=False):
        changes, error = self.watcher.look(lambda _: Moment(acting), last=last)
        assert error is None
        return {change.name: change.by for change in changes}

    def end(self, acting=False):
        return self.look(acting, last=True)

    def load(self):
        return snapshots.load(self.watcher.snapshot.path)

    def revert(self, dry_run=False, **consent):
        """Why each thing that was left alone was."""
        self.reverted = revert(self.load(), Consent(**consent), dry_run=dry_run)
        assert dry_run or all(undo.done != bool(undo.left) for undo in self.reverted.undos)
        return {undo.history.name: undo.left for undo in self.reverted.undos if undo.left}

    def remaining(self):
        return [history.name for history in remaining(self.load())]


def tree(folder):
    """Read without the code under test."""
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders + files):
            mode = os.lstat(path).st_mode
            content = os.readlink(path) if stat.S_ISLNK(mode) else None
            if stat.S_ISREG(mode):
                with open(path, "rb") as file:
                    content = file.read()
            found[os.path.relpath(path, folder)] = (mode, content)
    return found
