import os

import pytest
import trustme


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    """The machine's own proxy and roots must not steer these tests."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE", "_CA_CERTS")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture
def cassette(tmp_path):
    return tmp_path / "c.jsonl"


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    """For a loopback server, from a CA that the user trusts."""
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "roots.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "roots.pem"))
    return ca.issue_cert("127.0.0.1", "localhost", "site.invalid")
