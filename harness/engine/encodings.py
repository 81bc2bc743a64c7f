"""Undoes and applies the Content-Encoding of HTTP bodies, so that a cassette can hold readable text."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from harness.core import limits
from harness.core.exchange import Chunk

# Decoders work in small steps, so that an oversized body is noticed before it fills the memory.
_ZLIB_INPUT_SIZE = 16 * 1024  # This inflates to 17 MB at most.
_ZSTD_INPUT_SIZE = 512  # This also inflates to 17 MB at most.
_BROTLI_OUTPUT_SIZE = 1024 * 1024


class Undecodable(ValueError):
    """A body is corrupt, or its Content-Encoding is unknown."""


def decode(content: bytes, content_encoding: str | None, limit: int | None = None) -> bytes:
    """Return a whole body decoded. It raises the same errors as `decode_chunks`."""
    return b"".join(chunk.data for chunk in decode_chunks([Chunk(0.0, content)], content_encoding, limit))


def encode(content: bytes, content_encoding: str) -> bytes:
    """Return a body compressed as a Content-Encoding says. The same body always gives the same bytes."""
    for name in map(str.strip, content_encoding.lower().split(",")):
        if name in ("gzip", "x-gzip", "deflate"):
            content = zlib.compress(content, wbits=zlib.MAX_WBITS | (0 if name == "deflate" else 16))
        elif name == "br":
            import brotli

            content = brotli.compress(content)
        elif name == "zstd":
            import zstandard

            content = zstandard.compress(content)
    return content


def decode_chunks(
    chunks: Sequence[Chunk], content_encoding: str | None, limit: int | None = None
) -> tuple[Chunk, ...]:
    """Decode a body that arrived in chunks, and keep their timing.

    Decoded bytes get the time of the chunk that completed them, and a chunk that completes none is dropped.
    A truncated body is decoded as far as possible. Raise `Undecodable` if the body cannot be decoded, and
    `PastLimit` if it grows beyond `limit`.
    """
    for name in reversed((content_encoding or "").lower().split(",")):
        if name.strip() not in ("", "identity") and any(chunk.data for chunk in chunks):
            chunks = _decode_layer(name.strip(), chunks, limit or limits.BODY)
    return tuple(chunks)


def _decode_layer(name: str, chunks: Sequence[Chunk], limit: int) -> list[Chunk]:
    """Remove one encoding. Each decoder yields its output with the index of the chunk that it came from."""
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
        Chunk(chunks[index].at, b"".join(data for _, data in group))
        for index, group in groupby(_within_limit(parts, name, limit), key=lambda part: part[0])
    ]


def _within_limit(parts: Iterable[tuple[int, bytes]], name: str, limit: int) -> Iterator[tuple[int, bytes]]:
    size = 0
    for index, data in parts:
        size += len(data)
        if size > limit:
            raise limits.PastLimit(f"its {name} unpacks to more than the limit of {limits.in_mib(limit)}")
        if data:
            yield index, data


def _corrupt_body_error(name: str, error: Exception) -> Undecodable:
    return Undecodable(f"The body is not valid {name} ({error}). Check the sender's Content-Encoding header.")


def _slices(chunks: Sequence[Chunk], size: int) -> Iterator[tuple[int, bytes]]:
    for index, chunk in enumerate(chunks):
        for start in range(0, len(chunk.data), size):
            yield index, chunk.data[start : start + size]


def _has_zlib_header(chunks: Sequence[Chunk]) -> bool:
    head = b"".join(chunk.data[:2] for chunk in chunks)[:2]
    return head[0] & 0x8F == 8 and (len(head) == 1 or int.from_bytes(head) % 31 == 0)


def _inflate(chunks: Sequence[Chunk], window: int) -> Iterator[tuple[int, bytes]]:
    is_gzip = window > zlib.MAX_WBITS
    decoder = zlib.decompressobj(window)
    try:
        for index, data in _slices(chunks, _ZLIB_INPUT_SIZE):
            while data:
                if decoder.eof:
                    # Clients ignore padding after the end, unless it is another gzip member.
                    if not (is_gzip and b"\x1f\x8b".startswith(data[:2])):
                        return
                    decoder = zlib.decompressobj(window)
                yield index, decoder.decompress(data)
                data = decoder.unused_data
    except zlib.error as error:
        raise _corrupt_body_error("gzip" if is_gzip else "deflate", error) from error


def _brotli(chunks: Sequence[Chunk]) -> Iterator[tuple[int, bytes]]:
    import brotli

    decoder = brotli.Decompressor()
    try:
        for index, chunk in enumerate(chunks):
            data = chunk.data
            while output := decoder.process(data, output_buffer_limit=_BROTLI_OUTPUT_SIZE):
                yield index, output
                data = b""
    except brotli.error as error:
        raise _corrupt_body_error("br", error) from error


def _zstd(chunks: Sequence[Chunk]) -> Iterator[tuple[int, bytes]]:
    import zstandard

    context = zstandard.ZstdDecompressor()
    decoder = context.decompressobj()
    try:
        for index, data in _slices(chunks, _ZSTD_INPUT_SIZE):
            while data:
                if decoder.eof:
                    decoder = context.decompressobj()
                yield index, decoder.decompress(data)
                data = decoder.unused_data
    except zstandard.ZstdError as error:
        raise _corrupt_body_error("zstd", error) from error
