import pytest

from tests.support.server import Server


@pytest.fixture
def server():
    """A test sets `respond` before it calls."""
    with Server(None) as running:
        yield running
