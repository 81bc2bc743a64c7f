import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.dialects import sse
from harness.dialects.sse import Event, data, events, frame


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_offsets_cover_each_whole_frame(newline):
    first = "event: a\nid: 7\ndata: é\ndata:two\n\n".encode().replace(b"\n", newline)
    comment = b": keep-alive\n\n\n".replace(b"\n", newline)
    second = b": note\ndata:  spaced\n\n".replace(b"\n", newline)
    body = first + comment + second
    assert events(body) == [
        Event("a", "é\ntwo", 0, len(first)),
        Event(None, " spaced", len(first + comment), len(body)),
    ]


def test_a_byte_order_mark_is_outside_the_first_frame():
    assert events(b"\xef\xbb\xbfdata: x\n\n") == [Event(None, "x", 3, 12)]


@pytest.mark.parametrize("tail", [b"data: b", b"data: b\n", b"data: b\r\n", b"event: b\n\n"])
def test_an_unfinished_or_dataless_frame_is_no_event(tail):
    assert [event.data for event in events(b"data: a\n\n" + tail)] == ["a"]


def test_a_name_does_not_outlive_its_frame():
    assert events(b"event: a\n\ndata\n\n") == [Event(None, "", 10, 16)]


def test_bytes_that_are_not_text_do_not_shift_offsets():
    assert events(b"data: \xff\n\n") == [Event(None, "\ufffd", 0, 9)]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.booleans())))
def test_frames_read_back(items):
    frames = [frame(data, "named" if named else None) for data, named in items]
    body = b"".join(frames)
    found = events(body)
    assert [(event.data, event.name == "named") for event in found] == items
    assert [body[event.start : event.end] for event in found] == frames


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.sampled_from([b"data: ", b"\n\ndata: ", b"data:", b"\n", b"\r", b"a", b" ", b": ", b"\xe2"]))
)
def test_the_fast_path_for_data_agrees_with_the_parser(pieces):
    body = b"data: " + b"".join(pieces) + b"\n\n"
    assert data(body) == [event.data for event in events(body)]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_split_frames_keeps_every_byte(newline):
    frames = [b"event: a\ndata: 1\n\n", b"\n: comment\n\n", b"data: unclosed\n"]
    frames = [part.replace(b"\n", newline) for part in frames]
    assert sse.split_frames(b"".join(frames)) == frames


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_the_stream_reader_agrees_with_events_for_any_piece_size(size):
    body = b"event: a\r\ndata: 1\r\ndata: 2\r\n\r\n: id: no\n\ndata: 3\r\rdata: unclosed"
    reader = sse.StreamReader()
    found = [event for start in range(0, len(body), size) for event in reader.feed(body[start:][:size])]
    assert [(event.name, event.data) for event in found] == [("a", "1\n2"), (None, "3")]
    assert not reader.has_ids
    reader.feed(b"\nid: 7\n\n")
    assert reader.has_ids


def test_text_lines_include_what_a_client_would_discard():
    text = "\ufeffdata: é\r\n: note\n\ndata\ndata:unclosed"
    lines = [(is_data, text[start:end]) for is_data, _, start, end in sse.text_lines(text)]
    assert lines == [(True, "é"), (False, ": note"), (False, ""), (False, "data"), (True, "unclosed")]


@pytest.mark.parametrize("line", [": note", "id: 7", "data: text", "event: a b", "data: {}\r"])
def test_json_data_refuses_a_stream_with_any_other_line(line):
    stream = 'event: a\ndata: {"b": "é"}\n\ndata: [DONE]\n\n'
    assert sse.json_data(stream) == ['{"b": "é"}']
    assert sse.json_data(f"{stream}{line}\n\n") is None


def test_replace_data_keeps_the_other_lines():
    old = b"event: a\r\ndata: 1\r\nid: 7\r\ndata: 2\r\n\r\n"
    assert sse.replace_data(old, b"3") == b"event: a\r\ndata: 3\r\nid: 7\r\n\r\n"


def test_end_after_first_data_ignores_a_comment_that_mentions_data():
    body = b": metadata: x\nevent: a\ndata: one\n\ndata: two\n\n"
    assert sse.end_after_first_data(body, bytes.upper) == b": metadata: x\nevent: a\ndata: ONE\n\n"
