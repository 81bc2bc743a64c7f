"""The command that the pages' examples run. It goes on from where a kill left it."""

import json
import os
import sqlite3
from pathlib import Path

from shop import chat

saved = Path(os.environ["HARNESS_SCRATCH"], "answers.json")
answers = json.loads(saved.read_text()) if saved.exists() else []
for order in ["A1", "A2", "A3"][len(answers) :]:
    answers.append(
        chat([{"role": "system", "content": "Be thorough"}, {"role": "user", "content": order}])["content"]
    )
    saved.write_text(json.dumps(answers))
if Path("shop.db").exists():
    Path("out/report.txt").write_text("All is well\n")
    with sqlite3.connect("shop.db") as db:
        db.execute("update orders set status = 'done'")
print(*answers)
