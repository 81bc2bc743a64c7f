"""Logs the rows that the run commits to a watched SQLite file, with a hash of each column before and after.

Temporary triggers report the rows, and exist only on the run's own connections. A trigger names the table's
columns, so a change of schema could make it fail the agent's statement. Therefore the connection is a
subclass that sees each statement first. It renews the triggers when the schema has changed, removes them
before an ALTER, and holds rows back until their transaction has been committed.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from ..patches import Patches
from ..scope import OUTSIDE, Scope, entered
from .log import append, author, short_hash, watching

_LIST_TABLES = r"""
SELECT name FROM main.sqlite_master
WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\' AND sql NOT LIKE 'CREATE VIRTUAL%'
"""
_LIST_VIRTUAL_TABLES = "SELECT name FROM main.sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'"
_OUR_TRIGGERS = "FROM temp.sqlite_master WHERE type = 'trigger' AND name GLOB 'harness *'"
_FIRST_WORD = re.compile(r"(?:\s|;|--[^\n]*|/\*.*?\*/)*(\w*)", re.DOTALL)
_MAY_WRITE = frozenset(("INSERT", "UPDATE", "DELETE", "REPLACE", "WITH", "BEGIN", "SAVEPOINT"))
_SAVEPOINT_NAME = re.compile(r"(\w+)\W*$")
_STALE_TRIGGER = re.compile(r"no such column: (new|old|harness_row)\.")
_MAX_ARGUMENTS = 100  # SQLite allows a function 127.
_FACTORY_POSITION = 5


def install(patches: Patches, module: Any) -> None:
    """Make `sqlite3.connect` return a logging connection if the run watches that file."""
    real = module.connect

    @functools.wraps(real)
    def connect(*args: Any, **kwargs: Any) -> Any:
        scope = watching()
        file = scope and _watched_file(scope, args[0] if args else kwargs.get("database"))
        is_positional = len(args) > _FACTORY_POSITION
        factory = args[_FACTORY_POSITION] if is_positional else kwargs.get("factory", module.Connection)
        if not (scope and file and isinstance(factory, type) and issubclass(factory, module.Connection)):
            return real(*args, **kwargs)
        factory = _with_logging(factory, _logging_classes(module)[0])
        if is_positional:
            args = (*args[:_FACTORY_POSITION], factory, *args[_FACTORY_POSITION + 1 :])
        else:
            kwargs["factory"] = factory
        connection = real(*args, **kwargs)
        connection._harness_log = _RowLog(module, scope, file)
        return connection

    patches.set(module, "connect", connect)
    patches.set(module.dbapi2, "connect", connect)


def quoted(name: str) -> str:
    """Return a name quoted as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def sqlite_tables(query: Callable[[str], Sequence[Any]]) -> dict[str, tuple[list[str], list[str]]]:
    """Return the columns and the key columns of each table. `query` returns a statement's rows."""
    tables = {}
    for (name,) in query(_LIST_TABLES):
        info = query(f"PRAGMA main.table_info({quoted(name)})")
        columns = [column[1] for column in info]
        key = [column[1] for column in info if column[5]]
        if key:
            tables[name] = (columns, key)
        else:
            tables[name] = (["_rowid_", *columns], ["_rowid_"])
    return tables


def value_hash(value: object) -> str:
    """Return the hash that stands for a column's value in the log.

    A trigger hands text over as bytes, since it may not be valid UTF-8, and may show a whole float as an int.
    """
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return short_hash(b"'" + value if isinstance(value, bytes) else repr(value).encode())


def _watched_file(scope: Scope, database: Any) -> str | None:
    try:
        path = os.fsdecode(database)
        path = os.path.realpath(unquote(urlsplit(path).path) if path.startswith("file:") else path)
    except (TypeError, ValueError):
        return None  # Let `connect` report it.
    return path if scope.owner is not None and path in scope.owner.watch["databases"] else None


@functools.cache
def _with_logging(factory: type, logging_class: type) -> type:
    """Return a class with the factory's behaviour, in which the factory's calls to its base are logged."""
    if issubclass(logging_class, factory):
        return logging_class
    return type(factory.__name__, (factory, logging_class), {"__module__": factory.__module__})


@functools.cache
def _logging_classes(module: Any) -> tuple[type, type]:
    """Return the subclasses of `Connection` and `Cursor`. The module is loaded only if the agent uses it."""

    class Cursor(module.Cursor):  # type: ignore[misc]
        def execute(self, sql: str, parameters: Any = (), /) -> Any:
            return _through_log(self.connection, sql, functools.partial(super().execute, sql, parameters))

        def executemany(self, sql: str, rows: Iterable[Any], /) -> Any:
            execute, rest = super().executemany, iter(rows)
            first = list(itertools.islice(rest, 1))  # A stale trigger fails the first row, which is retried.
            return _through_log(self.connection, sql, lambda: execute(sql, itertools.chain(first, rest)))

        def executescript(self, script: str, /) -> Any:
            call = functools.partial(super().executescript, script)
            return _through_log(self.connection, script, call, is_script=True)

    class Connection(module.Connection):  # type: ignore[misc]
        _harness_log: _RowLog | None = None

        def cursor(self, factory: Any = module.Cursor) -> Any:
            is_class = isinstance(factory, type) and issubclass(factory, module.Cursor)
            return super().cursor(_with_logging(factory, Cursor) if is_class else factory)

        def execute(self, /, *args: Any) -> Any:
            return Connection.cursor(self).execute(*args)

        def executemany(self, /, *args: Any) -> Any:
            return Connection.cursor(self).executemany(*args)

        def executescript(self, /, *args: Any) -> Any:
            return Connection.cursor(self).executescript(*args)

        def commit(self) -> None:
            _through_log(self, "COMMIT", super().commit)

        def rollback(self) -> None:
            _through_log(self, "ROLLBACK", super().rollback)

        def __exit__(self, kind: Any, *error: Any) -> Any:
            call = functools.partial(super().__exit__, kind, *error)
            return _through_log(self, "COMMIT" if kind is None else "ROLLBACK", call)

    for cls in (Connection, Cursor):
        cls.__module__, cls.__qualname__ = module.Connection.__module__, cls.__name__
    return Connection, Cursor


def _through_log(connection: Any, sql: object, call: Callable[[], Any], *, is_script: bool = False) -> Any:
    log = getattr(connection, "_harness_log", None)
    if log is None or not isinstance(sql, str):
        return call()
    return log.run_script(connection, sql, call) if is_script else log.run(connection, sql, call)


class _RowLog:
    """The triggers and the uncommitted rows of one connection.

    It keeps no reference to the connection, which must close as soon as the agent lets go of it.
    """

    def __init__(self, module: Any, scope: Scope, file: str) -> None:
        self._module, self._scope, self._file = module, scope, file
        self._tables: list[tuple[str, list[str], list[str]]] = []
        self._schema_version: int | None = None
        """The version that the triggers were made for."""
        self._has_functions = False
        self._is_untouched = True
        """Whether no statement has run in the present transaction."""
        self._values: list[str] = []
        self._replaced: dict[str, str] | None = None
        """The row that had the key of the row that is being inserted."""
        self._pending: list[dict[str, Any]] = []
        self._savepoints: list[tuple[str, int]] = []

    def run(self, connection: Any, sql: str, call: Callable[[], Any]) -> Any:
        """Run one statement, and log the transaction's rows if it commits them."""
        word = _first_word(sql)
        if word == "ALTER":
            self._remove_triggers(connection)
        elif word in _MAY_WRITE or (self._is_untouched and _is_always_in_transaction(connection)):
            self._renew_triggers(connection)
        self._is_untouched, start = False, len(self._pending)
        try:
            try:
                result = call()
            except self._module.OperationalError as error:
                if not _STALE_TRIGGER.search(str(error)) or len(self._pending) > start:
                    raise
                self._remove_triggers(connection)
                result = call()
        except BaseException:
            del self._pending[start if _in_transaction(connection) else 0 :]
            raise
        self._after(connection, word, sql)
        return result

    def run_script(self, connection: Any, script: str, call: Callable[[], Any]) -> Any:
        """Run several statements. Their rows are not logged if the script alters a table or rolls back."""
        if _in_transaction(connection) and getattr(connection, "autocommit", None) not in (True, False):
            # In the default mode, a script begins with a commit.
            self.run(connection, "COMMIT", functools.partial(self._module.Connection.commit, connection))
        words = set(re.findall(r"\b(?:ALTER|ROLLBACK)\b", script.upper()))
        if "ALTER" in words:
            self._remove_triggers(connection)
        else:
            self._renew_triggers(connection)
        try:
            result = call()
        except BaseException:
            self._pending.clear()
            raise
        self._after(connection, "ROLLBACK" if "ROLLBACK" in words else "", "")
        return result

    def _after(self, connection: Any, word: str, sql: str) -> None:
        if word == "SAVEPOINT":
            self._savepoints.append((_savepoint_name(sql), len(self._pending)))
        elif word == "ROLLBACK":
            name = _savepoint_name(sql) if "TO" in sql.upper().split() else None
            del self._pending[min((start for kept, start in self._savepoints if kept == name), default=0) :]
        elif word == "RELEASE" and self._savepoints and self._savepoints[-1][0] == _savepoint_name(sql):
            self._savepoints.pop()
        if not _in_transaction(connection) or (sql == word and _is_always_in_transaction(connection)):
            rows, self._pending, self._savepoints, self._is_untouched = self._pending, [], [], True
            if rows:
                with suppress(Exception):
                    append(self._scope, *rows)

    def _renew_triggers(self, connection: Any) -> None:
        """Make the triggers fit the schema, unless a transaction is under way.

        Reading the schema inside one would take a lock that changes how the agent waits for other writers.
        """
        is_implicit = self._is_untouched and _is_always_in_transaction(connection)
        if _in_transaction(connection) and not is_implicit:
            return
        with self._own_statements(connection) as query:
            [(timeout,)] = query("PRAGMA busy_timeout")
            query("PRAGMA busy_timeout = 0")
            try:
                [(version,)] = query("PRAGMA main.schema_version")
                if version != self._schema_version:
                    self._drop_triggers(query)
                    self._add_triggers(connection, query)
                    self._schema_version = version
            finally:
                query(f"PRAGMA busy_timeout = {timeout}")
                if is_implicit:
                    self._module.Connection.commit(connection)

    def _remove_triggers(self, connection: Any) -> None:
        if self._has_functions:
            with self._own_statements(connection) as query:
                self._drop_triggers(query)

    @contextmanager
    def _own_statements(self, connection: Any) -> Iterator[Callable[[str], Any]]:
        """Yield a function that runs a statement. On an error, rows are only left unattributed."""
        text_factory, connection.text_factory = connection.text_factory, str
        try:
            with suppress(Exception), entered(OUTSIDE):
                yield lambda sql: self._module.Cursor(connection).execute(sql).fetchall()
        finally:
            connection.text_factory = text_factory

    def _drop_triggers(self, query: Callable[[str], Any]) -> None:
        self._schema_version = None
        query("SELECT count(*) FROM main.sqlite_master")  # This loads another connection's changes.
        for (name,) in query(f"SELECT name {_OUR_TRIGGERS}"):
            query(f"DROP TRIGGER IF EXISTS temp.{quoted(name)}")
        if query(f"SELECT name {_OUR_TRIGGERS}"):
            # Another connection has dropped their table. DROP cannot find them, but they would fail an ALTER.
            query("PRAGMA writable_schema = ON")
            try:
                # Python would begin a transaction for a statement that starts with DELETE.
                query(f"WITH unused AS (SELECT 1) DELETE {_OUR_TRIGGERS}")
            finally:
                query("PRAGMA writable_schema = OFF")

    def _add_triggers(self, connection: Any, query: Callable[[str], Any]) -> None:
        if not self._has_functions:
            self._module.Connection.create_function(connection, "harness_values", -1, self._on_values)
            self._module.Connection.create_function(connection, "harness_wrote", 2, self._on_write)
            self._has_functions = True
        # A virtual table's shadow tables may be changed only by its own code.
        shadow_prefixes = tuple(f"{name}_" for (name,) in query(_LIST_VIRTUAL_TABLES))
        tables = sqlite_tables(query)
        self._tables = [(name, *tables[name]) for name in tables if not name.startswith(shadow_prefixes)]
        for number, table in enumerate(self._tables):
            for statement in _triggers(number, *table):
                query(statement)

    def _on_values(self, *values: object) -> None:
        self._values += map(value_hash, values)

    def _on_write(self, number: int, event: str) -> None:
        values, self._values = self._values, []
        with suppress(Exception):
            table, columns, key = self._tables[number]
            first, last = (dict(zip(columns, part)) for part in (values, values[-len(columns) :]))

            def key_of(row: dict[str, str]) -> list[str]:
                return [row[column] for column in key]

            versions: list[tuple[dict[str, str] | None, dict[str, str] | None]] = []
            if event == "BEFORE INSERT":
                self._replaced = first
            elif event == "AFTER INSERT":
                is_replacement = self._replaced and key_of(self._replaced) == key_of(last)
                versions = [(self._replaced if is_replacement else None, last)]
            elif event == "AFTER DELETE":
                versions = [(first, None)]
            else:
                versions = [(first, last)] if key_of(first) == key_of(last) else [(first, None), (None, last)]
            who = {"database": self._file, "table": table, **author(watching() or self._scope)}
            self._pending += [{**who, "old": old, "new": new} for old, new in versions]


def _triggers(number: int, table: str, columns: list[str], key: list[str]) -> Iterator[str]:
    """Yield the statements that create one table's triggers."""

    def report(row: str, source: str = "") -> str:
        names = [f"{row}.{quoted(column)}" for column in columns]
        values = [
            f"CASE typeof({name}) WHEN 'text' THEN CAST({name} AS BLOB) ELSE {name} END" for name in names
        ]
        parts = (values[start : start + _MAX_ARGUMENTS] for start in range(0, len(values), _MAX_ARGUMENTS))
        return "".join(f"SELECT harness_values({', '.join(part)}){source}; " for part in parts)

    # INSERT OR REPLACE removes a row without running its DELETE triggers.
    same_key = " AND ".join(f"harness_row.{quoted(column)} = new.{quoted(column)}" for column in key)
    bodies = {
        "BEFORE INSERT": report("harness_row", f" FROM main.{quoted(table)} AS harness_row WHERE {same_key}"),
        "AFTER INSERT": report("new"),
        "AFTER UPDATE": report("old") + report("new"),
        "AFTER DELETE": report("old"),
    }
    for event, body in bodies.items():
        yield (
            f"CREATE TEMP TRIGGER {quoted(f'harness {event} {table}')} {event} ON main.{quoted(table)} "
            f"BEGIN {body}SELECT harness_wrote({number}, '{event}'); END"
        )


def _first_word(sql: str) -> str:
    match = _FIRST_WORD.match(sql)
    return match[1].upper() if match else ""


def _savepoint_name(sql: str) -> str:
    match = _SAVEPOINT_NAME.search(sql)
    return match[1].upper() if match else ""


def _in_transaction(connection: Any) -> bool:
    with suppress(Exception):  # It may be closed.
        return bool(connection.in_transaction)
    return False


def _is_always_in_transaction(connection: Any) -> bool:
    """With `autocommit=False`, a commit or a rollback begins the next transaction at once."""
    with suppress(Exception):
        return connection.autocommit is False
    return False
