"""A team's ordinary changes to evals/support, with calls counted by the model and effects by the database."""

import csv
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from evals.support.scripted_model import respond
from tests.support.cli import Project

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("git"), reason="no git")]

ROOT = Path(__file__).resolve().parents[2]
CASES = 22
SCREEN_LINES, SCREEN_COLUMNS = 40, 160
REFRESH = "--harness-record=missing"


class Team:
    """A checkout of the support agent and its cassettes, with everything committed on `main`."""

    def __init__(self, root, model):
        self.project, self.model = (
            Project(root, model, "[tool.pytest.ini_options]\npythonpath = ['.']\n"),
            model,
        )
        shutil.copytree(ROOT / "evals/support", root / "evals/support", ignore=shutil.ignore_patterns("__*"))
        self.cassettes = root / "cassettes/support"
        self.cassettes.mkdir(parents=True)
        for path in ROOT.glob("cassettes/support/case-*.jsonl"):
            shutil.copy(path, self.cassettes)
        self.project.run("git", "init", "-b", "main").exits(0)
        self.commit()

    def commit(self):
        author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        self.project.run("git", "add", "cassettes", "evals").exits(0)
        self.project.run("git", *author, "commit", "-nm", "Record").exits(0)

    def edit(self, file, old, new):
        path = self.project / f"evals/support/{file}"
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def pytest(self, *flags):
        self.model.seen.clear()
        env = {"SUPPORT_MODEL_URL": f"{self.model.url}/v1", "SUPPORT_DB": str(self.project / "shop.db")}
        return self.project.pytest("evals/support/test_cases.py", "-q", *flags, env=env)

    def asked(self):
        """Return the model of each request that reached the server during the latest pytest run."""
        return [seen.json["model"] for seen in self.model.seen]

    def refunds(self):
        with closing(sqlite3.connect(self.project / "shop.db")) as database:
            return database.execute("select * from refunds").fetchall()

    def recordings(self):
        return {path.name: path.read_bytes() for path in self.cassettes.iterdir()}

    def review(self):
        done = self.project.harness("diff", "--baseline", "main")
        lines = done.out.splitlines()
        assert 0 < len(lines) <= SCREEN_LINES, done
        assert max(map(len, lines)) <= SCREEN_COLUMNS, done.out
        return done.out


@pytest.fixture
def team(tmp_path, serve):
    return Team(tmp_path, serve(respond))


def test_a_prompt_typo_costs_one_command_and_no_real_effect(team):
    team.edit("prompt.py", "before you answer", "before you reply")
    failed = team.pytest("-k", "refund-vase").exits(1)
    assert REFRESH in failed.out and team.asked() == []
    team.pytest(REFRESH).exits(0)
    assert set(team.asked()) == {"scripted"}
    assert team.review().count("reply") == 1
    team.pytest("-k", "refund-vase").exits(0)
    assert (team.asked(), team.refunds()) == ([], [])


def test_a_renamed_function_and_a_new_optional_argument_cost_no_live_call(team):
    team.edit("store.py", "def refund(order_id: str, cents: int", "def pay_back(order_id, cents, reason=None")
    team.edit("store.py", "def get_order(order_id: str", "def find_order(order_id, region='eu'")
    team.edit("agent.py", "store.refund", "store.pay_back")
    team.edit("agent.py", "store.get_order", "store.find_order")
    assert f"{CASES} of {CASES}" in team.pytest().exits(0).out
    team.review()
    assert (team.asked(), team.refunds()) == ([], [])


def test_a_model_swap_keeps_every_recording_and_names_the_cases_that_got_worse(team):
    before = team.recordings()
    team.edit("agent.py", 'MODEL = "scripted"', 'MODEL = "scripted-mini"')
    refreshed, review = team.pytest(REFRESH).exits(1), team.review()
    after = team.recordings()
    assert after.keys() == before.keys() and all(b'"scripted-mini"' in text for text in after.values())
    assert all("86.3% (19 of 22)" in text for text in (refreshed.out, review))
    assert "from pass to fail: price-kettle, price-lamp, price-rug" in review
    assert "3 xfailed" in team.pytest(REFRESH, "-k", "price-").out
    assert (team.asked(), team.refunds()) == ([], [])


def test_one_edited_case_of_40_pays_for_that_case_alone(team):
    with open(team.project / "evals/support/cases.csv", "a", newline="") as file:
        for number in range(CASES, 40):
            row = [f"extra-{number}", "policy", f"May I return {number} items?", "", "30", 'Says "days".']
            csv.writer(file).writerow(row)
    team.pytest(REFRESH, "-k", "extra").exits(0)
    assert team.asked() == ["scripted", "scripted-judge"] * (40 - CASES)
    before = team.recordings()
    team.edit("cases.csv", "Refund A3, it is broken.", "Refund A3, it is cracked.")
    assert "40 of 40" in team.pytest(REFRESH).exits(0).out
    assert team.asked() == ["scripted"] * 3
    assert all(b"cracked" in seen.body for seen in team.model.seen)
    assert [name for name, text in team.recordings().items() if before[name] != text] == [
        "case-refund-vase.jsonl"
    ]
    assert team.refunds() == []
