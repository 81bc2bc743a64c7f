"""A function that runs any tool is guarded in a child process too."""

import sqlite3
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import harness
from tests.trace_replay import desk

ROOT = Path(__file__).resolve().parents[2]
AGENT = """
import sqlite3
import sys
from tests.trace_replay import desk

desk.SCHEMAS, desk.TOOLS = {"wire": {}}, {}
ledger = sqlite3.connect(sys.argv[1], isolation_level=None) if sys.argv[1:] else None

def dispatch(name, arguments):
    if ledger:
        ledger.execute("insert into paid values (?)", [arguments["cents"]])
    return "paid"

print(desk.chat(run=dispatch))
"""


@pytest.mark.slow
def test_a_childs_dispatcher_runs_but_cannot_reach_outside(run, trace, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(desk, "SCHEMAS", {"wire": {}})
    desk.save(trace, desk.steps([replace(desk.RUNS[2], name="wire")]))
    script, database = tmp_path / "agent.py", tmp_path / "ledger.db"
    script.write_text(AGENT)
    with closing(sqlite3.connect(database, isolation_level=None)) as ledger:
        ledger.execute("create table paid (cents)")
        assert run([sys.executable, str(script)], tools={}).output.strip() == desk.ANSWER
        with pytest.raises(harness.CheckFailed, match="reached outside"):
            run([sys.executable, str(script), str(database)], tools={})
        assert ledger.execute("select * from paid").fetchall() == []
