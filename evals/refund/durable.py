"""The refund agent, made to survive a kill at any moment. Calling `settle` again resumes the batch.

- Each turn and each tool result is saved in SQLite before the next call begins.
- A refund's key comes from its order, so it is the same in every process.
- A refund is marked as sent before it goes out. If no receipt follows, the shop is asked before any retry.
- A batch is all or nothing: if it cannot be settled, its refunds are cancelled and a person is told.
"""

import fcntl
import json
import sqlite3
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from evals.control import Stopped
from evals.model import ask
from evals.refund.agent import MAX_TURNS, Case, RefundAgent, Unsettled
from evals.refund.prompt import TOOLS, opening
from evals.refund.shop import cancel_refund, find_refund, hand_over


@dataclass
class SavedCase(Case):
    messages: list[dict[str, Any]] = field(default_factory=list)
    turns: int = 0
    closed: bool = False
    given_up: str | None = None
    """Why the batch is being rolled back."""

    @property
    def key(self) -> str:
        return f"refund-{self.order_id}"

    def unanswered(self) -> list[dict[str, Any]]:
        """Return the calls of the model's last turn that have no result yet."""
        results = 0
        while self.messages[-1 - results]["role"] == "tool":
            results += 1
        return self.messages[-1 - results].get("tool_calls", [])[results:]


class DurableRefundAgent(RefundAgent):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def settle(self, order_ids: list[str]) -> dict[str, int]:
        with (
            open(self._folder / "batch.lock", "w") as lock,
            closing(sqlite3.connect(self._folder / "checkpoints.db")) as self._db,
        ):
            # A second worker waits here. The system frees the lock if its holder is killed.
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._db.execute("CREATE TABLE IF NOT EXISTS cases (order_id TEXT PRIMARY KEY, state TEXT)")
            cases = [self._load(order_id) for order_id in order_ids]
            for case in cases:
                self._close(case)
                if case.given_up:
                    raise self._roll_back(cases, case.given_up)
        return {case.order_id: case.receipt["refunded_cents"] for case in cases if case.receipt}

    def _close(self, case: SavedCase) -> None:
        while not (case.closed or case.given_up):
            try:
                self._step(case)
            except Stopped:
                raise  # Keep the checkpoints, so that the batch can be resumed.
            except Exception as error:
                case.given_up = str(error) or type(error).__name__
            self._save(case)

    def _step(self, case: SavedCase) -> None:
        if calls := case.unanswered():
            name, arguments = calls[0]["function"]["name"], calls[0]["function"]["arguments"]
            if name == "refund" and case.receipt is None:
                self._reconcile(case)
            result = self._result(case, name, arguments)
            case.messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": result})
            return
        if case.turns == MAX_TURNS:
            raise case.unsettled(f"the model was still calling tools after {MAX_TURNS} turns")
        message = ask(self._control, case.messages, tools=TOOLS, max_tokens=80)
        case.turns += 1
        if not message.tool_calls and not case.settled:
            raise case.unsettled(f"the model ended too early, saying {message.content!r}")
        calls = [call.model_dump(include={"id", "type", "function"}) for call in message.tool_calls or ()]
        case.messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
        case.closed = not calls

    def _reconcile(self, case: SavedCase) -> None:
        if case.refund_sent:
            case.receipt = self._control.retry(lambda: find_refund(case.key), on=(OSError,))
        case.refund_sent = True
        self._save(case)

    def _roll_back(self, cases: list[SavedCase], cause: str) -> Unsettled:
        in_doubt = []
        for case in reversed(cases):
            if case.refund_sent:
                try:
                    cancel_refund(case.order_id, case.key)
                except Exception:
                    in_doubt.append(f"refund {case.order_id}")
                else:
                    case.refund_sent, case.receipt = False, None
                    self._save(case)
        orders = ", ".join(case.order_id for case in cases)
        hand_over(
            tried=f"The model, get_order and refund, for {orders}. Before the roll-back: {cause}",
            done="nothing",
            half_done=", ".join(in_doubt) or "nothing",
            decide="Whether to refund these orders by hand.",
        )
        return Unsettled(f"Handed the batch {orders} to a person.")

    def _load(self, order_id: str) -> SavedCase:
        row = self._db.execute("SELECT state FROM cases WHERE order_id = ?", (order_id,)).fetchone()
        return SavedCase(**json.loads(row[0])) if row else SavedCase(order_id, messages=opening(order_id))

    def _save(self, case: SavedCase) -> None:
        with self._db:
            self._db.execute("REPLACE INTO cases VALUES (?, ?)", (case.order_id, json.dumps(asdict(case))))
