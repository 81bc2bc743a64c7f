import sqlite3
from contextlib import closing

import pytest

from harness.core.errors import UsageError
from harness.core.watch import Database
from harness.state.source import Unreadable
from tests.state.parts import Watched


class Db:
    def __init__(self, watch, connect):
        self.watch, self.connect = watch, connect

    def __call__(self, *statements):
        with closing(self.connect()) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            found = cursor.fetchall() if cursor.description else None
            connection.commit()
            return found


@pytest.fixture
def sqlite(tmp_path):
    return Db("shop.db", lambda: sqlite3.connect(tmp_path / "shop.db"))


@pytest.fixture
def postgres(postgres_url):
    import psycopg

    return Db(postgres_url, lambda: psycopg.connect(postgres_url))


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    db = request.getfixturevalue(request.param)
    db("CREATE TABLE orders (id int PRIMARY KEY, note text)", "INSERT INTO orders VALUES (1, 'first')")
    return db


def acted(tmp_path, db, *statements, watch=None):
    run = Watched(tmp_path, watch or db.watch)
    with run.own():
        db(*statements)
    run.end(acting=True)
    return run


@pytest.mark.parametrize("rule", ["ON DELETE CASCADE", "ON DELETE SET NULL", ""])
def test_a_row_stays_if_a_bystanders_row_depends_on_it(rule, tmp_path, db):
    db(f"CREATE TABLE unwatched (id int PRIMARY KEY, order_id int REFERENCES orders {rule})")
    watch = Database(db.watch, tables=["orders"])
    run = acted(tmp_path, db, "INSERT INTO orders VALUES (2, 'a'), (3, 'b')", watch=watch)
    db("INSERT INTO unwatched VALUES (7, 2)")
    [(name, why)] = run.revert(likely=True).items()
    assert name == "orders(id=2)" and ("unwatched(id=7)" if rule else "refused") in why
    assert db("SELECT id FROM orders ORDER BY id") == [(1,), (2,)]
    assert db("SELECT * FROM unwatched") == [(7, 2)]


def test_a_row_that_somebody_changed_since_is_left_alone(tmp_path, db):
    run = acted(tmp_path, db, "UPDATE orders SET note = 'run'")
    db("UPDATE orders SET note = 'theirs'")
    assert "changed again" in run.revert(likely=True)["orders(id=1)"]
    assert db("SELECT note FROM orders") == [("theirs",)]


def test_what_a_row_held_is_kept(tmp_path, db):
    run = acted(tmp_path, db, "UPDATE orders SET note = 'worth keeping'")
    assert run.revert(likely=True) == {} and run.remaining() == []
    assert "worth keeping" in (run.reverted.kept / "overwritten.jsonl").read_text()


def test_tables_are_reported_and_never_altered(tmp_path, db):
    run = acted(tmp_path, db, "ALTER TABLE orders ADD COLUMN extra int", "CREATE TABLE made (id int)")
    assert set(run.revert(likely=True)) == {"table orders", "table made", "orders(id=1)"}


def test_a_locked_database_is_scanned_later(tmp_path, db):
    run = Watched(tmp_path, db.watch)
    with closing(db.connect()) as connection:
        connection.execute("BEGIN EXCLUSIVE" if db.watch == "shop.db" else "LOCK TABLE orders")
        connection.execute("DELETE FROM orders")
        assert run.scan(acting=False) == {}
        connection.commit()
    assert run.end(acting=True) == {"orders(id=1)": "unknown"}


def test_sqlite_values_come_back_with_their_types(tmp_path, sqlite):
    values = "(1), (1.0), ('1'), (x'31'), (NULL), (9e999), (0.1), (1), ('a' || char(0) || 'b')"
    sqlite('CREATE TABLE "odd "" name" ("a b")', f'INSERT INTO "odd "" name" VALUES {values}')
    read = 'SELECT rowid, typeof("a b"), "a b" FROM "odd "" name"'
    first = sqlite(read)
    assert acted(tmp_path, sqlite, 'DELETE FROM "odd "" name"').revert() == {}
    assert sqlite(read) == first


def test_the_agents_sqlite_connection_counts_as_it_would_unwatched(tmp_path, sqlite):
    sqlite("CREATE TABLE t (id INTEGER PRIMARY KEY, a, b)", "CREATE VIRTUAL TABLE f USING fts5(text)")
    run = Watched(tmp_path, "shop.db")
    with run.own(), closing(sqlite.connect()) as connection:
        assert isinstance(connection, sqlite3.Connection) and not connection.in_transaction
        cursor = connection.execute("INSERT INTO t VALUES (5, 1, 2)")
        assert (cursor.rowcount, cursor.lastrowid, connection.total_changes) == (1, 5, 1)
        connection.executescript("INSERT INTO f VALUES ('x'); ALTER TABLE t DROP COLUMN b; VACUUM")
    assert run.end()["t(id=5)"] == "run"


def test_migrations_work_on_a_watched_connection(tmp_path, sqlite):
    sqlite("CREATE TABLE t (id INTEGER PRIMARY KEY, a)")
    run = Watched(tmp_path, "shop.db")
    with run.own(), closing(sqlite.connect()) as connection:
        assert connection.execute("PRAGMA busy_timeout").fetchall() == [(5000,)]
        connection.executescript(
            "PRAGMA trusted_schema = OFF; INSERT INTO t VALUES (1, 1); ALTER TABLE t RENAME COLUMN id TO key;"
            "ALTER TABLE t RENAME TO old; CREATE TABLE t (key); INSERT INTO t SELECT key FROM old;"
            "UPDATE old SET a = 2; DROP TABLE old"
        )
    assert sqlite("SELECT * FROM t") == [(1,)]


def test_a_file_that_is_watched_through_a_function_gets_no_triggers(tmp_path, sqlite):
    sqlite("CREATE TABLE t (id TEXT PRIMARY KEY, a)")
    run = Watched(tmp_path, sqlite.connect)
    with run.own(), closing(sqlite.connect()) as connection:
        sqlite("ALTER TABLE t RENAME COLUMN id TO key")
        connection.executescript("INSERT INTO t VALUES ('k', 1)")
    assert sqlite("SELECT * FROM t") == [("k", 1)]


def test_postgres_values_come_back_exactly(tmp_path, postgres):
    postgres(
        "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, j json, n numeric, at timestamptz,"
        ' a text[], r int4range, i interval, "100%" bool, twice int GENERATED ALWAYS AS (id * 2) STORED)',
        """INSERT INTO t (j, n, at, a, r, i, "100%") VALUES
        ('{"b": 1,  "a": 2}', 1.500, now(), '{"x,y",NULL}', '[1,5)', '1 mon -2 sec', true)""",
    )
    first = postgres("SELECT t::text FROM t")
    run = acted(tmp_path, postgres, "DELETE FROM t")
    assert "--likely" in run.revert()["t(id=1)"]
    assert run.revert(likely=True) == {}
    assert postgres("SELECT t::text FROM t") == first


def test_a_table_with_no_key_is_listed_but_not_written(tmp_path, postgres):
    postgres("CREATE TABLE log (line text)", "INSERT INTO log VALUES ('x')")
    run = acted(tmp_path, postgres, "INSERT INTO log VALUES ('x')")
    assert "no primary key" in run.revert(likely=True)['log(line="x") #2']


def test_no_password_is_stored(tmp_path, postgres):
    postgres("CREATE TABLE t (id int)")
    Watched(tmp_path, postgres.watch.replace("test@", "test:hunter2@") + "&password=hunter2")
    files = [path for path in (tmp_path / ".harness").rglob("*") if path.is_file()]
    assert files and not any(b"hunter2" in path.read_bytes() for path in files)


class OtherDriver:
    """Offers nothing beyond DB-API, so no dialect recognises it."""

    def __init__(self, path):
        real = sqlite3.connect(path)
        self.cursor, self.commit, self.rollback, self.close = (
            real.cursor,
            real.commit,
            real.rollback,
            real.close,
        )


def test_any_driver_will_do_once_its_tables_are_named(tmp_path, sqlite):
    def connect():
        return OtherDriver(tmp_path / "shop.db")

    sqlite("CREATE TABLE t (id, a)", "INSERT INTO t VALUES (1, 'x')")
    with pytest.raises(UsageError, match="name the tables"):
        Watched(tmp_path, connect)
    run = acted(tmp_path, sqlite, "UPDATE t SET a = 'y'", watch=Database(connect, tables={"t": "id"}))
    with pytest.raises(Unreadable, match="--connect"):
        run.revert(likely=True)
    load = run.load

    def connected():
        snapshot = load()
        snapshot.sources[0].connect = connect
        return snapshot

    run.load = connected
    assert run.revert(likely=True) == {}
    assert sqlite("SELECT a FROM t") == [("x",)]
