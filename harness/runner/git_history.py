"""Keeps a test and its agent from reading a git repository that lacks what a replayed tool did to it.

A replay cannot repeat a commit. Its parent's id differs between checkouts, its objects cannot be redacted,
and a cassette that could write to `.git` could install a hook. So a recording notes which calls changed a
repository's references or staged files. After a replay of such a call, the repository is *stale* until the
test ends, and reading it fails the run or the test.

An audit hook refuses this process's git commands and its own reads, so that the error has the reader's stack.
On Linux the kernel also reports every other reader, such as libgit2 or a child process, which fails later.
Whatever goes through the whole folder, such as a copy, is no reader.
"""

import os
import posixpath
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.core.errors import Inconclusive
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.engine.pipeline import Pipeline
from harness.state.folders import FolderSource
from harness.taps.inside import audit
from harness.taps.inside.scope import OUTSIDE, inherited
from harness.taps.inside.write_hooks.files import signature

_INDEX = ".git/index"
"""Ends a name in `FolderChanges.repositories` if only the repository's staged files changed."""
_GIT_COMMAND = lazy_regex(r"(?<![\w.-])git(?:\s+-[Cc]\s+\S+|\s+--\S+)*\s+([a-z-]+)\b")
_FOLDER_OPTION = lazy_regex(r"(?:\s-C|(?<!\S)cd)\s+['\"]?([^\s'\";&]+)")
_READS_INDEX = frozenset({"diff", "ls-files", "status"})
_READS_HISTORY = _READS_INDEX | {
    *("blame", "branch", "cat-file", "describe", "for-each-ref", "log", "ls-tree", "reflog", "rev-list"),
    *("rev-parse", "shortlog", "show", "stash", "tag"),
}
_PUTS_BACK = frozenset({"checkout", "clean", "reset", "restore"})
_COPIERS = ("shutil", "tarfile", "zipfile")
_MAX_OBSERVED = 16
"""A user has few inotify instances, and a test may make many runs."""
_ADVICE = "Assert on the files or on the call instead, or list the tool under `live`."


class _Stale:
    """A repository that a replayed call would have changed. `scratch` exists until the test ends."""

    def __init__(self, top: Path, step: int, pipeline: Pipeline, scratch: Path, *, is_index: bool) -> None:
        self.top, self.pipeline, self.scratch = top, pipeline, scratch
        self.commands = _READS_INDEX if is_index else _READS_HISTORY
        own, shared = _git_folders(top)
        files = [own / "index", *(() if is_index else _reference_files(top))]
        self.files = {os.path.realpath(file): os.path.relpath(file, top) for file in files}
        """The names within the checkout of the stale files, and of the copies that this process has made."""
        self._originals = set(self.files)
        self.tops = {top}
        self._unused_file = shared / "description"
        """No reader needs this file, so whatever opens it is going through the whole folder."""
        self._descriptor = None
        with suppress(OSError):
            self._descriptor = os.open(own if own.is_dir() else top, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        self.cause = (
            f"Step {step} changed the {'staged files' if is_index else 'commits or branches'} of "
            f"{clip(str(top), 200)}, and a replay does not repeat that."
        )
        self.was_read = False
        self._opens = None
        if sys.platform == "linux":
            from harness.state.file_opens import FileOpens

            self._opens = FileOpens([*files, self._unused_file])

    def look(self, *, counts: bool = True, is_last: bool = False) -> None:
        """Take in what the kernel has reported. After the last look, it reports no more."""
        opens = self._opens
        if is_last:
            self._opens = None
        if opens is not None and (times := opens.take()) and counts:
            self.was_read |= max(times.values()) > times[self._unused_file]

    def forget_if_deleted(self) -> None:
        """Guard only the copies once the repository has been deleted, since a new one may take its place."""
        if self._descriptor is not None and os.fstat(self._descriptor).st_nlink == 0:
            self._descriptor = None
            self.tops.discard(self.top)
            self.files = {path: name for path, name in self.files.items() if path not in self._originals}

    def refuse(self, reader: str) -> None:
        """Raise the error for a read that this process is about to make."""
        message = f"{reader} would not show what it showed in the recording. {self.cause} {_ADVICE}"
        if self.pipeline.journal.ended is None:
            self.pipeline.problem("unsupported", message)  # The agent may catch the exception.
        raise Inconclusive(message)


_stale: list[_Stale] = []


class GitHistory:
    """The repositories in the watched folders of one run. `project` is the project's root."""

    def __init__(self, folders: list[Path], pipeline: Pipeline, scratch: Path, project: Path) -> None:
        self._pipeline, self._scratch, self._project = pipeline, scratch, project.resolve()
        self._own: dict[tuple[Path, bool], _Stale] = {}
        for stale in _stale[:]:
            if any(stale.top.is_relative_to(path) or stale.top == self._top(path) for path in folders):
                _release(stale)

    def state(self, source: FolderSource) -> dict[str, object]:
        """Return the references and the staged files of a folder's repositories, under their stored names."""
        found: dict[str, object] = {}
        with own_reads():
            for name in {".", *source.repositories}:
                top = self._top(Path(source.path_of(name)))
                found[name], found[_index_name(name)] = _references(top) or None, _staged_files(top)
        return found

    def note_stale(self, source: FolderSource, name: str, step: int) -> None:
        """Fail whatever reads the repository with this stored name, until the test ends."""
        is_index = name.endswith(_INDEX)
        top = self._top(Path(source.path_of(name.removesuffix(_INDEX) or ".")))
        if (top, is_index) in self._own:
            return
        for stale in _stale[:-_MAX_OBSERVED]:
            stale.look(is_last=True)
        try:
            stale = _Stale(top, step, self._pipeline, self._scratch, is_index=is_index)
        except OSError as error:
            self._pipeline.problem(
                "unsupported",
                f"Step {step} changed the git repository {clip(str(top), 200)}, which a replay does not "
                f"repeat, and its readers cannot be observed: {error.strerror}. Raise the system's limits "
                "fs.inotify.max_user_instances and fs.inotify.max_user_watches.",
            )
            return
        self._own[top, is_index] = stale
        _stale.append(stale)
        audit.listen(("subprocess.Popen", "os.system"), _check_command)
        audit.listen(("open",), _check_open)
        audit.listen(("shutil.copyfile",), _follow_copy)

    def misled_reader(self, *, is_last: bool = False) -> str | None:
        """Return the message for a stale repository that has been read since the last call, if one has."""
        message = None
        for stale in self._own.values():
            stale.look(is_last=is_last)
            if stale.was_read:
                stale.was_read = False
                message = (
                    f"{stale.cause} Something has read that repository since, and did not see what it saw in "
                    f"the recording. {_ADVICE} If the reader was an editor, work in a temporary folder."
                )
        return message

    def notes(self) -> list[str]:
        """Return a line for each stale repository, since a reader may come after the test."""
        return [stale.cause for stale in self._own.values()]

    def _top(self, folder: Path) -> Path:
        """Return the top of the checkout that a folder is in. The project's own counts only if watched."""
        for top in (folder, *folder.parents):
            if top != folder and self._project.is_relative_to(top):
                break
            if os.path.exists(top / ".git"):
                return top
        return folder


@contextmanager
def own_reads() -> Iterator[None]:
    """Let the harness itself read the stale repositories in a `with` block."""
    observed = _stale[:]
    for stale in observed:
        stale.look()
    try:
        yield
    finally:
        for stale in observed:
            stale.look(counts=False)


def changed(old: dict[str, object], new: dict[str, object]) -> list[str]:
    """Return the names that differ between two states. Changed references imply changed staged files."""
    names = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    return sorted(names - set(map(_index_name, names)))


def _index_name(repository: str) -> str:
    return posixpath.normpath(f"{repository}/{_INDEX}")


def _git_folders(top: Path) -> tuple[Path, Path]:
    """Return a checkout's own git folder, and the one that it shares if it is a worktree."""
    own = shared = top / ".git"
    with suppress(OSError, ValueError):
        if own.is_file():
            own = shared = top / own.read_text().removeprefix("gitdir:").strip()
            shared = own / (own / "commondir").read_text().strip()
    return own, shared


def _reference_files(top: Path) -> list[Path]:
    """Return the files that name a checkout's branches, tags and current commit."""
    own, shared = _git_folders(top)
    paths = [own / "HEAD", shared / "packed-refs", shared / "reftable/tables.list", *shared.glob("refs/**/*")]
    return list(filter(os.path.isfile, paths))


def _references(top: Path) -> dict[Path, bytes]:
    found = {}
    for path in _reference_files(top):
        with suppress(OSError):
            found[path] = path.read_bytes()
    return found


def _staged_files(top: Path) -> int | None:
    """Return a hash of what is staged. The index file also holds times, which `git status` updates."""
    own = _git_folders(top)[0]
    try:
        return _list_index(own, tuple(signature(os.stat(own / "index"))))
    except OSError:
        return None


@lru_cache(maxsize=64)
def _list_index(git: Path, _signature: tuple[int, ...]) -> int | None:
    command = ["git", "--git-dir=.", "-c", "core.fsmonitor=false", "ls-files", "--stage"]
    listing = subprocess.run(command, cwd=git, stdin=subprocess.DEVNULL, capture_output=True).stdout
    return hash(listing) if listing else None


def _release(stale: _Stale) -> None:
    stale.look(is_last=True)
    with suppress(ValueError):
        _stale.remove(stale)


def _still_stale() -> list[_Stale]:
    for stale in _stale[:]:
        stale.forget_if_deleted()
        if not stale.scratch.exists():
            _release(stale)
    return _stale[:]


def _stale_files(path: Any) -> Iterator[tuple[_Stale, str]]:
    """Yield each stale repository that has this file, and the file's name there."""
    if not _stale or isinstance(path, int) or inherited() is OUTSIDE:
        return
    try:
        real = os.path.realpath(os.fsdecode(path), strict=True)
    except (OSError, ValueError):
        return
    yield from ((stale, stale.files[real]) for stale in _still_stale() if real in stale.files)


def _check_open(_event: str, arguments: tuple[Any, ...]) -> None:
    for stale, name in _stale_files(arguments[0]):
        if sys._getframe(2).f_globals.get("__name__") not in _COPIERS:  # Frame 1 is the audit hook.
            stale.refuse(f"Reading {clip(name, 200)}")


def _follow_copy(_event: str, arguments: tuple[Any, ...]) -> None:
    for stale, name in _stale_files(arguments[0]):
        copy = os.path.realpath(os.fsdecode(arguments[1]))
        stale.files[copy] = name
        if copy.endswith(os.sep + name):
            stale.tops.add(Path(copy.removesuffix(name)))


def _check_command(event: str, arguments: tuple[Any, ...]) -> None:
    words, cwd, environment = (arguments[0], None, None) if event == "os.system" else arguments[1:]
    # The harness also starts the agent's commands from outside the run, but gives those an environment.
    if not _stale or (inherited() is OUTSIDE and environment is None):
        return
    command = " ".join(map(os.fsdecode, words if isinstance(words, list | tuple) else [words]))
    for git in _GIT_COMMAND.finditer(command):
        named = _FOLDER_OPTION.findall(command[: git.end()])
        folder = Path(os.path.realpath(os.path.join(os.fsdecode(cwd or "."), *named)))
        for stale in _still_stale():
            if not any(map(folder.is_relative_to, stale.tops.copy())):
                continue
            if git[1] in stale.commands:
                stale.refuse(f"`git {git[1]}`")
            if git[1] in _PUTS_BACK and stale.pipeline.journal.ended is not None:
                stale.look(is_last=True)  # The test is preparing another run, and git will read as it does.
