"""A request's key: a digest of its meaning, with the volatile values set beside it as slots.

A history is keyed as a chain with one link for each item, so a request costs only what it adds.
"""

import json
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from operator import is_
from typing import NamedTuple
from urllib.parse import parse_qsl

from harness.core.exchange import FunctionRequest, Json, Kind, Request
from harness.core.fast_json import dumps
from harness.core.mcp import TOOL_CALL, McpRequest
from harness.engine.bodies import grouped
from harness.engine.matching.volatile import Finder, Path, Rules, Slot
from harness.engine.rewrite import as_searched
from harness.engine.secrets.filtered import with_whole_numbers, without_credentials
from harness.engine.tool_registry import Toolbox

_canonical = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_CALL_ID_FIELDS = frozenset({"tool_call_id", "tool_use_id", "call_id", "toolUseId"})
_DATA_FIELDS = frozenset({"input", "args", "arguments", "response", "json", "metadata"})
_MAY_BE_CALL_IDS = _CALL_ID_FIELDS | {"id"}
_A_CALL_ID = {"call": None}  # No value has this shape.
_CONTAINERS = frozenset({dict, list})
_HEADS = 64


@dataclass(slots=True, eq=False)
class Link:
    before: "Link | None"
    digest: bytes
    slots: tuple[Slot, ...]
    exact: int
    """A hash of the slots so far. It only decides which candidate is tried first."""
    has_secret: bool
    call_ids: dict[str, int]
    """Tool-call ids by order of appearance. Links share the dict; the first `known_ids` are this one's."""
    known_ids: int


class Key(NamedTuple):
    digest: bytes
    exact: int
    chains: tuple[Link, ...]
    loose: dict[str, list[Slot]]
    """Volatile values in the parts that are not matched, which a reply may still echo."""


class Document(NamedTuple):
    """The parts of a request that are matched."""

    route: str
    query: Json
    body: Json


@dataclass(slots=True)
class Shape:
    """Gathers what is taken out of a value on the way to its shape."""

    is_model: bool
    slots: list[Slot] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)


class Keyer:
    """Keys one side's requests: the recording's, or today's."""

    def __init__(self, rules: Rules, toolbox: Toolbox) -> None:
        self.finder = Finder(rules)
        self._rules = rules
        self._toolbox = toolbox
        # Each entry holds the objects whose ids are in its key, so that no id is used again.
        self._chains: dict[tuple[str, bool, int], tuple[list[Json], Link]] = {}
        self._items: dict[tuple[object, ...], tuple[bytes, Shape, Json]] = {}
        self._last: dict[str, tuple[list[Json], bool, Link]] = {}
        self._heads: dict[bytes, Link] = {}

    def document(self, kind: Kind, request: Request) -> Document:
        whole = self._whole(kind, request)
        if not self._rules.filtered:
            return whole
        route, query, body = whole
        if kind == "function":
            return Document(route, query, with_whole_numbers(body))
        return Document(route, without_credentials(query), without_credentials(body))

    def _whole(self, kind: Kind, request: Request) -> Document:
        body = self._toolbox.without_key(kind, request)
        if isinstance(request, McpRequest):
            called = f"tool {request.tool}" if request.method == TOOL_CALL else request.tool
            return Document(f"{called} at {request.server}", request.params, body)
        if isinstance(request, FunctionRequest):
            return Document(self._toolbox.matched_name(request.name), None, body)
        place, _, query = request.url.partition("?")
        fields = grouped(parse_qsl(query, keep_blank_values=True, errors="surrogateescape")) if query else {}
        body = body if request.form in ("json", "form", "none") else {request.form: body}
        label = "" if request.form in ("json", "none") else f" ({request.form})"
        return Document(f"{request.method} {place}{label}", fields, body)

    def key(self, kind: Kind, request: Request) -> Key:
        key = self.key_of(kind, self.document(kind, request))
        return key._replace(loose=self._loose(kind, request)) if self._rules.chosen else key

    def key_of(self, kind: Kind, document: Document) -> Key:
        route, query, body = document
        is_model, rest, histories = kind == "model", body, []
        if isinstance(body, dict):
            rest = {}
            for name, value in body.items():
                if isinstance(value, list) and self._is_history(name, value):
                    histories.append(name)
                else:
                    rest[name] = value
            histories.sort()
        head = self._head(is_model, rest, [route, query], histories)
        chains, digest, exact = [head], head.digest, head.exact
        for name in histories:
            chains.append(link := self._chain(name, body[name], is_model))
            digest, exact = digest + link.digest, hash((exact, link.exact))
        return Key(digest, exact, tuple(chains), {})

    def shape(self, value: Json, path: Path | None, found: Shape) -> Json:
        """`value` in a canonical order, with a mark in the place of each volatile part."""
        if path and self.is_volatile(path, found.is_model):
            slot = Slot("path", value if isinstance(value, str) else _canonical(value))
            if self._rules.covers(path):
                self.finder.expect_echo(slot)
            found.slots.append(slot)
            return "\0path"
        if isinstance(value, str):
            return self._text(value, found)
        # Paths cost time, and below the top only the user's rules need them.
        deeper = path if path == () or self._rules.paths else None
        if isinstance(value, dict):
            return {"": self._fields(value, deeper, found)}
        if isinstance(value, list):
            return [self.shape(item, _step(deeper, index), found) for index, item in enumerate(value)]
        if self._rules.chosen and type(value) in (int, float) and 1e9 <= value < 3e12:
            return [self._text(repr(value), found), "\0number"]
        return value

    def is_volatile(self, path: Path, is_model: bool) -> bool:
        return (is_model and path == ("prompt_cache_key",)) or self._rules.covers(path)

    def _head(self, is_model: bool, rest: Json, place: Json, histories: list[str]) -> Link:
        """All but the histories, which is much the same from one call to the next."""
        text = b"" if self._rules.has_echoes else dumps([is_model, rest, place, histories])
        if text and (known := self._heads.get(text)):
            if not known.slots:
                return known
            # A link of its own, since a value may be bound anew in between.
            return Link(None, known.digest, known.slots, known.exact, known.has_secret, {}, 0)
        # The rest comes first, so that a value named by its path is known when the history echoes it.
        found = Shape(is_model)
        shapes = [self.shape(rest, (), found), self.shape(place, None, found), histories]
        if len(self._heads) >= _HEADS:
            self._heads.clear()
        head = self._heads[text] = _link(None, _digest(shapes), found)
        return head

    def _fields(self, value: dict[str, Json], path: Path | None, found: Shape) -> list[Json]:
        names = {name: self.finder.find(name) for name in value} if self._rules.chosen else None
        fields: list[Json] = []
        for name in sorted(value, key=lambda name: _marked(name, names[name])) if names else sorted(value):
            fields.append(self._text(name, found) if names and names[name] else name)
            one = value[name]
            if name in _MAY_BE_CALL_IDS and found.is_model and is_call_id(value, name):
                found.call_ids.append(one)
                fields.append(_A_CALL_ID)
            elif path is None and isinstance(one, str):
                fields.append(self._text(one, found))
            else:
                inner = Shape(False, found.slots) if is_data(value, name) else found
                fields.append(self.shape(one, _step(path, name), inner))
        return fields

    def _text(self, text: str, found: Shape) -> str:
        for hint in self._rules.hints:
            if hint in text:
                break
        else:
            return text
        searched = as_searched(text)
        spans = self.finder.find(searched)
        self.finder.note_matched(searched)
        if not spans:
            return text
        found.slots.extend(slot for _, _, slot in spans)
        return _marked(searched, spans)

    def _is_history(self, name: str, items: list[Json]) -> bool:
        is_objects = bool(items) and isinstance(items[0], dict)
        return is_objects and not (self._rules.paths and self._rules.covers((name,)))

    def _chain(self, name: str, items: list[Json], is_model: bool) -> Link:
        last = self._last.get(name)
        if last and last[0] is items and last[1] is is_model:
            return last[2]
        link = self._extended(name, items, is_model)
        self._last[name] = items, is_model, link
        return link

    def _extended(self, name: str, items: list[Json], is_model: bool) -> Link:
        link, done = None, 0
        for end in range(len(items), 0, -1):
            known = self._chains.get((name, is_model, id(items[end - 1])))
            if known and len(known[0]) == end and all(map(is_, known[0], items)):
                link, done = known[1], end
                if done == len(items):
                    return link
                break
        for index in range(done, len(items)):
            place = (name, index) if self._rules.paths else None
            digest, found, _ = self._item(items[index], place, is_model)
            link = _link(link, digest, found)
        assert link is not None
        self._chains[name, is_model, id(items[-1])] = items, link
        return link

    def _item(self, item: Json, path: Path | None, is_model: bool) -> tuple[bytes, Shape, Json]:
        key = id(item), path, is_model
        known = self._items.get(key)
        if known is None:
            known = self._items[key] = *self._meaning(item, path, is_model), item
        return known

    def _meaning(self, item: Json, path: Path | None, is_model: bool) -> tuple[bytes, Shape]:
        """An item with no hint of a volatile value can equal only another such, and needs no search."""
        if not self._rules.chosen and type(item) is dict:
            found = Shape(is_model)
            text = _written(_ordered(item, found.call_ids if is_model else None))
            if not self._rules.is_hinted(text.decode()):
                return blake2b(text, digest_size=16, person=b"plain").digest(), found
        found = Shape(is_model)
        return _digest(self.shape(item, path, found)), found

    def _loose(self, kind: Kind, request: Request) -> dict[str, list[Slot]]:
        texts = {} if isinstance(request, FunctionRequest) else dict(request.headers)
        texts[" key"] = self._toolbox.key_of(kind, request) or ""
        found = {name: [slot for _, _, slot in self.finder.find(text)] for name, text in texts.items()}
        return {name: slots for name, slots in found.items() if slots}


def is_call_id(fields: dict[str, Json], name: str) -> bool:
    if name in _CALL_ID_FIELDS:
        return isinstance(fields[name], str)
    is_geminis = "name" in fields and ("args" in fields or "response" in fields)
    is_call = name == "id" and ("function" in fields or fields.get("type") == "tool_use" or is_geminis)
    return is_call and isinstance(fields[name], str)


def is_data(fields: dict[str, Json], name: str) -> bool:
    """Whether a field holds a tool's own arguments or result, in which nothing is a tool-call id."""
    return name in _DATA_FIELDS and isinstance(fields.get(name), dict)


def _ordered(value: Json, call_ids: list[str] | None) -> Json:
    """A container with its fields in order, and its tool-call ids moved to `call_ids`."""
    if type(value) is list:
        return [_ordered(one, call_ids) if type(one) in _CONTAINERS else one for one in value]
    fields = {}
    for name in sorted(value):
        one = value[name]
        if type(one) in _CONTAINERS:
            fields[name] = _ordered(one, None if name in _DATA_FIELDS and type(one) is dict else call_ids)
        elif name in _MAY_BE_CALL_IDS and call_ids is not None and is_call_id(value, name):
            call_ids.append(one)
            fields[name] = ""  # Any text in this place would be an id too.
        else:
            fields[name] = one
    return fields


def _step(path: Path | None, step: str | int) -> Path | None:
    return None if path is None else (*path, step)


def _marked(text: str, spans: list[tuple[int, int, Slot]]) -> str:
    pieces, at = [], 0
    for start, end, slot in spans:
        pieces.append(f"{text[at:start]}\0{slot.kind}\0")
        at = end
    return "".join(pieces) + text[at:]


def _written(value: Json) -> bytes:
    text = dumps(value)
    # A cassette gives the halves of a surrogate pair back as one character.
    return dumps(json.loads(text)) if text.find(b"\\ud") >= 0 else text


def _digest(shape: Json) -> bytes:
    return blake2b(_written(shape), digest_size=16).digest()


def _link(before: Link | None, content: bytes, found: Shape) -> Link:
    """Tool-call ids count by where they first appear, so new ids match but a wrong pairing does not."""
    ids, known = (before.call_ids, before.known_ids) if before else ({}, 0)
    if found.call_ids:
        if len(ids) != known:
            ids = dict(islice(ids.items(), known))
        content += repr([ids.setdefault(call_id, len(ids)) for call_id in found.call_ids]).encode()
        known = len(ids)
    digest = blake2b((before.digest if before else b"") + content, digest_size=16).digest()
    if before and not found.slots:
        return Link(before, digest, (), before.exact, before.has_secret, ids, known)
    slots = tuple(found.slots)
    has_secret = bool(before and before.has_secret) or any(slot.kind == "secret" for slot in slots)
    return Link(before, digest, slots, hash((before.exact if before else 0, slots)), has_secret, ids, known)
