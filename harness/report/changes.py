"""Changes to watched state, and what revert makes of them, in words."""

from collections.abc import Iterable, Sequence

from harness.core.exchange import Json
from harness.core.text import clip, inert
from harness.core.watch import verb
from harness.state.histories import History
from harness.state.undoing import Undo

_ACTIONS = {"created": "bring back", "deleted": "remove", "modified": "restore"}
_DONE = {"created": "brought back", "deleted": "removed", "modified": "restored"}


def change_rows(histories: Iterable[History]) -> list[dict[str, Json]]:
    return [
        {
            "what": history.title,
            "how": verb(change.before, change.after),
            "detail": history.source.detail(change.before, change.after),
            **change.model_dump(include={"by", "step", "during", "intent", "intent_from"}),
        }
        for history in histories
        for change in history.changes
    ]


def change_table(rows: Sequence[dict[str, Json]]) -> str:
    from tabulate import tabulate

    cells = [
        (
            inert(row["what"]),
            row["how"],
            row["by"],
            "" if row["step"] is None else f"{'' if row['during'] else 'after '}{row['step']}",
            clip(("model: " if row["intent_from"] == "model" else "") + (row["intent"] or ""), 60),
            clip(row["detail"], 60),
        )
        for row in rows
    ]
    return tabulate(cells, ("what", "how", "by", "step", "intent", "detail"), disable_numparse=True)


def undo_line(undo: Undo, dry_run: bool) -> str:
    title, how = inert(undo.history.title), verb(undo.now, undo.target)
    if undo.left:
        return f"left alone {title}: {inert(undo.left)}"
    return f"would {_ACTIONS[how]} {title}" if dry_run else f"{_DONE[how]} {title}"
