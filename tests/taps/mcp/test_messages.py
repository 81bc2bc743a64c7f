import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.exchange import WireRequest
from harness.dialects.jsonrpc import EventReader, LineReader
from harness.dialects.mcp import posted, server_name
from harness.dialects.values import encode

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
messages = st.lists(
    st.builds(
        lambda id_, said: {"jsonrpc": "2.0", "id": id_, "result": {"text": said}},
        st.integers(0, 9) | st.text(max_size=2),
        st.text('a é\n\r\u2028😀"', max_size=6),
    ),
    max_size=3,
)


def splits(data, cuts):
    """In two at every byte, byte by byte, and at the drawn places."""
    yield from ([data[:at], data[at:]] for at in range(len(data) + 1))
    yield [data[at : at + 1] for at in range(len(data))]
    yield [data[a:b] for a, b in pairwise([0, *sorted(cuts), None])]


@seeded
@given(messages, st.sampled_from([b"\n", b"\r\n"]), st.lists(st.integers(0, 200)))
def test_lines_read_the_same_however_they_are_split(sent, newline, cuts):
    data = b"a log line" + newline + b"".join(encode(message) + newline for message in sent)
    for pieces in splits(data + b'{"unfinished', cuts):
        reader = LineReader()
        lines = [line for piece in pieces for line in reader.feed(piece)]
        assert [line.value for line in lines] == [None, *sent]
        assert b"".join(line.raw for line in lines) == data


@seeded
@given(messages, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 200)))
def test_events_read_the_same_however_they_are_split(sent, newline, cuts):
    frames = [
        b"event: message\ndata: %s\n\n" % encode(message).replace(b",", b",\ndata: ", 1) for message in sent
    ]
    data = b"\xef\xbb\xbf" + b": ping\n\n".join(frames).replace(b"\n", newline) + b"data: {"
    for pieces in splits(data, cuts):
        reader = EventReader()
        assert [message for piece in pieces for message in reader.feed(piece)] == sent


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/opt/venv/bin/python3.12 -u /home/ada/office.py --token abc", "office.py"),
        ("python -m office.server", "office.server"),
        ("npx -y @acme/files /home/ada", "@acme/files"),
        ("uv run --with httpx --directory /srv office", "office"),
        ("docker run -i --rm -e TOKEN=abc acme/tracker", "tracker"),
        ("env TOKEN=abc/def C:\\tools\\office.exe", "office"),
        ("bash -c secret", "bash"),
        ("uvx --index-url https://example.com/simple git+https://example.com/office?key=abc", "office"),
        ("deno run https://ada:abc@example.com", "example.com"),
    ],
)
def test_a_servers_name_holds_no_path_and_no_secret(command, name):
    assert server_name(command.split()) == name


@pytest.mark.parametrize(("method", "is_mcp"), [("initialize", True), ("message/stream", False)])
def test_other_json_rpc_is_left_alone(method, is_mcp):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method}).encode()
    wire = WireRequest("POST", "https://example.com/", (("accept", "text/event-stream"),), body)
    assert (posted(wire) is not None) == is_mcp
