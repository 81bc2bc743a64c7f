"""Follows the README and the pages that share the tutorial's agent, with a scripted model as the provider."""

import re
import shutil

import pytest

from tests.docs.pages import blocks
from tests.frameworks.provider import respond
from tests.support.cli import Project

pytest.importorskip("pydantic_ai")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("git"), reason="no git")]

SOME_SCENARIOS = ("-k", "clean or loop or truncated or not faults")
"""Keeps a sweep to the faults whose findings the pages show."""


def scripted(seen):
    results = [item["output"] for item in seen.json["input"] if item.get("type") == "function_call_output"]
    if results and "less than or equal" in results[-1]:
        turn = ("A person will look at it.", [])
    else:
        turn = [
            ("", [("get_order", {"order_id": "A3"})]),
            ("", [("refund", {"order_id": "A3", "cents": 1250})]),
            ("Refunded." if b"brief" in seen.body else "I refunded 1250 cents on order A3.", []),
        ][len(results)]
    answer = respond(seen, *turn)
    answer.headers["connection"] = "close"
    return answer


class Reader:
    """Does what a page's blocks say, and compares the output that the page shows."""

    def __init__(self, project, model):
        self.project, self.model = project, model
        self.done = []

    def follow(self, page, *, narrowed=SOME_SCENARIOS):
        """Return the exit codes of the page's commands."""
        self.done = []
        for block in blocks(page, "python", "json", "diff", "sh", "text"):
            if block.language == "sh":
                for words in block.commands():
                    self.run(*words, narrowed=narrowed)
            else:
                getattr(self, f"_{block.language}")(block.text)
        return [done.code for done in self.done]

    def run(self, program, *words, narrowed):
        env = {"OPENAI_BASE_URL": f"{self.model.url}/v1"}
        if program == "pytest":
            has_key = any(word.startswith("--harness-record") for word in words)
            self.done.append(self.project.pytest(*words, *narrowed, env=env, key=has_key))
        elif program == "harness":
            self.done.append(self.project.harness(*words))

    def payments(self):
        return (self.project / "payments.log").read_text().splitlines()

    def _python(self, text):
        name, appended = re.match(r"# (\S+\.py)(, at the end)?", text).groups()
        self.project.write(name, ((self.project / name).read_text() if appended else "") + text)

    def _json(self, text):
        self.project.write("incident.json", text)

    def _diff(self, text):
        source = (self.project / "shop.py").read_text()
        for hunk in re.findall(r"(?m)((?:^-.*\n)+)((?:^\+.*\n)+)", text):
            old, new = (re.sub(r"(?m)^.", "", side) for side in hunk)
            assert old in source
            source = source.replace(old, new)
        self.project.write("shop.py", source)

    def _text(self, text):
        pattern = ".*".join(re.escape(part.strip()) for part in text.split("..."))
        assert re.search(pattern, self.done[-1].out, re.DOTALL), self.done[-1].out


@pytest.fixture
def reader(tmp_path, serve):
    made = Reader(Project(tmp_path, pyproject=""), serve(scripted))
    made.project.write("shop.py", blocks("docs/tutorial.md", "python")[0].text)
    return made


def test_the_readmes_bare_marker_finds_the_bugs_that_it_shows(reader):
    assert reader.follow("README.md", narrowed=("-k", "clean or loop or truncated")) == [0, 1]
    assert len(reader.model.seen) == 3 and reader.payments() == ["A3 1250"]


def test_the_tutorial_finds_and_fixes_a_bug_and_a_changed_prompt_is_reviewed(reader):
    assert reader.follow("docs/tutorial.md") == [0, 0, 1, 0, 0]
    assert "billed $0.00\n" in reader.done[1].out and len(reader.model.seen) == 3
    assert int(re.search(r"collected (\d+) items", reader.done[-1].out)[1]) > 100
    [accepted] = (reader.project / "cassettes").glob("*.accepted.json")
    assert "refund is applied again" in accepted.read_text()
    assert "truncated@model" not in accepted.read_text()

    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init", "-b", "main"], ["add", "cassettes"], [*author, "commit", "-nm", "Record"]):
        reader.project.run("git", *words).exits(0)
    assert reader.follow("docs/changing.md") == [0, 0]
    assert len(reader.model.seen) == 6 and reader.payments() == ["A3 1250"]


def test_an_imported_trace_reproduces_the_incident_until_the_agent_is_fixed(reader):
    assert reader.follow("docs/traces.md") == [0, 0, 1, 0]
    assert len(reader.model.seen) == 1 and not (reader.project / "payments.log").exists()
