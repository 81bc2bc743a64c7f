"""`harness import`, and the commands that take a trace as it is."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from harness import FileError, UsageError
from harness.store import cassettes
from harness.store.importers import base
from tests.docs.pages import blocks
from tests.store.importers.conftest import command, saved
from tests.store.importers.exports import EXPORTS, MESSAGES, TRACE, genai, otlp, span
from tests.support import postgres

QUERY = "SELECT chat AS trace_id, role, content, tool_calls, tool_call_id FROM messages ORDER BY position"


def names(folder="out"):
    return sorted(path.name for path in Path(folder).iterdir())


def run(name, question="Where is A1?"):
    return {"id": name, "reward": 1.0, "messages": [{"role": "user", "content": question}, *MESSAGES[2:]]}


def test_one_trace_of_many_is_picked_by_its_id():
    path = saved(run("first"), run("second", "And A2?"))
    with pytest.raises(FileError, match=r"2 traces: first, second.*--trace ID"):
        command("import", path, "-o", "one")
    command("import", path, "--trace", "second", "-o", "one")
    origin = cassettes.load(Path("cassettes/one.jsonl")).header.trace
    assert (origin.input, origin.turns, origin.metadata["reward"]) == ("And A2?", ("And A2?",), 1)


def test_a_bad_trace_is_named_and_skipped():
    path = saved(run("good"), {"id": "bad", "messages": MESSAGES[:2]}, run("also-good"))
    path.write_text(path.read_text("utf-8").replace("\n", '\n{"id": "cut\n', 1), "utf-8")
    result = command("import", path, "-o", "out/")
    assert (result.exit_code, names()) == (1, ["also-good.jsonl", "good.jsonl"])
    assert "skipped trace bad" in result.stderr and "trace.json, line 2" in result.stderr


def test_a_trace_with_a_damaged_line_is_not_imported_in_part():
    path = saved(otlp(span(2, genai(2), "a" * 32)), otlp(span(2, genai(2))), otlp(span(4, genai(4))))
    path.write_bytes(path.read_bytes()[:-40])
    result = command("import", path, "-o", "out/")
    assert names() == [f"{'a' * 32}.jsonl"] and f"skipped trace {TRACE}" in result.stderr


def test_file_names_are_safe_and_distinct():
    ids = ["../../escape", "a/b", "a:b", "Same", "same", "same", "CON", "\x1b[2J", "x" * 400]
    assert command("import", saved(*map(run, ids)), "-o", "out/").exit_code == 0
    assert len({name.lower() for name in names()}) == len(ids)
    assert names(".") == ["out", "pyproject.toml", "trace.json"]


def test_nothing_is_overwritten_silently():
    assert command("import", saved(run("one")), "-o", "out/").exit_code == 0
    assert command("import", "trace.json", "-o", "out/").exit_code == 0
    before = Path("out/one.jsonl").read_bytes()
    result = command("import", saved(run("one", "Changed?"), run("two")), "-o", "out/")
    assert (result.exit_code, Path("out/one.jsonl").read_bytes()) == (1, before)
    assert command("import", "trace.json", "-o", "out/", "--force").exit_code == 0
    assert b"Changed?" in Path("out/one.jsonl").read_bytes()
    with pytest.raises(FileError, match="never writes"):
        command("import", saved(run("one"), name="t.jsonl"), "-o", "t.jsonl", "--force")


def test_secrets_are_redacted_wherever_they_are(monkeypatch):
    secrets = ["sk-proj-" + "Ab3dEf7h" * 6, "correct-horse-battery-9", "Zanzibar"]
    monkeypatch.setenv("SHOP_PASSWORD", secrets[1])
    text = " ".join(secrets)
    record = json.dumps(run(text, text) | {"note": text}).replace("shipped", text).replace("A1", text)
    result = command("import", saved(json.loads(record)), "-o", "out/", "--redact", "Zanzibar")
    [path] = Path("out").iterdir()
    written = path.name + path.read_text("utf-8") + result.output
    assert "__SECRET_" in written and not [secret for secret in secrets if secret in written]


def test_show_and_view_take_a_trace_as_it_is():
    path = saved(EXPORTS["otlp"], name="trace.jsonl")
    assert 'look_up(order="A1")' in command("show", path).output
    assert command("view", path, "-o", "page.html").exit_code == 0


def test_the_manuals_importer(monkeypatch):
    [source] = [block.text for block in blocks("docs/extending.md", "python") if "Importer" in block.text]
    Path("support_importer.py").write_text(source)
    Path("chats.csv").write_text(
        "ticket,speaker,text\n7,customer,Hello\n7,bot,Hi\n8,customer,Bye\n8,bot,Bye\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    before = list(base.IMPORTERS)
    try:
        command("import", "chats.csv", "--importer", "support_importer", "-o", "out/")
    finally:
        base.IMPORTERS[:] = before
    assert names() == ["7.jsonl", "8.jsonl"]


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request):
    """Yield the address of a database with two interleaved conversations, and a connection to it."""

    def fill(connection, mark, json_type):
        columns = (
            f"position int, chat int, role text, content text, tool_calls {json_type}, tool_call_id text"
        )
        connection.execute(f"CREATE TABLE messages ({columns})")
        for position, message in enumerate(MESSAGES):
            calls = json.dumps(message["tool_calls"]) if "tool_calls" in message else None
            for chat in (1, 2):
                row = position, chat, message["role"], message["content"], calls, message.get("tool_call_id")
                connection.execute(f"INSERT INTO messages VALUES ({', '.join([mark] * 6)})", row)
        return connection

    if request.param == "sqlite":
        with closing(sqlite3.connect("shop.db", isolation_level=None)) as connection:
            yield "sqlite:///shop.db", fill(connection, "?", "text")
        return
    psycopg = pytest.importorskip("psycopg")
    with postgres.server() as url, psycopg.connect(url, autocommit=True) as connection:
        connection.execute(
            "CREATE FUNCTION wipe() RETURNS void AS 'BEGIN DELETE FROM messages; END' LANGUAGE plpgsql"
        )
        yield url, fill(connection, "%s", "jsonb")


def test_rows_are_imported_and_the_database_cannot_be_changed(database):
    url, connection = database
    assert command("import", url, "--query", f"{QUERY};", "-o", "out/").exit_code == 0
    assert names() == ["1.jsonl", "2.jsonl"]
    assert [call.kind for call in cassettes.load(Path("out/2.jsonl")).trunk] == ["model", "function", "model"]
    for query in (
        "DELETE FROM messages RETURNING *",
        "SELECT 1; COMMIT; DELETE FROM messages",
        "SELECT wipe()",
        "VACUUM INTO 'copy.db'",
    ):
        with pytest.raises(UsageError, match="read-only"):
            command("import", url, "--query", query, "-o", "out/")
    assert connection.execute("SELECT count(*) FROM messages").fetchone() == (10,)
    assert not Path("copy.db").exists()
    with pytest.raises(UsageError, match="ticket_id AS trace_id"):
        command("import", url, "--query", "SELECT chat AS ticket_id, role, content FROM messages", "-o", "o/")
