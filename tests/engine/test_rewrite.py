import copy
import json
import re
from itertools import pairwise, zip_longest

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.exchange import Chunk, HttpReply
from harness.engine.rewrite import rewrite_json, rewrite_reply, rewrite_text

OLD = "3f2b8c1e-9a4d-4e7b-8c55-0d1f2a3b4c5d"
seeded = settings(derandomize=True, database=None, max_examples=120, deadline=None)
cut_points = st.lists(st.integers(0, 120), max_size=40)


def finder(pattern=rf"\b{OLD}\b", new="NEW"):
    return lambda text: ((*match.span(), new) for match in re.finditer(pattern, text))


def reply(*parts):
    chunks = (Chunk(n / 10, p if isinstance(p, bytes) else p.encode()) for n, p in enumerate(parts))
    return HttpReply(200, (), tuple(chunks), streamed=True)


def sse(events):
    return reply(*(f"event: delta\ndata: {json.dumps(event)}\n\n" for event in events), "data: [DONE]\n\n")


def ndjson(events):
    return reply(*(json.dumps(event) + "\n" for event in events))


def array(events):
    return reply(json.dumps(events, indent=2))


def read(stream):
    text = stream.body.decode()
    return json.loads(text) if text[0] == "[" else [json.loads(line) for line in re.findall("{.*", text)]


def cut(text, points):
    return [text[a:b] for a, b in pairwise([0, *sorted(points), None])]


def test_text():
    assert rewrite_text(f"{OLD} and {OLD}.", finder()) == "NEW and NEW."


def test_json_shares_what_did_not_change_and_mutates_nothing():
    value = {"same": [{"a": 1.5}, None, True], OLD: ["x", f"a {OLD}"]}
    before = copy.deepcopy(value)
    new = rewrite_json(value, finder())
    assert list(new.items()) == [("same", value["same"]), ("NEW", ["x", "a NEW"])]
    assert new["same"] is value["same"] and value == before
    assert rewrite_json(value, finder("absent")) is value
    assert rewrite_json(value, finder(new=OLD)) is value


def test_headers_are_rewritten_and_an_unchanged_reply_is_the_same_object():
    old = HttpReply(201, (("location", f"/orders/{OLD}"),), (Chunk(0, f'["{OLD}"]'.encode()),))
    assert rewrite_reply(old, finder()).headers == (("location", "/orders/NEW"),)
    assert rewrite_reply(old, finder("absent")) is old
    assert rewrite_reply(old, finder(new=OLD)) is old


@pytest.mark.parametrize(
    "template",
    [
        '{ "é😀" :"a\\n@ \\u00e9\\ud83d\\ude00 @" , "n": 1.50, "@": [1.0, 2e3]}'.encode(),
        "é plain @\n@".encode(),
        b'\xef\xbb\xbf{"a": "@"}',
        b'\xff\xfe\x00@\x80{"a',
        b'{"a": "@ \xc3',
        b'{"a": "@\\u00',
        b'{"a": "@", "b": tru',
        b'{"a": 1}\nnot json @\n{"a": "@"}',
        b': @\r\nid: @\r\ndata: {"a":\r\ndata: "@"}\r\n\r\ndata: see @\r\n\r\n',
    ],
)
def test_a_body_split_at_any_byte_keeps_its_other_bytes_and_its_times(template):
    body = template.replace(b"@", OLD.encode())
    for parts in [*([body[:at], body[at:]] for at in range(len(body) + 1)), [bytes([b]) for b in body]]:
        old = reply(*parts)
        new = rewrite_reply(old, finder())
        assert new.body == template.replace(b"@", b"NEW")
        assert [chunk.at for chunk in new.chunks] == [chunk.at for chunk in old.chunks]


def test_the_replacement_goes_into_the_first_chunk():
    new = rewrite_reply(reply("a ", OLD[:5], OLD[5:9], OLD[9:] + " b"), finder())
    assert [chunk.data for chunk in new.chunks] == [b"a ", b"NEW", b"", b" b"]


def test_escaped_values_are_found_at_both_depths():
    inner = r'{"path": "\/tmp\/\u0061b", "keep": "\/\u00e9"}'
    expected = r'{"path": "X", "keep": "\/\u00e9"}'
    find = finder("/tmp/ab", "X")
    assert rewrite_reply(reply(inner), find).body.decode() == expected
    assert json.loads(rewrite_reply(reply(json.dumps([inner])), find).body) == [expected]


@seeded
@given(st.text(), st.text(), st.booleans())
def test_json_stays_valid_whatever_the_replacement_holds(new, around, ascii_only):
    def document(value):
        return json.dumps({"a": f"{around} {value}\n{value} {around}"}, ensure_ascii=ascii_only)

    body = json.dumps({"text": f"x {OLD}", "arguments": document(OLD)}, ensure_ascii=ascii_only)
    result = json.loads(rewrite_reply(reply(body), finder(new=new)).body)
    assert result["text"] == f"x {new}"
    assert json.loads(result["arguments"]) == json.loads(document(new))


def test_long_numbers_are_rewritten_and_quoted_if_they_must_be():
    body = reply('{"at": 1712345678, "n": 17, "f": [0.1712345678, 0.5], "s": "[1712345678]"}')
    assert read(rewrite_reply(body, finder("17", "18"))) == [
        {"at": 1812345678, "n": 17, "f": [0.1712345678, 0.5], "s": "[1812345678]"}
    ]
    [quoted] = read(rewrite_reply(body, finder("17", "x")))
    assert (quoted["at"], quoted["s"]) == ("x12345678", '["x12345678"]')


@pytest.mark.parametrize("frame", [sse, ndjson, array])
@pytest.mark.parametrize("key", ["content", "unheard_of"])
@seeded
@given(points=cut_points)
def test_a_value_split_at_any_delta(frame, key, points):
    events = [{"id": "c1", "delta": {key: part}} for part in cut(f'Say "é" {OLD}, then {OLD} ok', points)]
    result = read(rewrite_reply(frame(events), finder()))
    assert "".join(event["delta"][key] for event in result) == 'Say "é" NEW, then NEW ok'
    assert [event["id"] for event in result] == ["c1"] * len(events)


@seeded
@given(cut_points, cut_points)
def test_interleaved_tool_calls(first, second):
    calls = [
        [{"function": {"arguments": part}, "index": n} for part in cut(json.dumps({"id": OLD, "n": n}), cuts)]
        for n, cuts in enumerate([first, second])
    ]
    deltas = [call for pair in zip_longest(*calls) for call in pair if call]
    batches = [[delta] for delta in deltas[:-2]] + [deltas[-2:]]
    events = [{"choices": [{"delta": {"tool_calls": batch}}]} for batch in batches]
    joined = ["", ""]
    for event in read(rewrite_reply(sse(events), finder(new='a"b'))):
        for call in event["choices"][0]["delta"]["tool_calls"]:
            joined[call["index"]] += call["function"]["arguments"]
    assert [json.loads(text) for text in joined] == [{"id": 'a"b', "n": 0}, {"id": 'a"b', "n": 1}]


def test_different_indexes_are_not_joined():
    stream = sse([{"index": 0, "delta": {"text": OLD[:9]}}, {"index": 1, "delta": {"text": OLD[9:]}}])
    assert rewrite_reply(stream, finder()) is stream


def test_plain_text_events_are_joined():
    stream = reply(f"data: see {OLD[:9]}\n\n", f"data: {OLD[9:]}!\n\n")
    assert rewrite_reply(stream, finder()).body == b"data: see NEW\n\ndata: !\n\n"


@pytest.mark.parametrize("key", ["id", "model", "fingerprint", "text"])
def test_repeated_fields_neither_glue_nor_hide(key):
    stream = sse([{key: OLD}] * 3)
    assert rewrite_reply(stream, finder(OLD[-4:] + OLD[:4])) is stream
    assert read(rewrite_reply(stream, finder())) == [{key: "NEW"}] * 3


@pytest.mark.parametrize("key", ["text", "order"])
def test_whole_values_are_not_hidden_by_their_neighbours(key):
    rows = [{key: "before"}, {key: OLD}, {key: "after"}]
    assert [row[key] for row in read(rewrite_reply(ndjson(rows), finder()))] == ["before", "NEW", "after"]


def test_a_value_in_one_row_does_not_run_into_the_next():
    rows = [{"url": "a?k=1"}, {"url": "b?k=2"}, {"url": "c"}]
    result = read(rewrite_reply(ndjson(rows), finder(r"(?<=k=)\w+")))
    assert [row["url"] for row in result] == ["a?k=NEW", "b?k=NEW", "c"]


def test_text_that_only_begins_like_a_stream_is_searched_across_lines():
    assert rewrite_reply(reply("id: 3\nkey: a\nb\n"), finder("a\nb")).body == b"id: 3\nkey: NEW\n"


@seeded
@given(st.lists(st.sampled_from([*'{}[]",:\\\n\r 1é', "data: ", '"text"', "\\u00", f" {OLD} "])), cut_points)
def test_a_value_is_found_in_any_broken_body(tokens, points):
    body = "".join(tokens).encode()
    assert rewrite_reply(reply(*cut(body, points)), finder()).body == body.replace(OLD.encode(), b"NEW")
