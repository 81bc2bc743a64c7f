"""Versions below which a dependency or a GitHub action is known not to work."""

import re
import tomllib

from packaging.requirements import Requirement

from tests.docs.pages import ROOT

FIRST_ON_NODE_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "download-artifact": 7}


def test_the_deepdiff_that_needs_numpy_is_not_allowed():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    [deepdiff] = [Requirement(line) for line in required if line.startswith("deepdiff")]
    assert "8.0.0" not in deepdiff.specifier


def test_the_workflow_uses_no_action_on_node_20():
    used = re.findall(r"uses: actions/(\S+)@v(\d+)", (ROOT / "ci/github-workflow.yml").read_text("utf-8"))
    assert {name for name, _ in used} == FIRST_ON_NODE_24.keys()
    assert [name for name, major in used if int(major) < FIRST_ON_NODE_24[name]] == []
