"""Keeps a test from reading a git history that lacks the commits which a replayed tool made.

A replay cannot repeat a commit. Its parent's id differs between checkouts, its objects cannot be redacted,
and a cassette that could write to `.git` could install a hook. So a recording notes which calls changed a
repository's references, and after a replay of such a call, this process may not ask git about them.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.errors import Inconclusive
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.engine.pipeline import Pipeline
from harness.state.folders import FolderSource
from harness.taps.inside import audit
from harness.taps.inside.scope import OUTSIDE, inherited

_READS_HISTORY = lazy_regex(
    r"(?<![\w.-])git(?:\s+-[Cc]\s+\S+|\s+--\S+)*\s+"
    r"(blame|branch|cat-file|describe|diff|for-each-ref|log|ls-tree|reflog|rev-list|rev-parse|shortlog|show"
    r"|stash|status|tag)\b"
)
_FOLDER_OPTION = lazy_regex(r"(?:\s-C|(?<!\S)cd)\s+['\"]?([^\s'\";&]+)")


class _Stale(NamedTuple):
    """A replayed call that would have changed a repository's references."""

    step: int
    pipeline: Pipeline
    scratch: Path
    """The run's scratch folder, which exists until the test ends."""


_stale: dict[Path, _Stale] = {}


def references(source: FolderSource) -> dict[str, dict[Path, bytes]]:
    """Return the files that name the branches, tags and current commit of each repository in a folder."""
    found: dict[str, dict[Path, bytes]] = {}
    for name in source.repositories:
        git = Path(source.path_of(name), ".git")
        found[name] = {}
        for path in (git / "HEAD", git / "packed-refs", *git.glob("refs/**/*")):
            with suppress(OSError):
                if path.is_file():
                    found[name][path] = path.read_bytes()
    return found


def note_stale(repository: Path, step: int, pipeline: Pipeline, scratch: Path) -> None:
    """Refuse to run git commands that read this repository's history, until the test ends."""
    _stale[repository] = _Stale(step, pipeline, scratch)
    audit.listen(("subprocess.Popen", "os.system"), _check_command)


def forget(folder: Path) -> None:
    """Allow git commands in a folder again, because another run is starting there."""
    for repository in list(_stale):
        if repository.is_relative_to(folder):
            _stale.pop(repository, None)


def _check_command(event: str, arguments: tuple[Any, ...]) -> None:
    words, cwd, environment = (arguments[0], None, None) if event == "os.system" else arguments[1:]
    # The harness also starts the agent's commands from outside the run, but gives those an environment.
    if not _stale or (inherited() is OUTSIDE and environment is None):
        return
    command = " ".join(map(os.fsdecode, words if isinstance(words, list | tuple) else [words]))
    if not (reading := _READS_HISTORY.search(command)):
        return
    named = _FOLDER_OPTION.findall(command[: reading.end()])
    folder = Path(os.path.realpath(os.path.join(os.fsdecode(cwd or "."), *named)))
    for repository, stale in list(_stale.items()):
        if not stale.scratch.exists():
            _stale.pop(repository, None)
        elif folder.is_relative_to(repository):
            message = (
                f"`git {reading[1]}` would not show what it showed in the recording. Step {stale.step} "
                f"changed the commits or branches of {clip(str(repository), 200)}, and a replay does not "
                "repeat that. Assert on the files or on the call instead, or list the tool under `live`."
            )
            if stale.pipeline.journal.ended is None:
                stale.pipeline.problem("unsupported", message)  # The agent may catch the exception.
            raise Inconclusive(message)
