"""Request headers are compared, apart from known noise."""

import io

import boto3
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.config import Config

from tests.engine.agents import both_ways, by_httpx, mirror
from tests.engine.matching.bench import Bench, HttpRequest
from tests.support.server import Answer

MODEL, SHOP = "https://model.example/v1/chat/completions", "https://shop.example/refunds"
CHOOSING = [
    ("x-amz-target", "DynamoDB_20120810.GetItem", "DynamoDB_20120810.DeleteItem"),
    ("stripe-account", "acct_alice", "acct_bob"),
    ("x-dry-run", "true", "false"),
    ("if-match", '"v7"', '"v8"'),
    ("if-modified-since", "Sat, 01 Mar 2025 10:00:00 GMT", "Sun, 02 Mar 2025 10:00:00 GMT"),
    ("range", "bytes=0-9", "bytes=10-19"),
    ("accept", "application/vnd.github.diff", "application/json"),
    ("content-type", "application/merge-patch+json", "application/json"),
    ("x-github-api-version", "2022-11-28", "2026-03-10"),
    ("x-report-date", "2025-03-01", "2025-03-02"),
    ("x-anything-else", "1", "2"),
]


def request(headers, url=SHOP):
    return HttpRequest("POST", url, (("user-agent", "a"), *headers.items()), "json", {"cents": 5})


def matches(recorded, sent, url=SHOP, **options):
    return Bench(request(recorded, url), **options).take(request(sent, url)) == 0


@pytest.mark.parametrize(("name", "was", "now"), CHOOSING)
def test_a_header_misses_when_changed_dropped_or_added(name, was, now):
    pairs = [({name: was}, {name: was}), ({name: was}, {name: now}), ({name: was}, {}), ({}, {name: now})]
    assert [matches(*pair) for pair in pairs] == [True, False, False, False]
    if name not in ("accept", "content-type", "x-github-api-version"):
        assert [matches(*pair, filtered=True) for pair in pairs] == [True, False, False, False]


def test_a_vcrpy_file_may_come_from_a_client_that_adds_other_headers():
    beta = {"anthropic-beta": "web-fetch-2025-09-10"}
    assert matches(beta, {}, MODEL, filtered=True)
    assert not matches(beta, {"anthropic-beta": "other"}, MODEL, filtered=True)


@pytest.mark.parametrize(
    "name",
    [
        *("user-agent", "x-stainless-os", "x-stainless-retry-count", "x-goog-api-client", "x-client-version"),
        *("amz-sdk-request", "amz-sdk-invocation-id", "x-retry-count", "x-stripe-client-user-agent"),
        *("traceparent", "sentry-trace", "x-request-id", "x-correlation-id", "x-amzn-trace-id"),
        *("x-amz-date", "x-hub-signature-256", "x-nonce", "x-amz-checksum-crc32", "content-md5"),
    ],
)
def test_noise_never_misses(name):
    assert matches({name: "1"}, {name: "2"}) and matches({name: "1"}, {}) and matches({}, {name: "2"})


@pytest.mark.parametrize(
    ("recorded", "sent"),
    [
        ({"accept": "*/*"}, {}),
        ({"content-type": "application/json"}, {"content-type": "application/json; charset=UTF-8"}),
        ({"x-sent-at": "2025-03-01T10:00:00Z"}, {"x-sent-at": "2025-03-02T11:00:00Z"}),
        ({"ok-access-timestamp": "1750000000"}, {"ok-access-timestamp": "1760000000"}),
        ({"origin": "http://localhost:1"}, {"origin": "http://localhost:2"}),
        ({"anthropic-beta": "a,b"}, {"anthropic-beta": "b, a"}),
        ({"cookie": "__cf_bm=__SECRET_1__"}, {}),
    ],
)
def test_another_spelling_or_clock_reading_matches(recorded, sent):
    assert matches(recorded, sent)


@pytest.mark.parametrize(
    ("name", "was", "now"),
    [
        ("authorization", "Bearer __SECRET_1__", "Bearer __SECRET_SHOP_KEY__"),
        ("cookie", "sid=__SECRET_1__", "sid=__SECRET_2__"),
        ("idempotency-key", "a", "b"),
    ],
)
def test_a_credential_or_an_idempotency_key_may_change_but_not_go(name, was, now):
    assert matches({name: was}, {name: now}) and not matches({name: was}, {})


def test_a_model_takes_any_kind_of_credential_but_not_other_betas():
    assert matches({"x-api-key": "__SECRET_1__"}, {"authorization": "Bearer __SECRET_2__"}, MODEL)
    assert not matches({"anthropic-beta": "context-1m-2025-08-07"}, {}, MODEL)
    assert not matches({"openai-project": "proj_a"}, {"openai-project": "proj_b"}, MODEL)


def test_what_a_vcrpy_filter_removed_or_overwrote_is_not_compared():
    sent = {"authorization": "Bearer __SECRET_1__", "x-tenant": "acme", "openai-organization": "org-a"}
    assert matches({"x-tenant": "X-TENANT-XXX"}, sent, filtered=True)
    without_headers = HttpRequest("POST", SHOP, (), "json", {"cents": 5})
    assert Bench(without_headers, filtered=True).take(request(sent)) == 0


def test_two_accounts_keys_cannot_change_places(tape, serve, monkeypatch):
    site = serve(mirror)

    def agent(first, second):
        for path, key in (("/a", first), ("/b", second)):
            by_httpx(site.url + path, {}, {"authorization": f"Bearer {key}"})

    alice, bob = "made-up-alice-0123456789", "made-up-bob-0123456789"
    monkeypatch.setenv("ALICE_API_KEY", alice)
    monkeypatch.setenv("BOB_API_KEY", bob)
    tape.round_trip(lambda: agent(alice, bob))
    assert "__SECRET_BOB_API_KEY__" in tape.miss(lambda: agent(bob, alice))
    assert "made-up" not in tape.path.read_text()


@both_ways
def test_the_miss_names_the_header_and_the_rule_that_frees_it(tape, serve, send):
    site = serve(mirror)
    tape.record(lambda: send(site.url, {}, {"X-Shard": "1"}))
    message = tape.miss(lambda: send(site.url, {}, {"X-Shard": "2"}))
    assert "at the header x-shard: [-1-]{+2+}" in message and '"header:x-shard"' in message
    tape.replay(lambda: send(site.url, {}, {"X-Shard": "2"}), volatile=["header:X-Shard"]).expect.completed()
    assert len(site.seen) == 1


def aws(service, server):
    return boto3.client(
        service,
        endpoint_url=server.url,
        region_name="us-east-1",
        aws_access_key_id="made-up-id",
        aws_secret_access_key="made-up-secret",
        config=Config(s3={"addressing_style": "path"}, retries={"max_attempts": 0}),
    )


@pytest.fixture
def no_metadata(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.mark.slow
@pytest.mark.usefixtures("no_metadata")
def test_dynamodb_delete_does_not_get_the_reply_to_a_get(tape, serve):
    table = serve(lambda seen: {})

    def agent(operation):
        getattr(aws("dynamodb", table), operation)(TableName="orders", Key={"id": {"S": "A3"}})

    tape.round_trip(lambda: agent("get_item"))
    assert "[-GetItem-]{+DeleteItem+}" in tape.miss(lambda: agent("delete_item"))
    assert "x-amz-target" in tape.miss(lambda: agent("delete_item"), match="relaxed")
    assert len(table.seen) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("no_metadata")
def test_each_of_eight_ranges_gets_its_own_bytes(tape, serve):
    content = b"".join(bytes([letter]) * 100 for letter in b"abcdefgh")

    def respond(seen):
        first, last = seen.headers.get("range", "bytes=0-").removeprefix("bytes=").split("-")
        part = content[int(first) : int(last or len(content) - 1) + 1]
        span = f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"
        return Answer(part, 206 if "range" in seen.headers else 200, {"etag": '"v1"', "content-range": span})

    bucket = serve(respond)

    def download(threads):
        target = io.BytesIO()
        config = TransferConfig(multipart_threshold=100, multipart_chunksize=100, max_concurrency=threads)
        aws("s3", bucket).download_fileobj("bucket", "file", target, Config=config)
        return target.getvalue().decode()

    def backwards():
        s3, ranges = aws("s3", bucket), [seen.headers for seen in bucket.seen if seen.method == "GET"]
        s3.head_object(Bucket="bucket", Key="file")
        parts = {}
        for sent in reversed(ranges):
            same = {"IfMatch": sent["if-match"]} if "if-match" in sent else {}
            parts[sent["range"]] = s3.get_object(Bucket="bucket", Key="file", Range=sent["range"], **same)
        return "".join(parts[span]["Body"].read().decode() for span in sorted(parts))

    assert tape.round_trip(lambda: download(8)).output == content.decode()
    assert tape.replay(backwards).output == content.decode()
    assert sum("range" in seen.headers for seen in bucket.seen) == 8
