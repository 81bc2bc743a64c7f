import subprocess

import pytest

import harness
from tests.cli.conftest import cli, model, project  # noqa: F401

ASK = """
import os, httpx, pytest

CLIENT = httpx.Client(verify=False)

def ask(*texts):
    said = []
    for text in texts:
        body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
        reply = CLIENT.post(os.environ["MODEL_URL"] + "/v1/chat/completions", json=body)
        said.append(reply.json()["choices"][0]["message"]["content"])
    return said
"""


@pytest.fixture
def record(cli, project):  # noqa: F811
    """Records `ask(*texts)` in this process, for the evals of the project to replay."""
    project.write("asking.py", ASK)
    exec(ASK, module := {})

    def record(name, *texts):
        with harness.Replay(name, record="all") as replay:
            replay.run(lambda: module["ask"](*texts))

    yield record
    module["CLIENT"].close()


@pytest.fixture
def git(project, monkeypatch):  # noqa: F811
    for name in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(name, raising=False)

    def git(*words):
        who = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        subprocess.run(["git", *who, *words], cwd=project.root, check=True, capture_output=True)

    git("init", "-b", "main")
    return git
