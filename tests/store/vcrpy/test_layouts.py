"""Each way in which a vcrpy file can hold one chat call, and each way in which it can be broken."""

import copy
import gzip
import io
import json
import zlib

import brotli
import pytest
import yaml
import zstandard

from harness.core.errors import FileError
from harness.store import cassettes

URL = "https://api.openai.com/v1/chat/completions"
ASKED = {"model": "gpt-4o", "messages": [{"role": "user", "content": "héllo"}]}
SAID = {"choices": [{"message": {"content": "hi"}}], "model": "gpt-4o"}
BODY = json.dumps(SAID).encode()
PLAIN = {
    "request": {"method": "POST", "uri": URL, "body": json.dumps(ASKED), "headers": {}},
    "response": {
        "status": {"code": 200, "message": "OK"},
        "headers": {"Content-Type": ["application/json"], "Content-Length": ["9999"]},
        "body": {"string": BODY.decode()},
    },
}
GONE = object()


def changed(request=(), response=()):
    interaction = copy.deepcopy(PLAIN)
    for part, changes in (("request", request), ("response", response)):
        merged = {**interaction[part], **dict(changes)}
        interaction[part] = {name: value for name, value in merged.items() if value is not GONE}
    return interaction


def as_yaml(*interactions):
    return yaml.dump({"interactions": list(interactions), "version": 1}).encode()


def encoded(name, body):
    headers = {"content-encoding": [name]} if name else {}
    return as_yaml(changed(response={"headers": headers, "body": {"string": body}}))


BEFORE_1 = {"uri": GONE, "protocol": "https", "host": "api.openai.com", "port": 443, "path": URL[22:]}
LAYOUTS = {
    "yaml": as_yaml(PLAIN),
    "json": json.dumps({"version": 1, "interactions": [PLAIN]}, indent=4).encode(),
    "bom and crlf": b"\xef\xbb\xbf" + as_yaml(PLAIN).replace(b"\n", b"\r\n"),
    "utf-16": as_yaml(PLAIN).decode().encode("utf-16"),
    "gzipped lists": gzip.compress(
        yaml.dump({"requests": [PLAIN["request"]], "responses": [PLAIN["response"]]}).encode()
    ),
    "before 1.0": json.dumps(
        [changed(BEFORE_1, {"headers": ["Content-Type: application/json\r\n"]})]
    ).encode(),
    "old httpx": as_yaml(
        changed(response={"status": GONE, "body": GONE, "status_code": 200, "content": BODY.decode()})
    ),
    "parsed": as_yaml(changed({"body": GONE, "parsed_body": ASKED}, {"body": GONE, "parsed_body": SAID})),
    "aiohttp": as_yaml(
        changed({"body": ASKED, "method": "post"}, {"headers": {"Content-Type": "application/json"}})
    ),
    "bytes": as_yaml(changed({"body": json.dumps(ASKED).encode()})),
    "file": as_yaml(changed({"body": io.BytesIO(json.dumps(ASKED).encode())})),
    "iterator": as_yaml(changed({"body": iter([b"", json.dumps(ASKED).encode()])})),
    "default port": as_yaml(changed({"uri": URL.replace(".com", ".COM:443")})),
    "no headers": as_yaml(changed({"headers": GONE}, {"headers": None})),
    "redacted type": as_yaml(changed(response={"headers": {"Content-Type": "**REDACTED**"}})),
    "gzip": encoded("gzip", gzip.compress(BODY)),
    "deflate": encoded("deflate", zlib.compress(BODY)),
    "br": encoded("br", brotli.compress(BODY)),
    "zstd": encoded("zstd", zstandard.compress(BODY)),
    "gzip, header filtered": encoded(None, gzip.compress(BODY)),
    "br, header filtered": encoded(None, brotli.compress(BODY)),
    "decoded, header left": encoded("br", BODY.decode()),
}


def load(tmp_path, content, name="no suffix"):
    (tmp_path / name).write_bytes(content)
    return cassettes.load(tmp_path / name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_alike(tmp_path, layout):
    cassette = load(tmp_path, LAYOUTS[layout])
    [exchange] = cassette.trunk
    request, reply = exchange.request, exchange.reply
    assert (exchange.kind, request.method, request.url, request.body) == ("model", "POST", URL, ASKED)
    assert (reply.status, reply.headers, reply.body) == (200, (("content-type", "application/json"),), BODY)
    assert cassette.outcome is None


def test_a_stream_gets_its_frames_back(tmp_path):
    frames = [b"data: {}\r\n\r\n", b"event: a\ndata: {}\n\n", b"data: [DO"]
    [exchange] = load(tmp_path, encoded(None, b"".join(frames).decode())).trunk
    assert exchange.reply.streamed
    assert [chunk.data for chunk in exchange.reply.chunks] == frames


def test_a_download_that_is_itself_gzip_stays_packed(tmp_path):
    packed = gzip.compress(b"text")
    response = {"headers": {"content-type": ["application/gzip"]}, "body": {"string": packed}}
    assert load(tmp_path, as_yaml(changed(response=response))).trunk[0].reply.body == packed


def test_ordinary_aliases_are_read(tmp_path):
    content = as_yaml(*[PLAIN] * 40)
    assert b"*id001" in content
    assert len(load(tmp_path, content).trunk) == 40


@pytest.mark.parametrize(
    "tag", ["object/apply:os.mkdir [{}]", "object/new:os.mkdir [{}]", "name:os.mkdir ''"]
)
def test_a_python_object_tag_is_refused_and_nothing_runs(tmp_path, tag):
    with pytest.raises(FileError, match=r"c\.yaml, line 2: the Python object tag .*os\.mkdir is refused"):
        load(tmp_path, f"interactions:\n- !!python/{tag.format(tmp_path / 'ran')}\n".encode(), "c.yaml")
    assert not (tmp_path / "ran").exists()


DOUBLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BROKEN = {
    "is empty": b"\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\n",
    "line 2: it holds a merge conflict": b"interactions:\n<<<<<<< HEAD\n",
    "not valid YAML": as_yaml(PLAIN)[:80],
    "not valid JSON": LAYOUTS["json"][:80],
    "aliases expand": DOUBLING.encode(),
    "line 1: its YAML aliases": b"interactions: &self [*self]",
    "nested more than": b"interactions: " + b"[" * 250 + b"]" * 250,
    "unknown YAML tag": b"interactions: !mine []",
    "no list of `interactions`": b"name: some other file",
    "interaction 1: it has no response": as_yaml(PLAIN, {"request": PLAIN["request"]}),
    "no status code": as_yaml(changed(response={"status": GONE})),
    "no uri": as_yaml(changed({"uri": None})),
    "1 requests but 0 responses": b"requests: [{}]\nresponses: []",
    "not UTF-8": b"interactions: \xff",
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_with_its_cause(tmp_path, cause):
    with pytest.raises(FileError, match=rf"c\.yaml.*{cause}"):
        load(tmp_path, BROKEN[cause], "c.yaml")
