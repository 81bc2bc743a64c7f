"""Turns the option `watch` into sources."""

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
FORMS = (
    'a folder or a file, "cmd:COMMAND", "sqlite:PATH", a postgresql:// URL, "db:module:function", '
    "or a function that opens a DB-API connection"
)


@dataclass(frozen=True)
class Where:
    base: Path
    """Where relative paths start, and where commands run."""
    scratch: Path | None = None
    own: Sequence[Path] = ()
    """The harness's own files, which change in every run."""

    def resolve(self, given: str | os.PathLike[str]) -> tuple[str, str]:
        """The path with no link in it, and its label."""
        text = os.fspath(given)
        if not text or "\0" in text:
            raise UsageError(f"`watch` has {text!r}, which is no path. It takes {FORMS}.")
        if text.startswith(SCRATCH):
            if self.scratch is None:
                raise UsageError(f"{SCRATCH} exists only during a run. Name a folder.")
            text = f"{self.scratch}{text.removeprefix(SCRATCH)}"
        path = Path(os.path.realpath(self.base / os.path.expanduser(text)))
        for folder, name in ((self.scratch, SCRATCH), (self.base.resolve(), "")):
            if folder is not None and path.is_relative_to(folder):
                return str(path), str(name / path.relative_to(folder))
        return str(path), str(path)


def sources_of(watches: Sequence[object], copies: Copies, where: Where) -> list[Source]:
    parsed = [_parsed(watch) for watch in watches]
    databases = {at: _database(one, where) for at, one in enumerate(parsed) if isinstance(one, Database)}
    files = [one.file + end for one in databases.values() if one.file for end in ("", *SIDE_FILES)]
    skip = [*files, *(os.path.realpath(path) for path in (copies.folder, *where.own))]
    return [
        _folder(one, copies, where, skip)
        if isinstance(one, Folder)
        else _command(one, where)
        if isinstance(one, Command)
        else databases[at]
        for at, one in enumerate(parsed)
    ]


def source_from(kind: str, spec: dict[str, Json], copies: Copies) -> Source:
    if kind == FolderSource.kind:
        return FolderSource(copies, **spec)
    return CommandSource(**spec) if kind == CommandSource.kind else DatabaseSource(**spec)


def _parsed(watch: object) -> Folder | Command | Database:
    if isinstance(watch, Folder | Command | Database):
        return watch
    if isinstance(watch, str) and watch.startswith("cmd:"):
        return Command(watch.removeprefix("cmd:"))
    if isinstance(watch, str) and watch.startswith(("sqlite:", "db:", *POSTGRES)):
        return Database(watch)
    if isinstance(watch, str) and "://" in watch:
        raise UsageError(
            f"`watch` cannot open a {clip(watch.partition('://')[0], 20)} URL. It takes {FORMS}."
        )
    if isinstance(watch, str | os.PathLike):
        is_sqlite = Path(watch).suffix in _SQLITE_SUFFIXES and not os.path.isdir(watch)
        return Database(Path(watch)) if is_sqlite else Folder(watch)
    if callable(watch) and not hasattr(watch, "cursor"):
        return Database(watch)
    raise UsageError(f"`watch` cannot watch a {type(watch).__name__}. It takes {FORMS}.")


def _existing(path: str, label: str, what: str) -> None:
    """A misspelt path would never change, and so pass every check."""
    if not label.startswith(SCRATCH) and not os.path.lexists(path):
        raise UsageError(f"Cannot watch {clip(label, 200)}: there is no such {what}")


def _folder(watch: Folder, copies: Copies, where: Where, skip: Sequence[str]) -> FolderSource:
    path, label = where.resolve(watch.path)
    _existing(path, label, 'folder or file. Make it first. A command is written "cmd:COMMAND".')
    exclude = [glob.rstrip("/") for glob in _several(watch.exclude)]
    return FolderSource(copies, label, path, exclude, watch.max_copy, skip)


def _command(watch: Command, where: Where) -> CommandSource:
    try:
        words = shlex.split(watch.words) if isinstance(watch.words, str) else list(map(str, watch.words))
    except ValueError as error:
        raise UsageError(f"Cannot watch the command {clip(str(watch.words))}: {error}.") from None
    if not words:
        raise UsageError('`watch` has an empty command. Write it as "cmd:git status --porcelain".')
    return CommandSource(words, str(where.base))


def _database(watch: Database, where: Where) -> DatabaseSource:
    given = watch.tables if isinstance(watch.tables, Mapping) else dict.fromkeys(_several(watch.tables), ())
    tables, ignore = {name: _several(key) for name, key in given.items()}, _several(watch.ignore)
    target = watch.connect
    if callable(target):
        module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", "<>")
        is_named = name.isidentifier() and module not in (None, "__main__")
        label = watch.name or (name if name.isidentifier() else "database")
        return DatabaseSource(label, f"db:{module}:{name}" if is_named else None, tables, ignore, target)
    if isinstance(target, str) and target.startswith("db:"):
        return DatabaseSource(watch.name or target.rpartition(":")[2], target, tables, ignore)
    if isinstance(target, str) and target.startswith(POSTGRES):
        try:
            label = urlsplit(target).path.lstrip("/") or "postgresql"
        except ValueError:
            raise UsageError("`watch` has a PostgreSQL URL that is not valid. Check its host.") from None
        return DatabaseSource(watch.name or label, target, tables, ignore)
    may_be_new = isinstance(target, str) and target.startswith("sqlite:")
    path, label = where.resolve(str(target).removeprefix("sqlite:") if may_be_new else target)
    if may_be_new:
        _existing(os.path.dirname(path), label, "folder to hold it. Check the path.")
    else:
        _existing(path, label, 'file. If the agent makes it, write "sqlite:PATH".')
    return DatabaseSource(watch.name or label, f"sqlite:{path}", tables, ignore)


def _several(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
