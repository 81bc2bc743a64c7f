"""Replaces values in text, JSON and reply bodies, and leaves every other byte as it was.

Bodies are scanned, not parsed: a parser forgets where things stood, and refuses a body that is cut off.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

from harness.core.exchange import Chunk, HttpReply, Json
from harness.dialects import editing, eventstream, sse

Span: TypeAlias = tuple[int, int, str]
"""Start, end, replacement."""
Finder: TypeAlias = Callable[[str], Iterable[Span]]
"""Gives spans that are sorted and do not overlap."""
Path: TypeAlias = tuple[str, ...]
FieldFinder: TypeAlias = Callable[[Path | None, str, bool], Iterable[Span]]
"""A finder that is also told the keys above the text (None if it is a key), and whether it is a number."""

# Groups are atomic, (?>(?:...)*), and never possessive: Python before 3.11.5 matches (?:...)*+ wrongly.
_INSIDE = r'(?>(?:[^"\\\n]++|\\.?)*)'
_NUMBER = r"-?\d++(?>(?:\.\d++)?)(?>(?:[eE][-+]?\d++)?)"
_IS_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?").fullmatch
_SCALAR = re.compile(rf'"({_INSIDE})"?|{_NUMBER}')
# A list of fractions is one token, because an embedding has thousands and none is of interest.
_TOKEN = re.compile(
    rf'"(?P<string>{_INSIDE})"?(?P<key>\s*+:)?|(?P<open>[\[{{])|(?P<close>[\]}}])'
    rf"|-?\d++\.[-+.\deE]++(?>(?:\s*+,\s*+-?\d++\.[-+.\deE]++)+)|(?P<number>{_NUMBER})"
)
_ONLY_JSON = re.compile(
    rf'(?>(?:[\s\[\]{{}}:,]++|"{_INSIDE}(?:"|\Z)|true|false|null|NaN|-?Infinity|{_NUMBER}(?![-.]\d))*)'
    r"[-+.a-z]{0,4}"
).fullmatch
_OPENS = re.compile(r'\ufeff?\s*+(?=[\[{"])').match
_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
_IS_DELTA = re.compile(
    r"(?:content|text|delta|arguments|json|thinking|reasoning|response|completion|refusal|transcript"
    r"|chunk|answer|generation|input|output|plan)$",
    re.IGNORECASE,
).search
_IS_LABEL = re.compile(r"(?:^|_)(?:id|model|type|role|object)$|[a-z]Id$").search
_SHORTEST_WHOLE = 8
_IS_LONG = re.compile(r"[0-9]{9,}(?:\.[0-9]+)?").fullmatch
_DEEPEST_PATH = 64


def rewrite_text(text: str, find: Finder) -> str:
    return _apply(text, find(text))


def rewrite_json(value: Json, find: Finder) -> Json:
    """Rewrites strings, keys and long numbers. Whatever did not change is the very same object."""
    return rewrite_fields(value, _in_any_field(find))


def _in_any_field(find: Finder) -> FieldFinder:
    # A long number can be a timestamp or an id. A short one would be confused with counts and indexes.
    return lambda path, text, number: () if number and not _IS_LONG(text) else find_in_json(text, find)


def rewrite_reply(reply: HttpReply, find: Finder) -> HttpReply:
    """Rewrites header values and the body. A chunk that held only a part of a value is left empty."""
    headers = tuple((name, rewrite_text(value, find)) for name, value in reply.headers)
    reply = reply if headers == reply.headers else replace(reply, headers=headers)
    return rewrite_body(reply, _in_any_field(find))


def rewrite_fields(value: Json, find: FieldFinder, path: Path = ()) -> Json:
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
        return (items if isinstance(value, list) else tuple(items)) if changed else value
    if type(value) in (int, float) and (spans := list(find(path, text := repr(value), True))):
        return json.loads(new) if _IS_NUMBER(new := _apply(text, spans)) else new
    return value


def rewrite_body(reply: HttpReply, find: FieldFinder) -> HttpReply:
    if eventstream.is_one(reply.body):
        return editing.as_events(reply, lambda events: rewrite_body(events, find))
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
    """The body as text that encodes back to the same bytes, and the codec that does so."""
    try:
        return body.decode(), "utf-8"
    except UnicodeDecodeError as error:
        codec = "utf-8" if error.reason == "unexpected end of data" else "latin-1"
        return body.decode(codec, "surrogateescape"), codec


def find_in_json(text: str, find: Finder) -> list[Span]:
    """Finds in a text that may itself be JSON, as a tool call's arguments are, and keeps it valid.

    The finder sees the whole text, with all escapes undone but those of quotes and backslashes.
    """
    spans = list(find(as_searched(text)))
    return _fit(text, _to_escaped(text, spans, keep='"\\')) if spans and _is_json(text) else spans


def as_searched(text: str) -> str:
    """What `find_in_json` shows to its finder."""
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
    opening = _OPENS(text)
    return bool(opening and text[opening.end()] != '"' and _ONLY_JSON(text, opening.end()))


def _unescape(raw: str, keep: str = "") -> str:
    def character(escape: re.Match[str]) -> str:
        meant: str = json.loads(f'"{escape[0]}"')
        return escape[0] if meant in keep else meant

    return _ESCAPE.sub(character, raw) if "\\" in raw else raw


def _to_escaped(raw: str, spans: list[Span], keep: str = "") -> list[Span]:
    """Moves spans from `_unescape(raw)` to `raw`."""
    ends, shifts = [0], [0]
    for escape in _ESCAPE.finditer(raw):
        if not keep or json.loads(f'"{escape[0]}"') not in keep:
            shifts.append(shifts[-1] + len(escape[0]) - 1)
            ends.append(escape.end() - shifts[-1])
    return [
        (start + shifts[bisect_right(ends, start) - 1], end + shifts[bisect_right(ends, end) - 1], new)
        for start, end, new in spans
    ]


def _fit(text: str, spans: list[Span]) -> list[Span]:
    """Escapes replacements that fall in a JSON string, and quotes numbers that are numbers no more."""
    fitted: list[Span] = []
    scalars = list(_SCALAR.finditer(text))
    ends = [scalar.end() for scalar in scalars]
    for start, end, new in spans:
        touched = scalars[bisect_right(ends, start) : bisect_right(ends, end) + 1]
        inside = any(s.start(s.lastindex or 0) <= start and end <= s.end(s.lastindex or 0) for s in touched)
        if not inside and ('"' in new or end - start == len(text)):  # it is meant to replace structure
            fitted.append((start, end, new))
            continue
        for scalar in touched:
            first, last = max(start, scalar.start(scalar.lastindex or 0)), min(end, scalar.end(1))
            if scalar[1] is None and first < end:
                number = text[scalar.start() : first] + new + text[end : scalar.end()]
                fitted.append((*scalar.span(), _number(number)))
            elif first < last and (inside or not text.startswith(":", scalar.end())):
                last = min(last + _in_escape(text, last), scalar.end(1))
                first -= _in_escape(text, first)
                fitted.append((first, last, json.dumps(new, ensure_ascii=False)[1:-1]))
    return [span for before, span in pairwise([(0, 0, ""), *fitted]) if span[0] >= before[1]]


def _in_escape(text: str, at: int) -> int:
    start = at
    while start and text[start - 1] == "\\":
        start -= 1
    return (at - start) % 2


def _number(text: str) -> str:
    return text if _IS_NUMBER(text) or re.fullmatch(r'"\w+"', text) else json.dumps(text)


@dataclass(slots=True)
class _Container:
    parent: "_Container | None"
    slot: str | int
    """Its key or position in the parent."""
    path: Path
    is_list: bool
    event: int
    key: str = ""
    length: int = 0
    indexes: dict[str, str] = field(default_factory=dict)

    def address(self) -> tuple[object, ...]:
        """What tells parallel streams apart. A position yields to an index, and an index of 0 to none."""
        parts: list[object] = []
        at: _Container | None = self
        while at and len(parts) < 2 * _DEEPEST_PATH:  # Or deep nesting would take quadratic time.
            parts.append(0 if at.indexes and isinstance(at.slot, int) else at.slot)
            parts += sorted(item for item in at.indexes.items() if item[1] != "0")
            at = at.parent
        return tuple(parts)


class _Piece(NamedTuple):
    start: int
    end: int
    text: str
    form: str = "raw"
    """`string` and `number` are JSON; `data` is an event's plain text; `raw` is anything else."""
    path: Path | None = ()
    within: _Container | None = None
    slot: str | int = 0


def _pieces(text: str, streamed: bool) -> Iterator[_Piece]:
    opening, is_sse = _OPENS(text), sse.may_be_stream(text)
    if opening and _ONLY_JSON(text, opening.end()):
        yield from _scan(text, opening.end(), len(text), [], streamed)
    elif is_sse or (opening and text.startswith('{"', opening.end())):
        yield from _lines(text, is_sse)
    elif text:
        yield _Piece(0, len(text), text)


def _lines(text: str, is_sse: bool) -> Iterator[_Piece]:
    """Yield the pieces of a stream of server-sent events, or of one JSON document on each line."""
    stack: list[_Container] = []
    done = 0
    for is_data, line_start, start, end in sse.text_lines(text):
        if start == end and not is_data:  # A blank line ends the event.
            stack.clear()
            continue
        content = text[start:end]
        is_json = (is_data or not is_sse) and (stack or _OPENS(content)) and _is_event(content, stack)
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


def _is_event(data: str, stack: list[_Container]) -> bool:
    """A lone bracket or quote may open JSON, but a word after it shows a token of plain text."""
    return bool(_ONLY_JSON(data)) and bool(stack or not re.fullmatch(r'\s*[\["{][-\w]*', data) or data == "{")


def _scan(text: str, start: int, end: int, stack: list[_Container], streamed: bool) -> Iterator[_Piece]:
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
                path = top.path if top.is_list else (*top.path[-_DEEPEST_PATH:], top.key)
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
    """Gathers the pieces that stand at the same place in successive events."""
    every = list(pieces)  # an index may come after the text that it applies to
    several = len({piece.within.event for piece in every if piece.within}) > 1
    groups: dict[object, list[_Piece]] = {}
    for piece in every:
        place: object = piece.form if piece.form in ("data", "quoted") else piece.start
        if piece.within and several:
            place = (piece.slot, piece.within.address())
        groups.setdefault(place, []).append(piece)
    return groups.values()


def _find_in_group(pieces: list[_Piece], find: FieldFinder) -> list[list[Span]]:
    """Nothing marks pieces as deltas or as whole values, so both readings are tried, the likelier first."""

    def alone(piece: _Piece) -> list[Span]:
        return list(find(piece.path, piece.text, piece.form == "number"))

    if len(pieces) == 1:
        return [alone(pieces[0])]
    key = pieces[0].path[-1] if pieces[0].path else "text"
    repeats = sum(b.text.startswith(a.text) for a, b in pairwise(pieces))
    repeated_whole = repeats == len(pieces) - 1 and len(pieces[0].text) >= _SHORTEST_WHOLE
    if _IS_DELTA(key) and not repeated_whole:
        found = _find_joined(pieces, find)
        for piece, spans in zip(pieces, found, strict=True):
            if len(piece.text) >= _SHORTEST_WHOLE and not spans:
                spans += alone(piece)
        return found
    found = [alone(piece) for piece in pieces]
    if _IS_LABEL(key) or repeats * 2 >= len(pieces):
        return found
    # A value that ends with its piece is taken as whole, so that it cannot run on into the next.
    whole = [n + 1 for n, spans in enumerate(found) if spans and spans[-1][1] == len(pieces[n].text)]
    for first, last in pairwise([0, *whole, len(pieces)]):
        if last - first > 1:
            for n, spans in enumerate(_find_joined(pieces[first:last], find), first):
                rest = [a for a in found[n] if not any(a[0] < b[1] and b[0] < a[1] for b in spans)]
                covered = any(a[:2] == (0, len(pieces[n].text)) for a in found[n])
                found[n] = found[n] if covered else sorted(spans + rest)
    return found


def _find_joined(pieces: list[_Piece], find: FieldFinder) -> list[list[Span]]:
    found: list[list[Span]] = [[] for _ in pieces]
    starts = [0, *accumulate(len(piece.text) for piece in pieces)]
    for start, end, new in find((), "".join(piece.text for piece in pieces), False):
        n = bisect_right(starts, start) - 1
        while n < len(pieces) and starts[n] < end:
            found[n].append((max(start - starts[n], 0), min(end, starts[n + 1]) - starts[n], new))
            n, new = n + 1, ""
    return found


def _edits(text: str, piece: _Piece, spans: list[Span]) -> list[Span]:
    if piece.form == "number":
        return [(piece.start, piece.end, _number(_apply(piece.text, spans)))]
    spans = [span for span in spans if piece.text[span[0] : span[1]] != span[2]]
    if piece.form in ("string", "quoted"):
        escaped = _to_escaped(text[piece.start : piece.end], spans)
        spans = [(start, end, json.dumps(new)[1:-1]) for start, end, new in escaped]
    return [(piece.start + start, piece.start + end, new) for start, end, new in spans]


def _edit_chunks(chunks: Sequence[Chunk], text: str, codec: str, edits: list[Span]) -> tuple[Chunk, ...]:
    """A replacement goes into the chunk in which the value began."""
    ends = list(accumulate(len(chunk.data) for chunk in chunks))
    edited = [bytearray() for _ in chunks]
    done = offset = 0
    for start, end, new in [*edits, (len(text), len(text), "")]:
        kept = memoryview(text[done:start].encode(codec, "surrogateescape"))
        while kept:
            n = bisect_right(ends, offset)
            part, kept = kept[: ends[n] - offset], kept[ends[n] - offset :]
            edited[n] += part
            offset += len(part)
        fits = max(new, default="") <= "\xff"
        edited[min(bisect_right(ends, offset), len(ends) - 1)] += new.encode(
            codec if fits else "utf-8", "surrogateescape"
        )
        offset += len(text[start:end].encode(codec, "surrogateescape"))
        done = end
    return tuple(Chunk(chunk.at, bytes(data)) for chunk, data in zip(chunks, edited, strict=True))
