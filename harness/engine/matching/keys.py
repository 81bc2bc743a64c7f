"""Builds the key by which a request is matched: a digest of its content, plus its volatile values as slots.

A history is a top-level list of objects in the body, such as `messages`. It is keyed as a chain with one link
for each item. A request shares its links with earlier requests, so only its new items have to be hashed.
"""

import json
from collections.abc import Callable
from dataclasses import field
from hashlib import blake2b
from itertools import islice
from operator import is_
from typing import NamedTuple
from urllib.parse import parse_qsl
from weakref import WeakKeyDictionary

from harness.core.exchange import FunctionRequest, Headers, HttpRequest, Json, Kind, Request, header
from harness.core.fast_json import dumps
from harness.core.lazy import dataclass
from harness.core.mcp import TOOL_CALL, McpRequest
from harness.dialects.values import dump
from harness.engine.bodies import group_fields
from harness.engine.matching.headers import PRESENT, compared_headers, cookie_names, is_credential
from harness.engine.matching.volatile import Finder, Path, Rules, Slot
from harness.engine.rewrite import Span, as_searched, rewrite_json
from harness.engine.secrets.vcrpy_filters import with_whole_numbers, without_credentials
from harness.engine.tool_registry import SERVER_SETUP, ToolRegistry

_CALL_ID_FIELDS = frozenset({"tool_call_id", "tool_use_id", "call_id", "toolUseId"})
_DATA_FIELDS = frozenset({"input", "args", "arguments", "response", "json", "metadata"})
_MAY_BE_CALL_IDS = _CALL_ID_FIELDS | {"id"}
_CALL_ID_MARKER = {"call": None}  # No real value normalises to this.
_CONTAINERS = frozenset({dict, list})
_HEAD_CACHE_SIZE = 64
_BACKSLASH = ord("\\")


@dataclass(slots=True, eq=False)
class Link:
    """The key of a history up to one of its items, or the key of everything outside the histories."""

    previous: "Link | None"
    digest: bytes
    """The digest of this item and all those before it."""
    slots: tuple[Slot, ...]
    """The volatile values in this item alone."""
    slots_hash: int
    """A hash of the slots so far. It only decides which candidate is tried first."""
    has_secret: bool
    call_ids: dict[str, int]
    """Numbers the tool-call ids in order. Links share it, and the first `call_id_count` apply here."""
    call_id_count: int


class ComparedHeader(NamedTuple):
    """The value of a header, and the same value split into what must be equal and what is volatile."""

    value: str
    text: str
    slots: tuple[Slot, ...]


class HeaderKey(NamedTuple):
    """The headers of a request that are compared. They are not in the digest, as vcrpy may have lost some."""

    by_name: dict[str, ComparedHeader]
    host: str = ""
    texts_hash: int = 0
    is_complete: bool = True
    """False if even the User-Agent is missing, as it is once a vcrpy filter has kept only a few headers."""


_NO_HEADERS = HeaderKey({})


class Key(NamedTuple):
    """The key of a request. Two requests match if their digests and headers agree and their slots bind."""

    digest: bytes
    slots_hash: int
    """A hash of the slots and the headers. Together with the digest it tells a retry from a new request."""
    chains: tuple[Link, ...]
    """The link for everything outside the histories, followed by the last link of each history."""
    unmatched_slots: dict[str, list[Slot]]
    """The volatile values in the headers and the idempotency key. A reply may echo them."""
    headers: HeaderKey = _NO_HEADERS


class Document(NamedTuple):
    """The parts of a request that are matched."""

    route: str
    query: Json
    body: Json


@dataclass(slots=True)
class Extracted:
    """Collects the volatile values and tool-call ids that normalising takes out of a value."""

    is_model: bool
    """Whether the value is part of a model call, and so may contain tool-call ids."""
    slots: list[Slot] = field(default_factory=list)
    call_ids: list[str] = field(default_factory=list)


_PLAIN_ITEMS: WeakKeyDictionary[Rules, dict[tuple[bool, bytes], tuple[bytes, Extracted]]] = (
    WeakKeyDictionary()
)
"""For each run's rules, the digests of items without volatile values, by their exact text.

The builder for the recording leaves them here, and the builder for the run takes those that the agent sends.
"""


class KeyBuilder:
    """Builds request keys. It is stateful, so the recording and the current run each need their own."""

    def __init__(self, rules: Rules, tool_registry: ToolRegistry) -> None:
        self.finder = Finder(rules)
        self.to_recorded: Callable[[str], list[Span]] | None = None
        """Undoes the changes that were made to served replies, for values that the agent sends back."""
        self._rules = rules
        self._registry = tool_registry
        # These two caches are keyed by an item's id. `_items` keeps the item alive, so that no id is reused.
        self._links: dict[tuple[object, int], Link] = {}
        self._items: dict[tuple[object, ...], tuple[bytes, Extracted, Json]] = {}
        self._last_chain: dict[tuple[str, bool], tuple[list[Json], Link]] = {}
        self._plain_items = _PLAIN_ITEMS.setdefault(rules, {})
        self._heads: dict[bytes, Link] = {}
        self._header_keys: dict[tuple[str, Headers, bool, bool, str | None], HeaderKey] = {}

    def document(self, kind: Kind, request: Request) -> Document:
        """Return the parts of a request that are matched."""
        document = self.as_recorded(self._unfiltered_document(kind, request))
        if not self._rules.filtered:
            return document
        route, query, body = document
        if kind == "function":
            return Document(route, query, with_whole_numbers(body))
        return Document(route, without_credentials(query), without_credentials(body))

    def as_recorded(self, document: Document) -> Document:
        """Return a document with the recorded expiry times in place of those that the agent was served."""
        if self.to_recorded is None:
            return document
        return Document(*(rewrite_json(part, self.to_recorded) for part in document))

    def _unfiltered_document(self, kind: Kind, request: Request) -> Document:
        body = self._registry.arguments_without_key(kind, request)
        if isinstance(request, McpRequest):
            called = f"tool {request.tool}" if request.method == TOOL_CALL else request.tool
            return Document(f"{called} at {request.server}", self._params(request), body)
        if isinstance(request, FunctionRequest):
            return Document(self._registry.matched_name(request.name), None, body)
        base_url, _, query = request.url.partition("?")
        fields: dict[str, Json] = {}
        if query:
            fields = group_fields(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))
        if request.form not in ("json", "form", "none"):
            body = {request.form: body}
        label = "" if request.form in ("json", "none") else f" ({request.form})"
        return Document(f"{request.method} {base_url}{label}", fields, body)

    def key(self, kind: Kind, request: Request) -> Key:
        """Return the key of a request."""
        key = self.key_of(kind, self.document(kind, request))
        unmatched = self._unmatched_slots(kind, request) if self._rules.has_user_rules else {}
        if isinstance(request, FunctionRequest):
            return key._replace(unmatched_slots=unmatched)
        headers = self._header_key(kind, request)
        return Key(key.digest, hash((key.slots_hash, headers.texts_hash)), key.chains, unmatched, headers)

    def key_of(self, kind: Kind, document: Document) -> Key:
        """Return the key of a document, which has no unmatched slots."""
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
        chains, digest, slots_hash = [head], head.digest, head.slots_hash
        for name in histories:
            chains.append(link := self._chain(name, body[name], is_model))
            digest, slots_hash = digest + link.digest, hash((slots_hash, link.slots_hash))
        return Key(digest, slots_hash, tuple(chains), {})

    def normalise(self, value: Json, path: Path | None, extracted: Extracted) -> Json:
        """Return `value` in a canonical order, with a marker in place of each volatile part.

        The parts that were taken out are added to `extracted`. `path` is the value's location in the body, or
        None if no path rule can apply to it.
        """
        if path and self.is_volatile(path, extracted.is_model):
            slot = Slot("path", value if isinstance(value, str) else dump(value))
            if self._rules.covers(path):
                self.finder.expect_echo(slot)
            extracted.slots.append(slot)
            return "\0path"
        if isinstance(value, str):
            return self._normalise_text(value, extracted)
        # Tracking paths is slow, and below the top level only the user's path rules need them.
        tracked_path = path if path == () or self._rules.paths else None
        if isinstance(value, dict):
            return {"": self._normalise_fields(value, tracked_path, extracted)}
        if isinstance(value, list):
            return [
                self.normalise(item, _child_path(tracked_path, index), extracted)
                for index, item in enumerate(value)
            ]
        if self._rules.has_user_rules and type(value) in (int, float) and 1e9 <= value < 3e12:
            return [self._normalise_text(repr(value), extracted), "\0number"]
        return value

    def is_volatile(self, path: Path, is_model: bool) -> bool:
        """Return whether the whole value at this path in the body is volatile."""
        return (is_model and path == ("prompt_cache_key",)) or self._rules.covers(path)

    def _params(self, request: McpRequest) -> Json:
        params = self._registry.comparable(request, request.params)
        lines = (params.get(SERVER_SETUP) or {}).get("headers") if self._rules.ignored_headers else None
        if not lines:
            return params
        kept = [line for line in lines if line.partition(":")[0] not in self._rules.ignored_headers]
        return {**params, SERVER_SETUP: {"headers": kept}}

    def _header_key(self, kind: Kind, request: HttpRequest) -> HeaderKey:
        """Return the key of a request's headers. They rarely change, so it is cached."""
        is_model, has_body = kind == "model", request.form != "none"
        tool = None if is_model else self._registry.declared(kind, request)
        key_name = tool.key.lower() if tool and tool.key else None
        host = "".join(request.url.split("/", 3)[2:3])
        cache_key = host, request.headers, is_model, has_body, key_name
        if (cached := self._header_keys.get(cache_key)) and not self._rules.has_echoes:
            return cached
        values = compared_headers(request.headers, is_model=is_model, has_body=has_body)
        if virtual_host := header(request.headers, "host"):  # It is stored only if it is not the URL's.
            values["host"] = virtual_host
        by_name = {
            name: self._compared_header(name, PRESENT if name == key_name else value)
            for name, value in values.items()
            if name not in self._rules.ignored_headers
        }
        if len(self._header_keys) >= _HEAD_CACHE_SIZE:
            self._header_keys.clear()
        texts_hash = hash(frozenset((name, compared.text) for name, compared in by_name.items()))
        is_complete = header(request.headers, "user-agent") is not None
        key = self._header_keys[cache_key] = HeaderKey(by_name, host, texts_hash, is_complete)
        return key

    def _compared_header(self, name: str, value: str) -> ComparedHeader:
        if name.endswith(("-version", "-beta")):  # A date in these names a version of the API.
            return ComparedHeader(value, value, ())
        extracted = Extracted(is_model=False)
        text = self._normalise_text(value, extracted)
        if not is_credential(name):
            return ComparedHeader(value, text, tuple(extracted.slots))
        secrets = tuple(slot for slot in extracted.slots if slot.kind == "secret")
        return ComparedHeader(value, cookie_names(value) if name == "cookie" else PRESENT, secrets)

    def _head(self, is_model: bool, rest: Json, target: Json, histories: list[str]) -> Link:
        """Return the link for everything outside the histories. It rarely changes, so it is cached."""
        text = b"" if self._rules.has_echoes else dumps([is_model, rest, target, histories])
        if text and (cached := self._heads.get(text)):
            if not cached.slots:
                return cached
            # A new link has its slots checked again. One of them may have been rebound since the last call.
            return Link(None, cached.digest, cached.slots, cached.slots_hash, cached.has_secret, {}, 0)
        # This runs before the histories, so that a value selected by path is known when a history echoes it.
        extracted = Extracted(is_model)
        normalised = [self.normalise(rest, (), extracted), self.normalise(target, None, extracted), histories]
        if len(self._heads) >= _HEAD_CACHE_SIZE:
            self._heads.clear()
        head = self._heads[text] = _new_link(None, _digest(normalised), extracted)
        return head

    def _normalise_fields(
        self, value: dict[str, Json], path: Path | None, extracted: Extracted
    ) -> list[Json]:
        names = {name: self.finder.find(name) for name in value} if self._rules.has_user_rules else None
        fields: list[Json] = []
        # A field name may be volatile too, and then it must not affect the order.
        order = sorted(value, key=lambda name: _with_markers(name, names[name])) if names else sorted(value)
        for name in order:
            fields.append(self._normalise_text(name, extracted) if names and names[name] else name)
            child = value[name]
            if name in _MAY_BE_CALL_IDS and extracted.is_model and is_call_id(value, name):
                extracted.call_ids.append(child)
                fields.append(_CALL_ID_MARKER)
            elif path is None and isinstance(child, str):
                fields.append(self._normalise_text(child, extracted))
            else:
                inner = Extracted(False, extracted.slots) if is_data(value, name) else extracted
                fields.append(self.normalise(child, _child_path(path, name), inner))
        return fields

    def _normalise_text(self, text: str, extracted: Extracted) -> str:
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
        extracted.slots.extend(slot for _, _, slot in spans)
        return _with_markers(searched, spans)

    def _is_history(self, name: str, items: list[Json]) -> bool:
        is_objects = bool(items) and isinstance(items[0], dict)
        return is_objects and not (self._rules.paths and self._rules.covers((name,)))

    def _chain(self, name: str, items: list[Json], is_model: bool) -> Link:
        """Return the last link of a history. Only the items after a known prefix get new links."""
        link, done = None, 0
        if last := self._last_chain.get((name, is_model)):
            earlier, earlier_link = last
            if earlier is items:
                return earlier_link
            if len(earlier) <= len(items) and all(map(is_, earlier, items)):
                link, done = earlier_link, len(earlier)
        for index in range(done, len(items)):
            item = items[index]
            place = link or (name, is_model), (item_id := id(item))
            if (known := self._links.get(place)) is None:
                path = (name, index) if self._rules.paths else None
                if (cached := self._items.get(key := (item_id, path, is_model))) is None:
                    cached = self._items[key] = *self._digest_item(item, path, is_model), item
                digest, extracted, _ = cached
                known = self._links[place] = _new_link(link, digest, extracted)
            link = known
        assert link is not None
        self._last_chain[name, is_model] = items, link
        return link

    def _digest_item(self, item: Json, path: Path | None, is_model: bool) -> tuple[bytes, Extracted]:
        # Fast path: an item with no hint of a volatile value needs no search. It can only equal another such
        # item, so its digest does not have to agree with that of the slow path.
        if not self._rules.has_user_rules and type(item) is dict:
            written = is_model, dumps(item)
            if known := self._plain_items.pop(written, None):
                return known
            extracted = Extracted(is_model)
            text = _serialise(_sort_fields(item, extracted.call_ids if is_model else None))
            if not self._rules.may_occur_in(text.decode()):
                digest = blake2b(text, digest_size=16, person=b"plain").digest()
                self._plain_items[written] = digest, extracted
                return digest, extracted
        extracted = Extracted(is_model)
        return _digest(self.normalise(item, path, extracted)), extracted

    def _unmatched_slots(self, kind: Kind, request: Request) -> dict[str, list[Slot]]:
        texts = {} if isinstance(request, FunctionRequest) else dict(request.headers)
        texts[" key"] = self._registry.idempotency_key(kind, request) or ""
        by_name = {name: [slot for _, _, slot in self.finder.find(text)] for name, text in texts.items()}
        return {name: slots for name, slots in by_name.items() if slots}


def is_call_id(fields: dict[str, Json], name: str) -> bool:
    """Return whether this field of an object in a model request holds a tool-call id."""
    if name in _CALL_ID_FIELDS:
        return isinstance(fields[name], str)
    is_gemini_part = "name" in fields and ("args" in fields or "response" in fields)
    is_call = name == "id" and ("function" in fields or fields.get("type") == "tool_use" or is_gemini_part)
    return is_call and isinstance(fields[name], str)


def is_data(fields: dict[str, Json], name: str) -> bool:
    """Return whether a field holds a tool's own arguments or result, where nothing is a tool-call id."""
    return name in _DATA_FIELDS and isinstance(fields.get(name), dict)


def _sort_fields(value: Json, call_ids: list[str] | None) -> Json:
    """Return a container with its fields sorted, and with its tool-call ids moved to `call_ids`."""
    if type(value) is list:
        return [_sort_fields(item, call_ids) if type(item) in _CONTAINERS else item for item in value]
    fields = {}
    for name in sorted(value):
        child = value[name]
        if type(child) in _CONTAINERS:
            is_tool_data = name in _DATA_FIELDS and type(child) is dict
            fields[name] = _sort_fields(child, None if is_tool_data else call_ids)
        elif name in _MAY_BE_CALL_IDS and call_ids is not None and is_call_id(value, name):
            call_ids.append(child)
            fields[name] = ""  # This cannot collide with real content, because any string here is an id.
        else:
            fields[name] = child
    return fields


def _child_path(path: Path | None, step: str | int) -> Path | None:
    return None if path is None else (*path, step)


def _with_markers(text: str, spans: list[tuple[int, int, Slot]]) -> str:
    pieces, at = [], 0
    for start, end, slot in spans:
        pieces.append(f"{text[at:start]}\0{slot.kind}\0")
        at = end
    return "".join(pieces) + text[at:]


def _serialise(value: Json) -> bytes:
    text = dumps(value)
    # Loading a cassette joins a surrogate pair into one character, so the key must do the same.
    return dumps(json.loads(text)) if _BACKSLASH in text and text.find(b"\\ud") >= 0 else text


def _digest(value: Json) -> bytes:
    return blake2b(_serialise(value), digest_size=16).digest()


def _new_link(previous: Link | None, content: bytes, extracted: Extracted) -> Link:
    """Return the link that follows `previous`.

    Tool-call ids are numbered in order of first appearance, so new ids match but a wrong pairing does not.
    """
    ids, count = (previous.call_ids, previous.call_id_count) if previous else ({}, 0)
    if extracted.call_ids:
        if len(ids) != count:
            ids = dict(islice(ids.items(), count))
        content += repr([ids.setdefault(call_id, len(ids)) for call_id in extracted.call_ids]).encode()
        count = len(ids)
    digest = blake2b((previous.digest if previous else b"") + content, digest_size=16).digest()
    if previous and not extracted.slots:
        return Link(previous, digest, (), previous.slots_hash, previous.has_secret, ids, count)
    slots = tuple(extracted.slots)
    has_secret = bool(previous and previous.has_secret) or any(slot.kind == "secret" for slot in slots)
    slots_hash = hash((previous.slots_hash if previous else 0, slots))
    return Link(previous, digest, slots, slots_hash, has_secret, ids, count)
