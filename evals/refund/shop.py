"""A small shop, kept in memory: the tools of the refund agents."""

from typing import Any

ORDERS = {
    "A1": {"item": "teapot", "condition": "good", "cents": 3400},
    "A3": {"item": "lamp", "condition": "damaged", "cents": 1250},
}
RECEIPTS: dict[str, dict[str, Any]] = {}  # by idempotency key
TICKETS: list[dict[str, str]] = []


def get_order(order_id: str) -> dict[str, Any]:
    """The order's item, condition and price."""
    if order_id not in ORDERS:
        raise LookupError(f"There is no order {order_id}.")
    return {"order_id": order_id, **ORDERS[order_id]}


def refund(order_id: str, cents: int, idempotency_key: str) -> dict[str, Any]:
    """Pay money back. A key that was used before gets its first receipt, and nothing more is paid."""
    if order_id not in ORDERS:
        raise LookupError(f"There is no order {order_id}.")
    receipt = {"order_id": order_id, "refunded_cents": cents}
    if RECEIPTS.setdefault(idempotency_key, receipt) != receipt:
        raise ValueError(f"The key {idempotency_key} was used for a different refund.")
    return receipt


def find_refund(idempotency_key: str) -> dict[str, Any] | None:
    """The receipt of the refund that was made under this key, if one was."""
    return RECEIPTS.get(idempotency_key)


def cancel_refund(order_id: str, idempotency_key: str) -> None:
    """Take back the refund that was made under this key, if one was."""
    RECEIPTS.pop(idempotency_key, None)


def hand_over(tried: str, done: str, half_done: str, decide: str) -> None:
    """Open a ticket for a person."""
    TICKETS.append({"tried": tried, "done": done, "half_done": half_done, "decide": decide})
