"""Stores copies of watched contents. Each distinct content is stored once, under its SHA-256.

A copy is encrypted, and its file's name ends with the id of the key. Format 1 stored copies as they were.
"""

import functools
import hashlib
import json
import os
import secrets
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.state.encryption import Key, users_key
from harness.store.lines import display_path, writing

_CHUNK_SIZE = 1 << 20


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield a file's contents in chunks of 1 MiB."""
    return iter(lambda: file.read(_CHUNK_SIZE), b"")


def digest_of(data: Iterable[bytes]) -> str:
    """Return the SHA-256 of some chunks of data, in hex."""
    digest = hashlib.sha256()
    for chunk in data:
        digest.update(chunk)
    return digest.hexdigest()


class Copies:
    """The store of copies in a project's state folder, which all of its processes share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents = os.path.join(folder, "contents")
        self._release: Callable[[], object] | None = None

    @functools.cached_property
    def key(self) -> Key:
        """The key that new copies are encrypted with."""
        return users_key()

    def prepare(self) -> None:
        """Create the folder, and stop other processes from removing any copy until `release`.

        A copy is added before the snapshot that refers to it is written, so it could look unused.
        """
        with writing(self.folder):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            os.makedirs(self._contents, exist_ok=True)
            if self._release is None and (lock := _lock(self.folder, exclusive=False)) is not None:
                self._release = weakref.finalize(self, os.close, lock)

    def release(self) -> None:
        """Allow other processes to remove unused copies again."""
        if self._release is not None:
            self._release()
            self._release = None

    @contextmanager
    def try_exclusive_lock(self) -> Iterator[bool]:
        """Yield whether no process is using the copies. If so, none can start until the block ends."""
        lock = _lock(self.folder, exclusive=True)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def keep_only(self, digests: Container[str]) -> None:
        """Remove every copy whose digest is not in `digests`."""
        for name in os.listdir(self._contents):
            if name.partition(".")[0] not in digests:
                os.unlink(os.path.join(self._contents, name))

    def has(self, digest: str) -> bool:
        """Return whether there is a copy with this digest."""
        return os.path.exists(self._path(digest)) or os.path.exists(os.path.join(self._contents, digest))

    def add(self, data: Iterable[bytes]) -> str:
        """Store some chunks of data as one copy, and return its digest."""
        temporary = os.path.join(self._contents, f"new-{secrets.token_hex(8)}")
        digest = hashlib.sha256()

        def hashed(chunk: bytes) -> bytes:
            digest.update(chunk)
            return chunk

        with writing(self.folder):
            try:
                with open(temporary, "xb") as file:
                    file.writelines(self.key.encrypt(map(hashed, data)))
                os.replace(temporary, self._path(digest.hexdigest()))
            except BaseException:
                Path(temporary).unlink(missing_ok=True)
                raise
        return digest.hexdigest()

    def add_small(self, data: bytes) -> str:
        """Store data that fits in memory. Finding an existing copy is faster than writing it again."""
        digest = digest_of([data])
        with suppress(OSError), open(self._path(digest), "rb") as file:
            if b"".join(self.key.decrypt([file.read()])) == data:
                return digest
        return self.add([data])

    def read(self, digest: str) -> Iterator[bytes]:
        """Yield a copy in chunks. If it does not match its digest, raise a FileError after the last chunk."""
        plain, actual = Path(self._contents, digest), hashlib.sha256()
        path = plain if plain.exists() else Path(self._path(digest))
        try:
            with path.open("rb") as file:
                for chunk in read_chunks(file) if path is plain else self.key.decrypt(read_chunks(file)):
                    actual.update(chunk)
                    yield chunk
        except OSError as error:
            raise FileError(f"The copy {display_path(path)} cannot be read: {error.strerror}.") from None
        if actual.hexdigest() != digest:
            raise FileError(f"The copy {display_path(path)} is damaged.")

    def add_json(self, value: Json) -> str:
        """Store a value as JSON, and return its digest."""
        return self.add_small(json.dumps(value, separators=(",", ":")).encode())

    def read_json(self, digest: str) -> Json:
        """Return a value that `add_json` stored."""
        return json.loads(b"".join(self.read(digest)))

    def now(self) -> int:
        """Return the file system's current time in nanoseconds. A test may have frozen Python's clocks."""
        with writing(self.folder):
            os.utime(self.folder)
            return os.stat(self.folder).st_ctime_ns

    def _path(self, digest: str) -> str:
        return os.path.join(self._contents, f"{digest}.{self.key.id}")


def _lock(folder: Path, *, exclusive: bool) -> int | None:
    """Return a descriptor that holds the lock on the copies, or None if it cannot be had.

    This uses `flock` because filelock has no shared locks. Where `flock` is missing, no copy is ever removed.
    """
    try:
        import fcntl
    except ImportError:
        return None
    descriptor = os.open(folder / "copies.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
