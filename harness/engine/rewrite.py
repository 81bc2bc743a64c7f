"""Finds and replaces values in text, JSON, requests and replies, leaving every other byte unchanged.

The caller supplies a finder, which returns the spans to replace in a piece of text. This module takes care of
JSON escapes, and of values that are split between the events of a stream.

Bodies are scanned rather than parsed, because a parser loses the positions of values and rejects a body that
is cut off. `rewrite_body` splits a body into pieces (`_pieces`), groups the pieces that may be deltas of one
value (`_group`), searches each group (`_find_in_group`), and applies the edits to the original chunks
(`_edit_chunks`).
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from harness.core.exchange import Chunk, FunctionRequest, HttpReply, Json, Request, header
from harness.core.lazy import dataclass, lazy_regex
from harness.core.mcp import McpRequest
from harness.dialects import editing, eventstream, sse
from harness.engine.archives import edit_packed, is_packed
from harness.engine.checksums import refit

Span: TypeAlias = tuple[int, int, str]
"""A replacement, as `(start, end, new_text)`."""
Finder: TypeAlias = Callable[[str], Iterable[Span]]
"""A function that returns the spans to replace in a text. They must be sorted and must not overlap."""
Path: TypeAlias = tuple[str, ...]
"""The keys that lead to a value in a JSON document."""
FieldFinder: TypeAlias = Callable[[Path | None, str, bool], Iterable[Span]]
"""A finder that takes `(path, text, is_number)`. The path is None if the text is itself a key."""

# Groups are atomic, (?>(?:...)*), and never possessive: Python before 3.11.5 matches (?:...)*+ wrongly.
_STRING_BODY = r'(?>(?:[^"\\\n]++|\\.?)*)'
_NUMBER = r"-?\d++(?>(?:\.\d++)?)(?>(?:[eE][-+]?\d++)?)"
_IS_NUMBER = lazy_regex(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?").fullmatch
_SCALAR = lazy_regex(rf'"({_STRING_BODY})"?|{_NUMBER}')
# A run of decimals is one token, because an embedding has thousands and none is ever replaced.
_TOKEN = lazy_regex(
    rf'"(?P<string>{_STRING_BODY})"?(?P<key>\s*+:)?|(?P<open>[\[{{])|(?P<close>[\]}}])'
    rf"|-?\d++\.[-+.\deE]++(?>(?:\s*+,\s*+-?\d++\.[-+.\deE]++)+)|(?P<number>{_NUMBER})"
)
_ONLY_JSON = lazy_regex(
    rf'(?>(?:[\s\[\]{{}}:,]++|"{_STRING_BODY}(?:"|\Z)|true|false|null|NaN|-?Infinity|{_NUMBER}(?![-.]\d))*)'
    r"[-+.a-z]{0,4}"
).fullmatch
_STARTS_JSON = lazy_regex(r'\ufeff?\s*+(?=[\[{"])').match
_ESCAPE = lazy_regex(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
_IS_DELTA = lazy_regex(
    r"(?:content|text|delta|arguments|json|thinking|reasoning|response|completion|refusal|transcript"
    r"|chunk|answer|generation|input|output|plan)$",
    re.IGNORECASE,
).search
_IS_LABEL = lazy_regex(r"(?:^|_)(?:id|model|type|role|object)$|[a-z]Id$").search
_MIN_COMPLETE_LENGTH = 8
_IS_LONG_NUMBER = lazy_regex(r"[0-9]{9,}(?:\.[0-9]+)?").fullmatch
_MAX_PATH_DEPTH = 64


def rewrite_text(text: str, find: Finder) -> str:
    """Return the text with the finder's spans replaced. Unchanged text is returned as the same object."""
    return _apply(text, find(text))


def rewrite_json(value: Json, find: Finder) -> Json:
    """Rewrite the strings, keys and long numbers in a JSON value. Unchanged parts keep their identity."""
    return rewrite_fields(value, _in_any_field(find))


def _in_any_field(find: Finder) -> FieldFinder:
    def find_in_field(path: Path | None, text: str, is_number: bool) -> Iterable[Span]:
        # A long number can be a timestamp or an id. A short one would be confused with counts and indexes.
        if is_number and not _IS_LONG_NUMBER(text):
            return ()
        return find_in_json(text, find)

    return find_in_field


def rewrite_request(request: Request, find: Finder) -> Request:
    """Apply a finder to every part of a request."""
    if isinstance(request, McpRequest):
        server, params = rewrite_text(request.server, find), rewrite_json(request.params, find)
        request = replace(request, server=server, params=params)
    if isinstance(request, FunctionRequest):
        return replace(request, arguments=rewrite_json(request.arguments, find))
    headers = tuple((name, rewrite_text(value, find)) for name, value in request.headers)
    body = rewrite_json(request.body, find)
    return replace(request, url=rewrite_text(request.url, find), headers=headers, body=body)


def rewrite_reply(reply: HttpReply, find: Finder) -> HttpReply:
    """Rewrite a reply's header values and body. A chunk that held only part of a value is left empty."""
    headers = tuple((name, rewrite_text(value, find)) for name, value in reply.headers)
    if headers != reply.headers:
        reply = replace(reply, headers=headers)
    return rewrite_body(reply, _in_any_field(find))


def rewrite_fields(value: Json, find: FieldFinder, path: Path = ()) -> Json:
    """Rewrite a JSON value as `rewrite_json` does, with a finder that also sees each value's path."""
    if isinstance(value, str):
        return _apply(value, spans) if (spans := find(path, value, False)) else value
    changed = False
    if isinstance(value, dict):
        fields = {}
        for key, old in value.items():
            name = _apply(key, spans) if isinstance(key, str) and (spans := find(None, key, False)) else key
            fields[name] = new = rewrite_fields(old, find, (*path, str(key)))
            changed = changed or new is not old or name is not key
        return fields if changed else value
    if isinstance(value, (list, tuple)):
        items = []
        for old in value:
            items.append(new := rewrite_fields(old, find, path))
            changed = changed or new is not old
        if not changed:
            return value
        return items if isinstance(value, list) else tuple(items)
    if type(value) in (int, float) and (spans := list(find(path, text := repr(value), True))):
        return json.loads(new) if _IS_NUMBER(new := _apply(text, spans)) else new
    return value


def rewrite_body(reply: HttpReply, find: FieldFinder) -> HttpReply:
    """Rewrite a reply's body, keeping its chunks and their times. An unchanged reply keeps its identity.

    A compressed body is rewritten inside, and the checksums in the headers are made to fit.
    """
    body, encoding = reply.body, header(reply.headers, "content-encoding")
    if (encoding or is_packed(body)) and not _is_partial(reply):
        packed = edit_packed(
            body, lambda data: _rewrite_plain_body(HttpReply(200, (), (Chunk(0, data),)), find).body, encoding
        )
        new = reply if packed == body else replace(reply, chunks=(Chunk(reply.chunks[-1].at, packed),))
    else:
        new = _rewrite_plain_body(reply, find)
    return reply if new is reply else refit(reply, new)


def _is_partial(reply: HttpReply) -> bool:
    """Return whether a reply holds only a range of a file."""
    size = len(reply.body)
    return reply.status == 206 and header(reply.headers, "content-range") != f"bytes 0-{size - 1}/{size}"


def _rewrite_plain_body(reply: HttpReply, find: FieldFinder) -> HttpReply:
    if eventstream.is_stream(reply.body):
        return editing.edit_as_sse(reply, lambda events: _rewrite_plain_body(events, find))
    text, codec = body_text(reply.body)
    edits: list[Span] = []
    for pieces in _group(_pieces(text, reply.streamed)):
        for piece, spans in zip(pieces, _find_in_group(pieces, find), strict=True):
            if spans:
                edits += _edits(text, piece, spans)
    if not edits:
        return reply
    chunks = _edit_chunks(reply.chunks, text, codec, sorted(edits))
    return reply if chunks == reply.chunks else replace(reply, chunks=chunks)


def body_text(body: bytes) -> tuple[str, str]:
    """Decode a body without loss, and return the text and the codec that encodes it back."""
    try:
        return body.decode(), "utf-8"
    except UnicodeDecodeError as error:
        codec = "utf-8" if error.reason == "unexpected end of data" else "latin-1"
        return body.decode(codec, "surrogateescape"), codec


def find_in_json(text: str, find: Finder) -> list[Span]:
    """Search text that may itself be JSON, such as tool arguments, and return spans that keep it valid.

    The finder sees the whole text, with every escape decoded except those of quotes and backslashes.
    """
    spans = list(find(as_searched(text)))
    if spans and _is_json(text):
        return _keep_json_valid(text, _to_escaped(text, spans, keep='"\\'))
    return spans


def as_searched(text: str) -> str:
    """Return the text as `find_in_json` shows it to its finder."""
    return _unescape(text, keep='"\\') if "\\" in text and _is_json(text) else text


def _apply(text: str, spans: Iterable[Span]) -> str:
    if not spans:
        return text
    parts, done = [], 0
    for start, end, replacement in spans:
        parts += [text[done:start], replacement]
        done = end
    new = "".join(parts) + text[done:]
    return text if new == text else new


def _is_json(text: str) -> bool:
    """Return whether the text looks like a JSON object or list, which may be cut off."""
    opening = _STARTS_JSON(text)
    return bool(opening and text[opening.end()] != '"' and _ONLY_JSON(text, opening.end()))


def _unescape(raw: str, keep: str = "") -> str:
    """Decode JSON escapes, except those of the characters in `keep`."""

    def character(escape: re.Match[str]) -> str:
        decoded: str = json.loads(f'"{escape[0]}"')
        return escape[0] if decoded in keep else decoded

    return _ESCAPE.sub(character, raw) if "\\" in raw else raw


def _to_escaped(raw: str, spans: list[Span], keep: str = "") -> list[Span]:
    """Convert spans from offsets in `_unescape(raw)` to offsets in `raw`."""
    ends, shifts = [0], [0]
    for escape in _ESCAPE.finditer(raw):
        if not keep or json.loads(f'"{escape[0]}"') not in keep:
            shifts.append(shifts[-1] + len(escape[0]) - 1)
            ends.append(escape.end() - shifts[-1])
    return [
        (start + shifts[bisect_right(ends, start) - 1], end + shifts[bisect_right(ends, end) - 1], new)
        for start, end, new in spans
    ]


def _keep_json_valid(text: str, spans: list[Span]) -> list[Span]:
    """Escape replacements that fall inside a JSON string, and quote numbers that stop being numbers."""
    adjusted: list[Span] = []
    scalars = list(_SCALAR.finditer(text))
    ends = [scalar.end() for scalar in scalars]
    for start, end, new in spans:
        touched = scalars[bisect_right(ends, start) : bisect_right(ends, end) + 1]
        inside = any(
            scalar.start(scalar.lastindex or 0) <= start and end <= scalar.end(scalar.lastindex or 0)
            for scalar in touched
        )
        if not inside and ('"' in new or end - start == len(text)):
            # The replacement is meant to change the JSON structure.
            adjusted.append((start, end, new))
            continue
        for scalar in touched:
            first, last = max(start, scalar.start(scalar.lastindex or 0)), min(end, scalar.end(1))
            if scalar[1] is None and first < end:
                number = text[scalar.start() : first] + new + text[end : scalar.end()]
                adjusted.append((*scalar.span(), _number_or_string(number)))
            elif first < last and (inside or not text.startswith(":", scalar.end())):
                last = min(last + _in_escape(text, last), scalar.end(1))
                first -= _in_escape(text, first)
                adjusted.append((first, last, json.dumps(new, ensure_ascii=False)[1:-1]))
    return [span for before, span in pairwise([(0, 0, ""), *adjusted]) if span[0] >= before[1]]


def _in_escape(text: str, at: int) -> int:
    """Return 1 if the offset is just after a backslash that starts an escape, and otherwise 0."""
    start = at
    while start and text[start - 1] == "\\":
        start -= 1
    return (at - start) % 2


def _number_or_string(text: str) -> str:
    """Return the JSON that replaces a number: the text itself if it is still valid, or else a string."""
    return text if _IS_NUMBER(text) or re.fullmatch(r'"\w+"', text) else json.dumps(text)


@dataclass(slots=True)
class _Container:
    """A JSON object or list that the scanner has entered."""

    parent: "_Container | None"
    slot: str | int
    """Its key or position in the parent."""
    path: Path
    is_list: bool
    event: int
    """The offset at which its top-level document starts, which identifies the stream event."""
    key: str = ""
    length: int = 0
    indexes: dict[str, str] = field(default_factory=dict)
    """Its numeric fields whose names end in "index"."""

    def address(self) -> tuple[object, ...]:
        """Return a key that is the same for containers at the same place in different events.

        It separates parallel streams, such as two tool calls. An index field takes priority over the position
        in a list, and an index of 0 is the same as no index.
        """
        parts: list[object] = []
        container: _Container | None = self
        # Without this limit, deep nesting would take quadratic time.
        while container and len(parts) < 2 * _MAX_PATH_DEPTH:
            parts.append(0 if container.indexes and isinstance(container.slot, int) else container.slot)
            parts += sorted(item for item in container.indexes.items() if item[1] != "0")
            container = container.parent
        return tuple(parts)


class _Piece(NamedTuple):
    """A range of a body that is searched as a unit. `text` has its JSON escapes decoded."""

    start: int
    end: int
    text: str
    form: str = "raw"
    """How the text is written in the body.

    `string` and `number` are JSON values, `quoted` is a JSON string outside any container, `data` is an
    event's plain text, and `raw` is anything else.
    """
    path: Path | None = ()
    container: _Container | None = None
    slot: str | int = 0


def _pieces(text: str, streamed: bool) -> Iterator[_Piece]:
    """Split a body into pieces, according to whether it is JSON, a stream or plain text."""
    opening, is_sse = _STARTS_JSON(text), sse.may_be_stream(text)
    if opening and _ONLY_JSON(text, opening.end()):
        yield from _scan(text, opening.end(), len(text), [], streamed)
    elif is_sse or (opening and text.startswith('{"', opening.end())):
        yield from _stream_pieces(text, is_sse)
    elif text:
        yield _Piece(0, len(text), text)


def _stream_pieces(text: str, is_sse: bool) -> Iterator[_Piece]:
    """Yield the pieces of a stream of server-sent events, or of one JSON document on each line."""
    stack: list[_Container] = []
    done = 0
    for is_data, line_start, start, end in sse.text_lines(text):
        if start == end and not is_data:  # A blank line ends the event.
            stack.clear()
            continue
        content = text[start:end]
        is_json = (
            (is_data or not is_sse) and (stack or _STARTS_JSON(content)) and _is_json_line(content, stack)
        )
        if is_json or (is_data and content != sse.DONE):
            if between := text[done:line_start].rstrip():
                yield _Piece(done, line_start, between)
            done = end
            if is_json:
                yield from _scan(text, start, end, stack, False)
            elif content:
                yield _Piece(start, end, content, "data")
    if rest := text[done:].rstrip():
        yield _Piece(done, len(text), rest)


def _is_json_line(data: str, stack: list[_Container]) -> bool:
    """Return whether a line is JSON. A bracket or quote followed only by a word is a plain text token."""
    return bool(_ONLY_JSON(data)) and bool(stack or not re.fullmatch(r'\s*[\["{][-\w]*', data) or data == "{")


def _scan(text: str, start: int, end: int, stack: list[_Container], streamed: bool) -> Iterator[_Piece]:
    """Yield the keys, strings and numbers in a range of JSON. `stack` holds the containers that are open."""
    for token in _TOKEN.finditer(text, start, end):
        kind, top = token.lastgroup, stack[-1] if stack else None
        if kind == "close":
            del stack[-1:]
        elif kind == "key" and top:
            top.key = _unescape(token["string"])
            yield _Piece(*token.span("string"), top.key, "string", None)
        elif kind:
            path: Path = ()
            slot: str | int = 0
            if top:
                path = top.path if top.is_list else (*top.path[-_MAX_PATH_DEPTH:], top.key)
                slot = top.length if top.is_list else top.key
                top.length += 1
            if kind == "open":
                # The items of a streamed list are its events.
                if top is None or (streamed and top.is_list and len(stack) == 1):
                    stack.append(_Container(None, 0, path, token[0] == "[", token.start()))
                else:
                    stack.append(_Container(top, slot, path, token[0] == "[", top.event))
            elif kind == "number":
                if top and top.key.lower().endswith("index"):
                    top.indexes[top.key] = token[0]
                yield _Piece(*token.span(), token[0], "number", path)
            elif token["string"]:
                form = "string" if top else "quoted"
                yield _Piece(*token.span("string"), _unescape(token["string"]), form, path, top, slot)


def _group(pieces: Iterable[_Piece]) -> Iterable[list[_Piece]]:
    """Group the pieces that are at the same place in successive events."""
    all_pieces = list(pieces)  # Scan everything first: an index may come after the text that it applies to.
    has_many_events = len({piece.container.event for piece in all_pieces if piece.container}) > 1
    groups: dict[object, list[_Piece]] = {}
    for piece in all_pieces:
        place: object = piece.form if piece.form in ("data", "quoted") else piece.start
        if piece.container and has_many_events:
            place = (piece.slot, piece.container.address())
        groups.setdefault(place, []).append(piece)
    return groups.values()


def _find_in_group(pieces: list[_Piece], find: FieldFinder) -> list[list[Span]]:
    """Return the spans to replace in each piece of a group.

    Nothing says whether the pieces are deltas of one value or complete values, so they are searched both
    joined and separately, starting with whichever is more likely.
    """

    def find_in_piece(piece: _Piece) -> list[Span]:
        return list(find(piece.path, piece.text, piece.form == "number"))

    if len(pieces) == 1:
        return [find_in_piece(pieces[0])]
    key = pieces[0].path[-1] if pieces[0].path else "text"
    repeats = sum(later.text.startswith(earlier.text) for earlier, later in pairwise(pieces))
    repeated_whole = repeats == len(pieces) - 1 and len(pieces[0].text) >= _MIN_COMPLETE_LENGTH
    if _IS_DELTA(key) and not repeated_whole:
        found = _find_joined(pieces, find)
        for piece, spans in zip(pieces, found, strict=True):
            if len(piece.text) >= _MIN_COMPLETE_LENGTH and not spans:
                spans += find_in_piece(piece)
        return found
    found = [find_in_piece(piece) for piece in pieces]
    if _IS_LABEL(key) or repeats * 2 >= len(pieces):
        return found
    # A match that ends with its piece is treated as complete, so it cannot extend into the next piece.
    breaks = [
        index + 1 for index, spans in enumerate(found) if spans and spans[-1][1] == len(pieces[index].text)
    ]
    for first, last in pairwise([0, *breaks, len(pieces)]):
        if last - first > 1:
            for index, spans in enumerate(_find_joined(pieces[first:last], find), first):
                found[index] = _merge_spans(pieces[index], found[index], spans)
    return found


def _merge_spans(piece: _Piece, separate: list[Span], joined: list[Span]) -> list[Span]:
    """Combine both searches of a piece. Joined matches win, unless a separate one covers the whole piece."""
    if any(span[:2] == (0, len(piece.text)) for span in separate):
        return separate
    merged = list(joined)
    for start, end, new in separate:
        if not any(start < other_end and other_start < end for other_start, other_end, _ in joined):
            merged.append((start, end, new))
    return sorted(merged)


def _find_joined(pieces: list[_Piece], find: FieldFinder) -> list[list[Span]]:
    """Search the pieces as one text. A replacement goes in the first piece that its match touches."""
    found: list[list[Span]] = [[] for _ in pieces]
    starts = [0, *accumulate(len(piece.text) for piece in pieces)]
    for start, end, new in find((), "".join(piece.text for piece in pieces), False):
        index = bisect_right(starts, start) - 1
        while index < len(pieces) and starts[index] < end:
            found[index].append(
                (max(start - starts[index], 0), min(end, starts[index + 1]) - starts[index], new)
            )
            index, new = index + 1, ""
    return found


def _edits(text: str, piece: _Piece, spans: list[Span]) -> list[Span]:
    """Convert spans in a piece's decoded text to edits of the body."""
    if piece.form == "number":
        return [(piece.start, piece.end, _number_or_string(_apply(piece.text, spans)))]
    spans = [span for span in spans if piece.text[span[0] : span[1]] != span[2]]
    if piece.form in ("string", "quoted"):
        escaped = _to_escaped(text[piece.start : piece.end], spans)
        spans = [(start, end, json.dumps(new)[1:-1]) for start, end, new in escaped]
    return [(piece.start + start, piece.start + end, new) for start, end, new in spans]


def _edit_chunks(chunks: Sequence[Chunk], text: str, codec: str, edits: list[Span]) -> tuple[Chunk, ...]:
    """Apply edits to a body's chunks. Each replacement goes in the chunk in which the old value began."""
    ends = list(accumulate(len(chunk.data) for chunk in chunks))
    edited = [bytearray() for _ in chunks]
    done = offset = 0
    for start, end, new in [*edits, (len(text), len(text), "")]:
        kept = memoryview(text[done:start].encode(codec, "surrogateescape"))
        while kept:
            index = bisect_right(ends, offset)
            part, kept = kept[: ends[index] - offset], kept[ends[index] - offset :]
            edited[index] += part
            offset += len(part)
        fits = max(new, default="") <= "\xff"
        edited[min(bisect_right(ends, offset), len(ends) - 1)] += new.encode(
            codec if fits else "utf-8", "surrogateescape"
        )
        offset += len(text[start:end].encode(codec, "surrogateescape"))
        done = end
    return tuple(Chunk(chunk.at, bytes(data)) for chunk, data in zip(chunks, edited, strict=True))
