"""What a fork changes in the model requests that it really sends."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import quote

from harness.core.exchange import HttpRequest, Json, Kind, Request, WireRequest, header
from harness.core.text import brief, clip
from harness.dialects.reports import model_asked_for
from harness.dialects.values import parse
from harness.engine.encodings import Undecodable, decode
from harness.engine.model_calls import dialect_of

_NOT_PROSE = {"model", "role", "type", "id", "name", "required", "enum", "data", "url"}
_NOT_THE_PROMPT = {"assistant", "model", "tool", "function", "reasoning", "tool_result"}
_RESULTS = {"functionResponse", "function_response", "toolResult"}


@dataclass(frozen=True)
class Edits:
    prompt: Mapping[str, str] = field(default_factory=dict)
    """Each text, and what takes its place."""
    model: str | None = None
    params: Mapping[str, Json] = field(default_factory=dict)
    """By dotted path in the body. None takes one out."""

    def __bool__(self) -> bool:
        return bool(self.prompt or self.model or self.params)

    def described(self) -> list[str]:
        return [
            *(f"prompt {brief(old, 200)} to {brief(new, 200)}" for old, new in self.prompt.items()),
            *([f"model {clip(self.model)}"] if self.model else []),
            *(f"{clip(name)}={brief(value, 200)}" for name, value in self.params.items()),
        ]


class Editor:
    """A model and parameters are for the calls that ask for the same model as the first one does."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._asked_for: list[str | None] = []
        self._used: set[str] = set()

    def unused(self) -> str | None:
        """An edit that no request has had."""
        if old := next((old for old in self._edits.prompt if old not in self._used), None):
            return f"no prompt holds {brief(old)}"
        return "there is no model call to change" if self._edits and not self._asked_for else None

    def wire(self, wire: WireRequest, kind: Kind, request: Request) -> WireRequest | None:
        if not self._edits:
            return None
        encoding = header(wire.headers, "content-encoding")
        try:
            body = parse(decode(wire.content, encoding) if encoding else wire.content)
        except Undecodable:
            return None
        url, edited = self.applied(kind, request, wire.url, body)
        if (url, edited) == (wire.url, body):
            return None
        content = json.dumps(edited, separators=(",", ":")).encode()
        framing = ("content-length", "content-encoding", "transfer-encoding")
        headers = [pair for pair in wire.headers if pair[0] not in framing]
        headers.append(("content-length", str(len(content))))
        return replace(wire, url=url, headers=tuple(headers), content=content)

    def applied(self, kind: Kind, request: Request, url: str, body: Json) -> tuple[str, Json]:
        dialect, edits = dialect_of(kind, request), self._edits
        if not (dialect and dialect.writable and isinstance(request, HttpRequest) and isinstance(body, dict)):
            return url, body
        body, asked_for = self._reworded(body), model_asked_for(request)
        self._asked_for = self._asked_for or [asked_for]
        if asked_for != self._asked_for[0]:
            return url, body
        if edits.model:
            for spell in (lambda name: quote(name, safe=""), str) if asked_for else ():
                for place in ("models", "model", "deployments"):
                    url = url.replace(f"/{place}/{spell(asked_for or '')}", f"/{place}/\0", 1)
            if "model" in body or "\0" not in url:
                body = {**body, "model": edits.model}
            url = url.replace("\0", quote(edits.model, safe=""))
        for name, value in edits.params.items():
            body = _with(body, name.split("."), value)
        return url, body

    def _reworded(self, value: Json) -> Json:
        """What the model said and what tools returned stay as they are."""
        if isinstance(value, str):
            for old, new in self._edits.prompt.items():
                if old in value:
                    self._used.add(old)
                    value = value.replace(old, new)
            return value
        if isinstance(value, list):
            return [self._reworded(item) for item in value]
        if not isinstance(value, dict) or _is_from_the_run(value):
            return value
        return {
            name: item if name in _NOT_PROSE and not isinstance(item, dict) else self._reworded(item)
            for name, item in value.items()
        }


def _is_from_the_run(part: dict[str, Json]) -> bool:
    kind = str(part.get("type"))
    is_turn = str(part.get("role")) in _NOT_THE_PROMPT or (kind in _NOT_THE_PROMPT and kind != "function")
    return is_turn or kind.endswith(("_call", "_call_output")) or bool(_RESULTS & part.keys())


def _with(body: Json, path: list[str], value: Json) -> Json:
    body = dict(body) if isinstance(body, dict) else {}
    if path[1:]:
        body[path[0]] = _with(body.get(path[0]), path[1:], value)
    elif value is None:
        body.pop(path[0], None)
    else:
        body[path[0]] = value
    return body
