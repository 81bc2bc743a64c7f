"""Reads rows from PostgreSQL or SQLite, in a transaction that cannot write."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import date
from decimal import Decimal
from pathlib import Path
from urllib.parse import unquote

from harness.core import limits
from harness.core.errors import FileError, UsageError
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.text import clip
from harness.store.importers.message_lists import as_message_row
from harness.store.lines import display_path

_POSTGRES = lazy_regex(r"postgres(ql)?(\+\w+)?://")
_SQLITE = lazy_regex(r"sqlite(\+\w+)?:///?")
_SQLITE_READS = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)
_CONNECT_SECONDS = 10
_MESSAGE_IDS = ("tool_call_id", "tool_use_id", "call_id", "message_id")
_ONE_SELECT = "--query takes one SELECT, and runs it in a read-only transaction."


def is_database(source: str) -> bool:
    """Return whether an argument is a database's URL or a SQLite file."""
    if _POSTGRES.match(source) or _SQLITE.match(source):
        return True
    try:
        if not Path(source).is_file():
            return False
        with open(source, "rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except (OSError, ValueError):
        return False


def read_rows(source: str, query: str) -> Iterator[dict[str, Json]]:
    """Yield each row of a query as a JSON object."""
    rows = _postgres_rows(source, query) if _POSTGRES.match(source) else _sqlite_rows(source, query)
    for number, fields in enumerate(rows, 1):
        row = {name: _to_json(value) for name, value in fields.items() if value is not None}
        if limits.is_deeper(row, limits.FILE_NESTING):
            raise FileError(
                f"{limits.too_deep(f'Row {number}', limits.FILE_NESTING)}. Leave it out of the query."
            )
        if (message := as_message_row(row)) and not message.conversation:
            _refuse_mixed_conversations(row)
        yield row


def _refuse_mixed_conversations(row: dict[str, Json]) -> None:
    """Refuse rows that seem to belong to several conversations, which would be imported as one."""
    for name in row:
        if name.endswith("_id") and name not in _MESSAGE_IDS:
            raise UsageError(
                "No column says which conversation a message belongs to. "
                f"Select one as trace_id, as in: SELECT {clip(name, 60)} AS trace_id, role, content ..."
            )


def _to_json(value: object) -> Json:
    if isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, list):
        return [item if item is None else _to_json(item) for item in value]
    if isinstance(value, bytes | memoryview):
        return bytes(value).decode(errors="replace")
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == int(value) else float(value)
    return value.isoformat() if isinstance(value, date) else str(value)


def _postgres_rows(url: str, query: str) -> Iterator[dict[str, object]]:
    try:
        import psycopg
        from psycopg.rows import dict_row
    except ImportError:
        raise UsageError("A PostgreSQL URL needs a driver: pip install 'psycopg[binary]'") from None
    try:
        connection = psycopg.connect(_POSTGRES.sub("postgresql://", url, 1), connect_timeout=_CONNECT_SECONDS)
    except psycopg.OperationalError as error:
        raise FileError(f"Cannot connect to PostgreSQL: {_first_line(error)}. Check the URL.") from None
    except (psycopg.Error, UnicodeError):  # The driver's message would quote the URL, with its password.
        raise UsageError(
            "The PostgreSQL URL is not valid. Percent-encode any special character in it."
        ) from None
    with closing(connection):
        connection.read_only = True
        try:
            # A server-side cursor streams the rows, and accepts nothing but one query.
            with connection.cursor("harness_import", row_factory=dict_row) as cursor:
                yield from cursor.execute(query.encode())
        except psycopg.Error as error:
            raise UsageError(f"PostgreSQL refused the query: {_first_line(error)}. {_ONE_SELECT}") from None


def _sqlite_rows(source: str, query: str) -> Iterator[dict[str, object]]:
    path = Path(unquote(_SQLITE.sub("", source, 1)) if _SQLITE.match(source) else source)
    if not path.is_file():
        raise FileError(
            f"There is no database at {display_path(path)}. "
            "Write sqlite:///relative.db or sqlite:////absolute.db, or just the path."
        )
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            # A read-only connection could still write another file, with ATTACH or VACUUM INTO.
            connection.set_authorizer(_allow_reads)
            cursor = connection.execute(query)
            names = [column[0] for column in cursor.description or ()]
            for row in cursor:
                yield dict(zip(names, row, strict=True))
    except sqlite3.Error as error:
        raise UsageError(f"SQLite refused the query: {_first_line(error)}. {_ONE_SELECT}") from None


def _allow_reads(action: int, table: str | None, *_: str | None) -> int:
    # Table-valued functions such as json_each ask to update the schema, although they do not.
    is_allowed = action in _SQLITE_READS or (action == sqlite3.SQLITE_UPDATE and table == "sqlite_master")
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _first_line(error: Exception) -> str:
    return clip(str(error).strip().partition("\n")[0], 300).rstrip(".")
