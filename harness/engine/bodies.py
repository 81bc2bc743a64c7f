"""Parses and redacts request bodies.

An agent resends its whole history with every model call. To keep a long run from taking quadratic time, the
reader reuses the parts of a JSON body that it has seen before. They are the same Python objects each time,
which also lets later steps cache their work by identity.
"""

import base64
import re
from urllib.parse import parse_qsl

from harness.core import limits
from harness.core.exchange import BodyForm, Json
from harness.core.fast_json import loads, strict_decoder
from harness.core.lazy import dataclass, lazy_regex
from harness.engine.multipart import boundary_in, part_name
from harness.engine.rewrite import rewrite_json
from harness.engine.secrets.scrubber import Scrubber

_MIN_CACHED_BYTES = 1024
_MAX_RECENT_BODIES = 32
_STARTS_LIKE_JSON = lazy_regex(rb"\s*[\[{]")
_OBJECT_START = lazy_regex(r"[ \t\r\n]*\{[ \t\r\n]*(?=\")")
_COLON = lazy_regex(r"[ \t\r\n]*:[ \t\r\n]*")
_COMMA = lazy_regex(r"[ \t\r\n]*,[ \t\r\n]*")
_OBJECTS_START = lazy_regex(r"\[[ \t\r\n]*(?=\{)")
_LIST_END = lazy_regex(r"[ \t\r\n]*\]")
_OBJECT_END = lazy_regex(r"[ \t\r\n]*\}[ \t\r\n]*\Z")


@dataclass(slots=True, eq=False)
class _RecentBody:
    """A JSON body that was read earlier, and that a later request may continue."""

    content: bytes
    history_end: int
    """The offset in `content` just after the last item of the history."""
    field: str
    """The name of the field that holds the history."""
    body: dict[str, Json]
    secret_count: int
    """How many secrets the redactor was searching for when `body` was redacted."""


class BodyReader:
    """Reads the request bodies of one run."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._recent: list[_RecentBody] = []
        self._part_cache: dict[tuple[str, str, bool], Json] = {}

    def read(self, content: bytes, content_type: str) -> tuple[BodyForm, Json]:
        """Return a body's form and its parsed, redacted value. Raise `PastLimit` if it is too deep."""
        if not content:
            return "none", None
        try:
            # JSON is detected from the content, because urllib and curl label every body a form by default.
            if _STARTS_LIKE_JSON.match(content):
                return "json", self._read_json(content)
        except ValueError:
            pass
        except RecursionError:
            raise limits.too_deep("its JSON", limits.NESTING) from None
        if "multipart/" in content_type and (parts := self._read_multipart(content, content_type)):
            return "multipart", parts
        if "x-www-form-urlencoded" in content_type and (fields := _parse_form(content)):
            return "form", self._scrubber.json(fields)
        return self._read_opaque(content)

    def _read_opaque(self, content: bytes) -> tuple[BodyForm, str]:
        try:
            return "text", self._scrubber.text(content.decode())
        except UnicodeDecodeError:
            return "base64", base64.b64encode(self._scrubber.redactor.binary(content)).decode()

    def _read_multipart(self, content: bytes, content_type: str) -> list[Json]:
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
            form, value = self._read_opaque(data)
            if form == "text" and (name := part_name(headers)) is not None:
                value = self._scrub_field(name, value)
            parts.append({"headers": headers, form: value})
        return parts

    def _read_json(self, content: bytes) -> Json:
        if len(content) >= _MIN_CACHED_BYTES:
            body = self._read_as_continuation(content) or self._read_by_parts(content)
            if body is not None:
                return body
        return self._scrubber.json(_check_depth(loads(content, strict=True)))

    def _read_as_continuation(self, content: bytes) -> dict[str, Json] | None:
        """Return the body if it is a recent one with items added to its history, and otherwise None."""
        for recent in reversed(self._recent):
            old = memoryview(recent.content)
            end = len(content) - (len(old) - recent.history_end)
            if end < recent.history_end or not content.endswith(old[recent.history_end :]):
                continue
            if not content.startswith(old[: recent.history_end]):
                continue
            try:
                text = content[recent.history_end : end].decode()
                # The empty object stands for the history, so that the commas are checked too.
                added = loads(f"[{{}}{text}]", strict=True)[1:]
            except ValueError:
                continue
            is_shallow = not limits.may_be_deeper(text, limits.NESTING - 2)
            if not (is_shallow and self._scrubber.is_plainly_clean(f'"{recent.field}":{text}')):
                added = self._scrub_field(recent.field, added)
            history = recent.body[recent.field] + added
            body = self._redact_newer_secrets({**recent.body, recent.field: history}, recent.secret_count)
            self._recent.remove(recent)
            self._remember(content, end, recent.field, body)
            return body
        return None

    def _read_by_parts(self, content: bytes) -> dict[str, Json] | None:
        """Read an object field by field and item by item, reusing each part that was seen before.

        The longest list of objects, other than `tools`, is remembered as the history. Return None if the body
        must be parsed whole instead.
        """
        text = content.decode()
        match = _OBJECT_START.match(text)
        if match is None:
            return None
        body: dict[str, Json] = {}
        longest, history_end, field = 0, 0, ""
        while match:
            name, at = strict_decoder.raw_decode(text, match.end())
            if not isinstance(name, str) or name in body or self._scrubber.text(name) != name:
                return None
            start = _expect(_COLON, text, at)
            if _OBJECTS_START.match(text, start):
                body[name], last = self._read_items(name, text, start)
                at = _expect(_LIST_END, text, last)
                if name != "tools" and last - start > longest:
                    longest, history_end, field = last - start, last, name
            else:
                body[name], at = self._read_part(name, text, start)
            match = _COMMA.match(text, at)
        _expect(_OBJECT_END, text, at)
        # A cached part may contain a secret that was discovered after the part was read.
        body = self._redact_newer_secrets(body, secret_count=0)
        if longest:
            self._remember(content, len(text[:history_end].encode()), field, body)
        return body

    def _read_items(self, name: str, text: str, start: int) -> tuple[list[Json], int]:
        items = []
        match = _OBJECTS_START.match(text, start)
        while match:
            item, end = self._read_part(name, text, match.end(), is_item=True)
            items.append(item)
            match = _COMMA.match(text, end)
        return items, end

    def _read_part(self, name: str, text: str, start: int, *, is_item: bool = False) -> tuple[Json, int]:
        value, end = strict_decoder.raw_decode(text, start)
        key = (name, text[start:end], is_item)
        if key not in self._part_cache:
            if is_item:  # The list around an item counts towards the nesting limit too.
                self._part_cache[key] = self._scrub_field(name, [value])[0]
            else:
                self._part_cache[key] = self._scrub_field(name, value)
        return self._part_cache[key], end

    def _scrub_field(self, name: str, value: Json) -> Json:
        """Redact a value together with its field name, because the name can mark it as a secret."""
        [scrubbed] = self._scrubber.json(_check_depth({name: value})).values()
        return scrubbed

    def _redact_newer_secrets(self, body: dict[str, Json], secret_count: int) -> dict[str, Json]:
        """Redact the secrets that were discovered after the first `secret_count`.

        A quick search comes first, because a signed request brings a new secret every time, and that secret
        is rarely in the history.
        """
        redactor = self._scrubber.redactor
        if secret_count == redactor.known_count or not redactor.may_hold_newer(body, secret_count):
            return body
        return dict(rewrite_json(body, redactor.known))

    def _remember(self, content: bytes, history_end: int, field: str, body: dict[str, Json]) -> None:
        self._recent.append(
            _RecentBody(content, history_end, field, body, self._scrubber.redactor.known_count)
        )
        del self._recent[:-_MAX_RECENT_BODIES]


def _check_depth(value: Json) -> Json:
    """Return `value`, or raise `PastLimit` if it is nested too deeply.

    Treating it as text instead would hide its fields from redaction and its history from the checks.
    """
    if limits.is_deeper(value, limits.NESTING):
        raise limits.too_deep("its JSON", limits.NESTING)
    return value


def _expect(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    if match is None:
        raise ValueError("not JSON")
    return match.end()


def _parse_form(content: bytes) -> dict[str, Json]:
    try:
        return group_fields(
            parse_qsl(content.decode(), keep_blank_values=True, strict_parsing=True, errors="strict")
        )
    except ValueError:
        return {}


def group_fields(pairs: list[tuple[str, str]]) -> dict[str, Json]:
    """Return the fields of a form or a query. A repeated name maps to a list of all its values, in order."""
    fields: dict[str, list[str]] = {}
    for name, value in pairs:
        fields.setdefault(name, []).append(value)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}
