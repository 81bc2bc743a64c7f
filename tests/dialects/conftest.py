import pytest
import trustme

from tests.support.server import Server


@pytest.fixture
def server():
    """A test sets `respond` before it calls."""
    with Server(None) as running:
        yield running


@pytest.fixture(scope="session")
def _one_root(tmp_path_factory):
    path = tmp_path_factory.mktemp("roots") / "root.pem"
    trustme.CA().cert_pem.write_to_path(path)
    return str(path)


@pytest.fixture(autouse=True)
def _few_roots(_one_root, monkeypatch):
    """Every SDK client loads the trusted roots, which would take most of these tests' time."""
    monkeypatch.setenv("SSL_CERT_FILE", _one_root)
