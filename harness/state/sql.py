"""One open DB-API connection, and what differs between databases."""

import sqlite3
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.taps.inside.witness_rows import quoted, sqlite_tables

_MARKS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric": ":{}", "named": ":p{}"}
_POSTGRES_COLUMNS = """
SELECT n.nspname::text, c.relname::text, a.attname::text,
    coalesce(a.attnum = ANY (i.indkey), false) AS is_key,
    a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AS is_integer
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped AND a.attgenerated = ''
LEFT JOIN pg_index i ON i.indrelid = c.oid AND i.indisprimary
WHERE c.relkind = 'r' AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
ORDER BY 1, 2, a.attnum
"""
# All but integers travel as text, so whatever shapes that text is fixed.
_POSTGRES_SETTINGS = (
    "TimeZone = 'UTC'",
    "DateStyle = 'ISO, YMD'",
    "IntervalStyle = 'postgres'",
    "extra_float_digits = 3",
    "bytea_output = 'hex'",
)


@dataclass(frozen=True)
class Table:
    name: str
    sql: str
    columns: list[str]
    key: list[str]
    integers: list[str] = field(default_factory=list)


class Sql:
    """Any DB-API database. The user names its tables and their keys."""

    only = ""
    overriding = ""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._cursor = connection.cursor()
        modules = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(connection).__mro__)
        styles = (getattr(module, "paramstyle", None) for module in modules)
        self._style: str = next(filter(None, styles), "qmark")

    def begin(self, *, write: bool, patience: float) -> None:
        """DB-API opens a transaction by itself."""

    def tables(self, named: Mapping[str, Sequence[str]]) -> list[Table]:
        found = []
        for name, key in named.items():
            self.run(f"SELECT * FROM {name} WHERE 1 = 0")
            found.append(Table(name, name, [column[0] for column in self._cursor.description], list(key)))
        return found

    def quote(self, column: str) -> str:
        return column if column.isidentifier() else quoted(column)

    def select(self, table: Table, column: str) -> str:
        return self.quote(column)

    def rows(self, table: Table) -> list[Sequence[object]]:
        columns = ", ".join(self.select(table, column) for column in table.columns)
        return self.run(f"SELECT {columns} FROM {self.only}{table.sql}")

    def run(self, statement: str) -> list[Sequence[Any]]:
        self._cursor.execute(statement)
        rows = self._cursor.fetchall() if self._cursor.description else []
        return [list(row.values()) if isinstance(row, Mapping) else row for row in rows]

    def write(self, statement: str, values: Sequence[object]) -> int:
        """A NUL in the statement stands for the next value. Returns the number of rows."""
        mark = _MARKS[self._style]
        first, *rest = (statement.replace("%", "%%") if mark == "%s" else statement).split("\0")
        statement = first + "".join(mark.format(number) + part for number, part in enumerate(rest, 1))
        by_name = {f"p{number}": value for number, value in enumerate(values, 1)}
        self._cursor.execute(statement, by_name if self._style == "named" else tuple(values))
        return int(self._cursor.rowcount)


class Sqlite(Sql):
    def begin(self, *, write: bool, patience: float) -> None:
        self.connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        self.connection.row_factory = self._cursor.row_factory = None
        if self.connection.in_transaction:
            self.run("ROLLBACK")
        self.run(f"PRAGMA busy_timeout = {int(patience * 1000)}")
        self.run("PRAGMA foreign_keys = ON")
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")

    def tables(self, named: Mapping[str, Sequence[str]]) -> list[Table]:
        return [Table(name, quoted(name), *shape) for name, shape in sqlite_tables(self.connection).items()]

    def quote(self, column: str) -> str:
        return quoted(column)

    def select(self, table: Table, column: str) -> str:
        return f"+{quoted(column)}"  # An expression has no declared type for a converter to act on.


class Postgres(Sql):
    only = "ONLY "
    overriding = "OVERRIDING SYSTEM VALUE "

    def begin(self, *, write: bool, patience: float) -> None:
        self.connection.commit()  # Keeps what the user's function has set, such as a role.
        self.connection.autocommit = False
        # One view throughout, and an error instead of a write over somebody's newer row.
        self.run(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ {'WRITE' if write else 'ONLY'}")
        for setting in (*_POSTGRES_SETTINGS, f"lock_timeout = {int(patience * 1000)}"):
            self.run(f"SET LOCAL {setting}")

    def tables(self, named: Mapping[str, Sequence[str]]) -> list[Table]:
        found: dict[str, Table] = {}
        for schema, name, column, is_key, is_integer in self.run(_POSTGRES_COLUMNS):
            title = name if schema == "public" else f"{schema}.{name}"
            table = found.setdefault(title, Table(title, f"{quoted(schema)}.{quoted(name)}", [], []))
            table.columns.append(column)
            table.key.extend([column] * is_key)
            table.integers.extend([column] * is_integer)
        return list(found.values())

    def quote(self, column: str) -> str:
        return quoted(column)

    def select(self, table: Table, column: str) -> str:
        return quoted(column) + ("" if column in table.integers else "::text")


def speak_to(connection: Any) -> Sql:
    if isinstance(connection, sqlite3.Connection):
        return Sqlite(connection)
    packages = {kind.__module__.partition(".")[0] for kind in type(connection).__mro__}
    return Postgres(connection) if packages & {"psycopg", "psycopg2"} else Sql(connection)
