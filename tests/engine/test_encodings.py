import gzip
import random
import tracemalloc
import zlib

import brotli
import pytest
import zstandard

from harness.core import limits
from harness.core.exchange import Chunk
from harness.engine.encodings import Undecodable, decode, decode_chunks

CODECS = [
    pytest.param("gzip", gzip.compress, id="gzip"),
    pytest.param("deflate", zlib.compress, id="zlib"),
    pytest.param("deflate", lambda data: zlib.compress(data, wbits=-15), id="raw"),
    pytest.param("br", lambda data: brotli.compress(data, quality=2), id="br"),
    pytest.param("zstd", zstandard.compress, id="zstd"),
]
SEVERAL = [
    pytest.param("gzip", lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]), id="members"),
    pytest.param("zstd", lambda d: zstandard.compress(d[:99]) + zstandard.compress(d[99:]), id="frames"),
    pytest.param("GZIP, identity,br", lambda data: brotli.compress(gzip.compress(data)), id="stacked"),
]
DATA = bytes(range(256)) + b"hello " * 50


@pytest.mark.parametrize(("name", "compress"), CODECS + SEVERAL)
def test_a_body_may_be_split_at_any_byte(name, compress):
    wire = compress(DATA)
    splits = [[wire[:at], wire[at:]] for at in range(len(wire) + 1)] + [[bytes([byte]) for byte in wire]]
    for parts in splits:
        assert b"".join(c.data for c in decode_chunks([Chunk(0, part) for part in parts], name)) == DATA


@pytest.mark.parametrize(("name", "compress"), CODECS)
def test_a_body_larger_than_one_step_comes_out_whole(name, compress):
    data = random.Random(1).randbytes(100_000) * 50
    assert decode(compress(data), name) == data


def test_times_are_kept_and_no_chunk_is_empty():
    packer = zlib.compressobj(wbits=31)
    first, second = (packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) for data in (b"one", b"two"))
    chunks = [Chunk(0.1, first[:4]), Chunk(0.2, first[4:]), Chunk(0.5, second), Chunk(0.9, packer.flush())]
    assert decode_chunks(chunks, "gzip") == (Chunk(0.2, b"one"), Chunk(0.5, b"two"))


@pytest.mark.parametrize(("name", "compress"), CODECS)
def test_a_cut_off_body_gives_what_it_can(name, compress):
    data = random.Random(1).randbytes(300_000).hex().encode()
    wire = compress(data)
    part = decode(wire[: len(wire) // 2], name)
    assert len(part) > 100_000 and data.startswith(part)
    assert decode(wire[:1], name) == decode(b"", name) == b""


@pytest.mark.parametrize("name", [None, "", "identity"])
def test_no_encoding_changes_nothing(name):
    assert decode_chunks([Chunk(1, b"a"), Chunk(2, b"b")], name) == (Chunk(1, b"a"), Chunk(2, b"b"))


def test_padding_after_gzip_is_ignored():
    assert decode(gzip.compress(DATA) + bytes(8), "gzip") == DATA


@pytest.mark.parametrize("name", ["gzip", "deflate", "br", "zstd", "compress"])
def test_corrupt_data_and_unknown_encodings_are_refused(name):
    with pytest.raises(Undecodable, match=name):
        decode(b"\xff" * 64, name)


@pytest.mark.parametrize(("name", "compress"), CODECS)
def test_a_huge_body_is_refused_before_it_is_all_inflated(name, compress, monkeypatch):
    wire = compress(bytes(100 << 20))
    monkeypatch.setattr(limits, "BODY", 1 << 20)
    tracemalloc.start()
    try:
        with pytest.raises(limits.PastLimit, match="more than the limit of 1 MiB"):
            decode(wire, name)
        assert tracemalloc.get_traced_memory()[1] < 60 << 20
    finally:
        tracemalloc.stop()
