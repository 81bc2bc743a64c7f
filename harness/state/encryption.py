"""Encrypts what is stored of watched files and rows, with a key that is kept outside the project.

Revert needs the exact earlier contents, so they cannot be redacted. Encrypting them keeps a watched secret
out of anything that takes the project's folder along, such as a CI artifact or a container image.
"""

import functools
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import FileError

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers import CipherContext

_KEY_SIZE = 32
_NONCE_SIZE = 16


class Key:
    """The user's key. It hides contents and does not sign them: each copy is checked against its digest."""

    def __init__(self, path: Path, secret: bytes) -> None:
        self.path, self._secret = path, secret
        self.id = hashlib.sha256(secret).hexdigest()[:8]

    def encrypt(self, data: Iterable[bytes]) -> Iterator[bytes]:
        """Yield a nonce, and then each chunk encrypted."""
        nonce = secrets.token_bytes(_NONCE_SIZE)
        yield nonce
        yield from map(self._stream(nonce).update, data)

    def decrypt(self, data: Iterable[bytes]) -> Iterator[bytes]:
        """Reverse `encrypt`. The first chunk must hold all of the nonce."""
        chunks = iter(data)
        first = next(chunks, b"")
        stream = self._stream(first[:_NONCE_SIZE].ljust(_NONCE_SIZE))
        yield stream.update(first[_NONCE_SIZE:])
        yield from map(stream.update, chunks)

    def _stream(self, nonce: bytes) -> "CipherContext":
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        return Cipher(algorithms.AES(self._secret), modes.CTR(nonce)).encryptor()


def users_key() -> Key:
    """Return this user's key, and create it on first use."""
    folder = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return _key_at(Path(folder, "replay-harness", "state.key"))


@functools.cache
def _key_at(path: Path) -> Key:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A link fails if another process has been quicker, where a rename would replace its key.
            with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
                file.write(secrets.token_bytes(_KEY_SIZE))
                file.flush()
                os.fsync(file.fileno())
                os.link(file.name, path)
        secret = path.read_bytes()
    except OSError as error:
        raise FileError(
            f"`watch` encrypts its copies, and cannot keep the key in {path}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder outside the project that you can write to."
        ) from None
    if len(secret) != _KEY_SIZE:
        raise FileError(f"The key {path} is damaged. Restore it, or delete it and give up earlier snapshots.")
    return Key(path, secret)
