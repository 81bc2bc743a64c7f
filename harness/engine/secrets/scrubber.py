"""Replaces secrets and the scratch folder with placeholders for storage, and restores them for the agent."""

import base64
import re
from collections.abc import Iterator
from dataclasses import replace
from operator import is_
from urllib.parse import quote

from harness.core.exchange import HttpReply, Json, Raised, Reply, header
from harness.core.fast_json import dumps
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.dialects import eventstream
from harness.engine.archives import is_packed
from harness.engine.checksums import changed_etag
from harness.engine.rewrite import Finder, Span, find_in_json, rewrite_json, rewrite_reply, rewrite_text
from harness.engine.secrets.base64_text import encoded_texts, may_hold_placeholder
from harness.engine.secrets.redaction import Redactor

_PLACEHOLDER_START = "__S"  # The prefix of both the scratch and the secret placeholders.
_MIN_REAL_SECRET_LENGTH = 12
_SCRATCH = lazy_regex("__SCRATCH(?:_QUOTED)?__")


def rewrite_any_reply(reply: Reply, find: Finder) -> Reply:
    """Apply a finder to an HTTP reply, or to the value, items and error of a function's reply."""
    if isinstance(reply, HttpReply):
        return rewrite_reply(reply, find)
    error = reply.error and replace(
        reply.error,
        message=rewrite_text(reply.error.message, find),
        state=rewrite_json(reply.error.state, find),
    )
    items = None if reply.items is None else tuple(rewrite_json(item, find) for item in reply.items)
    return replace(reply, value=rewrite_json(reply.value, find), error=error, items=items)


class Scrubber:
    """Extends a `Redactor` to the run's scratch folder, to functions' replies and to restoring values."""

    def __init__(self, redactor: Redactor, scratch: str) -> None:
        self.redactor = redactor
        self._paths = {"__SCRATCH__": scratch, "__SCRATCH_QUOTED__": quote(scratch, safe="")}
        self._folder = re.split(r"[/\\]", scratch)[-1]
        self._scratch_seen = False
        self._dummies: dict[str, str] = {}

    def use_dummies(self, values: dict[str, str]) -> None:
        """Set the values that this run uses for recorded placeholders, where no rule saw them as secrets.

        A value that is long enough to be a real secret is also redacted from now on.
        """
        self._dummies.update(values)
        for value in values.values():
            if len(value) >= _MIN_REAL_SECRET_LENGTH:
                self.redactor.learn(value)

    def with_dummies(self, recorded: Json) -> Json:
        """Return recorded JSON with its placeholders replaced as this run stores the dummies that it uses."""

        def find(text: str) -> list[Span]:
            used = (found for found in PLACEHOLDER.finditer(text) if found[0] in self._dummies)
            return [(*found.span(), self.text(self._dummies[found[0]])) for found in used]

        return rewrite_json(recorded, find) if self._dummies else recorded

    def text(self, text: str) -> str:
        """Return the text with secrets and the scratch folder replaced."""
        return self.redactor.text(rewrite_text(text, self._find_scratch))

    def json(self, value: Json) -> Json:
        """Return the JSON value with secrets and the scratch folder replaced."""
        written = dumps(value).decode()  # The text is much faster to search than the value.
        if not self.is_plainly_clean(written):
            value = self.redactor.json(rewrite_json(value, self._find_scratch))
        if '"$type":"byte' in written:
            value = _redact_all_binary(value, self.redactor)
        return value

    def is_plainly_clean(self, written: str) -> bool:
        """Return True if a JSON text certainly has nothing to replace."""
        return self._folder not in written and self.redactor.is_plainly_clean(written)

    def raised(self, error: Raised) -> Raised:
        """Return the exception with its message and state scrubbed."""
        state = self.json(error.state)
        return Raised(error.type, self.text(error.message), state)

    def reply(self, reply: Reply) -> Reply:
        """Return the reply with secrets and the scratch folder replaced."""
        if isinstance(reply, HttpReply):
            # The folder's name can come back split across deltas only if a request contained it.
            if self._scratch_seen or self._folder.encode() in reply.body:
                reply = rewrite_reply(reply, self._find_scratch)
            return self.redactor.reply(reply)
        with self.redactor.in_reply():
            value, items = self.json([reply.value, None if reply.items is None else list(reply.items)])
        error = reply.error and self.raised(reply.error)
        return replace(reply, value=value, error=error, items=None if items is None else tuple(items))

    def restored(self, reply: Reply) -> Reply:
        """Return a stored reply with its placeholders replaced by this run's values."""
        if isinstance(reply, HttpReply) and not _has_placeholder(reply):
            return reply
        restored = rewrite_any_reply(reply, self._find_placeholders)
        if isinstance(reply, HttpReply) and isinstance(restored, HttpReply):
            return self._with_fitting_etag(reply, restored)
        return restored

    def _with_fitting_etag(self, stored: HttpReply, served: HttpReply) -> HttpReply:
        if (etags := changed_etag(stored, served)) is None:
            return served
        old, new = etags
        self.redactor.alias(new, old)  # The agent may send it back in If-Match.
        return replace(
            served, headers=tuple((name, value.replace(old, new)) for name, value in served.headers)
        )

    def _find_scratch(self, text: str) -> list[Span]:
        if self._folder not in text:
            return []
        self._scratch_seen = True
        return sorted(
            (*found.span(), placeholder)
            for placeholder, path in self._paths.items()
            for found in re.finditer(re.escape(path), text)
        )

    def _find_placeholders(self, text: str) -> list[Span]:
        spans: dict[int, Span] = {}
        if _PLACEHOLDER_START in text:
            spans.update((span[0], span) for span in self.redactor.restore(text))
            spans.update((span[0], span) for span in self._own_placeholders(text))
        for encoded in encoded_texts(text) if may_hold_placeholder(text) else ():
            restored = rewrite_text(encoded.text, lambda text: find_in_json(text, self._find_placeholders))
            if restored is not encoded.text:
                spans[encoded.start] = encoded.start, encoded.end, encoded.written(restored)
        return sorted(spans.values())

    def _own_placeholders(self, text: str) -> Iterator[Span]:
        for pattern, values in ((_SCRATCH, self._paths), (PLACEHOLDER, self._dummies)):
            for found in pattern.finditer(text):
                if found[0] in values:
                    yield (*found.span(), values[found[0]])


def _has_placeholder(reply: HttpReply) -> bool:
    body, prefix = reply.body, _PLACEHOLDER_START.encode()
    if body.find(prefix) >= 0:
        return True
    for name, value in reply.headers:
        if _PLACEHOLDER_START in value or _PLACEHOLDER_START in name:
            return True
    if (
        is_packed(body)
        or header(reply.headers, "content-encoding")
        or may_hold_placeholder(body.decode("latin-1"))
    ):
        return True
    return eventstream.is_stream(body) and any(
        prefix in message.data for message in eventstream.messages(body)
    )


def is_binary(value: object) -> bool:
    """Return whether a value is the stored form of a function's bytes that are not valid UTF-8.

    Such bytes are stored in base64, where no search or match would see a secret.
    """
    return (
        isinstance(value, dict)
        and value.get("$type") in ("bytes", "bytearray")
        and isinstance(value.get("base64"), str)
    )


def redact_binary(binary: dict[str, Json], find: Finder) -> Json:
    """Redact the secrets in stored bytes.

    Bytes that hold a secret are stored as text instead, so that the placeholder is matched and restored like
    any other.
    """
    try:
        text = base64.b64decode(binary["base64"], validate=True).decode(errors="surrogateescape")
    except ValueError:
        return binary
    text = rewrite_text(text, find)
    return {"$type": binary["$type"], "value": text} if PLACEHOLDER.search(text) else binary


def _redact_packed(binary: dict[str, Json], redactor: Redactor) -> Json:
    try:
        content = base64.b64decode(binary["base64"], validate=True)
    except ValueError:
        return binary
    redacted = redactor.binary(content) if is_packed(content) else content
    return binary if redacted == content else {**binary, "base64": base64.b64encode(redacted).decode()}


def _redact_all_binary(value: Json, redactor: Redactor) -> Json:
    """Redact all the stored bytes in a JSON value. Unchanged parts keep their identity."""
    if is_binary(value):
        packed = _redact_packed(value, redactor)
        return redact_binary(value, redactor.find) if packed is value else packed
    if isinstance(value, dict):
        fields = {name: _redact_all_binary(item, redactor) for name, item in value.items()}
        return value if all(map(is_, fields.values(), value.values())) else fields
    if isinstance(value, list):
        items = [_redact_all_binary(item, redactor) for item in value]
        return value if all(map(is_, items, value)) else items
    return value
