"""Follows docs/tutorial.md, with a scripted model in the place of the provider."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.cli import Project
from tests.support.provider import say, tool_results

TUTORIAL = Path(__file__).parents[1] / "docs" / "tutorial.md"


def model(seen):
    if tool_results(seen):
        return say(seen, "I refunded 1250 cents on order A3.")
    return say(seen, calls=[("refund", {"order_id": "A3", "cents": 1250})])


@pytest.mark.slow
def test_the_tutorial_finds_its_bug_and_mends_it(tmp_path, serve):
    server, project, runs = serve(model), Project(tmp_path, pyproject=""), []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if language == "python":
            path = project / re.match(r"# (\S+\.py)", text)[1]
            project.write(path.name, (path.read_text() if path.exists() else "") + text)
        elif language == "diff":
            old, new = (line[1:] for line in text.splitlines())
            project.write("shop.py", (project / "shop.py").read_text().replace(old, new))
        elif language == "text":
            assert text.strip() in runs[-1].out
        elif text.startswith("pytest"):
            env = {"OPENAI_BASE_URL": server.url}
            runs.append(project.pytest(*shlex.split(text)[1:], env=env, key="record" in text))
    assert [run.code for run in runs] == [0, 0, 1, 0]
    assert "billed $0.00\n" in runs[1].out and len(server.seen) == 2
    assert "no_false_success: " in runs[2].out and "no_unexpected_effects: " in runs[2].out
    assert 70 < int(re.search(r"(\d+) scenarios: ", runs[2].out)[1]) < 90
