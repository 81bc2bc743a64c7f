"""Takes secrets and the scratch folder out of what is stored, and puts today's back for the agent."""

import re
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import quote

from harness.core.exchange import HttpReply, Json, Raised, Reply
from harness.core.fast_json import dumps
from harness.dialects import eventstream
from harness.engine.rewrite import Finder, Span, rewrite_json, rewrite_reply, rewrite_text
from harness.engine.secrets import binary
from harness.engine.secrets.redaction import PLACEHOLDER, Redactor

_MARK = "__S"  # How every placeholder begins, ours and the redactor's.
_MAY_BE_REAL = 12
_SCRATCH = re.compile("__SCRATCH(?:_QUOTED)?__")


def rewrite_any_reply(reply: Reply, find: Finder) -> Reply:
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
    def __init__(self, redactor: Redactor, scratch: str) -> None:
        self.redactor = redactor
        self._paths = {"__SCRATCH__": scratch, "__SCRATCH_QUOTED__": quote(scratch, safe="")}
        self._folder = re.split(r"[/\\]", scratch)[-1]
        self._scratch_seen = False
        self._dummies: dict[str, str] = {}

    def use_dummies(self, values: dict[str, str]) -> None:
        """Today's values for recorded secrets, by placeholder, which no rule saw as secrets."""
        self._dummies.update(values)
        for value in values.values():
            if len(value) >= _MAY_BE_REAL:
                self.redactor.learn(value)

    def text(self, text: str) -> str:
        return self.redactor.text(rewrite_text(text, self._find_scratch))

    def json(self, value: Json) -> Json:
        written = dumps(value).decode()  # Far quicker to search than the value.
        if not self.is_plainly_clean(written):
            value = self.redactor.json(rewrite_json(value, self._find_scratch))
        return binary.all_redacted(value, self.redactor.known) if '"$type":"byte' in written else value

    def is_plainly_clean(self, written: str) -> bool:
        """Whether a JSON text surely holds nothing to take out."""
        return self._folder not in written and self.redactor.is_plainly_clean(written)

    def raised(self, error: Raised) -> Raised:
        state = self.json(error.state)
        return Raised(error.type, self.text(error.message), state)

    def reply(self, reply: Reply) -> Reply:
        if isinstance(reply, HttpReply):
            # Only a folder that was sent out can come back in pieces.
            if self._scratch_seen or self._folder.encode() in reply.body:
                reply = rewrite_reply(reply, self._find_scratch)
            return self.redactor.reply(reply)
        value, items = self.json([reply.value, None if reply.items is None else list(reply.items)])
        error = reply.error and self.raised(reply.error)
        return replace(reply, value=value, error=error, items=None if items is None else tuple(items))

    def restored(self, reply: Reply) -> Reply:
        if isinstance(reply, HttpReply) and not _has_placeholder(reply):
            return reply
        return rewrite_any_reply(reply, self._find_placeholders)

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
        if _MARK not in text:
            return []
        spans = {start: (start, end, value) for start, end, value in self.redactor.restore(text)}
        spans.update((span[0], span) for span in self._own_placeholders(text))
        return sorted(spans.values())

    def _own_placeholders(self, text: str) -> Iterator[Span]:
        for pattern, values in ((_SCRATCH, self._paths), (PLACEHOLDER, self._dummies)):
            for found in pattern.finditer(text):
                if found[0] in values:
                    yield (*found.span(), values[found[0]])


def _has_placeholder(reply: HttpReply) -> bool:
    body, mark = reply.body, _MARK.encode()
    if body.find(mark) >= 0 or _MARK in repr(reply.headers):
        return True
    return eventstream.is_one(body) and any(mark in message.data for message in eventstream.messages(body))
