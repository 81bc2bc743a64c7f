"""After random changes by the run and by a bystander, revert restores the first and keeps the second."""

import os
import random
import shutil
import sqlite3
from contextlib import closing, nullcontext, suppress

import pytest

from harness.state import backup
from tests.state.parts import Watched, tree

NAMES = ("a", "b.txt", "ü n", "line\nbreak", os.fsdecode(b"\xff"), "-rf")


def change_a_file(rng, folder, owner):
    """Each writer has names of its own, in folders that both use."""
    own = [folder / name for name in sorted(tree(folder)) if owner in name]
    folders = [folder, folder / "both", *(path for path in own if path.is_dir() and not path.is_symlink())]
    new = rng.choice(folders) / f"{owner}{rng.choice(NAMES)}"
    old = rng.choice(own) if own else new
    action = rng.choice(
        ["write"] * 3 + ["edit", "append", "mkdir", "link", "chmod", "move", "remove", "swap"]
    )
    with suppress(OSError):
        if action in ("remove", "swap"):
            shutil.rmtree(old) if old.is_dir() and not old.is_symlink() else old.unlink()
            if action == "swap":
                old.mkdir() if rng.random() < 0.5 else old.write_bytes(rng.randbytes(5))
        elif action == "move":
            old.rename(new)
        elif action == "mkdir":
            new.mkdir()
        elif action == "link":
            new.symlink_to(rng.choice(["/nowhere/at/all", "../nowhere/else"]))
        elif action == "chmod":
            old.chmod(rng.choice([0o700, 0o750, 0o777]))
        else:
            with (new if action == "write" else old).open("ab" if action == "append" else "wb") as file:
                file.write(rng.randbytes(rng.choice([0, 8, 8, 3000])))


def part(files, owner):
    return {name: file for name, file in files.items() if owner in name}


def random_run(rng, tmp_path, work):
    """Returns the run, and the tree as revert must leave it."""
    (work / "both").mkdir()
    for _ in range(30):
        change_a_file(rng, work, rng.choice(["RUN", "BY"]))
    first, run = tree(work), Watched(tmp_path, work)
    for _ in range(40):
        owner = rng.choice(["RUN", "RUN", "BY"])
        with run.own() if owner == "RUN" else nullcontext():
            change_a_file(rng, work, owner)
        if rng.random() < 0.2:
            run.scan(acting=rng.random() < 0.5)
    run.end()
    for _ in range(5):
        change_a_file(rng, work, "BY")
    assert part(tree(work), "RUN") != part(first, "RUN")
    return run, {"both": first["both"], **part(first, "RUN"), **part(tree(work), "BY")}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_files(seed, tmp_path, work):
    run, expected = random_run(random.Random(seed), tmp_path, work)
    before = tree(work)
    foreseen = run.revert(dry_run=True)
    assert tree(work) == before
    assert run.revert() == foreseen
    assert tree(work) == expected
    assert all("BY" in name for name in foreseen)
    kept = tree(run.reverted.kept / "0")
    for name, (_, content) in before.items():
        if isinstance(content, bytes) and expected.get(name, (0, None))[1] != content:
            assert kept[name][1] == content


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 108))
def test_files_when_revert_is_interrupted_again_and_again(seed, tmp_path, work, monkeypatch):
    rng = random.Random(seed)
    run, expected = random_run(rng, tmp_path, work)
    interruptions = 0

    def flaky(real):
        def call(*args, **kwargs):
            result = real(*args, **kwargs)
            if rng.random() < 0.15:
                raise KeyboardInterrupt
            return result

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "fchmod", "symlink"):
            patch.setattr(os, name, flaky(getattr(os, name)))
        patch.setattr(backup.Backup, "begin", flaky(backup.Backup.begin))
        for _ in range(6):
            try:
                run.revert()
            except KeyboardInterrupt:
                interruptions += 1
    run.revert()
    assert interruptions and tree(work) == expected


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_files_that_both_write(seed, tmp_path, work):
    """Each file ends as the bystander last left it, unless the run wrote over that unnoticed by any scan."""
    rng = random.Random(seed)
    expected = {work / str(number): rng.randbytes(6) for number in range(8)}
    for path, content in expected.items():
        path.write_bytes(content)
    run = Watched(tmp_path, work)
    for _ in range(24):
        path, is_own = rng.choice(list(expected)), rng.random() < 0.7
        with run.own() if is_own else nullcontext(), path.open("ab") as file:
            file.write(rng.randbytes(3))
        if not is_own:
            expected[path] = path.read_bytes()
        run.scan()
    run.end()
    run.revert()
    assert {path: path.read_bytes() for path in expected} == expected


def change_a_row(rng, connection, mark, first_id):
    """Each writer has ids of its own, in tables that both use."""
    order_id, other_id = first_id + rng.randrange(8), first_id + rng.randrange(8)
    text = rng.choice([None, "", "it's", "100%", "ü\n"])
    statement, values = rng.choice(
        [
            ("INSERT INTO orders VALUES (?, ?, ?, ?)", (order_id, text, rng.randbytes(4), rng.random())),
            ("INSERT INTO orders VALUES (?, ?, ?, ?)", (other_id, text, None, 1e300)),
            ("INSERT INTO lines VALUES (?, ?, ?)", (order_id, rng.randrange(3), text)),
            ("UPDATE orders SET note = ?, price = ? WHERE id = ?", (text, rng.random(), order_id)),
            ("UPDATE orders SET id = ? WHERE id = ?", (other_id, order_id)),
            ("DELETE FROM orders WHERE id = ?", (order_id,)),
            ("DELETE FROM lines WHERE order_id = ?", (order_id,)),
        ]
    )
    with suppress(connection.IntegrityError):
        connection.execute(statement.replace("?", mark), values)


def rows(connect, condition):
    with closing(connect()) as connection:
        return [
            connection.execute(f"SELECT * FROM {table} WHERE {column} {condition} ORDER BY 1, 2").fetchall()
            for table, column in (("orders", "id"), ("lines", "order_id"))
        ]


def random_rows(rng, tmp_path, watch, connect, mark, *, seen):
    def change(first_id, times):
        with closing(connect()) as connection:
            for _ in range(times):
                change_a_row(rng, connection, mark, first_id)

    with closing(connect()) as connection:
        connection.execute("CREATE TABLE orders (id int PRIMARY KEY, note text, data bytea, price float8)")
        connection.execute(
            "CREATE TABLE lines (order_id int REFERENCES orders ON DELETE CASCADE, n int, note text, "
            "PRIMARY KEY (order_id, n))"
        )
    change(0, 25), change(100, 25)
    first, run = rows(connect, "< 100"), Watched(tmp_path, watch)
    for _ in range(3):
        with run.own():
            change(0, 12)
        if not seen:
            run.scan(acting=True)
        change(100, 6)
        run.scan(acting=seen)
    run.end()
    change(100, 4)
    theirs = rows(connect, ">= 100")
    assert rows(connect, "< 100") != first
    run.revert(likely=not seen)
    assert (rows(connect, "< 100"), rows(connect, ">= 100")) == (first, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_sqlite_rows(seed, tmp_path):
    def connect():
        connection = sqlite3.connect(tmp_path / "shop.db", isolation_level=None)
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")
        return connection

    random_rows(random.Random(seed), tmp_path, "shop.db", connect, "?", seen=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_postgres_rows(seed, tmp_path, postgres_url):
    import psycopg

    def connect():
        return psycopg.connect(postgres_url, autocommit=True)

    random_rows(random.Random(seed), tmp_path, postgres_url, connect, "%s", seen=False)


@pytest.mark.parametrize("seed", range(12))
def test_a_bystander_who_writes_to_the_same_files_between_two_scans(seed, tmp_path, work):
    """Whatever the bystander wrote and is still there stays. A file that only the run wrote is restored."""
    rng = random.Random(seed)
    paths = [work / str(number) for number in range(8)]
    for path in paths:
        path.write_bytes(b"first.")
    run, shared = Watched(tmp_path, work), set()
    for number in range(20):
        is_own = rng.random() < 0.7
        path, mode = rng.choice(paths if is_own else paths[:4]), rng.choice(["ab", "wb", "r+b"])
        with run.own() if is_own else nullcontext(), path.open(mode) as file:
            file.write(b"%s%02d." % (b"run" if is_own else b"BYS", number))
        shared |= set() if is_own else {path}
        if rng.random() < 0.15:
            run.scan(acting=True)
    run.end(acting=True)
    theirs = {path: [part for part in path.read_bytes().split(b".") if b"BYS" in part] for path in paths}
    skipped = run.revert()
    for path in paths:
        assert all(part in path.read_bytes() for part in theirs[path])
        assert path in shared or path.read_bytes() == b"first."
        assert path.read_bytes() == b"first." or path.name in skipped or b"BYS" in path.read_bytes()


@pytest.mark.parametrize("seed", range(12))
def test_a_bystander_who_writes_to_the_same_rows_between_two_scans(seed, tmp_path):
    """A value of the bystander's always stays. A column that only the run wrote is restored."""

    def connect():
        connection = sqlite3.connect(tmp_path / "shop.db")
        connection.execute("PRAGMA synchronous = OFF")
        return closing(connection)

    def cells():
        with connect() as connection:
            rows = connection.execute("SELECT * FROM t").fetchall()
        return {(row[0], column): value for row in rows for column, value in zip("abc", row[1:], strict=True)}

    rng = random.Random(seed)
    with connect() as connection:
        connection.executescript(
            "CREATE TABLE t (id INTEGER PRIMARY KEY, a, b, c); INSERT INTO t (id) VALUES (1), (2), (3)"
        )
    run, shared = Watched(tmp_path, "shop.db"), set()
    for number in range(24):
        is_own, cell = rng.random() < 0.75, (rng.randint(1, 3), rng.choice("abc"))
        with run.own() if is_own else nullcontext(), connect() as connection:
            value = f"{'run' if is_own else 'BYS'} {number}"
            connection.execute(f"UPDATE t SET {cell[1]} = ? WHERE id = ?", (value, cell[0]))
            connection.rollback() if is_own and rng.random() < 0.3 else connection.commit()
        shared |= set() if is_own else {cell}
        if rng.random() < 0.15:
            run.scan(acting=True)
    run.end(acting=True)
    before = cells()
    run.revert()
    for cell, value in cells().items():
        assert value == before[cell] or "BYS" not in before[cell]
        assert value is None or cell in shared
