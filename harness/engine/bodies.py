"""Reads a request's body for its meaning, without reading a resent history again."""

import base64
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl

from harness.core import limits
from harness.core.exchange import BodyForm, Json
from harness.core.fast_json import loads, strict_decoder
from harness.engine.multipart import boundary_in, part_name
from harness.engine.rewrite import rewrite_json
from harness.engine.secrets.scrubber import Scrubber

_WORTH_SHARING = 1024
_CONVERSATIONS = 32
_STARTS_LIKE_JSON = re.compile(rb"\s*[\[{]")
_OBJECT_START = re.compile(r"[ \t\r\n]*\{[ \t\r\n]*(?=\")")
_COLON = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_COMMA = re.compile(r"[ \t\r\n]*,[ \t\r\n]*")
_OBJECTS_START = re.compile(r"\[[ \t\r\n]*(?=\{)")
_LIST_END = re.compile(r"[ \t\r\n]*\]")
_OBJECT_END = re.compile(r"[ \t\r\n]*\}[ \t\r\n]*\Z")


@dataclass(slots=True, eq=False)
class _Conversation:
    """A body that was read before, and where in its bytes its history ends."""

    content: bytes
    cut: int
    field: str
    body: dict[str, Json]
    hunted: int


class BodyReader:
    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._recent: list[_Conversation] = []
        self._parts: dict[tuple[str, str, bool], Json] = {}

    def read(self, content: bytes, content_type: str) -> tuple[BodyForm, Json]:
        if not content:
            return "none", None
        try:
            # By its looks, not its label: urllib and curl call every body a form unless told otherwise.
            if _STARTS_LIKE_JSON.match(content):
                return "json", self._json(content)
        except ValueError:
            pass
        except RecursionError:
            raise limits.too_deep("its JSON", limits.NESTING) from None
        if "multipart/" in content_type and (parts := self._multipart(content, content_type)):
            return "multipart", parts
        if "x-www-form-urlencoded" in content_type and (fields := _form(content)):
            return "form", self._scrubber.json(fields)
        return self._opaque(content)

    def _opaque(self, content: bytes) -> tuple[BodyForm, str]:
        try:
            return "text", self._scrubber.text(content.decode())
        except UnicodeDecodeError:
            return "base64", base64.b64encode(self._scrubber.redactor.binary(content)).decode()

    def _multipart(self, content: bytes, content_type: str) -> list[Json]:
        boundary = boundary_in(content_type)
        if boundary is None:
            return []
        *pieces, closing = (b"\r\n" + content).split(b"\r\n--" + boundary)
        if not closing.startswith(b"--"):
            return []
        parts = []
        for piece in pieces[1:]:
            head, _, data = piece.partition(b"\r\n\r\n")
            headers = self._scrubber.text(head.decode(errors="backslashreplace")).strip().split("\r\n")
            form, value = self._opaque(data)
            if form == "text" and (name := part_name(headers)) is not None:
                value = self._field(name, value)
            parts.append({"headers": headers, form: value})
        return parts

    def _json(self, content: bytes) -> Json:
        if len(content) >= _WORTH_SHARING:
            body = self._extended(content) or self._by_parts(content)
            if body is not None:
                return body
        return self._scrubber.json(_shallow(loads(content, strict=True)))

    def _extended(self, content: bytes) -> dict[str, Json] | None:
        """The body, if it is a known one with items added to its history."""
        for known in reversed(self._recent):
            old = memoryview(known.content)
            end = len(content) - (len(old) - known.cut)
            if end < known.cut or not content.endswith(old[known.cut :]):
                continue
            if not content.startswith(old[: known.cut]):
                continue
            try:
                text = content[known.cut : end].decode()
                # The empty object stands for the history, so that the commas are checked too.
                added = loads(f"[{{}}{text}]", strict=True)[1:]
            except ValueError:
                continue
            is_flat = not limits.may_be_deeper(text, limits.NESTING - 2)
            if not (is_flat and self._scrubber.is_plainly_clean(f'"{known.field}":{text}')):
                added = self._field(known.field, added)
            history = known.body[known.field] + added
            body = self._caught_up({**known.body, known.field: history}, known.hunted)
            self._recent.remove(known)
            self._remember(content, end, known.field, body)
            return body
        return None

    def _by_parts(self, content: bytes) -> dict[str, Json] | None:
        """Read an object field by field and item by item, sharing each part that was seen before."""
        text = content.decode()
        found = _OBJECT_START.match(text)
        if found is None:
            return None
        body: dict[str, Json] = {}
        longest, cut, field = 0, 0, ""
        while found:
            name, at = strict_decoder.raw_decode(text, found.end())
            if not isinstance(name, str) or name in body or self._scrubber.text(name) != name:
                return None
            start = _expect(_COLON, text, at)
            if _OBJECTS_START.match(text, start):
                body[name], last = self._items(name, text, start)
                at = _expect(_LIST_END, text, last)
                if name != "tools" and last - start > longest:
                    longest, cut, field = last - start, last, name
            else:
                body[name], at = self._part(name, text, start)
            found = _COMMA.match(text, at)
        _expect(_OBJECT_END, text, at)
        body = self._caught_up(body, hunted=0)  # A part may be older than a secret that it holds.
        if longest:
            self._remember(content, len(text[:cut].encode()), field, body)
        return body

    def _items(self, name: str, text: str, start: int) -> tuple[list[Json], int]:
        items = []
        found = _OBJECTS_START.match(text, start)
        while found:
            item, end = self._part(name, text, found.end(), is_item=True)
            items.append(item)
            found = _COMMA.match(text, end)
        return items, end

    def _part(self, name: str, text: str, start: int, *, is_item: bool = False) -> tuple[Json, int]:
        value, end = strict_decoder.raw_decode(text, start)
        key = (name, text[start:end], is_item)
        if key not in self._parts:
            # The list around an item is a level too.
            self._parts[key] = self._field(name, [value])[0] if is_item else self._field(name, value)
        return self._parts[key], end

    def _field(self, name: str, value: Json) -> Json:
        """Redaction goes by a field's name too."""
        [scrubbed] = self._scrubber.json(_shallow({name: value})).values()
        return scrubbed

    def _caught_up(self, body: dict[str, Json], hunted: int) -> dict[str, Json]:
        """A signature is a new secret in every request, and seldom in the history."""
        redactor = self._scrubber.redactor
        if hunted == redactor.hunted or not redactor.may_hold_newer(body, hunted):
            return body
        return dict(rewrite_json(body, redactor.known))

    def _remember(self, content: bytes, cut: int, field: str, body: dict[str, Json]) -> None:
        self._recent.append(_Conversation(content, cut, field, body, self._scrubber.redactor.hunted))
        del self._recent[:-_CONVERSATIONS]


def _shallow(value: Json) -> Json:
    """As text, deeper JSON would hide its fields from redaction and its history from the checks."""
    if limits.is_deeper(value, limits.NESTING):
        raise limits.too_deep("its JSON", limits.NESTING)
    return value


def _expect(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.match(text, at)
    if found is None:
        raise ValueError("not JSON")
    return found.end()


def _form(content: bytes) -> dict[str, Json]:
    try:
        return grouped(
            parse_qsl(content.decode(), keep_blank_values=True, strict_parsing=True, errors="strict")
        )
    except ValueError:
        return {}


def grouped(pairs: list[tuple[str, str]]) -> dict[str, Json]:
    """A form's or a query's fields. A repeated name keeps all its values, in order."""
    fields: dict[str, list[str]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
