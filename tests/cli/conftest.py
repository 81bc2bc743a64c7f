import sys

import pytest

import harness
from tests.support.cli import KEY, Done, Project, agent, shout


@pytest.fixture
def model(serve):
    return serve(shout)


@pytest.fixture
def project(tmp_path, model):
    return Project(tmp_path, model)


@pytest.fixture
def cli(project, monkeypatch, capsys):
    """The command in the test's own process, which saves a second each time. The agent is still a process."""
    import signal

    from harness.cli import main

    monkeypatch.chdir(project.root)
    monkeypatch.setenv("MODEL_URL", project.env["MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["harness", *map(str, words)])
        handler = signal.getsignal(signal.SIGTERM)
        try:
            with pytest.raises(SystemExit) as ended:
                main()
        finally:
            signal.signal(signal.SIGTERM, handler)
        return Done(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def demo(cli, project, model):
    """cassettes/demo.jsonl, of `agent("one", "two", "three")`, with the server gone."""
    with harness.Replay("demo", record="all") as replay:
        replay.run(agent("one", "two", "three"))
    model.close()
    return project / "cassettes/demo.jsonl"
