"""Runs the examples of docs/datasets.md, and compares the summary that it shows."""

import re

import pytest

from tests.docs.pages import blocks
from tests.support.cli import Project
from tests.support.provider import last_user_text, say

PAGE = "docs/datasets.md"


def scripted(seen):
    text = last_user_text(seen)
    if "Rubric:" in text:
        return say(seen, '{"reason": "It does.", "pass": true}')
    return say(seen, "yes" if "polite?" in text else "Refunded A3")


@pytest.mark.slow
def test_the_examples_record_and_replay(tmp_path, serve):
    project = Project(tmp_path, model := serve(scripted))
    project.write("cases.csv", blocks(PAGE, "csv")[0].text)
    examples = "\n".join(block.text for block in blocks(PAGE, "python"))
    project.write("test_support.py", f"import pytest\nfrom client import ask, ask as ask_judge\n{examples}")
    project.pytest("--harness-record=missing", key=True).exits(0)
    paid = len(model.seen)
    done = project.pytest().exits(0)
    assert blocks(PAGE, "text")[0].text in done.out
    assert re.search(r"Judges, counted apart: 3 model calls.* billed \$0\.00\n", done.out)
    assert len(model.seen) == paid == 7
