"""The ways to install: each in a new environment, with only the declared dependencies. They need an index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import Project, agent, shout

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[1]
# Copied before a fixture replaces the trusted roots, which the index needs. A git hook's GIT_DIR and
# GIT_INDEX_FILE would lead git back to the checkout.
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
EVAL = """
from client import ask

def test_asks(replay):
    run = replay.run(lambda: ask("one"))
    run.expect.found(["ONE"]).output_equals("ONE").output_matches({"type": "string"})
"""


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=VARIABLES, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def uv(*words, cwd):
    run(sys.executable, "-m", "uv", "--quiet", *words, cwd=cwd)


def wheel(source):
    uv("build", "--wheel", "--python", sys.executable, cwd=source)
    return str(next(source.glob("dist/*.whl")))


def repository(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    run("git", *author, "commit", "--no-verify", "--message=copy", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    "package",
    [wheel, pytest.param(repository, marks=pytest.mark.skipif(not shutil.which("git"), reason="no git"))],
)
def test_a_new_environment_records_and_replays(tmp_path, serve, package):
    source, python = tmp_path / "source", tmp_path / "venv/bin/python"
    shutil.copytree(CHECKOUT / "harness", source / "harness", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    uv("venv", "--python", sys.executable, "venv", cwd=tmp_path)
    extras = ["pytest"] if package is wheel else []  # The command must work without it.
    uv("pip", "install", "--python", python, "-c", "constraints.txt", package(source), *extras, cwd=CHECKOUT)

    # What is not Python, such as a page's template, is the first thing that a build leaves out.
    installed = next(tmp_path.glob("venv/lib/*/site-packages/harness"))
    wanted = [path.relative_to(source / "harness") for path in (source / "harness").rglob("*")]
    assert [path for path in wanted if not (installed / path).exists()] == []
    shutil.rmtree(source)

    model = serve(shout)
    project = Project(tmp_path / "project", model, python=python)
    project.env.pop("PYTHONPATH", None)
    command = ["python", *agent("one", "two")[1:]]
    project.record("demo", command).exits(0)
    if extras:
        project.write("test_asks.py", EVAL)
        project.pytest("--harness-record=all", plugins=None, key=True).exits(0)
    model.close()

    assert project.replay("demo", command).exits(0).out == "ONE\nTWO\n"
    assert "2 exchanges" in project.harness("show", "demo").exits(0).out
    if extras:
        assert "billed $0.00\n" in project.pytest(plugins=None).exits(0).out
