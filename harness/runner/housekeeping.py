"""Keeps `.harness` from growing without bound."""

import os
from pathlib import Path

from harness.store import journals


def forget_old(root: Path) -> None:
    # A read-only checkout has its folder elsewhere. Any other project gets none for this alone.
    if os.access(root, os.W_OK) and not (root / ".harness").is_dir():
        return
    folder = journals.state_folder(root)
    journals.forget_old(folder / "runs")
    if (folder / "state").is_dir():
        from harness.state import forgetting
        from harness.state.copies import Copies

        forgetting.forget_old(Copies(folder / "state"))
