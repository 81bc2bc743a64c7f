"""A run reduced to its tracker and its hooks, so that a test decides who writes when."""

import os
import stat
from contextlib import contextmanager

from harness.state import snapshots
from harness.state.revert import remaining, revert
from harness.state.revert_plan import RevertScope
from harness.state.tracker import Activity, ChangeTracker
from harness.state.watches import WatchPaths, make_sources
from harness.taps.inside import write_hooks
from harness.taps.inside.scope import OUTSIDE, Owner, Scope, entered


def take(root, *watches, run_id=None):
    copies = snapshots.copies_in(root)
    return snapshots.take(copies, make_sources(watches, copies, WatchPaths(root)), run_id)


class Watched:
    def __init__(self, root, *watches):
        self.tracker = ChangeTracker(take(root, *watches, run_id="run"))

    @contextmanager
    def own(self):
        """Attribute the writes made in this block to the run."""
        owner = Owner()
        owner.watch = self.tracker.settings()
        owner.install(write_hooks.install)
        try:
            with entered(Scope(owner)):
                yield
        finally:
            owner.close()

    def scan(self, acting=False, last=False):
        with entered(OUTSIDE):  # As in a real run, the scan is not the agent's work.
            changes, error = self.tracker.scan(lambda _: Activity(acting), last=last)
        assert error is None
        return {change.name: change.by for change in changes}

    def end(self, acting=False):
        return self.scan(acting, last=True)

    def load(self):
        return snapshots.load(self.tracker.snapshot.path)

    def revert(self, dry_run=False, **scope):
        """Revert, and return the reason for each item that was skipped."""
        self.reverted = revert(self.load(), RevertScope(**scope), dry_run=dry_run)
        assert dry_run or all(undo.done != bool(undo.skip_reason) for undo in self.reverted.undos)
        return {undo.history.name: undo.skip_reason for undo in self.reverted.undos if undo.skip_reason}

    def remaining(self):
        return [history.name for history in remaining(self.load())]


def tree(folder):
    """Return the mode and contents of everything in a folder, without using the code under test."""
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
