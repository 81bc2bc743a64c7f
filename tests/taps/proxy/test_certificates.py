"""The bundle of certificates that a child is told to trust."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from harness import FileError
from harness.taps.proxy.certificates import TrustStore, authority_certificate


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR"])
def test_roots_that_cannot_be_read_are_skipped_and_named(tmp_path, variable):
    path = str(tmp_path.resolve() / ("x" * 300))  # Unlike a locked folder, this name stops root too.
    with closing(TrustStore({variable: path})) as store:
        assert Path(store.bundle(with_roots=True)).read_bytes() == authority_certificate()
        assert store.context.get_ca_certs() == []
        assert store.unreadable == [path]


def test_a_bundle_that_cannot_be_written_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(FileError, match=r"Cannot write the proxy's CA certificate.*TMPDIR"):
        TrustStore({}).bundle(with_roots=False)
