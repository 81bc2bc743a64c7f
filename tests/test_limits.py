"""Past each limit of docs/limits.md comes a clear refusal. Sizes are scaled down, but depths are not."""

import asyncio
import gzip
import itertools
import json
import sys
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from harness.core import limits
from harness.core.errors import CheckFailed, FileError
from harness.core.exchange import HttpRequest
from harness.dialects.jsonrpc import EventReader, LineReader
from harness.report import traces
from harness.store import cassettes
from harness.store.drafts import drafts_of
from harness.store.payloads import RequestWriter
from harness.store.vcrpy.documents import read_document
from tests.support.provider import say
from tests.support.server import Answer

SMALL = 1 << 16
HEADER = {
    "type": "cassette",
    "version": 1,
    "recorded_at": "2026-01-01T00:00:00Z",
    "harness": "1",
    "task": "t",
}
MCP = {"accept": "application/json, text/event-stream"}


@pytest.fixture
def small_bodies(monkeypatch):
    monkeypatch.setattr(limits, "BODY", SMALL)


def by_httpx(url, body=b"", headers=None):
    return httpx.post(url, content=body, headers=headers, verify=False).text


def by_proxy(url, body=b"", headers=None):
    with urllib.request.urlopen(urllib.request.Request(url, body, headers or {})) as reply:
        return reply.read().decode()


def by_async_httpx(url, body):
    async def pieces():
        for piece in body:
            yield piece

    async def send():
        async with httpx.AsyncClient(verify=False) as client:
            return (await client.post(url, content=pieces())).text

    return asyncio.run(send())


def swallowing(*calls):
    def agent():
        for call in calls:
            with suppress(Exception):
                call()

    return agent


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


def kept(tape):
    """The bodies of the replies in the draft, which must open."""
    [draft] = drafts_of(tape.path)
    assert not tape.path.exists()
    return [one.reply.body for one in cassettes.load(draft, draft=True).trunk if one.reply]


def echo(value):
    return value


@dataclass
class Link:
    next: object


def wrapped(wrap, depth):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def written(path, bodies):
    """A cassette in which each of these stored bodies builds on the one before."""
    lines = [HEADER]
    for index, body in enumerate(bodies):
        request = {"method": "POST", "url": "http://a/", "form": "json", "base": index - 1 if index else None}
        lines.append(
            {"type": "http", "index": index, "request": {**request, "body": body}, "reply": {"status": 200}}
        )
    lines.append({"type": "outcome", "exchanges": len(bodies)})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[1] / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, value in vars(limits).items():
        if type(value) is int and name != "MIB":
            assert (f"{value:,}" if value % limits.MIB else limits.in_mib(value)) in page, name


@pytest.mark.parametrize("send", [by_httpx, by_async_httpx, by_proxy])
def test_an_endless_request_is_refused_unsent(tape, serve, small_bodies, send):
    site = serve(lambda seen: "ok")
    with pytest.raises(CheckFailed, match="was not sent: its body is larger than the limit"):
        tape.record(swallowing(lambda: send(site.url, itertools.repeat(b"x" * 4096))))
    assert not site.seen


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (
            gzip.compress(bytes(SMALL + 1), mtime=0),
            {"content-encoding": "gzip"},
            "its gzip unpacks to more than",
        ),
        (nested(limits.NESTING + 1), None, "nested more than 100 levels"),
        (b"[" * 30_000 + b"]" * 30_000, None, "nested more than 100 levels"),
        (
            b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":%s}' % nested(400),
            MCP,
            "nested more than",
        ),
    ],
    ids=["gzip", "deep", "past the parser", "mcp"],
)
def test_a_request_that_cannot_be_read_is_refused_unsent(tape, serve, small_bodies, body, headers, cause):
    site = serve(lambda seen: "ok")
    with pytest.raises(CheckFailed, match=f"Step 1, POST .* was not sent: .*{cause}"):
        tape.record(swallowing(lambda: by_httpx(site.url), lambda: by_httpx(site.url, body, headers)))
    assert len(site.seen) == 1 and kept(tape) == [b"ok"]


@pytest.mark.parametrize("send", [by_httpx, by_proxy])
@pytest.mark.parametrize(
    "answer",
    [
        Answer(stream=itertools.repeat(b"data: " + b"x" * 4096)),
        Answer(gzip.compress(b"x" * (SMALL + 1)), headers={"content-encoding": "gzip"}),
    ],
    ids=["endless", "gzip"],
)
def test_too_large_a_reply_is_not_paid_for_twice_and_costs_no_other(tape, serve, small_bodies, send, answer):
    site = serve(lambda seen: answer if seen.path == "/large" else "ok")
    large = lambda: send(f"{site.url}/large")  # noqa: E731
    with pytest.raises(FileError, match=r"/large cannot be stored: .* than the limit"):
        tape.record(swallowing(lambda: send(site.url), large, large))
    assert len(site.seen) == 2 and kept(tape) == [b"ok"]


def test_a_reply_that_cannot_be_decoded_leaves_a_draft_that_opens(tape, serve):
    site = serve(lambda seen: Answer(b"ok", headers={"content-encoding": "lzw"} if seen.body else {}))
    with pytest.raises(CheckFailed, match="cannot be decoded"):
        tape.record(lambda: [by_httpx(site.url), by_httpx(site.url, b"x")])
    assert kept(tape) == [b"ok"]


def test_the_deepest_request_and_a_reply_of_any_depth_are_replayed(tape, serve):
    site = serve(lambda seen: nested(int(seen.path[1:])))
    tape.round_trip(
        lambda: [by_httpx(f"{site.url}/{depth}", nested(limits.NESTING)) for depth in (100, 300, 5000)]
    )


@pytest.mark.parametrize(
    "answer",
    [
        Answer(stream=itertools.repeat(b"data: " + b"x" * 4096)),
        Answer(stream=itertools.repeat(b" " * 4096), headers={"content-type": "application/json"}),
        Answer(b'{"jsonrpc":"2.0","id":1,"result":%s}' % nested(2000)),
    ],
    ids=["endless event", "endless body", "deep"],
)
def test_an_mcp_reply_past_a_limit_fails_the_run(tape, serve, small_bodies, answer):
    site = serve(lambda seen: answer)
    call = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a"}}'
    with pytest.raises(CheckFailed, match=r"MCP server .* cannot be stored: a \w+ is (larger|nested)"):
        tape.record(swallowing(lambda: by_httpx(site.url, call, MCP)))


def test_an_endless_line_from_a_stdio_server_fails_the_run(tape, small_bodies):
    from tests.taps.mcp.by_hand import connected

    def agent():
        with suppress(Exception), connected([sys.executable, "-Ic", "while True: print(end='x' * 4096)"]):
            pass

    with pytest.raises(CheckFailed, match="a message is larger than the limit"):
        tape.record(agent)


@pytest.mark.parametrize(("reader", "form"), [(LineReader, b"%s\n"), (EventReader, b"data: %s\n\n")])
def test_a_json_rpc_message_may_be_just_as_deep_as_the_limit(reader, form):
    message = b'{"jsonrpc":"2.0","result":%s}'
    assert len(reader().feed(form % message % nested(limits.NESTING - 1))) == 1
    with pytest.raises(limits.PastLimit, match="nested more than"):
        reader().feed(form % message % nested(limits.NESTING))


def test_a_command_that_prints_for_ever_is_ended(tape, small_bodies):
    with pytest.raises(CheckFailed, match=r"The output of .* is larger than the limit"):
        tape.record([sys.executable, "-ISc", "while True: print('x' * 4096)"])


@pytest.mark.parametrize(
    ("wrap", "deepest"),
    [(lambda one: {"a": one}, 100), (Link, 75), (lambda one: {1: one}, 50)],
    ids=["dict", "object", "entries"],
)
def test_a_value_is_replayed_up_to_the_limit_and_refused_past_it(tape, wrap, deepest):
    tape.round_trip(lambda: echo(wrapped(wrap, deepest)), reads=[echo])
    assert traces.load(tape.path, {}).listing.as_text()
    with pytest.raises(CheckFailed, match=r"argument 'value' cannot be matched: .* nested more than"):
        tape.replay(swallowing(lambda: echo(wrapped(wrap, deepest + 1))), reads=[echo])


def doubled(times):
    return wrapped(lambda one: [one, one], times)


def test_a_result_that_refers_to_its_parts_over_and_over_is_refused(tape, monkeypatch):
    monkeypatch.setattr(limits, "VALUES", 1000)
    with pytest.raises(CheckFailed, match="cannot be stored: it holds more than 1,000 containers"):
        tape.record(lambda: doubled(60), reads=[doubled])


def text_of(size):
    return "x" * size


def test_a_line_too_long_to_read_is_never_written(tape, serve, monkeypatch):
    site = serve(lambda seen: "ok")
    monkeypatch.setattr(limits, "LINE", SMALL)
    with pytest.raises(FileError, match="the limit for one line"):
        tape.record(lambda: [by_httpx(site.url), len(text_of(SMALL))], reads=[text_of])
    assert kept(tape) == [b"ok"]


def test_a_long_line_is_refused_but_a_long_file_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "LINE", 1000)
    assert len(cassettes.load(written(tmp_path / "c.jsonl", ["x" * 500] * 5)).trunk) == 5
    with pytest.raises(FileError, match="line 3: this line is longer than the limit"):
        cassettes.load(written(tmp_path / "c.jsonl", ["x", "x" * 1000]))


@pytest.mark.parametrize("depth", [limits.FILE_NESTING + 1, 100_000])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.jsonl", json.dumps(HEADER) + '\n{"type":"outcome","exchanges":0,"output":%s}'),
        ("c.jsonl.draft", json.dumps(HEADER) + '\n{"type":"outcome","exchanges":0,"output":%s}'),
        ("run.jsonl", '{"type":"journal","task":%s}'),
        ("c.json", '{"interactions":%s}'),
        ("c.yaml", "interactions: %s"),
    ],
    ids=["cassette", "draft", "journal", "vcrpy json", "vcrpy yaml"],
)
def test_a_deep_file_is_refused(tmp_path, name, text, depth):
    (tmp_path / name).write_text(text % nested(depth).decode())
    with pytest.raises(FileError, match="nested more than 200 levels deep"):
        traces.load(tmp_path / name, {})


@pytest.mark.parametrize(
    "twice",
    [[{"$items": [0, 1]}, {"$items": [0, 1]}], [{"$same": True}, {"$items": [0, 1]}]],
    ids=["items", "same"],
)
def test_deltas_that_double_at_each_line_are_refused(tmp_path, twice):
    steps = [wrapped_in(twice, depth) for depth in reversed(range(60))]
    with pytest.raises(FileError, match="repeats parts of earlier requests by more than 16 MiB"):
        cassettes.load(written(tmp_path / "c.jsonl", [wrapped_in(["x" * 1000], 59), *steps]))


def wrapped_in(value, lists):
    return wrapped_in([value], lists - 1) if lists else value


GROWING = {
    "CHAIN": (10, lambda step: {"step": step}, "chain of earlier requests is longer than 10"),
    "REPEATS": (2000, lambda step: [{"at": step}, *[{"text": "x" * 50}] * 3], "repeats parts"),
    "EXPANDED": (5000, lambda step: {"prompt": "x" * 300 * (step + 1)}, "expand to more than"),
}


@pytest.mark.parametrize("name", ["CHAIN", "REPEATS"])
def test_a_recording_starts_a_new_chain_where_the_reader_would_refuse_the_old(tape, serve, monkeypatch, name):
    limit, body, cause = GROWING[name]
    site = serve(lambda seen: "ok")

    def agent():
        with httpx.Client(verify=False) as client:
            return [client.post(site.url, json=body(step)).text for step in range(15)]

    tape.record(agent)
    monkeypatch.setattr(limits, name, limit)
    with pytest.raises(FileError, match=cause):
        tape.replay(agent)
    tape.round_trip(agent)


def test_a_run_whose_requests_expand_too_far_is_ended_with_a_draft_that_opens(tape, serve, monkeypatch):
    limit, body, cause = GROWING["EXPANDED"]
    site = serve(lambda seen: "ok")
    agent = swallowing(*(lambda step=step: by_httpx(site.url, json.dumps(body(step))) for step in range(8)))
    tape.record(agent)
    monkeypatch.setattr(limits, "EXPANDED", limit)
    with pytest.raises(FileError, match=f"line 8: the requests up to here {cause}"):
        tape.replay(agent)
    tape.path.unlink()
    with pytest.raises(FileError, match=f"The requests of this run {cause}"):
        tape.record(agent)
    assert len(kept(tape)) == len(site.seen) - 8 == 6


def test_a_conversation_of_5000_steps_is_one_chain():
    writer, history = RequestWriter(), []
    for step in range(5000):
        history = [*history, {"role": "assistant", "content": step}, {"role": "tool", "content": "ok"}]
        record = writer.write(step, HttpRequest("POST", "http://a/", (), "json", {"messages": history}))
        assert record.get("base") == (step - 1 if step else None)


def test_a_vcrpy_file_may_unpack_only_so_far(tmp_path, monkeypatch):
    import yaml

    reply = {"status": {"code": 200}, "body": {"string": gzip.compress(b"x" * SMALL)}}
    interaction = {"request": {"method": "GET", "uri": "http://a/"}, "response": reply}
    path = tmp_path / "c.yaml.gz"
    path.write_bytes(gzip.compress(yaml.dump({"interactions": [interaction] * 3}).encode()))
    for name, limit, cause in (
        ("EXPANDED", 2 * SMALL, "interaction 2: the replies up to here unpack"),
        ("BODY", SMALL - 1, "interaction 0: its gzip unpacks"),
        ("UNPACKED", 100, "Unpack it yourself"),
    ):
        monkeypatch.setattr(limits, name, limit)
        with pytest.raises(FileError, match=cause):
            cassettes.load(path)


@pytest.mark.parametrize("depth", [400, 5000])
def test_deep_json_inside_a_string_is_text_to_checks_and_reports(tape, serve, depth):
    from harness.report import step_detail

    text = nested(depth).decode()
    site = serve(lambda seen: say(seen, calls=[("look", text)]))

    def agent():
        by_httpx(f"{site.url}/v1/chat/completions", b'{"model":"m","messages":[]}')
        return text

    tape.round_trip(agent).expect.found(["a"])
    assert '"look"' in json.dumps(step_detail.as_json([traces.load(tape.path, {})], 0), indent=2)


def test_yaml_aliases_cannot_nest_past_the_limit(tmp_path):
    steps = [f"a{n}: &a{n} {'[' * 150}{f'*a{n - 1}' if n else 1}{']' * 150}" for n in range(80)]
    request = "interactions: [{request: {method: POST, uri: 'http://a/', body: *a79}}]"
    (tmp_path / "c.yaml").write_text("\n".join([*steps, request]))
    with pytest.raises(FileError, match="nested more than 200 levels deep"):
        cassettes.load(tmp_path / "c.yaml")


def test_yaml_aliases_count_towards_the_depth_exactly(tmp_path):
    def read(levels_around):
        anchor = f"a: &a [1, {'[' * 99}1{']' * 99}, []]"
        (tmp_path / "c.yaml").write_text(f"{anchor}\nb: {'[' * levels_around}*a{']' * levels_around}")
        return read_document(tmp_path / "c.yaml")

    assert set(read(99)) == {"a", "b"}
    with pytest.raises(FileError, match=r"line 2.* nested more than 200 levels deep"):
        read(100)


def test_a_head_past_the_limit_fails_the_run(tape, serve):
    site = serve(lambda seen: "ok")
    with pytest.raises(CheckFailed, match="headers are longer than the limit of 1 MiB"):
        tape.record(swallowing(lambda: by_proxy(site.url, headers={"x": "x" * 2 * limits.HEAD})))
    assert not site.seen
