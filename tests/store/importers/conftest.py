import json
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.cli import harness
from harness.store.importers.batch import Batch


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("")
    monkeypatch.chdir(tmp_path)


def saved(*records, name="trace.json"):
    Path(name).write_text(
        "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8"
    )
    return Path(name)


def convert(*paths):
    """Return a cassette or a refusal for each run in these files."""
    with closing(Batch()) as batch:
        for path in paths:
            batch.add_file(path)
        return [*map(batch.convert, batch.runs()), *batch.refused]


def command(*words):
    """Run `harness` in this process. Its errors are raised."""
    return CliRunner().invoke(harness, list(map(str, words)), catch_exceptions=False)
