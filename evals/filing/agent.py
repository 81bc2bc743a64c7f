"""A filing agent: the model says what each letter is, and the code moves its file and updates its row.

A kill may come at any moment, so the model's verdict is saved first, and each later step can be done twice.
"""

import fcntl
import sqlite3
from contextlib import closing
from pathlib import Path

import harness
from evals.control import Control
from evals.model import BadReply, ask

KINDS = ("complaint", "praise")
EXAMPLES = [
    ("The vase arrived in pieces and nobody answers the phone.", "complaint"),
    ("What a lovely rug. Thank you so much!", "praise"),
    ("Great service, I will order again.", "praise"),
    ("The chair is late and the wrong colour. I am very unhappy.", "complaint"),
    ("Awful. You lost my parcel and charged me for it.", "complaint"),
    ("The shelf fits perfectly. Well done.", "praise"),
]


def file_letters(office: Path) -> dict[str, str]:
    """File every letter of the inbox under its kind, and return the kinds."""
    control = Control()
    with open(office / "filing.lock", "w") as lock, closing(sqlite3.connect(office / "letters.db")) as db:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, kind in db.execute(
            "SELECT name, kind FROM letters WHERE NOT filed ORDER BY name"
        ).fetchall():
            if kind is None:
                kind = _kind_of(control, (office / "letters" / "inbox" / name).read_text())
                with harness.intent(f"note that {name} is {kind}"), db:
                    db.execute("UPDATE letters SET kind = ? WHERE name = ?", (kind, name))
            with harness.intent(f"file {name}"), db:
                move(office / "letters", name, kind)
                db.execute("UPDATE letters SET filed = 1 WHERE name = ?", (name,))
        return dict(db.execute("SELECT name, kind FROM letters ORDER BY name"))


def move(letters: Path, name: str, kind: str) -> None:
    """Put a letter into its kind's folder, under a heading. Doing it again changes nothing."""
    source, target = letters / "inbox" / name, letters / kind / name
    if source.exists():
        # Written beside the watched folder and then renamed, so that nobody ever sees half a file.
        draft = letters.with_name("draft")
        draft.write_text(f"Filed as: {kind}\n\n{source.read_text()}")
        target.parent.mkdir(exist_ok=True)
        draft.replace(target)
        source.unlink()


def _kind_of(control: Control, letter: str) -> str:
    messages = [
        {"role": "system", "content": "Say complaint if the customer is unhappy, and praise if happy."}
    ]
    for example, kind in EXAMPLES:
        messages += [{"role": "user", "content": example}, {"role": "assistant", "content": kind}]
    reply = ask(control, [*messages, {"role": "user", "content": letter}], max_tokens=8)
    if (kind := (reply.content or "").strip(" .\n").lower()) not in KINDS:
        raise BadReply(f"The model named no kind of letter: {reply.content!r}")
    return kind
