"""Says which rows of a watched SQLite file the run writes, through triggers that only its connection has."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .patches import Patches
from .scope import Scope

_TABLES = r"""
SELECT name FROM main.sqlite_master
WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\' AND sql NOT LIKE 'CREATE VIRTUAL%'
"""
_VIRTUAL = "SELECT name FROM main.sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'"
_SIDES = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def sqlite_tables(connection: Any) -> dict[str, tuple[list[str], list[str]]]:
    """The columns and the key of each table."""
    tables = {}
    for (name,) in connection.execute(_TABLES).fetchall():
        about = connection.execute(f"PRAGMA main.table_info({quoted(name)})").fetchall()
        columns, key = [column[1] for column in about], [column[1] for column in about if column[5]]
        tables[name] = (columns, key) if key else (["_rowid_", *columns], ["_rowid_"])
    return tables


def install(
    patches: Patches,
    watching: Callable[[], Scope | None],
    say: Callable[[Scope, dict[str, Any]], None],
    module: Any,
) -> None:
    real = module.connect

    def wrote(file: str, table: str, *key: Any) -> None:
        with suppress(Exception):
            if scope := watching():
                values = [{"bytes": one.hex()} if isinstance(one, bytes) else one for one in key]
                say(scope, {"database": file, "table": table, "key": values})

    @functools.wraps(real)
    def connect(*args: Any, **kwargs: Any) -> Any:
        connection, scope = real(*args, **kwargs), watching()
        if scope is not None and scope.owner is not None and scope.owner.watch["databases"]:
            with suppress(Exception):  # Its rows are then merely not attributed.
                _add_triggers(connection, scope.owner.watch["databases"], wrote)
        return connection

    patches.set(module, "connect", connect)
    patches.set(module.dbapi2, "connect", connect)


def _add_triggers(connection: Any, watched: list[str], wrote: Callable[..., None]) -> None:
    file = os.path.realpath(connection.execute("PRAGMA database_list").fetchall()[0][2])
    if file not in watched or not os.path.getsize(file):
        return
    [(patience,)] = connection.execute("PRAGMA busy_timeout").fetchall()
    connection.execute("PRAGMA busy_timeout = 0")  # Unwatched, opening a locked file would not wait.
    connection.create_function("harness_wrote", -1, functools.partial(wrote, file))
    try:
        virtual = tuple(f"{name}_" for (name,) in connection.execute(_VIRTUAL).fetchall())
        for name, (_, key) in sqlite_tables(connection).items():
            if name.startswith(virtual):
                continue  # Only the virtual table's own code may touch these.
            literal = "'" + name.replace("'", "''") + "'"
            for action, sides in _SIDES.items():
                keys = (", ".join(f"{side}.{quoted(column)}" for column in key) for side in sides)
                body = "".join(f"SELECT harness_wrote({literal}, {one}); " for one in keys)
                connection.execute(
                    f"CREATE TEMP TRIGGER {quoted(f'harness {action} {name}')} "
                    f"AFTER {action} ON main.{quoted(name)} BEGIN {body}END"
                )
    finally:
        connection.execute(f"PRAGMA busy_timeout = {patience}")
        connection.commit()  # With autocommit=False, reading the schema has taken a lock.
