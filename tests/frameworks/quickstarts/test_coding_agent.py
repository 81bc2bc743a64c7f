"""The example of docs/coding-agents.md on mini-swe-agent, replayed in another checkout on another kernel."""

import shutil
from dataclasses import replace

import pytest

from tests.docs.pages import blocks
from tests.frameworks.quickstarts import catalog
from tests.frameworks.quickstarts.test_quickstarts import Project, programs_of
from tests.state.parts import tree

COMMANDS = [
    "pwd; ls -la; cat calc.py",
    "sed -i 's/a - b/a + b/' calc.py; mkdir notes; date > notes/fixed; ln -s calc.py sums.py",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]


def fix(seen):
    step = sum(message["role"] == "tool" for message in seen.json["messages"])
    return "", [("bash", {"command": f'echo shell >>"$TRACE"; {COMMANDS[step]}'})]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("setarch"), reason="It needs setarch to show another kernel.")
def test_the_fix_is_replayed_with_no_shell(tmp_path, serve):
    [framework] = [framework for framework in catalog.FRAMEWORKS if framework.name == "mini_swe_agent"]
    project = Project(replace(framework, script=fix), tmp_path, programs_of(framework), serve)
    [example] = blocks("docs/coding-agents.md", "python")
    (project.folder / "test_fix.py").write_text(example.text)
    pytest_command = ["python", "-m", "pytest", "test_fix.py"]

    project.run(*pytest_command, "--harness-record=all", f"--basetemp={tmp_path / 'recorded'}")
    assert project.bodies_that_ran() == ["shell"] * 3
    project.folder = project.folder.rename(tmp_path / "another-checkout")
    project.run("setarch", "--uname-2.6", *pytest_command, f"--basetemp={tmp_path / 'replayed'}")

    assert project.bodies_that_ran() == ["shell"] * 3
    recorded, replayed = (tree(tmp_path / name / "test_fix0") for name in ("recorded", "replayed"))
    assert replayed == recorded and "notes/fixed" in replayed
