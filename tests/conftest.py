from contextlib import ExitStack
from pathlib import Path

import pytest

import harness.runner.replay
from tests.support.inspected import inspected
from tests.support.server import Server

CHECKOUT = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def _journals_outside_the_checkout(tmp_path, monkeypatch):
    """A `Replay` that would take this checkout for the user's project gets the test's folder instead."""
    find_root = harness.runner.replay.find_root

    def root(start):
        found = find_root(start)
        return tmp_path if found.resolve() == CHECKOUT else found

    monkeypatch.setattr(harness.runner.replay, "find_root", root)


@pytest.fixture(autouse=True, scope="session")
def _key_outside_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("user-state")))
        yield


@pytest.fixture
def serve():
    """Starts loopback servers that last as long as the test."""
    with ExitStack() as stack:
        yield lambda respond: stack.enter_context(Server(respond))


class Tape:
    """One cassette. Each run gets a `Replay` of its own, as it would in another process."""

    def __init__(self, path):
        self.path = path

    def replay(self, agent, **options):
        with inspected(self.path, **options) as replay:
            return replay.run(agent)

    def record(self, agent, **options):
        return self.replay(agent, record="all", **options)

    def round_trip(self, agent, **options):
        recorded, replayed = self.record(agent, **options), self.replay(agent, **options)
        assert replayed.output == recorded.output
        assert replayed.evidence == "recorded"
        return replayed

    def miss(self, agent, **options):
        with pytest.raises(harness.Mismatch) as caught:
            self.replay(agent, **options)
        return str(caught.value)


@pytest.fixture
def tape(tmp_path):
    return Tape(tmp_path / "c.jsonl")
