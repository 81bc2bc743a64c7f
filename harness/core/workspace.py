"""The changes that a tool call made to watched folders, in the form in which a cassette stores them.

A *fingerprint* stands for what is at a path. `harness.state.file_contents` defines it. The class and field
names are part of the cassette's format, and the docstrings are part of docs/cassette.schema.json.
"""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any, Literal, TypeAlias

from harness.core.lazy import dataclass

FROM_SCRATCH = "record again from scratch"
"""The advice in every miss about a watched folder, which recording only what is missing cannot fix."""

Content: TypeAlias = str | dict[Literal["base64"], str]
"""Redacted text, or redacted bytes that are not text."""
FileKind: TypeAlias = Literal["file", "folder", "link", "hard link", "absent", "not stored"]


@dataclass(frozen=True, slots=True)
class Edit:
    """Replaces some lines of a file, or some characters if it has a `column`."""

    line: int
    """Where it starts in the earlier content, counted from 1."""
    removed: int
    """How many lines or characters it takes out."""
    old: str | None = None
    """What it takes out, unless that is long or binary."""
    new: Content = ""
    column: int | None = None
    """How many characters after the start of `line` it starts."""

    def __post_init__(self) -> None:
        if self.line < 1 or self.removed < 0 or (self.column or 0) < 0:
            raise ValueError("an edit cannot start before its file, or remove less than nothing")


@dataclass(frozen=True, slots=True)
class SecretSource:
    """A line of another file, from which a replay takes its own value for a secret that a call copied."""

    path: str
    line: int
    """Counted from 1, in the file as it was before the call."""
    text: str
    """The line, with a placeholder for each secret."""

    def __post_init__(self) -> None:
        if self.line < 1 or not is_within(self.path):
            raise ValueError(f"{self.path[:80]!r} does not name a line of a file within the watched folder")


@dataclass(frozen=True, slots=True)
class FileChange:
    """What a call left at one path of a watched folder."""

    path: str
    """The path within the folder. `.` is the watched path itself."""
    kind: FileKind
    content: Content | None = None
    """The whole content of a file. Without it, the file has its earlier content with `edits` made."""
    edits: tuple[Edit, ...] = ()
    source: str | None = None
    """The file that had the earlier content before the call, if this one was moved or copied from there."""
    to: str | None = None
    """The target of a link. For a hard link, that is another path within the folder."""
    mode: int | None = None
    """The permissions, if they are new."""
    before: str | None = None
    """The fingerprint of what was at the path, if anything was."""
    after: str | None = None
    source_before: str | None = None
    """The fingerprint of `source`."""
    mark: str | None = None
    """The fingerprint that the outcome's `state` has for this version of the file."""
    secrets_from: tuple[SecretSource, ...] = ()

    def __post_init__(self) -> None:
        if self.kind in ("link", "hard link") and (not _is_name(self.to or "") or self.path == "."):
            raise ValueError(f"{self.path[:80]!r} is not a valid link")
        for path in (self.path, self.source, self.to if self.kind == "hard link" else None):
            if path is not None and not is_within(path):
                raise ValueError(f"{path[:80]!r} is not a path within the watched folder")
        if not 0 <= (self.mode or 0) <= 0o777:
            raise ValueError(f"the mode of {self.path[:80]!r} may hold only read, write and execute bits")

    def with_paths(self, rewrite: Callable[[str], str]) -> "FileChange":
        """Return the change with its paths rewritten. Raises ValueError if one then leaves the folder."""
        source, to = self.source and rewrite(self.source), self.to and rewrite(self.to)
        secrets_from = tuple(replace(found, path=rewrite(found.path)) for found in self.secrets_from)
        return replace(self, path=rewrite(self.path), source=source, to=to, secrets_from=secrets_from)

    @property
    def how(self) -> str:
        """The kind of change: "created", "deleted" or "modified"."""
        if self.kind == "absent":
            return "deleted"
        return "created" if self.before is None else "modified"


@dataclass(frozen=True, slots=True)
class FolderChanges:
    """What a call, together with the calls inside it, changed in one watched folder."""

    folder: int
    """Which of the folders and files in `watch` this is, counted from 0."""
    changes: tuple[FileChange, ...] = ()
    start: dict[str, dict[str, str]] | None = None
    """On the first call that used the folder: the fingerprints when the run began, by subfolder and name.
    One begins with `-r:`, `-w:` or `-rw:` if the owner lacked those rights."""
    repositories: tuple[str, ...] = ()
    """The subfolders with a git repository whose commits or branches the call changed. A replay does not.
    If only the staged files changed, the name ends in `.git/index`."""

    def __post_init__(self) -> None:
        if self.folder < 0 or len({change.path for change in self.changes}) < len(self.changes):
            raise ValueError("the changes must name one watched folder, and each path only once")
        if not all(map(is_within, self.repositories)):
            raise ValueError("each repository must be within the watched folder")

    def rewritten(self, rewrite: Callable[[str], str]) -> "FolderChanges":
        """Return the changes, without the start, with every path and text rewritten."""

        def rewrite_fields(value: Any, *names: str) -> Any:
            texts = {name: text for name in names if isinstance(text := getattr(value, name), str)}
            return replace(value, **{name: rewrite(text) for name, text in texts.items()})

        changes = (
            replace(
                rewrite_fields(change, "content"),
                edits=tuple(rewrite_fields(edit, "old", "new") for edit in change.edits),
                secrets_from=tuple(rewrite_fields(found, "text") for found in change.secrets_from),
            )
            for change in (change.with_paths(rewrite) for change in self.changes)
        )
        return FolderChanges(self.folder, tuple(changes), None, tuple(map(rewrite, self.repositories)))


def is_within(path: str) -> bool:
    """Return whether a path is `.`, or only names one folder after another below that."""
    return path == "." or (_is_name(path) and not {"", ".", ".."}.intersection(path.split("/")))


def _is_name(path: str) -> bool:
    """Return whether the system could take this text for a path."""
    try:
        return bool(path) and b"\0" not in path.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return False


def to_json(value: object) -> Any:
    """Return the stored form of some changes, without the fields that are not set."""
    if isinstance(value, tuple):
        return list(map(to_json, value))
    if is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {name: to_json(item) for name, item in items if item is not None and item != ()}
    return value
