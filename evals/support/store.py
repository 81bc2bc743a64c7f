"""The shop's SQLite database, and the support agent's two tools. `SUPPORT_DB` names the file."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

ORDERS = [
    ("A1", "lamp", "shipped", 4000),
    ("A2", "kettle", "delivered", 2500),
    ("A3", "vase", "damaged", 1025),
    ("A4", "rug", "delayed", 5600),
    ("A5", "clock", "damaged", 1800),
    ("A6", "chair", "cancelled", 7200),
]


@contextmanager
def connection() -> Iterator[sqlite3.Connection]:
    """Open the database for one transaction."""
    with closing(sqlite3.connect(os.environ["SUPPORT_DB"])) as database, database:
        database.row_factory = sqlite3.Row
        yield database


def create() -> None:
    """Make the tables and the sample orders, unless they are there."""
    with connection() as database:
        database.execute("create table if not exists orders (order_id primary key, item, status, cents)")
        database.execute("create table if not exists refunds (order_id, cents)")
        database.executemany("insert or ignore into orders values (?, ?, ?, ?)", ORDERS)


def get_order(order_id: str) -> dict[str, Any]:
    """Return an order, or say that there is none."""
    with connection() as database:
        row = database.execute("select * from orders where order_id = ?", [order_id]).fetchone()
    return dict(row) if row else {"order_id": order_id, "status": "unknown"}


def refund(order_id: str, cents: int) -> dict[str, Any]:
    """Pay money back. Every call adds a row, so a repeated refund shows."""
    with connection() as database:
        database.execute("insert into refunds values (?, ?)", [order_id, cents])
    return {"order_id": order_id, "refunded_cents": cents}
