import pytest

import harness
from tests.refresh.store import PRICES, Store


@pytest.fixture
def store(serve):
    return Store(serve)


@pytest.fixture
def run(tape, store):
    """Makes one run in a record mode. `store.calls()` then gives the real calls of that run alone."""

    def make(record, agent, **options):
        store.calls()
        with harness.Replay(tape.path, record=record, prices=PRICES, **options) as replay:
            return replay.run(agent)

    return make
