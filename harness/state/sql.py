"""Wraps a DB-API connection, and hides the differences between SQLite, PostgreSQL and other databases."""

import sqlite3
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.taps.inside.write_hooks.rows import quoted, sqlite_tables

_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric": ":{}", "named": ":p{}"}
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
# Every value but an integer is read and written as text, so fix the settings that affect that text.
_POSTGRES_SETTINGS = (
    "TimeZone = 'UTC'",
    "DateStyle = 'ISO, YMD'",
    "IntervalStyle = 'postgres'",
    "extra_float_digits = 3",
    "bytea_output = 'hex'",
)


@dataclass(frozen=True)
class Table:
    """The shape of a table."""

    name: str
    sql: str
    """The name as it is written in a statement."""
    columns: list[str]
    key: list[str]
    integers: list[str] = field(default_factory=list)
    """On PostgreSQL, the columns that are read as integers instead of as text."""


class Sql:
    """A connection to any DB-API database. It cannot list tables, so the user names them and their keys."""

    only = ""
    """What goes before a table's name to leave out the tables that inherit from it."""
    overriding = ""
    """What goes before VALUES to allow writing to an identity column."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._cursor = connection.cursor()
        modules = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(connection).__mro__)
        styles = (getattr(module, "paramstyle", None) for module in modules)
        self._style: str = next(filter(None, styles), "qmark")

    def begin(self, *, write: bool, timeout: float) -> None:
        """Begin a transaction that waits `timeout` seconds for locks. Plain DB-API begins one implicitly."""

    def tables(self, keys_by_table: Mapping[str, Sequence[str]]) -> list[Table]:
        """Return the tables. `keys_by_table` lists them for a database that cannot do so itself."""
        tables = []
        for name, key in keys_by_table.items():
            self.run(f"SELECT * FROM {name} WHERE 1 = 0")
            tables.append(Table(name, name, [column[0] for column in self._cursor.description], list(key)))
        return tables

    def quote(self, column: str) -> str:
        """Return a column's name as it is written in a statement."""
        return column if column.isidentifier() else quoted(column)

    def select(self, table: Table, column: str) -> str:
        """Return the expression that reads a column's value without loss."""
        return self.quote(column)

    def rows(self, table: Table) -> list[Sequence[object]]:
        """Return all the rows of a table."""
        columns = ", ".join(self.select(table, column) for column in table.columns)
        return self.run(f"SELECT {columns} FROM {self.only}{table.sql}")

    def run(self, statement: str) -> list[Sequence[Any]]:
        """Execute a statement that has no parameters, and return its rows."""
        self._cursor.execute(statement)
        rows = self._cursor.fetchall() if self._cursor.description else []
        return [list(row.values()) if isinstance(row, Mapping) else row for row in rows]

    def write(self, statement: str, values: Sequence[object]) -> int:
        """Execute a statement in which each NUL stands for the next value. Return the row count."""
        placeholder = _PLACEHOLDERS[self._style]
        if placeholder == "%s":
            statement = statement.replace("%", "%%")
        first, *rest = statement.split("\0")
        statement = first + "".join(placeholder.format(number) + part for number, part in enumerate(rest, 1))
        by_name = {f"p{number}": value for number, value in enumerate(values, 1)}
        self._cursor.execute(statement, by_name if self._style == "named" else tuple(values))
        return int(self._cursor.rowcount)


class Sqlite(Sql):
    """A connection through sqlite3."""

    def begin(self, *, write: bool, timeout: float) -> None:
        self.connection.text_factory = lambda data: data.decode(errors="surrogateescape")
        self.connection.row_factory = self._cursor.row_factory = None
        if self.connection.in_transaction:
            self.run("ROLLBACK")
        self.run(f"PRAGMA busy_timeout = {int(timeout * 1000)}")
        self.run("PRAGMA foreign_keys = ON")
        self.run("BEGIN IMMEDIATE" if write else "BEGIN")

    def tables(self, keys_by_table: Mapping[str, Sequence[str]]) -> list[Table]:
        return [Table(name, quoted(name), *shape) for name, shape in sqlite_tables(self.run).items()]

    def quote(self, column: str) -> str:
        return quoted(column)

    def select(self, table: Table, column: str) -> str:
        # The plus makes it an expression, which has no declared type, so no registered converter changes it.
        return f"+{quoted(column)}"


class Postgres(Sql):
    """A connection through psycopg or psycopg2."""

    only = "ONLY "
    overriding = "OVERRIDING SYSTEM VALUE "

    def begin(self, *, write: bool, timeout: float) -> None:
        self.connection.commit()  # Keep whatever the user's connect function has set, such as a role.
        self.connection.autocommit = False
        # This level gives one consistent view, and fails instead of overwriting someone else's newer row.
        self.run(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ {'WRITE' if write else 'ONLY'}")
        for setting in (*_POSTGRES_SETTINGS, f"lock_timeout = {int(timeout * 1000)}"):
            self.run(f"SET LOCAL {setting}")

    def tables(self, keys_by_table: Mapping[str, Sequence[str]]) -> list[Table]:
        tables: dict[str, Table] = {}
        for schema, name, column, is_key, is_integer in self.run(_POSTGRES_COLUMNS):
            title = name if schema == "public" else f"{schema}.{name}"
            table = tables.setdefault(title, Table(title, f"{quoted(schema)}.{quoted(name)}", [], []))
            table.columns.append(column)
            if is_key:
                table.key.append(column)
            if is_integer:
                table.integers.append(column)
        return list(tables.values())

    def quote(self, column: str) -> str:
        return quoted(column)

    def select(self, table: Table, column: str) -> str:
        return quoted(column) + ("" if column in table.integers else "::text")


def sql_for(connection: Any) -> Sql:
    """Wrap a connection in the class that suits its driver."""
    if isinstance(connection, sqlite3.Connection):
        return Sqlite(connection)
    packages = {kind.__module__.partition(".")[0] for kind in type(connection).__mro__}
    return Postgres(connection) if packages & {"psycopg", "psycopg2"} else Sql(connection)
