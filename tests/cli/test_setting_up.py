import sys
import tomllib

import pytest

from tests.support.cli import PRICED, agent, finish


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("patient", None)


@pytest.mark.slow
def test_init_writes_an_eval_that_records_and_replays(cli, project, model):
    before = b'[project]\r\nname = "shop"'
    (project / "pyproject.toml").write_bytes(before)
    cli("init", "--agent", "client:ask", "--task", 'say "hi" {x}\n', "--reads", "GET */orders").exits(0)
    after = (project / "pyproject.toml").read_bytes()
    assert after.startswith(before) and after.count(b"\n") == after.count(b"\r\n")
    assert tomllib.loads(after.decode())["tool"]["harness"]["max_calls"] == 200

    # The scripted model has no known price.
    assert "unknown" in project.pytest("--harness-record=missing", key=True).exits(0).out
    model.close()
    assert "1 passed" in project.pytest().exits(0).out
    assert model.seen[0].json["messages"][0]["content"] == 'say "hi" {x}\n'


def test_init_replaces_nothing(cli, project):
    cli("init", "--", "node", "my agent.js").exits(0)
    first = (project / "evals/test_agent.py").read_text()
    assert 'COMMAND = ["node", "my agent.js"]' in first
    cli("init").refuses("there already", "--name")
    assert "task()" in cli("init", "--name", "other").exits(0).err
    compile((project / "evals/test_other.py").read_text(), "other", "exec")
    assert (project / "evals/test_agent.py").read_text() == first
    assert (project / "pyproject.toml").read_text() == PRICED


@pytest.mark.parametrize(
    "words", [("--agent", "agent.py"), ("--name", "../up"), ("--task", "x"), ("--reads", "a:b", "--", "node")]
)
def test_init_refuses_bad_input_and_writes_nothing(cli, project, words):
    cli("init", *words).refuses()
    assert not (project / "evals").exists()


def test_init_leaves_a_damaged_project_file_alone(cli, project):
    project.write("pyproject.toml", "[project")
    cli("init").refuses("pyproject.toml")
    assert not (project / "evals").exists()


def test_doctor_sees_a_captured_call_and_pays_nothing(cli, model):
    assert "Captured: model call POST" in cli("doctor", "--", *agent("one")).exits(0).out
    assert model.seen == []


@pytest.mark.slow
def test_doctor_names_a_client_that_goes_round_the_proxy(project, model):
    port = int(model.url.rpartition(":")[2])
    project.write(
        "round.py",
        f"import socket, time\nkept = socket.create_connection(('127.0.0.1', {port}))\ntime.sleep(99)",
    )
    # In a process of its own, since the doctor takes any port of its own process for the proxy's.
    command = ("harness", "doctor", "--timeout", 2, "--", sys.executable, "-IS", "round.py")
    done = finish(project.start(*command, env={"HARNESS_KERNEL_GUARD": "off"}))
    assert f"127.0.0.1:{port} directly" in done.exits(1).out
    assert "There is no kernel guard" in done.out
    assert "With -I, -S, Python does not load" in done.out and "ended after 2 s" in done.out


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return 'cached'", "either it made no call"),
        ("raise KeyError('MY_KEY')", "Before any call, the agent raised KeyError: 'MY_KEY'"),
        ("socket.create_connection(('127.0.0.1', int(port))).sendall(b'\\0\\1 \\n\\n')", "127.0.0.1"),
    ],
)
def test_doctor_says_why_a_function_has_no_traffic(cli, project, model, body, words):
    project.write("patient.py", f"import socket\ndef act(port):\n    {body}")
    assert (
        words in cli("doctor", "--agent", "patient:act", "--task", model.url.rpartition(":")[2]).exits(1).out
    )


def test_doctor_checks_the_project(cli, project, monkeypatch):
    assert "No agent was run" in cli("doctor").exits(0).out
    project.write("cassettes/torn.jsonl", "{")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:harness")
    out = cli("doctor").exits(1).out
    assert "torn.jsonl" in out and "switches the plugin off" in out
    project.write("pyproject.toml", "[tool.harness]\nvolatil = []")
    assert "Did you mean volatile?" in cli("doctor").exits(1).out
