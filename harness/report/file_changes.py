"""Describes what a step changed in watched folders, with a unified diff for each file."""

from collections.abc import Iterable, Iterator

from harness.core.exchange import Json
from harness.core.text import clip, count, inert
from harness.core.workspace import Content, Edit, FileChange, FolderChanges


def file_changes(files: Iterable[FolderChanges]) -> list[dict[str, Json]]:
    """Return a JSON object for each path in the `files` of an `Exchange` or an `Answered` event.

    It has `folder`, `path`, `how` (created, modified or deleted), `kind`, `note` and `diff`. The diff has no
    context lines, and is empty if no text changed. All of it is recorded text, to be shown as text.
    """
    return [
        {
            "folder": folder.folder,
            "path": change.path,
            "how": change.how,
            "kind": change.kind,
            "note": ", ".join(_notes(change)),
            "diff": _unified_diff(change),
        }
        for folder in files
        for change in folder.changes
    ]


def summary(row: dict[str, Json]) -> str:
    """Return one line, safe to print, for an object from `file_changes`."""
    note = f" ({clip(row['note'], 200)})" if row["note"] else ""
    return f"{clip(row['path'], 200)} {row['how']}{note}"


def as_lines(rows: Iterable[dict[str, Json]]) -> Iterator[str]:
    """Yield the lines that show the result of `file_changes` in a terminal."""
    for row in rows:
        yield from ("", f"[file {summary(row)}]")
        yield from (f"  {inert(line)}" for line in row["diff"].split("\n") if line)


def _notes(change: FileChange) -> Iterator[str]:
    if change.kind in ("link", "hard link"):
        yield f"{change.kind} to {change.to}"
    elif change.kind in ("folder", "not stored"):
        yield change.kind
    if change.source:
        yield f"from {change.source}"
    if _is_binary(change):
        yield "binary"
    if change.mode is not None and (change.before or (change.kind == "file" and change.mode & 0o100)):
        yield f"mode {change.mode:o}"


def _is_binary(change: FileChange) -> bool:
    return any(isinstance(part, dict) for part in (change.content, *(edit.new for edit in change.edits)))


def _unified_diff(change: FileChange) -> str:
    edits = (Edit(1, 0, new=change.content),) if change.content else change.edits
    if not edits or _is_binary(change):
        return ""
    old = f"a/{change.source or change.path}" if change.before or change.source else "/dev/null"
    lines, shift = [f"--- {old}", f"+++ b/{change.path}"], 0
    for edit in edits:
        if edit.old == edit.new:
            continue
        added = _lines(edit.new)
        if edit.column is None:
            unit, header = (
                "line",
                f"-{_range(edit.line, edit.removed)} +{_range(edit.line + shift, len(added))} @@",
            )
            shift += len(added) - edit.removed
        else:
            unit, header = "character", f"-{edit.line} +{edit.line + shift} @@ from character {edit.column}"
        removed = _lines(edit.old or "")
        if edit.removed and not removed:
            removed = [f"({count(edit.removed, unit)})"]
        lines += [f"@@ {header}", *(f"-{line}" for line in removed), *(f"+{line}" for line in added)]
    return "\n".join(lines) + "\n"


def _lines(content: Content) -> list[str]:
    return content.removesuffix("\n").split("\n") if isinstance(content, str) and content else []


def _range(start: int, length: int) -> str:
    return f"{start if length else start - 1},{length}"
