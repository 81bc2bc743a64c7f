"""A redacted reply still works for the client that parses it or verifies its checksum."""

import base64
import gzip
import hashlib
import json
import uuid
import zlib
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.core.exchange import Chunk, HttpReply
from harness.engine.checksums import refit
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.stand_ins import with_claims
from tests.support.server import Answer

MIXED = "n4Tq8Wz1Hc6Ym3Rd"
TOKEN = jwt.encode({"tenant": "t7", "exp": 2_000_000_000, "api_key": MIXED}, "k" * 32)
PEM = (
    ec.derive_private_key(20311, ec.SECP256R1())
    .private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    .decode()
)
FILE = f"A=1\nDB_PASSWORD={MIXED}-x\n".encode()


def b64(data):
    return base64.b64encode(data).decode()


def claims(token):
    return jwt.decode(token, options={"verify_signature": False})


def sign(pem):
    return claims(jwt.encode({"a": 1}, pem, "ES256"))


PARSERS = {
    "jwt": (TOKEN, lambda value: claims(value)["tenant"]),
    "pem": (PEM, sign),
    "pem in base64": (b64(PEM.encode()), lambda value: sign(base64.b64decode(value))),
    "json": (json.dumps({"host": "db", "pw": MIXED}), lambda value: json.loads(value)["host"]),
    "json with a pem": (
        json.dumps({"private_key": PEM}),
        lambda value: sign(json.loads(value)["private_key"]),
    ),
    "base64": (b64(bytes(range(200, 232))), lambda value: len(base64.b64decode(value, validate=True))),
    "basic": (b64(f"ada:{MIXED}".encode()), lambda value: base64.b64decode(value).decode().split(":")[0]),
    "hex": (hashlib.sha256(b"a").hexdigest(), lambda value: len(bytes.fromhex(value))),
    "uuid": ("3f2b8c1e-9a4d-4e7b-8c55-0d1f2a3b4c5d", lambda value: uuid.UUID(value).version),
    "url": (f"redis://ada:{MIXED}@db/0", lambda value: urlsplit(value).scheme),
    "prefix": ("xoxb-" + f"12-{MIXED}", lambda value: [value[:5], len(value)]),
}


@pytest.mark.parametrize("name", PARSERS)
def test_an_agent_parses_a_stand_in_and_sends_it_on(tape, serve, name):
    secret, parse = PARSERS[name]
    site, client, got = serve(lambda seen: {"secret": secret}), httpx.Client(verify=False), []

    def agent():
        got.append(value := client.get(site.url).json()["secret"])
        client.post(site.url, json={"note": f"Use {value} there"})
        return parse(value)

    tape.round_trip(agent)
    assert len(site.seen) == 2
    assert got[0] == secret != got[1]
    assert not any(part in tape.path.read_text() for part in (secret[-30:-5], MIXED, PEM.split()[3]))


def test_a_stand_in_jwt_has_no_valid_signature_and_no_secret_claim():
    placeholder = Redactor({}).reply(HttpReply(200, (("a", TOKEN),))).headers[0][1]
    replay = Redactor({}, first_number=3)
    [(_, _, token)] = replay.restore(with_claims(placeholder, lambda old: old | {"exp": 2_000_000_005}))
    assert claims(token)["exp"] == 2_000_000_005
    assert claims(token)["api_key"] != MIXED
    assert replay.text(token) == placeholder
    with pytest.raises(jwt.InvalidSignatureError):
        jwt.decode(token, "k" * 32, ["HS256"])


def test_a_claim_that_is_later_used_as_a_credential_leaves_the_stand_in(tape, serve):
    site, got = serve(lambda seen: {"a": jwt.encode({"sid": MIXED}, "k" * 32)}), []

    def agent():
        got.append(claims(httpx.get(site.url, verify=False).json()["a"])["sid"])
        httpx.get(site.url, headers={"x-api-key": got[-1]}, verify=False)

    tape.round_trip(agent)
    assert got[0] == MIXED != got[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [  # The published check values for "123456789".
        ("x-amz-crc32", str(0xCBF43926)),
        ("x-amz-checksum-crc32c", b64(bytes.fromhex("e3069283"))),
        ("x-amz-checksum-crc64nvme", b64(bytes.fromhex("ae8b14860a799888"))),
        ("content-md5", b64(hashlib.md5(b"123456789").digest())),
        ("content-digest", f"sha-256=:{b64(hashlib.sha256(b'123456789').digest())}:"),
        ("x-goog-hash", f"crc32c=4waSgw==,md5={b64(hashlib.md5(b'123456789').digest())}"),
    ],
)
def test_only_a_checksum_that_fitted_is_replaced(name, value):
    def reply(body, headers=((name, value),)):
        return HttpReply(200, headers, (Chunk(0, body),))

    changed = refit(reply(b"123456789"), reply(b"other"))
    assert not set(changed.headers[0][1].split(",")) & set(value.split(","))
    assert refit(changed, reply(b"123456789", changed.headers)).headers == ((name, value),)
    assert refit(reply(b"corrupt"), reply(b"other")).headers == ((name, value),)


@pytest.fixture
def aws(monkeypatch):
    boto3 = pytest.importorskip("boto3")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
    return lambda service, site: boto3.client(service, endpoint_url=site.url, **keys)


@pytest.mark.slow
def test_boto3_accepts_a_redacted_item(tape, serve, aws):
    body = json.dumps({"Item": {"plan": {"S": "gold"}, "env": {"S": FILE.decode()}}}).encode()
    site = serve(lambda seen: Answer(body, headers={"x-amz-crc32": str(zlib.crc32(body))}))

    def agent():
        return aws("dynamodb", site).get_item(TableName="abc", Key={"a": {"S": "1"}})["Item"]["plan"]

    assert tape.round_trip(agent).output == {"S": "gold"}
    assert MIXED not in tape.path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("content", "is_gzipped"), [(FILE, False), (FILE, True), (b"A=1\n", True)])
def test_boto3_accepts_a_redacted_or_gzipped_object(tape, serve, aws, content, is_gzipped):
    body, got = gzip.compress(content) if is_gzipped else content, []
    headers = {
        "etag": f'"{hashlib.md5(body).hexdigest()}"',
        "x-amz-checksum-crc32": b64(zlib.crc32(body).to_bytes(4)),
    } | ({"content-encoding": "gzip"} if is_gzipped else {})
    site = serve(lambda seen: Answer(body, headers=headers))

    def agent():
        s3 = aws("s3", site)
        reply = s3.get_object(Bucket="abc", Key="a", ChecksumMode="ENABLED")
        data = reply["Body"].read()
        assert reply["ETag"].strip('"') == hashlib.md5(data).hexdigest()
        s3.get_object(Bucket="abc", Key="a", IfMatch=reply["ETag"])["Body"].read()
        got.append(gzip.decompress(data) if is_gzipped else data)
        return [got[-1][:4].decode(), len(got[-1]), reply.get("ContentEncoding")]

    tape.round_trip(agent)
    assert MIXED.encode() not in got[1]
    assert MIXED not in tape.path.read_text()


def test_a_cassette_of_format_1_replays_with_what_its_rules_missed(tape):
    """Release 1.0.0 recorded this agent."""
    tape.path.write_bytes(Path(__file__).with_name("missed_secrets_format_1.jsonl").read_bytes())

    def agent():
        text = httpx.get("http://127.0.0.1:9/env", verify=False).text
        httpx.post("http://127.0.0.1:9/echo", json={"text": text, "file": b64(text.encode())}, verify=False)
        return text

    assert "DB_PASSWORD=PlumTreeLantern" in tape.replay(agent).output
