"""Stores the result of `harness sweep` for the viewer, in the same form as that of a pytest session."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from harness.cli.frontend import Invocation
from harness.runner.sweep_policy import Row, fails_the_sweep
from harness.store import sessions
from harness.store.journals import state_folder


class SweepLog:
    """The session of one sweep, which has a test for each of its `size` scenarios."""

    def __init__(self, root: Path, invocation: Invocation, size: int) -> None:
        self._folder, self._name, self._size = state_folder(root), invocation.cassette, size
        faults = invocation.flags.get("faults")
        selection = hashlib.sha256(ascii(faults).encode()).hexdigest()[:16] if faults else ""
        self.session = sessions.new_session("harness sweep", [self._name], selection)
        self.session["command"] = invocation.command_line("sweep")
        sessions.save(self._folder, self.session)

    def end(
        self, rows: Sequence[Row], problems: Sequence[str], exit_code: int, *, record: str, accept: str
    ) -> None:
        """Store the results. `record` and `accept` are the commands that the sweep advises."""
        # `is_chosen` keeps the sweep from being judged as a whole again: `problems` has that verdict.
        about = {"size": self._size, "is_chosen": True, "record": record, "accept": accept}
        tests = self.session["tests"]
        for number, row in enumerate(rows):
            message = "\n".join(row["messages"].values()) or row["reason"]
            test = sessions.new_test(f"{self._name}[{row['id']}]", self._name)
            test.update(status=_status(row), message=message, rerun=row["rerun"])
            test["runs"] = [{"run_id": row["run_id"]}] if row["run_id"] else []
            tests.append(test | {"scenario": about | {"number": number, "row": row}})
        if problems:
            whole = sessions.new_test(self._name, is_group=True)
            tests.append(
                whole | {"status": "failed", "message": "\n".join(problems), "rerun": self.session["command"]}
            )
        self.session["ended"], self.session["exit_code"] = sessions.now(), exit_code
        sessions.save(self._folder, self.session)


def _status(row: Row) -> sessions.Status:
    if fails_the_sweep(row):
        return "failed" if row["verdict"] == "fail" else "inconclusive"
    if row["accepted"]:
        return "accepted"
    return "passed" if row["verdict"] == "pass" else "skipped"
