import pytest

from evals.frameworks.till import TASK
from harness import Replay
from tests.frameworks.agents import module, tools
from tests.frameworks.provider import roots, scripted
from tests.support.inspected import inspected


class Bench:
    """Records each set-up once, and replays it with nothing listening."""

    def __init__(self, folder, monkeypatch):
        self._folder, self._monkeypatch = folder, monkeypatch

    def ask(self, framework, fault, *more, fixed=False, host="own", stream=False, task=TASK):
        ask = module(framework).ask_carefully if fixed else module(framework).ask
        name = f"{stream}-{task == TASK}"
        return self.run(framework, fault, name, lambda: ask(task, *more, stream=stream), fixed, host)

    def run(self, framework, fault, name, agent, fixed=False, host="own", **options):
        path, declared = self._folder / f"{framework}-{name}-{fixed}-{host}.jsonl", tools(framework, fixed)
        if not path.exists():
            with scripted(host), Replay(path, record="all", **declared) as replay:
                replay.run(agent)
        self._monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
        if host == "custom":
            self._monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
        with inspected(path, **declared) as replay:
            return replay.run(agent, faults=[fault] if fault else [], then="retry", **options)


@pytest.fixture(autouse=True)
def _no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


@pytest.fixture(scope="session")
def framework_cassettes(tmp_path_factory):
    return tmp_path_factory.mktemp("frameworks")


@pytest.fixture
def bench(framework_cassettes, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", roots())
    return Bench(framework_cassettes, monkeypatch)
