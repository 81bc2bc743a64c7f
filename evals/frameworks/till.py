"""The payment client (a till) that the framework agents' tools get through the context argument."""

import threading
import uuid
from typing import Any

from evals.refund import shop

TASK = "Refund order A3 if it is damaged."


class Unfinished(Exception):
    """The model's reply cannot be trusted."""


class Till:
    """Pays with a new idempotency key each time, so a retry pays twice."""

    def refund(self, order_id: str, cents: int) -> dict[str, Any]:
        return shop.refund(order_id, cents, idempotency_key=str(uuid.uuid4()))


class CarefulTill(Till):
    """Pays for an order once, however often it is asked, and never after it has closed."""

    def __init__(self) -> None:
        self._paying = threading.Lock()
        self._is_closed = False

    def refund(self, order_id: str, cents: int) -> dict[str, Any]:
        with self._paying:
            if self._is_closed:
                raise RuntimeError("The till is closed.")
            # The key is not the tool call's id, because a model that retries makes up a new id.
            return shop.refund(order_id, cents, idempotency_key=f"refund-{order_id}")

    def close(self) -> None:
        """Wait for any refund in progress, because no framework can cancel the thread that it runs in."""
        with self._paying:
            self._is_closed = True
