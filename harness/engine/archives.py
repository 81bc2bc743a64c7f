"""Edits what is inside compressed data and ZIP archives, and packs it again."""

import io
import zlib
from collections.abc import Callable

from harness.core import limits
from harness.engine.encodings import Undecodable, decode, encode

_GZIP, _ZSTD, _ZIP = b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
_MAX_DEPTH = 3


def is_packed(content: bytes) -> bool:
    """Return whether the data begins like gzip, zstd or a ZIP archive."""
    return content.startswith((_GZIP, _ZSTD, _ZIP))


def edit_packed(
    content: bytes, edit: Callable[[bytes], bytes], encoding: str | None = None, depth: int = _MAX_DEPTH
) -> bytes:
    """Apply `edit` to the unpacked data, or to each file in it. Unchanged data keeps its exact bytes.

    `encoding` is a Content-Encoding that has not been undone. What cannot be unpacked is edited as it is.
    """
    if not depth or not (encoding or is_packed(content)):
        return edit(content)

    def edit_inner(data: bytes) -> bytes:
        return edit_packed(data, edit, None, depth - 1)

    if not encoding and content.startswith(_ZIP):
        return _edit_zip(content, edit_inner) or edit(content)
    encoding = encoding or ("gzip" if content.startswith(_GZIP) else "zstd")
    try:
        old = decode(content, encoding)
    except (Undecodable, limits.PastLimit):
        return edit(content)
    new = edit_inner(old)
    return content if new == old else encode(new, encoding)


def _edit_zip(content: bytes, edit: Callable[[bytes], bytes]) -> bytes | None:
    """Return the archive with its files edited, or None if it is damaged, encrypted or too large."""
    import zipfile

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > limits.BODY:
                return None
            old = [archive.read(member) for member in members]
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError, OSError):
        return None
    new = [edit(data) for data in old]
    if new == old:
        return content
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for member, data in zip(members, new, strict=True):
            archive.writestr(member, data)
    return packed.getvalue()
