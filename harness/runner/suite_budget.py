"""One ceiling on what all the runs of a test suite pay, whichever processes they run in.

The processes share a small file with what has been paid, and with what is reserved for each call in flight.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from harness.core.exchange import Json
from harness.core.text import dollars
from harness.taps.inside.scope import OUTSIDE, entered

SUITE_BUDGETS: list["SuiteBudget"] = []
"""The budget of each test runner that is recording in this process, with the innermost last."""


class SuiteBudget:
    """The `SharedBudget` of one pytest invocation. `flag` is how the user set the limit."""

    def __init__(self, file: Path, limit: Decimal, flag: str) -> None:
        self.limit = limit
        self._file = file
        self._flag = flag

    def remaining(self) -> Decimal:
        with self._ledger() as ledger:
            return self.limit - Decimal(ledger["spent"])

    def refusal(self) -> str | None:
        with self._ledger() as ledger:
            spent, unknown = Decimal(ledger["spent"]), ledger["unknown"]
        if unknown:
            return f"The suite's ceiling of {dollars(self.limit)} cannot be enforced, because {unknown}"
        if spent < self.limit:
            return None
        return (
            f"The suite has paid {dollars(spent)}, which reaches its ceiling of {dollars(self.limit)}, so "
            f"this model call was not sent. Run the same command again to go on, or raise {self._flag}."
        )

    def reserve(self, run: object, step: int, estimate: Decimal | None, *, must_fit: bool) -> bool:
        import psutil

        with self._ledger() as ledger:
            # A worker that was killed never releases what it has reserved.
            held = [entry for entry in ledger["reserved"] if psutil.pid_exists(entry[0])]
            others = [entry for entry in held if entry[:2] != [os.getpid(), id(run)]]
            promised = Decimal(ledger["spent"]) + sum(Decimal(entry[3]) for entry in held)
            if ledger["unknown"] or Decimal(ledger["spent"]) >= self.limit:
                return False
            if must_fit and others and promised >= self.limit:
                return False
            amount = self.limit if estimate is None else estimate
            ledger["reserved"] = [*held, [os.getpid(), id(run), step, str(amount)]]
            return True

    def pay(self, run: object, step: int, cost: Decimal | str) -> None:
        with self._ledger() as ledger:
            ledger["reserved"] = [
                entry for entry in ledger["reserved"] if entry[:3] != [os.getpid(), id(run), step]
            ]
            if isinstance(cost, str):
                ledger["unknown"] = ledger["unknown"] or cost
            else:
                ledger["spent"] = str(Decimal(ledger["spent"]) + cost)

    @contextmanager
    def _ledger(self) -> Iterator[dict[str, Json]]:
        from filelock import FileLock

        with entered(OUTSIDE), FileLock(self._file.with_suffix(".lock")):
            before = self._file.read_text("ascii") if self._file.exists() else None
            ledger = json.loads(before) if before else {"spent": "0", "unknown": None, "reserved": []}
            yield ledger
            if (after := json.dumps(ledger)) != before:
                self._file.write_text(after, "ascii")
