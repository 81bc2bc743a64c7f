"""Format the changes that a run made to watched state, and what `harness state revert` does about them."""

from collections.abc import Iterable, Sequence

from harness.core.exchange import Json
from harness.core.text import clip, inert
from harness.core.watch import change_verb
from harness.state.histories import History
from harness.state.revert_plan import Undo

_PLANNED = {"created": "bring back", "deleted": "remove", "modified": "restore"}
_DONE = {"created": "brought back", "deleted": "removed", "modified": "restored"}


def change_rows(histories: Iterable[History]) -> list[dict[str, Json]]:
    """Return a JSON object for each change in the given histories."""
    return [
        {
            "what": history.title,
            "how": change_verb(change.before, change.after),
            "detail": history.source.detail(change.before, change.after),
            **change.model_dump(include={"by", "step", "during", "intent", "intent_from"}),
        }
        for history in histories
        for change in history.changes
    ]


def change_table(rows: Sequence[dict[str, Json]]) -> str:
    """Format the result of `change_rows` as a text table."""
    from tabulate import tabulate

    cells = [
        (
            inert(row["what"]),
            row["how"],
            row["by"],
            _step_cell(row),
            _intent_cell(row),
            clip(row["detail"], 60),
        )
        for row in rows
    ]
    return tabulate(cells, ("what", "how", "by", "step", "intent", "detail"), disable_numparse=True)


def undo_line(undo: Undo, dry_run: bool) -> str:
    """Describe what a revert did to one item, or what it would do in a dry run."""
    title, how = inert(undo.history.title), change_verb(undo.current, undo.target)
    if undo.skip_reason:
        return f"left alone {title}: {inert(undo.skip_reason)}"
    line = f"would {_PLANNED[how]} {title}" if dry_run else f"{_DONE[how]} {title}"
    if undo.move_back_to:
        moved = "and move" if dry_run else "and moved"
        line += f", {moved} what the run had put there back to {inert(undo.move_back_to)}"
    if undo.columns_left:
        line += f", except for what somebody else wrote in {inert(', '.join(undo.columns_left))}"
    return line


def _step_cell(row: dict[str, Json]) -> str:
    if row["step"] is None:
        return ""
    if row["during"]:
        return str(row["step"])
    return f"after {row['step']}"


def _intent_cell(row: dict[str, Json]) -> str:
    intent = row["intent"] or ""
    if row["intent_from"] == "model":
        intent = f"model: {intent}"
    return clip(intent, 60)
