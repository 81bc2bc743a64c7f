"""Reverts database rows in one transaction, which is committed only if no other row changes with them."""

from collections.abc import Sequence

from harness.state.backup import Backup
from harness.state.databases import DatabaseSource, decode_value, error_summary, read_items
from harness.state.revert_plan import CHANGED_DURING_REVERT, CannotRevert, Undo
from harness.state.source import Items, Unreadable, differences
from harness.state.sql import Sql, Table


def check_rows(undos: Sequence[Undo], initial: Items) -> None:
    """Set `skip_reason` on each undo that is known in advance to fail, so that a dry run is accurate."""
    changed_tables = {undo.history.name for undo in undos if undo.history.name.startswith("table ")}
    for undo in undos:
        if undo.skip_reason:
            continue
        item = undo.current or undo.target
        assert item is not None
        table = f"table {item['table']}"
        if item["kind"] == "table":
            undo.skip_reason = "revert does not create, drop or alter tables"
        elif table in changed_tables or table not in initial:
            undo.skip_reason = "its table was created, dropped or altered"
        elif not initial[table]["key"]:
            undo.skip_reason = "its table has no primary key (name its key in Database(..., tables={...}))"


def revert_rows(source: DatabaseSource, undos: Sequence[Undo], backup: Backup) -> None:
    """Carry out the undos for one database. Each ends up either `done` or with a `skip_reason`."""
    pending = [undo for undo in undos if not undo.skip_reason]
    if not pending:
        return
    try:
        with source.transaction(write=True) as sql:
            done = _Transaction(source, sql).undo(pending)
            for undo in done:
                backup.begin(undo)
            sql.connection.commit()
    except Unreadable as error:
        for undo in pending:
            undo.skip_reason = undo.skip_reason or str(error).rstrip(".")
        return
    for undo in done:
        undo.done = True
        backup.finish(undo)


class _Transaction:
    """Undoes rows inside an open transaction, and checks that nothing else changes with them."""

    def __init__(self, source: DatabaseSource, sql: Sql) -> None:
        self._source, self._sql = source, sql
        # Include the tables that are not watched, since a cascade or a trigger may change them.
        self._tables = {table.name: table for table in source.tables_in(sql)}
        self._items = self._read()

    def undo(self, undos: Sequence[Undo]) -> list[Undo]:
        """Undo as many rows as is safe, and return the undos that succeeded.

        It first undoes them all and compares the database once. Only if some other row has changed does it
        start again, and compare after each row.
        """
        for undo in undos:
            if self._items.get(undo.history.name) != undo.current:
                undo.skip_reason = CHANGED_DURING_REVERT
        undos = [undo for undo in undos if not undo.skip_reason]
        self._sql.run("SAVEPOINT harness_all")
        # Try a rollback before writing anything, so that a database that cannot roll back fails here.
        self._sql.run("ROLLBACK TO SAVEPOINT harness_all")
        done = self._undo_with_retries(undos, verify_each=False)
        if self._unexpected_change(done, self._read()) is None:
            return done
        self._sql.run("ROLLBACK TO SAVEPOINT harness_all")
        return self._undo_with_retries(undos, verify_each=True)

    def _undo_with_retries(self, undos: Sequence[Undo], *, verify_each: bool) -> list[Undo]:
        """Retry refused rows after the others, since foreign keys and unique columns dictate an order."""
        done: list[Undo] = []
        pending = list(undos)
        while True:
            for undo in pending:
                undo.skip_reason = self._try_undo(undo, verify_each)
            done += [undo for undo in pending if not undo.skip_reason]
            refused = [undo for undo in reversed(pending) if undo.skip_reason]
            if len(refused) in (0, len(pending)):
                return done
            pending = refused

    def _try_undo(self, undo: Undo, verify_each: bool) -> str | None:
        """Undo one row. Return None on success, or else roll back and return the reason."""
        self._sql.run("SAVEPOINT harness_row")
        reason = None
        try:
            self._write(undo)
            if verify_each:
                items = self._read()
                if other_row := self._unexpected_change([undo], items):
                    raise CannotRevert(f"a trigger or a cascade would also change {other_row}")
                self._items = items
        except Exception as error:  # Drivers have no common exception class.
            self._sql.run("ROLLBACK TO SAVEPOINT harness_row")
            if isinstance(error, CannotRevert):
                reason = str(error)
            else:
                reason = f"the database refused: {error_summary(error)}"
        self._sql.run("RELEASE SAVEPOINT harness_row")
        return reason

    def _read(self) -> Items:
        return read_items(self._sql, list(self._tables.values()))

    def _unexpected_change(self, done: Sequence[Undo], actual: Items) -> str | None:
        """Return the name of a row that is not as it should be after these undos, or None if all are."""
        targets = {undo.history.name: undo.target for undo in done}
        expected = {name: item for name, item in {**self._items, **targets}.items() if item}
        comparable = self._source.comparable
        for name, wanted, found in differences(expected, actual):
            if not (name in targets and wanted and found and comparable(wanted) == comparable(found)):
                return name
        return None

    def _write(self, undo: Undo) -> None:
        item = undo.current or undo.target
        assert item is not None
        old, new = (undo.current or {}).get("row", {}), (undo.target or {}).get("row", {})
        statement, values = _statement(self._sql, self._tables[item["table"]], old, new)
        if self._sql.write(statement, list(map(decode_value, values))) != 1:
            raise CannotRevert("its key does not match exactly one row")


def _statement(
    sql: Sql, table: Table, old: dict[str, object], new: dict[str, object]
) -> tuple[str, list[object]]:
    """Return the statement that turns row `old` into row `new`, and its values. An absent row is empty."""
    if not old:
        columns, placeholders = ", ".join(map(sql.quote, new)), ", ".join("\0" * len(new))
        statement = f"INSERT INTO {table.sql} ({columns}) {sql.overriding}VALUES ({placeholders})"
        return statement, list(new.values())
    where = " AND ".join(f"{sql.quote(column)} = \0" for column in table.key)
    key = [old[column] for column in table.key]
    if not new:
        return f"DELETE FROM {sql.only}{table.sql} WHERE {where}", key
    changed = {column: value for column, value in new.items() if value != old[column]}
    assignments = ", ".join(f"{sql.quote(column)} = \0" for column in changed)
    return f"UPDATE {sql.only}{table.sql} SET {assignments} WHERE {where}", [*changed.values(), *key]
