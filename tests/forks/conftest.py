import pytest

import harness
from tests.cli.conftest import cli, demo, model, project  # noqa: F401
from tests.forks import shop


@pytest.fixture
def script():
    return shop.Model()


@pytest.fixture
def upstream(serve, script):
    return serve(script)


@pytest.fixture
def task(upstream):
    return lambda: shop.settle(upstream.url)


@pytest.fixture
def recorded(tmp_path, upstream, task):
    """A Replay of five steps: model, get_order, model, refund, model. Each model call costs $0.002."""
    path = tmp_path / "cassettes/shop.jsonl"
    with harness.Replay(path, record="all", **shop.OPTIONS) as replay:
        replay.run(task)
    upstream.seen.clear()
    shop.RAN.clear()
    with harness.Replay(path, **shop.OPTIONS) as replay:
        yield replay
