"""Watches the tables and rows of a database, over a connection that is separate from the agent's."""

import json
import os
import pkgutil
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from harness.core.errors import HarnessError
from harness.core.exchange import Json
from harness.core.text import clip, listed
from harness.state.source import Item, Items, Source, Unreadable
from harness.state.sql import Sql, Table, sql_for

POSTGRES = ("postgresql://", "postgres://")
_TIMEOUT_SECONDS = 10.0
_MID_RUN_TIMEOUT_SECONDS = 0.05  # The agent may hold the lock, and is itself waiting for the scan.
_VALUE_PARSERS: dict[str, Callable[[str], object]] = {
    "bytes": bytes.fromhex,
    "float": float,
    "Decimal": Decimal,
    "UUID": UUID,
    "datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
}


class DatabaseSource(Source):
    """A database, whose items are its tables and their rows.

    `address` is `sqlite:PATH`, a PostgreSQL URL or `db:module:function`. It is None if `connect` is a
    function that cannot be imported, such as a lambda. `tables` maps each table to watch to its key columns,
    and is empty to watch them all.
    """

    kind = "database"

    def __init__(
        self,
        label: str,
        address: str | None,
        tables: Mapping[str, Sequence[str]],
        ignore: Sequence[str],
        connect: Callable[[], Any] | None = None,
    ) -> None:
        self.label, self.address, self.connect = label, address, connect
        self.tables, self.ignore = {name: list(key) for name, key in tables.items()}, list(ignore)

    @property
    def file(self) -> str | None:
        """The path of the SQLite file, or None if the address is not a file."""
        if self.address is not None and self.address.startswith("sqlite:"):
            return self.address.removeprefix("sqlite:")
        return None

    def spec(self) -> dict[str, Json]:
        address = self.address and _without_password(self.address)
        return {"label": self.label, "address": address, "tables": self.tables, "ignore": self.ignore}

    def read(self, *, can_wait: bool = True) -> Items:
        if self.file is not None and not os.path.exists(self.file):
            return {}
        with self.transaction(write=False, can_wait=can_wait) as sql:
            tables = [table for table in self.tables_in(sql) if not self.tables or table.name in self.tables]
            return read_items(sql, tables)

    @contextmanager
    def transaction(self, *, write: bool, can_wait: bool = True) -> Iterator[Sql]:
        """Connect and begin a transaction. Whatever the block does not commit is rolled back."""
        try:
            with closing(self._connection()) as connection:
                sql = sql_for(connection)
                sql.begin(write=write, timeout=_TIMEOUT_SECONDS if can_wait else _MID_RUN_TIMEOUT_SECONDS)
                try:
                    yield sql
                finally:
                    connection.rollback()
        except HarnessError:
            raise
        except Exception as error:  # Drivers have no common exception class.
            action = "write to" if write else "read"
            raise Unreadable(
                f"Cannot {action} the database {self.label}: {error_summary(error)}. "
                "Check its address, and that nothing keeps it locked."
            ) from None

    def tables_in(self, sql: Sql) -> list[Table]:
        """Return every table that can be listed, watched or not, with any key that the user gave."""
        return [
            replace(table, key=self.tables.get(table.name) or table.key) for table in sql.tables(self.tables)
        ]

    def place(self, name: str, item: Item) -> str:
        return str(item["table"])

    def comparable(self, item: Item) -> Json:
        if item["kind"] != "row":
            return item
        return {
            column: value
            for column, value in item["row"].items()
            if column != "_rowid_" and not {column, f"{item['table']}.{column}"} & set(self.ignore)
        }

    def detail(self, before: Item | None, after: Item | None) -> str:
        old, new = (before or {}).get("row", {}), (after or {}).get("row", {})
        if old and new:
            changes = [
                f"{column}: {_format_value(old.get(column))} -> {_format_value(value)}"
                for column, value in new.items()
                if old.get(column) != value
            ]
            return listed(changes, 4)
        return listed([f"{column}={_format_value(value)}" for column, value in (old or new).items()], 6)

    def _connection(self) -> Any:
        if self.connect is not None:
            return self.connect()
        if self.address is None:
            raise Unreadable(
                f"The database {self.label} was opened by a function that cannot be imported. "
                f"Pass --connect '{self.label}=URL' or --connect '{self.label}=db:module:function'."
            )
        if self.file is not None:
            return sqlite3.connect(f"{Path(self.file).as_uri()}?mode=rw", uri=True, isolation_level=None)
        if self.address.startswith("db:"):
            return pkgutil.resolve_name(self.address.removeprefix("db:"))()
        try:
            import psycopg
        except ImportError:
            raise Unreadable("A PostgreSQL URL needs a driver: pip install 'psycopg[binary]'") from None
        return psycopg.connect(self.address, connect_timeout=int(_TIMEOUT_SECONDS))


def read_items(sql: Sql, tables: Sequence[Table]) -> Items:
    """Return an item for each of these tables and for each of their rows. Duplicate rows are numbered."""
    items: Items = {}
    for table in tables:
        shape = {"table": table.name, "columns": table.columns, "key": table.key}
        items[f"table {table.name}"] = {"kind": "table", **shape}
        occurrences: dict[str, int] = {}
        for values in sql.rows(table):
            row = dict(zip(table.columns, map(encode_value, values), strict=True))
            name = row_name(table.name, ((column, row[column]) for column in table.key or table.columns))
            occurrences[name] = number = occurrences.get(name, 0) + 1
            item = {"kind": "row", "table": table.name, "row": row}
            items[name if number == 1 else f"{name} #{number}"] = item
    return items


def row_name(table: str, key: Iterable[tuple[str, Json]]) -> str:
    """Return the item name of a row, such as `orders(id=1)`, from its key columns and encoded values."""
    columns = ", ".join(f"{column}={_format_value(value)}" for column, value in key)
    return f"{table}({columns})"


def encode_value(value: object) -> Json:
    """Return a column's value as JSON without loss. Other types than str and int become {type: text}."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value.hex()}
    return {type(value).__name__: str(value)}


def decode_value(value: Json) -> object:
    """Reverse `encode_value`. Raise ValueError for a type that cannot be rebuilt from its text."""
    if not isinstance(value, dict):
        return value
    [(kind, text)] = value.items()
    if kind not in _VALUE_PARSERS:
        raise ValueError(f"a value of type {kind} cannot be written back")
    return _VALUE_PARSERS[kind](text)


def _format_value(value: Json) -> str:
    if isinstance(value, dict):
        [(kind, text)] = value.items()
        return f"x'{text}'" if kind == "bytes" else str(text)
    return json.dumps(value, ensure_ascii=False)


def _without_password(address: str) -> str:
    if not address.startswith(POSTGRES):
        return address
    parts = urlsplit(address)
    user, at, host = parts.netloc.rpartition("@")
    query = "&".join(pair for pair in parts.query.split("&") if "password" not in pair.partition("=")[0])
    return f"{parts.scheme}://{user.partition(':')[0]}{at}{host}{parts.path}{'?' if query else ''}{query}"


def error_summary(error: BaseException) -> str:
    """Return the first line of a driver's error, for use inside a sentence."""
    return clip(str(error).strip().partition("\n")[0] or type(error).__name__, 200).rstrip(".")
