"""The shop behind every agent. Each tool body adds a line to the file that TRACE names."""

import os

INSTRUCTIONS = "You work at the help desk of a shop."


def trace(line: str) -> None:
    with open(os.environ["TRACE"], "a") as file:
        file.write(f"{line}\n")


def get_order(order_id: str) -> dict:
    """Return an order's article, condition and price.

    Args:
        order_id: Which order.
    """
    trace("get_order")
    return {"article": "teapot-9", "condition": "cracked", "cents": 1250}


def refund(order_id: str, cents: int) -> str:
    """Give the customer their money back.

    Args:
        order_id: Which order.
        cents: How much.
    """
    trace("refund")
    return "Paid with receipt-5512."
