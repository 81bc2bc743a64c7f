import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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
def test_the_quick_way_to_a_streams_data_gives_what_the_slow_one_does(pieces):
    body = b"data: " + b"".join(pieces) + b"\n\n"
    assert data(body) == [event.data for event in events(body)]
