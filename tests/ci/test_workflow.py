"""What `harness init` writes: an eval that can fail, and a workflow whose shell steps run here."""

import json
import shutil
import sys

import pytest
import yaml

from tests.ci.shop import model as ask
from tests.ci.shop import save
from tests.docs.pages import ROOT

TEXT = (ROOT / "ci/github-workflow.yml").read_text("utf-8")
JOBS = yaml.safe_load(TEXT)["jobs"]
GH = """
import json, subprocess, sys
words, comments = sys.argv[1:], json.load(open("comments.json"))
if "--jq" in words:
    subprocess.run(["jq", "-r", words[-1], "comments.json"], check=True)
    sys.exit()
method, url, _, field = words[words.index("--method") + 1 :]
if method == "POST":
    assert url == "repos/shop/agent/issues/7/comments"
    comments.append({"id": len(comments), "user": {"login": "github-actions[bot]"}})
comment = comments[-1 if method == "POST" else int(url.removeprefix("repos/shop/agent/issues/comments/"))]
comment["body"] = open(field.removeprefix("body=@")).read()
json.dump(comments, open("comments.json", "w"))
"""


def run_step(project, job, name, **env):
    [step] = [step for step in JOBS[job]["steps"] if step.get("name", "").startswith(name)]
    assert env.keys() >= {name for name, value in step["env"].items() if "${{" in value}
    return project.run("bash", "-eo", "pipefail", "-c", step["run"], env=step["env"] | env)


def test_init_writes_the_workflow_once(cli, project):
    cli("init").exits(0)
    assert (project / ".github/workflows/evals.yml").read_text() == TEXT
    project.write(".github/workflows/evals.yml", "mine")
    cli("init", "--name", "other").exits(0)
    assert (project / ".github/workflows/evals.yml").read_text() == "mine"


def test_no_shell_gets_an_expression_and_the_job_that_writes_runs_no_foreign_code():
    assert "pull_request_target" not in TEXT and "secrets." not in TEXT.partition("\nname:")[2]
    assert not [step for job in JOBS.values() for step in job["steps"] if "${{" in step.get("run", "")]
    assert [name for name, job in JOBS.items() if "permissions" in job] == ["comment"]
    assert not [step for step in JOBS["comment"]["steps"] if "checkout" in step.get("uses", "")]
    assert "head.repo.full_name == github.repository" in JOBS["comment"]["if"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("jq"), reason="the stand-in for gh needs jq")
def test_the_review_is_one_comment_that_is_updated(project, git):
    save(project, "a", ask("one"))
    git("add", ".")
    git("commit", "-m", "first")
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    save(project, "a", ask("one"), output="$(touch ran) `touch ran`")
    project.write("bin/gh", f"#!{sys.executable}\n{GH}").chmod(0o755)
    others = [
        {"id": 0, "user": {"login": "ann"}, "body": "<!-- replay-harness review --> is what I quote"},
        {"id": 1, "user": {"login": "github-actions[bot]"}, "body": "Coverage is 90%."},
    ]
    project.write("comments.json", json.dumps(others))

    def post():
        path = f"{project / 'bin'}:{project.env['PATH']}"
        github = {"GH_TOKEN": "", "ISSUES": "repos/shop/agent/issues", "NUMBER": "7", "RUN_URL": "/runs/1"}
        run_step(project, "comment", "Post", PATH=path, **github).exits(0)
        *rest, ours = json.loads((project / "comments.json").read_text())
        assert rest == others
        return ours["body"]

    assert "could not be reviewed" in post()
    run_step(project, "review", "Review", BASE="main", GITHUB_STEP_SUMMARY="summary.md").exits(0)
    comment = post()
    assert "$(touch ran)" in comment and (project / "summary.md").read_text() in comment
    assert not (project / "ran").exists()


@pytest.mark.slow
def test_the_first_eval_fails_a_wrong_answer_and_passes_in_the_workflow(cli, project, git):
    cli("init", "--agent", "client:ask", "--task", "hello", "--found", "HELLO").exits(0)
    cli("init", "--agent", "client:ask", "--task", "hello", "--found", "BYE", "--name", "wrong").exits(0)
    cli("init", "--agent", "client:ask", "--task", "", "--name", "silent").exits(0)
    out = project.pytest("--harness-record=missing", key=True).exits(1).out
    assert "2 failed, 1 passed" in out and "BYE" in out and "gave no answer" in out

    for name in ("wrong", "silent"):
        (project / f"evals/test_{name}.py").unlink()
    git("add", "cassettes/agent.jsonl")
    git("commit", "-m", "first")
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p harness"}
    done = run_step(project, "replay", "Replay", BASE="main", SHARD="1", SHARDS="1", **plugins).exits(0)
    assert "effects 0" in done.out and (project / "viewer.html").exists()
