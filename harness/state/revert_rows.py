"""Puts rows back, in one transaction that is committed only if nothing else has changed with them."""

from collections.abc import Sequence

from harness.state.databases import DatabaseSource, cause, things_in
from harness.state.backup import Keeper
from harness.state.source import Things, Unreadable, differences
from harness.state.sql import Sql, Table
from harness.state.revert_plan import LeftAlone, Undo
from harness.state.values import decode


def check_rows(undos: Sequence[Undo], first: Things) -> None:
    reshaped = {undo.history.name for undo in undos if undo.history.name.startswith("table ")}
    for undo in (one for one in undos if not one.left):
        thing = undo.now or undo.target
        assert thing is not None
        table = f"table {thing['table']}"
        if thing["kind"] == "table":
            undo.left = "revert does not make, drop or alter tables"
        elif table in reshaped or table not in first:
            undo.left = "its table was made, dropped or altered"
        elif not first[table]["key"]:
            undo.left = "its table has no primary key (name its key in Database(..., tables={...}))"


def revert_rows(source: DatabaseSource, undos: Sequence[Undo], keeper: Keeper) -> None:
    wanted = [undo for undo in undos if not undo.left]
    if not wanted:
        return
    try:
        with source.opened(write=True) as sql:
            done = _Transaction(source, sql).undo(wanted)
            for undo in done:
                keeper.begin(undo)
            sql.connection.commit()
    except Unreadable as error:
        for undo in wanted:
            undo.left = undo.left or str(error).rstrip(".")
        return
    for undo in done:
        undo.done = True
        keeper.finish(undo)


class _Transaction:
    def __init__(self, source: DatabaseSource, sql: Sql) -> None:
        self._source, self._sql = source, sql
        # Unwatched tables too: a cascade or a trigger may reach them.
        self._tables = {table.name: table for table in source.tables_in(sql)}
        self._things = self._read()

    def undo(self, undos: Sequence[Undo]) -> list[Undo]:
        for undo in undos:
            if self._things.get(undo.history.name) != undo.now:
                undo.left = "it changed while revert was at work"
        undos = [undo for undo in undos if not undo.left]
        self._sql.run("SAVEPOINT harness_all")
        self._sql.run("ROLLBACK TO SAVEPOINT harness_all")  # Fails where writes could not be taken back.
        done = self._in_any_order(undos, careful=False)
        if self._surprise(done, self._read()) is None:
            return done
        self._sql.run("ROLLBACK TO SAVEPOINT harness_all")
        return self._in_any_order(undos, careful=True)

    def _in_any_order(self, undos: Sequence[Undo], *, careful: bool) -> list[Undo]:
        """Foreign keys and unique columns decide the order: what is refused is tried again after the rest."""
        done: list[Undo] = []
        pending = list(undos)
        while True:
            for undo in pending:
                undo.left = self._try(undo, careful)
            done += [undo for undo in pending if not undo.left]
            refused = [undo for undo in reversed(pending) if undo.left]
            if len(refused) in (0, len(pending)):
                return done
            pending = refused

    def _try(self, undo: Undo, careful: bool) -> str | None:
        self._sql.run("SAVEPOINT harness_row")
        reason = None
        try:
            self._write(undo)
            if careful:
                things = self._read()
                if surprise := self._surprise([undo], things):
                    raise LeftAlone(f"through a trigger or a cascade, that would also change {surprise}")
                self._things = things
        except Exception as error:  # Each driver has errors of its own.
            self._sql.run("ROLLBACK TO SAVEPOINT harness_row")
            reason = str(error) if isinstance(error, LeftAlone) else f"the database refused: {cause(error)}"
        self._sql.run("RELEASE SAVEPOINT harness_row")
        return reason

    def _read(self) -> Things:
        return things_in(self._sql, list(self._tables.values()))

    def _surprise(self, done: Sequence[Undo], actual: Things) -> str | None:
        """The name of a row that is not as it should be once these are undone."""
        targets = {undo.history.name: undo.target for undo in done}
        expected = {name: thing for name, thing in {**self._things, **targets}.items() if thing}
        meaning = self._source.meaning
        for name, wanted, found in differences(expected, actual):
            if not (name in targets and wanted and found and meaning(wanted) == meaning(found)):
                return name
        return None

    def _write(self, undo: Undo) -> None:
        thing = undo.now or undo.target
        assert thing is not None
        old, new = (undo.now or {}).get("row", {}), (undo.target or {}).get("row", {})
        statement, values = _statement(self._sql, self._tables[thing["table"]], old, new)
        if self._sql.write(statement, list(map(decode, values))) != 1:
            raise LeftAlone("its key does not pick out one row")


def _statement(
    sql: Sql, table: Table, old: dict[str, object], new: dict[str, object]
) -> tuple[str, list[object]]:
    if not old:
        columns, marks = ", ".join(map(sql.quote, new)), ", ".join("\0" * len(new))
        return f"INSERT INTO {table.sql} ({columns}) {sql.overriding}VALUES ({marks})", list(new.values())
    where = " AND ".join(f"{sql.quote(column)} = \0" for column in table.key)
    key = [old[column] for column in table.key]
    if not new:
        return f"DELETE FROM {sql.only}{table.sql} WHERE {where}", key
    changed = {column: value for column, value in new.items() if value != old[column]}
    settings = ", ".join(f"{sql.quote(column)} = \0" for column in changed)
    return f"UPDATE {sql.only}{table.sql} SET {settings} WHERE {where}", [*changed.values(), *key]
