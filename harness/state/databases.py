"""Looks at the rows of a database, over a connection of its own."""

import os
import pkgutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.core.errors import HarnessError
from harness.core.exchange import Json
from harness.core.text import clip, listed
from harness.state.source import Source, Thing, Things, Unreadable
from harness.state.sql import Sql, Table, speak_to
from harness.state.values import encode, row_name, spelled

POSTGRES = ("postgresql://", "postgres://")
_PATIENCE, _HASTE = 10.0, 0.05


class DatabaseSource(Source):
    kind = "database"

    def __init__(
        self,
        label: str,
        address: str | None,
        tables: Mapping[str, Sequence[str]],
        ignore: Sequence[str],
        connect: Callable[[], Any] | None = None,
    ) -> None:
        """`address` is `sqlite:PATH`, a PostgreSQL URL or `db:module:function`. A lambda has none."""
        self.label, self.address, self.connect = label, address, connect
        self.tables, self.ignore = {name: list(key) for name, key in tables.items()}, list(ignore)

    @property
    def file(self) -> str | None:
        is_file = self.address is not None and self.address.startswith("sqlite:")
        return str(self.address).removeprefix("sqlite:") if is_file else None

    def spec(self) -> dict[str, Json]:
        address = self.address and without_password(self.address)
        return {"label": self.label, "address": address, "tables": self.tables, "ignore": self.ignore}

    def read(self, *, patient: bool = True) -> Things:
        if self.file is not None and not os.path.exists(self.file):
            return {}
        with self.opened(write=False, patient=patient) as sql:
            tables = [one for one in self.tables_in(sql) if not self.tables or one.name in self.tables]
            return things_in(sql, tables)

    @contextmanager
    def opened(self, *, write: bool, patient: bool = True) -> Iterator[Sql]:
        """Whatever has not been committed by the end is rolled back."""
        try:
            with closing(self._connection()) as connection:
                sql = speak_to(connection)
                sql.begin(write=write, patience=_PATIENCE if patient else _HASTE)
                try:
                    yield sql
                finally:
                    connection.rollback()
        except HarnessError:
            raise
        except Exception as error:  # Each driver has errors of its own.
            raise Unreadable(
                f"Cannot {'write to' if write else 'read'} the database {self.label}: {cause(error)}. "
                "Check its address, and that nothing keeps it locked."
            ) from None

    def tables_in(self, sql: Sql) -> list[Table]:
        return [replace(one, key=self.tables.get(one.name) or one.key) for one in sql.tables(self.tables)]

    def place(self, name: str, thing: Thing) -> str:
        return str(thing["table"])

    def meaning(self, thing: Thing) -> Json:
        if thing["kind"] != "row":
            return thing
        return {
            column: value
            for column, value in thing["row"].items()
            if column != "_rowid_" and not {column, f"{thing['table']}.{column}"} & set(self.ignore)
        }

    def detail(self, before: Thing | None, after: Thing | None) -> str:
        old, new = (before or {}).get("row", {}), (after or {}).get("row", {})
        if old and new:
            changed = [column for column in new if old.get(column) != new[column]]
            return listed([f"{one}: {spelled(old.get(one))} -> {spelled(new[one])}" for one in changed], 4)
        return listed([f"{column}={spelled(value)}" for column, value in (old or new).items()], 6)

    def _connection(self) -> Any:
        if self.connect is not None:
            return self.connect()
        if self.address is None:
            raise Unreadable(
                f"The database {self.label} was opened by a function that cannot be imported. "
                f"Say how to reach it: --connect '{self.label}=URL', or db:module:function for the URL."
            )
        if self.file is not None:
            return sqlite3.connect(f"{Path(self.file).as_uri()}?mode=rw", uri=True, isolation_level=None)
        if self.address.startswith("db:"):
            return pkgutil.resolve_name(self.address.removeprefix("db:"))()
        try:
            import psycopg
        except ImportError:
            raise Unreadable("A PostgreSQL URL needs a driver: pip install 'psycopg[binary]'") from None
        return psycopg.connect(self.address, connect_timeout=int(_PATIENCE))


def things_in(sql: Sql, tables: Sequence[Table]) -> Things:
    things: Things = {}
    for table in tables:
        shape = {"table": table.name, "columns": table.columns, "key": table.key}
        things[f"table {table.name}"] = {"kind": "table", **shape}
        repeats: dict[str, int] = {}
        for values in sql.rows(table):
            row = dict(zip(table.columns, map(encode, values), strict=True))
            name = row_name(table.name, ((column, row[column]) for column in table.key or table.columns))
            repeats[name] = number = repeats.get(name, 0) + 1
            thing = {"kind": "row", "table": table.name, "row": row}
            things[name if number == 1 else f"{name} #{number}"] = thing
    return things


def without_password(address: str) -> str:
    if not address.startswith(POSTGRES):
        return address
    parts = urlsplit(address)
    user, at, host = parts.netloc.rpartition("@")
    query = "&".join(pair for pair in parts.query.split("&") if "password" not in pair.partition("=")[0])
    return f"{parts.scheme}://{user.partition(':')[0]}{at}{host}{parts.path}{'?' if query else ''}{query}"


def cause(error: BaseException) -> str:
    return clip(str(error).strip().partition("\n")[0] or type(error).__name__, 200).rstrip(".")
