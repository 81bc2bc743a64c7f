"""Records, replays and sweeps a quick-start agent on each framework, with no tool declared.

Each agent runs in a copy of project/, in its framework's environment. `ci/frameworks` builds those, and names
their folder in FRAMEWORK_ENVIRONMENTS. Once that is set, a missing environment is a failure.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from tests.frameworks.quickstarts import catalog, model
from tests.support.server import Answer

SAMPLE = 12
"""The scenarios of a sweep, unless FRAMEWORK_SWEEP is `whole`."""
RECORD = "evals.py::test_refund --harness-record=all"
REPLAY = "evals.py --tb=short --harness-json=results.json"

DUMMY_KEYS = {
    "ANTHROPIC_API_KEY": "anthropic-key-for-the-scripted-model",
    "AWS_ACCESS_KEY_ID": "aws-id-for-the-scripted-model",
    "AWS_SECRET_ACCESS_KEY": "aws-key-for-the-scripted-model",
    "GOOGLE_API_KEY": "google-key-for-the-scripted-model",
    "OPENAI_API_KEY": "openai-key-for-the-scripted-model",
}
# These switch off telemetry, version checks, downloads and cloud metadata look-ups.
OFFLINE = {
    "AGNO_TELEMETRY": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_TRACKING": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NO_GCE_CHECK": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


class Project:
    """A user's project with one agent, and a model that answers only until the agent is recorded."""

    def __init__(self, framework, folder, programs, serve):
        self.folder = folder / "project"
        self.late_requests = []
        self._script = framework.script
        self._cassette = self.folder / "cassettes" / "refund.jsonl"
        shutil.copytree(catalog.HERE / "project", self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        (self.folder / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
        if framework.environment == "node":
            (self.folder / "node_modules").symlink_to(catalog.NODE / "node_modules")
        self.command = [*framework.command, model.TASK] if framework.command else []
        settings = {
            "command": self.command,
            "module": f"on_{framework.name}",
            "task": model.TASK,
            "reads": framework.reads,
            "effect": framework.effect,
            "times": framework.times,
            "sweep": {} if os.environ.get("FRAMEWORK_SWEEP") == "whole" else {"budget": SAMPLE},
        }
        (self.folder / "settings.json").write_text(json.dumps(settings))
        (folder / "home").mkdir()
        self._trace = folder / "trace"
        self._trace.touch()
        url = serve(self._answer).url
        # Nothing else is inherited, so no real key, proxy or cache of the developer's can be used.
        self._variables = {
            **DUMMY_KEYS,
            **OFFLINE,
            "ANTHROPIC_BASE_URL": url,
            "AWS_ENDPOINT_URL": url,
            "GOOGLE_GEMINI_BASE_URL": url,
            "OPENAI_API_BASE": f"{url}/v1",
            "OPENAI_BASE_URL": f"{url}/v1",
            "HOME": str(folder / "home"),
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-q -p harness",
            "TRACE": str(self._trace),
        }

    def _answer(self, seen):
        if self._cassette.exists():
            self.late_requests.append(seen.path)
            return Answer("The model is switched off.", status=400)
        return model.answer(self._script, seen)

    def run(self, *words, exit_codes=(0,)):
        """Run a program of the environment. What it writes is shown if the test fails."""
        run = partial(subprocess.run, cwd=self.folder, env=self._variables, stdin=subprocess.DEVNULL)
        done = run(words, stdout=subprocess.PIPE, text=True, timeout=1800)
        print(done.stdout)
        assert done.returncode in exit_codes
        return done.stdout

    def bodies_that_ran(self):
        return self._trace.read_text().split()

    def results(self):
        path = self.folder / "results.json"
        assert path.exists(), "The recording failed. See the captured output."
        return json.loads(path.read_text())


def programs_of(framework):
    """The folder with the environment's `python` and `harness`."""
    environments = os.environ.get("FRAMEWORK_ENVIRONMENTS")
    if environments is None:
        pytest.skip("The frameworks need environments of their own. Run ci/frameworks.")
    if framework.environment in ("main", "node"):
        return Path(sys.executable).parent
    programs = Path(environments) / framework.environment / "bin"
    assert (programs / "harness").exists(), f"{programs} has no harness. Run ci/frameworks."
    return programs


@pytest.mark.slow
@pytest.mark.parametrize("framework", catalog.FRAMEWORKS, ids=lambda framework: framework.name)
def test_nothing_real_runs_after_the_recording(framework, tmp_path, serve):
    project = Project(framework, tmp_path, programs_of(framework), serve)
    sessions = [RECORD, REPLAY]
    if project.command:
        assert "receipt-5512" in project.run("harness", "record", "refund", "--", *project.command)
        assert "receipt-5512" in project.run("harness", "replay", "refund", "--", *project.command)
        sessions = [REPLAY]
    # A scenario fails if the framework mishandles its fault, which is no failure of the harness.
    project.run("python", "sessions.py", *sessions, exit_codes=(0, 1))

    assert project.bodies_that_ran() == ["get_order", "refund"]
    assert project.late_requests == []
    results = project.results()
    outcomes = {test["id"]: test["outcome"] for test in results["tests"]}
    assert outcomes["evals.py::test_refund"] == outcomes["evals.py::test_faults[clean]"] == "passed"
    assert results["totals"]["billed_usd"] == 0
    [sweep] = results["sweeps"]
    assert sweep["problems"] == []
    assert sweep["totals"]["scenarios"] >= SAMPLE
    assert sweep["totals"]["pass"] > 1
    assert [scenario for scenario in sweep["scenarios"] if failed_for_no_check(scenario)] == []


def failed_for_no_check(scenario):
    """Whether the scenario failed for another reason than a finding, such as a blocked connection."""
    return scenario["verdict"] == "fail" and not scenario["failed_checks"]


def test_the_support_table_is_current():
    assert catalog.documented() == catalog.table(), "Run: python -m tests.frameworks.quickstarts.catalog"


def test_every_agent_is_in_the_catalog():
    listed = {
        framework.command[-1] if framework.command else f"on_{framework.name}.py"
        for framework in catalog.FRAMEWORKS
    }
    assert {path.name for path in (catalog.HERE / "project").glob("on_*")} <= listed
