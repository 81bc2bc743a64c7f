"""Files as editors, Windows and formatters save them read as the clean ones do, or the message says why."""

import json
import os
import sys

import pytest

from harness.core.errors import FileError, UsageError
from harness.report import traces
from harness.store import cassettes, runs, vcrpy
from harness.store.drafts import check_replaceable
from harness.store.project import settings
from harness.taps.dummy_keys import variables_named_in
from tests.support.cli import KEY, Project, shout
from tests.support.server import Server

ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
TOML = '# Café\n[tool.harness]\nvolatile = ["é"]\n'
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}
AS_JSONL = {
    **SAVED,
    "sorted keys": lambda text: "\n".join(
        json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines()
    ).encode(),
}
TEST = """
import pytest
from client import ask

@pytest.mark.replay("naïve")
def test_tea(replay):
    assert replay.run(lambda: ask("café ☕")).output == "CAFÉ ☕"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Server(shout) as model:
        project = Project(tmp_path_factory.mktemp("prój"), model)
        project.write("test_a.py", TEST)
        project.pytest("--harness-record=all", env={"OPENAI_API_KEY": KEY, **ASCII}).exits(0)
    return project


@pytest.fixture
def cassette(project):
    return project / "cassettes" / os.fsdecode("naïve.jsonl".encode())


def saved(source, way, folder):
    (folder / source.name).write_bytes(way(source.read_text(encoding="utf-8")))
    return folder / source.name


@pytest.mark.parametrize("way", AS_JSONL)
def test_a_cassette(cassette, tmp_path, way):
    path = saved(cassette, AS_JSONL[way], tmp_path)
    got, clean = (traces.load(file, {}) for file in (path, cassette))
    assert got.listing.as_json() == clean.listing.as_json() and got.output == "CAFÉ ☕"
    assert got.cassette.trunk[0].request == clean.cassette.trunk[0].request
    assert cassettes.peek(path) == clean.cassette.header
    assert variables_named_in(tmp_path) == {"OPENAI_API_KEY"}
    check_replaceable(path)


@pytest.mark.parametrize("way", AS_JSONL)
def test_a_journal(project, tmp_path, way):
    journal = project.journals()[0]
    path = saved(journal, AS_JSONL[way], tmp_path)
    assert traces.load(path, {}).journal.events == traces.load(journal, {}).journal.events
    assert runs.state_of(path) == runs.state_of(journal)


@pytest.mark.parametrize("form", ["yaml", "json"])
def test_a_vcrpy_file(cassette, tmp_path, form):
    text, path = vcrpy.export(cassettes.load(cassette), form).text, tmp_path / "no suffix"
    path.write_bytes(text.encode())
    clean = cassettes.load(path).trunk
    for name, way in SAVED.items():
        path.write_bytes(way(text))
        assert cassettes.load(path).trunk == clean, name


@pytest.mark.parametrize("way", ["crlf", "bom", "blank lines", "no last newline"])
def test_the_options(tmp_path, way):
    (tmp_path / "pyproject.toml").write_bytes(SAVED[way](TOML))
    assert settings(tmp_path) == {"volatile": ["é"]}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_options_that_are_not_utf_8_are_refused_and_never_ignored(tmp_path, encoding):
    (tmp_path / "pyproject.toml").write_bytes(TOML.encode(encoding))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        settings(tmp_path)


@pytest.mark.parametrize(
    ("way", "cause"),
    [
        (lambda text: json.dumps(json.loads(text.splitlines()[0]), indent=2).encode(), "spread over lines"),
        (lambda text: text.encode("cp1252", "replace"), "not UTF-8"),
    ],
    ids=["indented", "cp1252"],
)
def test_a_cassette_that_cannot_be_read_says_why(cassette, tmp_path, way, cause):
    with pytest.raises(FileError, match=cause):
        cassettes.load(saved(cassette, way, tmp_path))


def test_what_was_recorded_in_an_ascii_locale_is_replayed_and_reported_in_one(project):
    project.pytest("--harness-json=r.json", "--harness-summary=r.md", env=ASCII).exits(0)
    assert project.cassettes() == [os.fsdecode("naïve.jsonl".encode())]
    assert "test_tea" in (project / "r.md").read_text(encoding="utf-8")


def test_a_secret_that_an_ascii_locale_has_escaped_is_still_redacted():
    from harness.cli.arguments import options_from_flags
    from harness.engine.secrets.redaction import Redactor

    flag, variable = "Grüße-2026-xyz", "Straße-2026-xyz"
    escaped = [secret.encode().decode("ascii", "surrogateescape") for secret in (flag, variable)]
    redactor = Redactor(
        {"SHOP_PASSWORD": escaped[1]}, options_from_flags({"redact": (escaped[0],)})["redact"]
    )
    assert "2026" not in redactor.text(f"{flag} and {variable}")


def test_a_commands_output_is_read_in_the_locales_encoding_if_it_is_not_utf_8(tape, serve, monkeypatch):
    monkeypatch.setattr("locale.getencoding", lambda: "latin-1")
    fetch = f"import os, urllib.request as r; r.urlopen({serve(lambda seen: 'ok').url!r})"
    assert tape.record([sys.executable, "-c", fetch + r"; os.write(1, b'caf\xe9')"]).output == "café"
