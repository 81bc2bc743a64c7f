import pytest


@pytest.fixture
def url(serve):
    """A server that answers every request in the same way."""
    return serve(lambda _: {"status": "running"}).url
