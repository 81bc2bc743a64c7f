"""Manages the temporary CA that agents are told to trust, and the root certificates that the user trusts."""

import functools
import os
import shutil
import ssl
import tempfile
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import FileError
from harness.core.lazy import lazy_regex
from harness.taps.inside.touch_detection.origins import ROOTS_VARIABLES

if TYPE_CHECKING:
    import trustme

_CERTIFICATE = lazy_regex(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----[^-]+-----END \1-----")
_HASHED_NAME = lazy_regex(r"[0-9a-f]{8}\.\d+")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_authorities: dict[str, "trustme.CA"] = {}


def _authority() -> "trustme.CA":
    """Return this process's CA. It is made once, since keys are slow to make, and its key stays in memory."""
    if not _authorities:
        import trustme

        # Threads that race here must agree on one CA, and a lock would not survive a fork.
        _authorities.setdefault("ours", trustme.CA(organization_name="replay-harness", path_length=0))
    return _authorities["ours"]


def authority_certificate() -> bytes:
    """Return the temporary CA's certificate, as PEM."""
    return _authority().cert_pem.bytes()


@functools.lru_cache(maxsize=256)
def server_context_for(host: str) -> ssl.SSLContext:
    """Return a TLS context that presents a certificate for `host`, signed by the temporary CA.

    Raises ValueError if a certificate cannot hold that name.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # A client on a raw socket may have looked up one of these names and connected to another.
    names = _LOOPBACK_NAMES if host in _LOOPBACK_NAMES else (host,)
    _authority().issue_cert(*names).configure_cert(context)
    # h2 is offered last, so only a client that speaks nothing else gets it. The proxy can then explain why
    # that client is refused.
    context.set_alpn_protocols(["http/1.1", "h2"])
    return context


class TrustStore:
    """The user's root certificates, and the bundle files that tell a child process what to trust."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._lock = threading.Lock()
        self._folder: Path | None = None
        self._remove: weakref.finalize[[Path, int], TrustStore] | None = None
        self._closed = False
        self.unreadable: list[str] = []
        """The paths of the user's root certificates that `context` could not load."""

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        """The TLS context that verifies real servers against the user's root certificates."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # curl and newer Pythons do the same.
        context.set_alpn_protocols(["http/1.1"])
        for path in self._roots():
            try:
                if path.is_dir():
                    context.load_verify_locations(capath=path)
                else:
                    context.load_verify_locations(cafile=path)
            except OSError:
                self.unreadable.append(str(path))
        return context

    def bundle(self, with_roots: bool) -> str:
        """Return the path of a file with the temporary CA's certificate, and the user's roots if asked."""
        with self._lock:
            if self._closed:
                return os.devnull
            try:
                path = self._ensure_folder() / ("ca-and-roots.pem" if with_roots else "ca.pem")
                if not path.exists():
                    roots = self._root_certificates() if with_roots else []
                    draft = path.with_suffix(".draft")
                    draft.write_bytes(b"\n".join([_authority().cert_pem.bytes().strip(), *roots, b""]))
                    draft.replace(path)
            except OSError as error:
                raise FileError(
                    f"Cannot write the proxy's CA certificate: {error}. "
                    "Free some space, or set TMPDIR to a folder that can be written to."
                ) from error
            return str(path)

    def close(self) -> None:
        """Delete the bundle files."""
        with self._lock:
            self._closed = True
            if self._remove is not None:
                self._remove()

    def _ensure_folder(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="harness-ca-"))
            self._remove = weakref.finalize(self, _remove_folder, self._folder, os.getpid())
        return self._folder

    def _roots(self) -> list[Path]:
        names = []
        for variable in ROOTS_VARIABLES:
            value = self._environment.get(variable, "")
            if variable == "SSL_CERT_DIR":
                names += value.split(os.pathsep)
            else:
                names.append(value)
        if not any(names):
            names = _default_roots()
        names.append(self._environment.get("NODE_EXTRA_CA_CERTS", ""))
        return list(dict.fromkeys(Path(os.path.realpath(name)) for name in names if name))

    def _root_certificates(self) -> list[bytes]:
        """Return only the certificates in the user's files, since a PEM file may hold a private key too."""
        found: dict[bytes, bytes] = {}
        for root in self._roots():
            files = [root]
            with suppress(OSError):  # OpenSSL skips unreadable roots too, so the agent sees no difference.
                if root.is_dir():
                    files = sorted(file for file in root.glob("*") if _HASHED_NAME.fullmatch(file.name))
            for file in files:
                with suppress(OSError):
                    for match in _CERTIFICATE.finditer(file.read_bytes()):
                        found[b"".join(match[0].split())] = match[0]
        return list(found.values())


def _default_roots() -> list[str]:
    # `cafile` and `capath` are avoided: they follow environment variables that the run may have changed.
    system = ssl.get_default_verify_paths()
    names = [system.openssl_cafile, system.openssl_capath]
    with suppress(ImportError):
        import certifi

        names.append(certifi.where())
    return [name for name in names if os.path.exists(name)]


def _remove_folder(folder: Path, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork that exits must leave its parent's files alone.
        shutil.rmtree(folder, ignore_errors=True)
