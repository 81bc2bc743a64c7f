"""Validates the entries of the option `watch`, and turns each into a source."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.text import clip
from harness.core.watch import Command, Database, Folder
from harness.state.commands import CommandSource
from harness.state.copies import Copies
from harness.state.databases import POSTGRES, DatabaseSource
from harness.state.folders import FolderSource
from harness.state.source import Source

SCRATCH = "$HARNESS_SCRATCH"
_SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3", ".db3")
SIDE_FILES = ("-wal", "-shm", "-journal")
_ACCEPTED_FORMS = (
    'a folder or a file, "cmd:COMMAND", "sqlite:PATH", a postgresql:// URL, "db:module:function", '
    "or a function that opens a DB-API connection"
)


@dataclass(frozen=True)
class WatchPaths:
    """The folders against which the paths in `watch` are resolved."""

    base: Path
    """The folder that relative paths start from, and in which commands run."""
    scratch: Path | None = None
    harness_files: Sequence[Path] = ()
    """The harness's own files and folders. They change in every run, so they are never watched."""

    def resolve(self, given: str | os.PathLike[str]) -> tuple[str, str]:
        """Return a watched path with its links resolved, and the label under which it is shown."""
        text = os.fspath(given)
        if not text or "\0" in text:
            raise UsageError(f"`watch` has {text!r}, which is not a path. It takes {_ACCEPTED_FORMS}.")
        if text.startswith(SCRATCH):
            if self.scratch is None:
                raise UsageError(f"{SCRATCH} exists only during a run. Name a folder.")
            text = f"{self.scratch}{text.removeprefix(SCRATCH)}"
        path = Path(os.path.realpath(self.base / os.path.expanduser(text)))
        for folder, name in ((self.scratch, SCRATCH), (self.base.resolve(), "")):
            if folder is not None and path.is_relative_to(folder):
                return str(path), str(name / path.relative_to(folder))
        return str(path), str(path)


def make_sources(watches: Sequence[object], copies: Copies, paths: WatchPaths) -> list[Source]:
    """Return a source for each entry of `watch`. Raise a UsageError for an entry that cannot be watched."""
    parsed = [_parse_watch(watch) for watch in watches]
    # The databases come first, because a watched folder has to leave out their files.
    databases = {
        index: _database_source(watch, paths)
        for index, watch in enumerate(parsed)
        if isinstance(watch, Database)
    }
    files = [database.file for database in databases.values() if database.file]
    skip = [file + suffix for file in files for suffix in ("", *SIDE_FILES)]
    skip += [os.path.realpath(path) for path in (copies.folder, *paths.harness_files)]
    sources: list[Source] = []
    for index, watch in enumerate(parsed):
        if isinstance(watch, Folder):
            sources.append(_folder_source(watch, copies, paths, skip))
        elif isinstance(watch, Command):
            sources.append(_command_source(watch, paths))
        else:
            sources.append(databases[index])
    return sources


def folder_paths(watches: Sequence[object], paths: WatchPaths) -> list[tuple[str, str]]:
    """Return the absolute path of each watched folder or file, as given and with its links resolved."""
    found = []
    for watch in map(_parse_watch, watches):
        if isinstance(watch, Folder):
            given = os.path.abspath(paths.base / os.path.expanduser(watch.path))
            found.append((given, paths.resolve(watch.path)[0]))
    return found


def source_from_spec(kind: str, spec: dict[str, Json], copies: Copies) -> Source:
    """Rebuild a source from what its `spec` method returned."""
    if kind == FolderSource.kind:
        return FolderSource(copies, **spec)
    if kind == CommandSource.kind:
        return CommandSource(**spec)
    return DatabaseSource(**spec)


def _parse_watch(watch: object) -> Folder | Command | Database:
    if isinstance(watch, Folder | Command | Database):
        return watch
    if isinstance(watch, str) and watch.startswith("cmd:"):
        return Command(watch.removeprefix("cmd:"))
    if isinstance(watch, str) and watch.startswith(("sqlite:", "db:", *POSTGRES)):
        return Database(watch)
    if isinstance(watch, str) and "://" in watch:
        raise UsageError(
            f"`watch` cannot open a {clip(watch.partition('://')[0], 20)} URL. It takes {_ACCEPTED_FORMS}."
        )
    if isinstance(watch, str | os.PathLike):
        is_sqlite = Path(watch).suffix in _SQLITE_SUFFIXES and not os.path.isdir(watch)
        return Database(Path(watch)) if is_sqlite else Folder(watch)
    if callable(watch) and not hasattr(watch, "cursor"):
        return Database(watch)
    raise UsageError(f"`watch` cannot watch a {type(watch).__name__}. It takes {_ACCEPTED_FORMS}.")


def _require_existing(path: str, label: str, kind: str, remedy: str) -> None:
    """Refuse a path that does not exist. A misspelt path would never change, and would pass every check."""
    if not label.startswith(SCRATCH) and not os.path.lexists(path):
        raise UsageError(f"Cannot watch {clip(label, 200)}: there is no such {kind}. {remedy}")


def _folder_source(watch: Folder, copies: Copies, paths: WatchPaths, skip: Sequence[str]) -> FolderSource:
    path, label = paths.resolve(watch.path)
    _require_existing(
        path, label, "folder or file", 'Create it first. To watch a command, write "cmd:COMMAND".'
    )
    exclude = [glob.rstrip("/") for glob in _as_list(watch.exclude)]
    return FolderSource(copies, label, path, exclude, watch.max_copy, skip)


def _command_source(watch: Command, paths: WatchPaths) -> CommandSource:
    try:
        words = shlex.split(watch.words) if isinstance(watch.words, str) else list(map(str, watch.words))
    except ValueError as error:
        raise UsageError(
            f"Cannot watch the command {clip(str(watch.words))}: {error}. Check its quoting."
        ) from None
    if not words:
        raise UsageError('`watch` has an empty command. Write it as "cmd:git status --porcelain".')
    return CommandSource(words, str(paths.base))


def _database_source(watch: Database, paths: WatchPaths) -> DatabaseSource:
    given = watch.tables if isinstance(watch.tables, Mapping) else dict.fromkeys(_as_list(watch.tables), ())
    tables, ignore = {name: _as_list(key) for name, key in given.items()}, _as_list(watch.ignore)
    target = watch.connect
    if callable(target):
        module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "<>")
        is_importable = name.isidentifier() and module not in (None, "__main__")
        label = watch.name or (name if name.isidentifier() else "database")
        return DatabaseSource(label, f"db:{module}:{name}" if is_importable else None, tables, ignore, target)
    if isinstance(target, str) and target.startswith("db:"):
        return DatabaseSource(watch.name or target.rpartition(":")[2], target, tables, ignore)
    if isinstance(target, str) and target.startswith(POSTGRES):
        try:
            label = urlsplit(target).path.lstrip("/") or "postgresql"
        except ValueError:
            raise UsageError("`watch` has a PostgreSQL URL that is not valid. Check its host.") from None
        return DatabaseSource(watch.name or label, target, tables, ignore)
    may_be_new = isinstance(target, str) and target.startswith("sqlite:")
    path, label = paths.resolve(str(target).removeprefix("sqlite:") if may_be_new else target)
    if may_be_new:
        _require_existing(os.path.dirname(path), label, "folder to hold it", "Check the path.")
    else:
        _require_existing(path, label, "file", 'If the agent creates it, write "sqlite:PATH".')
    return DatabaseSource(watch.name or label, f"sqlite:{path}", tables, ignore)


def _as_list(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
