"""Changes the prompt, the model or the parameters in the live model requests of a fork or a trial."""

from collections.abc import Mapping
from dataclasses import field, replace
from urllib.parse import quote

from harness.core.exchange import HttpRequest, Json, Kind, Request, WireRequest, header
from harness.core.lazy import dataclass
from harness.core.text import brief, clip
from harness.dialects.parsing import model_asked_for
from harness.dialects.values import parse
from harness.dialects.wire import with_json_body
from harness.engine.encodings import Undecodable, decode
from harness.engine.model_calls import dialect_of

_NON_TEXT_FIELDS = {"model", "role", "type", "id", "name", "required", "enum", "data", "url"}
_NON_PROMPT_ROLES = {"assistant", "model", "tool", "function", "reasoning", "tool_result"}
_TOOL_RESULT_FIELDS = {"functionResponse", "function_response", "toolResult"}
_MODEL_MARKER = "\0"


@dataclass(frozen=True)
class Edits:
    """The changes that the user asked for. An instance with no changes is false."""

    prompt: Mapping[str, str] = field(default_factory=dict)
    """Maps each text in the prompt to its replacement."""
    model: str | None = None
    params: Mapping[str, Json] = field(default_factory=dict)
    """Maps a dotted path in the request body to its new value. None removes the parameter."""

    def __bool__(self) -> bool:
        return bool(self.prompt or self.model or self.params)

    def describe(self) -> list[str]:
        """Return a short description of each change."""
        lines = [f"prompt {brief(old, 200)} to {brief(new, 200)}" for old, new in self.prompt.items()]
        if self.model:
            lines.append(f"model {clip(self.model)}")
        lines += [f"{clip(name)}={brief(value, 200)}" for name, value in self.params.items()]
        return lines


class Editor:
    """Applies `Edits` to the model requests of one run, and tracks which edits were used.

    Prompt edits apply to every request. A new model and new parameters apply only to the requests that ask
    for the same model as the first request did.
    """

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._has_seen_request = False
        self._first_model: str | None = None
        self._used_texts: set[str] = set()

    def unused(self) -> str | None:
        """Return the reason why an edit has not been applied to any request, or None if all have been."""
        for old in self._edits.prompt:
            if old not in self._used_texts:
                return f"no prompt contains {brief(old)}"
        if self._edits and not self._has_seen_request:
            return "there is no model call to change"
        return None

    def apply_to_wire(self, wire: WireRequest, kind: Kind, request: Request) -> WireRequest | None:
        """Return the edited request, ready to send, or None if the edits do not change it."""
        if not self._edits:
            return None
        encoding = header(wire.headers, "content-encoding")
        try:
            body = parse(decode(wire.content, encoding) if encoding else wire.content)
        except Undecodable:
            return None
        url, edited = self.apply(kind, request, wire.url, body)
        if (url, edited) == (wire.url, body):
            return None
        return with_json_body(replace(wire, url=url), edited)

    def apply(self, kind: Kind, request: Request, url: str, body: Json) -> tuple[str, Json]:
        """Return the URL and the body with the edits applied. Only model calls are changed."""
        dialect, edits = dialect_of(kind, request), self._edits
        if not (dialect and dialect.writable and isinstance(request, HttpRequest) and isinstance(body, dict)):
            return url, body
        body = self._replace_prompt_text(body)
        model = model_asked_for(request)
        if not self._has_seen_request:
            self._has_seen_request, self._first_model = True, model
        if model != self._first_model:
            return url, body
        if edits.model:
            url, body = _with_model(url, body, model, edits.model)
        for name, value in edits.params.items():
            body = _with_param(body, name.split("."), value)
        return url, body

    def _replace_prompt_text(self, value: Json) -> Json:
        """Apply the prompt edits everywhere except in the model's own turns and in tool results."""
        if isinstance(value, str):
            for old, new in self._edits.prompt.items():
                if old in value:
                    self._used_texts.add(old)
                    value = value.replace(old, new)
            return value
        if isinstance(value, list):
            return [self._replace_prompt_text(item) for item in value]
        if not isinstance(value, dict) or _is_model_or_tool_output(value):
            return value
        edited = dict(value)
        for name, item in value.items():
            if name not in _NON_TEXT_FIELDS or isinstance(item, dict):
                edited[name] = self._replace_prompt_text(item)
        return edited


def _is_model_or_tool_output(part: dict[str, Json]) -> bool:
    part_type = str(part.get("type"))
    return (
        str(part.get("role")) in _NON_PROMPT_ROLES
        or (part_type in _NON_PROMPT_ROLES and part_type != "function")
        or part_type.endswith(("_call", "_call_output"))
        or bool(_TOOL_RESULT_FIELDS & part.keys())
    )


def _with_model(url: str, body: Json, old: str | None, new: str) -> tuple[str, Json]:
    """Replace the model wherever the provider expects it: in the URL, in the body or in both."""
    if old:
        for spelling in (quote(old, safe=""), old):
            for segment in ("models", "model", "deployments"):
                url = url.replace(f"/{segment}/{spelling}", f"/{segment}/{_MODEL_MARKER}", 1)
    if "model" in body or _MODEL_MARKER not in url:
        body = {**body, "model": new}
    return url.replace(_MODEL_MARKER, quote(new, safe="")), body


def _with_param(body: Json, path: list[str], value: Json) -> Json:
    """Return a copy of `body` with the value at `path` set, or removed if `value` is None."""
    body = dict(body) if isinstance(body, dict) else {}
    name, *rest = path
    if rest:
        body[name] = _with_param(body.get(name), rest, value)
    elif value is None:
        body.pop(name, None)
    else:
        body[name] = value
    return body
