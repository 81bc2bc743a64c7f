"""Keeps the checksums in a reply's headers true when its body is changed.

Only a checksum that fitted the old body is replaced. One that was wrong stays wrong, and one that describes
something else, such as an upload or a whole object of which this is a range, is left alone.
"""

import base64
import hashlib
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from harness.core.exchange import HttpReply, header
from harness.core.lazy import lazy_regex

_IS_CHECKSUM = lazy_regex(r"checksum|crc|md5|digest|hash|sha-?\d").search
_HASHES = ("md5", "sha1", "sha256", "sha512")
_CRCS = {"crc32c": (0x82F63B78, 4), "crc64": (0x9A6C9329AC4BC9B5, 8)}
"""The reflected polynomial and the size in bytes of CRC-32C and CRC-64/NVME."""


def refit(old: HttpReply, new: HttpReply) -> HttpReply:
    """Return `new` with each checksum that fitted the body of `old` computed for its own body."""
    if not any(_IS_CHECKSUM(name) for name, _ in new.headers) or old.body == new.body:
        return new
    headers = tuple(
        (name, _refitted(name, value, old.body, new.body) if _IS_CHECKSUM(name) else value)
        for name, value in new.headers
    )
    return replace(new, headers=headers)


def changed_etag(old: HttpReply, new: HttpReply) -> tuple[str, str] | None:
    """Return the old and the new MD5 of a body that has changed, if its ETag is the old one, as in S3."""
    etag = header(old.headers, "etag")
    if etag is None or old.body == new.body or (before := _digest("md5", old.body).hex()) not in etag:
        return None
    return before, _digest("md5", new.body).hex()


def _refitted(name: str, value: str, old: bytes, new: bytes) -> str:
    # These two are slow in Python, so they are tried only where they are named.
    named = [crc for crc in _CRCS if crc in name or crc in value]
    for algorithm in (*named, "crc32", *_HASHES):
        for position, before in enumerate(_spellings(_digest(algorithm, old))):
            if found := re.search(rf"(?<![\w+/]){re.escape(before)}(?![\w+/-])", value):
                after = list(_spellings(_digest(algorithm, new)))[position]
                value = value[: found.start()] + after + value[found.end() :]
                break
    return value


def _spellings(digest: bytes) -> Iterator[str]:
    yield base64.b64encode(digest).decode()
    yield digest.hex()
    yield digest.hex().upper()
    yield str(int.from_bytes(digest))
    yield base64.b64encode(digest[::-1]).decode()  # Azure writes a CRC with its low byte first.


def _digest(algorithm: str, data: bytes) -> bytes:
    if algorithm == "crc32":
        return zlib.crc32(data).to_bytes(4)
    if algorithm in _HASHES:
        return hashlib.new(algorithm, data, usedforsecurity=False).digest()
    polynomial, size = _CRCS[algorithm]
    table, ones = _crc_table(polynomial), (1 << 8 * size) - 1
    crc = ones
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    return (crc ^ ones).to_bytes(size)


@cache
def _crc_table(polynomial: int) -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [(crc >> 1) ^ (polynomial * (crc & 1)) for crc in table]
    return table
