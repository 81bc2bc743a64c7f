"""Removes a model's hidden reasoning from requests and replies, to keep it out of a cassette.

In a reply, the reasoning text is blanked but the structure stays, so that clients can still parse it. In a
request, the reasoning fields and blocks are removed entirely, because an agent may either echo a blank block
or skip it, and both requests must match. Only the places where providers put reasoning are changed, never
another field that happens to have the same name.
"""

from harness.core.exchange import HttpReply, Json
from harness.core.lazy import lazy_regex
from harness.dialects import sse
from harness.dialects.editing import Splice, edit, splice, unfinished_start
from harness.dialects.values import mapping, mappings, string

_HISTORY_FIELDS = ("messages", "input", "contents")
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "reasoning_details",
    "thinking",
    "thinking_blocks",
)
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "thinking_delta", "signature_delta")
_TEXT_FIELDS = ("thinking", "text", "summary", "content", "reasoningContent", "reasoningText")
_OPAQUE_FIELDS = ("signature", "data", "encrypted_content", "redactedContent")
# This is valid base64. It cannot be empty: clients assume that an unsigned block is another provider's.
_OPAQUE_PLACEHOLDER = "redacted"
_STARTS_JSON = lazy_regex(rb"\s*[{\[]")
_REASONING_KEY = lazy_regex(
    rb'"(response\.)?(reasoning(?!_tokens)|(redacted_)?thinking(?!_tokens)|signature)'
)


def without_reasoning_in_request(body: Json) -> Json:
    """Return a request body, or one item of its history, without reasoning.

    Unchanged parts are shared with the original, not copied.
    """
    if not isinstance(body, dict):
        return body
    if "role" in body or "type" in body:
        return _item_without_reasoning(body)
    histories = {
        name: [_item_without_reasoning(item) for item in body[name]]
        for name in _HISTORY_FIELDS
        if isinstance(body.get(name), list)
    }
    return body | histories if histories else body


def without_reasoning_in_reply(reply: HttpReply) -> HttpReply:
    """Return the reply with its reasoning blanked."""
    reply = edit(reply, _blank_document)
    # An incomplete last document cannot be parsed, so it is cut off where its reasoning begins.
    body = reply.body
    rest = unfinished_start(body)
    key = _REASONING_KEY.search(body, rest)
    if key and (_STARTS_JSON.match(body, rest) or sse.may_be_stream(body[rest:].decode(errors="replace"))):
        return splice(reply, [Splice(key.start(), len(body), b'"')])
    return reply


def _is_reasoning(block: Json) -> bool:
    block = mapping(block)
    if block.get("thought") is True:
        return "text" in block
    return block.get("type") in _REASONING_BLOCKS or "reasoningContent" in block


def _item_without_reasoning(item: Json) -> Json:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "reasoning":
        return {"type": "reasoning", "id": item.get("id"), "summary": []}
    if item.get("role") not in ("assistant", "model"):
        return item
    kept = _without_fields(item)
    for name in ("content", "parts"):
        if isinstance(kept.get(name), list):
            kept[name] = [block for block in kept[name] if not _is_reasoning(block)]
    if isinstance(kept.get("provider_specific_fields"), dict):  # LiteLLM keeps a second copy here.
        kept["provider_specific_fields"] = _without_fields(kept["provider_specific_fields"])
    return item if kept == item else kept


def _without_fields(message: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in message.items() if name not in _REASONING_FIELDS}


def _blank_document(document: Json) -> None:
    for part in mappings(document):  # Gemini can stream one JSON array.
        _blank_document(part)
    if not isinstance(document, dict):
        return
    if string(document.get("type")).startswith("response.reasoning"):
        document.update(
            {name: _blank(document[name]) for name in ("delta", "text", "part") if name in document}
        )
        return
    for choice in mappings(document.get("choices")):
        _blank_message(mapping(choice.get("message")))
        _blank_message(mapping(choice.get("delta")))
    for candidate in mappings(document.get("candidates")):
        _blank_blocks(mapping(candidate.get("content")).get("parts"))
    _blank_message(mapping(document.get("message")))
    _blank_blocks([mapping(document.get("contentBlockDelta")).get("delta")])  # Nova
    _blank_message(mapping(mapping(document.get("output")).get("message")))
    _blank_blocks([document.get(name) for name in ("content_block", "delta", "item")])
    _blank_blocks(document.get("content"))
    _blank_blocks(document.get("output"))
    _blank_blocks(mapping(document.get("response")).get("output"))
    if isinstance(document.get("thinking"), str):  # Ollama's /api/generate
        document["thinking"] = ""


def _blank_message(message: dict[str, Json]) -> None:
    for fields in (message, mapping(message.get("provider_specific_fields"))):
        fields.update({name: _blank(fields[name]) for name in _REASONING_FIELDS if name in fields})
    _blank_blocks(message.get("content"))


def _blank_blocks(blocks: Json) -> None:
    for block in filter(_is_reasoning, mappings(blocks)):
        block.update(_blank(block))


def _blank(value: Json) -> Json:
    """Return a reasoning value with its text removed, and its structure and ids kept."""
    if isinstance(value, str):
        return ""
    if isinstance(value, list):
        return [_blank(item) for item in value]
    if not isinstance(value, dict):
        return value
    blanked = {name: _blank(value[name]) for name in _TEXT_FIELDS if name in value}
    return value | blanked | {name: _OPAQUE_PLACEHOLDER for name in _OPAQUE_FIELDS if value.get(name)}
