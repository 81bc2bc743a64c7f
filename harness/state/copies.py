"""Copies of contents, each stored once under its SHA-256."""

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
from harness.store.lines import shown, writing

_PIECE = 1 << 20


def pieces(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(_PIECE), b"")


def digest_of(data: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in data:
        digest.update(piece)
    return digest.hexdigest()


class Copies:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._contents = os.path.join(folder, "contents")
        self._release: Callable[[], object] | None = None

    def prepare(self) -> None:
        """From now until `release`, no process removes a copy: a snapshot names its own only later."""
        with writing(self.folder):
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)  # Copies are not redacted.
            os.makedirs(self._contents, exist_ok=True)
            if self._release is None and (lock := _lock(self.folder, alone=False)) is not None:
                self._release = weakref.finalize(self, os.close, lock)

    def release(self) -> None:
        if self._release is not None:
            self._release()
            self._release = None

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Says whether nobody is using the copies. If so, nobody begins to until the block ends."""
        lock = _lock(self.folder, alone=True)
        try:
            yield lock is not None
        finally:
            if lock is not None:
                os.close(lock)

    def keep_only(self, digests: Container[str]) -> None:
        for name in os.listdir(self._contents):
            if name not in digests:
                os.unlink(os.path.join(self._contents, name))

    def has(self, digest: str) -> bool:
        return os.path.exists(os.path.join(self._contents, digest))

    def add(self, data: Iterable[bytes]) -> str:
        fresh = os.path.join(self._contents, f"new-{secrets.token_hex(8)}")
        digest = hashlib.sha256()
        with writing(self.folder):
            try:
                with open(fresh, "xb") as file:
                    for piece in data:
                        digest.update(piece)
                        file.write(piece)
                os.replace(fresh, os.path.join(self._contents, digest.hexdigest()))
            except BaseException:
                Path(fresh).unlink(missing_ok=True)
                raise
        return digest.hexdigest()

    def add_small(self, data: bytes) -> str:
        """Reading a copy that is there already costs less than writing it again."""
        digest = digest_of([data])
        with suppress(OSError), open(os.path.join(self._contents, digest), "rb") as file:
            if file.read() == data:
                return digest
        return self.add([data])

    def read(self, digest: str) -> Iterator[bytes]:
        """Raises after the last piece if the copy is not what was stored."""
        path, actual = Path(self._contents, digest), hashlib.sha256()
        try:
            with path.open("rb") as file:
                for piece in pieces(file):
                    actual.update(piece)
                    yield piece
        except OSError as error:
            raise FileError(f"The copy {shown(path)} cannot be read: {error.strerror}.") from None
        if actual.hexdigest() != digest:
            raise FileError(f"The copy {shown(path)} is damaged.")

    def add_json(self, value: Json) -> str:
        return self.add_small(json.dumps(value, separators=(",", ":")).encode())

    def read_json(self, digest: str) -> Json:
        return json.loads(b"".join(self.read(digest)))

    def now(self) -> int:
        """The time that a file changed now would get. A test may have frozen Python's own clocks."""
        with writing(self.folder):
            os.utime(self.folder)
            return os.stat(self.folder).st_ctime_ns


def _lock(folder: Path, *, alone: bool) -> int | None:
    """A descriptor that holds the lock. filelock has no shared one, so without `flock` nothing is removed."""
    try:
        import fcntl
    except ImportError:
        return None
    descriptor = os.open(folder / "copies.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor
