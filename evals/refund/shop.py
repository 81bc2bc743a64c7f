"""A small shop, kept in memory: the two tools of the refund agent."""

from typing import Any

ORDERS = {
    "A1": {"item": "teapot", "condition": "good", "cents": 3400},
    "A3": {"item": "lamp", "condition": "damaged", "cents": 1250},
}
RECEIPTS: dict[str, dict[str, Any]] = {}  # by idempotency key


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
