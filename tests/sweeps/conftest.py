import pytest

from tests.sweeps.shop import Counter, Shop


@pytest.fixture
def shop(serve):
    return serve(Shop())


@pytest.fixture
def counter(tmp_path, shop):
    return Counter(tmp_path, shop)
