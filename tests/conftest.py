import atexit
import gc
from contextlib import ExitStack
from pathlib import Path

import pytest
import trustme

import harness.runner.replay
from tests.support.inspected import inspected
from tests.support.server import Server

CHECKOUT = Path(__file__).resolve().parents[1]


def pytest_configure():
    """Spare the garbage collector most of its walks over the modules of the SDKs."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


@pytest.fixture(autouse=True)
def _no_young_garbage_of_earlier_tests():
    """The search for an agent's tools also sees functions that wait to be collected."""
    gc.collect(1)


@pytest.fixture(autouse=True, scope="session")
def _one_trusted_root(tmp_path_factory):
    """Every HTTP client loads the trusted roots, and the usual ones take longer than most runs."""
    path = tmp_path_factory.mktemp("roots") / "root.pem"
    trustme.CA().cert_pem.write_to_path(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(path))
        yield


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
