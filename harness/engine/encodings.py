"""Undoes Content-Encoding, so that a cassette holds readable text and replay needs no decoder."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from harness.core import limits
from harness.core.exchange import Chunk

# Each step of a decoder is kept small, so that the ceiling is noticed before memory is spent.
_ZLIB_INPUT = 16 * 1024  # inflates to 17 MB at most
_ZSTD_INPUT = 512  # likewise
_BROTLI_OUTPUT = 1024 * 1024


class Undecodable(ValueError):
    """A body's Content-Encoding cannot be undone."""


def decode(content: bytes, content_encoding: str | None, limit: int | None = None) -> bytes:
    return b"".join(chunk.data for chunk in decode_chunks([Chunk(0.0, content)], content_encoding, limit))


def decode_chunks(
    chunks: Sequence[Chunk], content_encoding: str | None, limit: int | None = None
) -> tuple[Chunk, ...]:
    """Decoded bytes take the time of the chunk that completed them. A chunk that completes none is dropped.

    A body that is cut off gives what it can. One that grows too large raises `PastLimit`.
    """
    for name in reversed((content_encoding or "").lower().split(",")):
        if name.strip() not in ("", "identity") and any(chunk.data for chunk in chunks):
            chunks = _undo(name.strip(), chunks, limit or limits.BODY)
    return tuple(chunks)


def _undo(name: str, chunks: Sequence[Chunk], limit: int) -> list[Chunk]:
    if name in ("gzip", "x-gzip"):
        parts = _inflate(chunks, zlib.MAX_WBITS | 16)
    elif name == "deflate":
        parts = _inflate(chunks, zlib.MAX_WBITS if _has_zlib_header(chunks) else -zlib.MAX_WBITS)
    elif name == "br":
        parts = _brotli(chunks)
    elif name == "zstd":
        parts = _zstd(chunks)
    else:
        raise Undecodable(
            f"The Content-Encoding {name!r} is unknown. Have the client accept gzip, deflate, br or zstd."
        )
    return [
        Chunk(chunks[number].at, b"".join(data for _, data in group))
        for number, group in groupby(_bounded(parts, name, limit), key=lambda part: part[0])
    ]


def _bounded(parts: Iterable[tuple[int, bytes]], name: str, limit: int) -> Iterator[tuple[int, bytes]]:
    size = 0
    for number, data in parts:
        size += len(data)
        if size > limit:
            raise limits.PastLimit(f"its {name} unpacks to more than the limit of {limits.in_mib(limit)}")
        if data:
            yield number, data


def _corrupt(name: str, error: Exception) -> Undecodable:
    return Undecodable(f"The body is not valid {name} ({error}). Check the sender's Content-Encoding header.")


def _slices(chunks: Sequence[Chunk], size: int) -> Iterator[tuple[int, bytes]]:
    for number, chunk in enumerate(chunks):
        for start in range(0, len(chunk.data), size):
            yield number, chunk.data[start : start + size]


def _has_zlib_header(chunks: Sequence[Chunk]) -> bool:
    head = b"".join(chunk.data[:2] for chunk in chunks)[:2]
    return head[0] & 0x8F == 8 and (len(head) == 1 or int.from_bytes(head) % 31 == 0)


def _inflate(chunks: Sequence[Chunk], window: int) -> Iterator[tuple[int, bytes]]:
    gzip = window > zlib.MAX_WBITS
    decoder = zlib.decompressobj(window)
    try:
        for number, data in _slices(chunks, _ZLIB_INPUT):
            while data:
                if decoder.eof:
                    # Clients ignore padding after the end, unless it is another gzip member.
                    if not (gzip and b"\x1f\x8b".startswith(data[:2])):
                        return
                    decoder = zlib.decompressobj(window)
                yield number, decoder.decompress(data)
                data = decoder.unused_data
    except zlib.error as error:
        raise _corrupt("gzip" if gzip else "deflate", error) from error


def _brotli(chunks: Sequence[Chunk]) -> Iterator[tuple[int, bytes]]:
    import brotli

    decoder = brotli.Decompressor()
    try:
        for number, chunk in enumerate(chunks):
            data = chunk.data
            while output := decoder.process(data, output_buffer_limit=_BROTLI_OUTPUT):
                yield number, output
                data = b""
    except brotli.error as error:
        raise _corrupt("br", error) from error


def _zstd(chunks: Sequence[Chunk]) -> Iterator[tuple[int, bytes]]:
    import zstandard

    context = zstandard.ZstdDecompressor()
    decoder = context.decompressobj()
    try:
        for number, data in _slices(chunks, _ZSTD_INPUT):
            while data:
                if decoder.eof:
                    decoder = context.decompressobj()
                yield number, decoder.decompress(data)
                data = decoder.unused_data
    except zstandard.ZstdError as error:
        raise _corrupt("zstd", error) from error
