"""Keeps a model's hidden reasoning out of a cassette.

A reply keeps its shape, with the words blanked, so that clients still parse it. A request loses
the fields and blocks altogether, since an agent may echo a blank one or skip it, and both must match.
Only the places where providers put reasoning are touched, never a field that just has such a name.
"""

import re

from harness.core.exchange import HttpReply, Json
from harness.dialects import sse
from harness.dialects.editing import Splice, edit, splice, unfinished_from
from harness.dialects.values import mapping, mappings, string

_HISTORIES = ("messages", "input", "contents")
_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_text",
    "reasoning_details",
    "thinking",
    "thinking_blocks",
)
_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "thinking_delta", "signature_delta")
_WORDS = ("thinking", "text", "summary", "content", "reasoningContent", "reasoningText")
_SEALED = ("signature", "data", "encrypted_content", "redactedContent")
# Not empty, because clients take a block with no signature for another provider's. It is valid base64.
_SEAL = "redacted"
_STARTS_JSON = re.compile(rb"\s*[{\[]")
_SIGN_OF_REASONING = re.compile(
    rb'"(response\.)?(reasoning(?!_tokens)|(redacted_)?thinking(?!_tokens)|signature)'
)


def without_reasoning_in_request(body: Json) -> Json:
    """Takes a whole body, or one item of its history. Parts that it leaves alone are shared, not copied."""
    if not isinstance(body, dict):
        return body
    if "role" in body or "type" in body:
        return _item_without_reasoning(body)
    histories = {
        name: [_item_without_reasoning(item) for item in body[name]]
        for name in _HISTORIES
        if isinstance(body.get(name), list)
    }
    return body | histories if histories else body


def without_reasoning_in_reply(reply: HttpReply) -> HttpReply:
    reply = edit(reply, _blank_document)
    # A reply that broke off cannot be parsed to its end, so it is cut a little sooner instead.
    body = reply.body
    rest = unfinished_from(body)
    sign = _SIGN_OF_REASONING.search(body, rest)
    if sign and (_STARTS_JSON.match(body, rest) or sse.may_be_stream(body[rest:].decode(errors="replace"))):
        return splice(reply, [Splice(sign.start(), len(body), b'"')])
    return reply


def _is_reasoning(block: Json) -> bool:
    block = mapping(block)
    if block.get("thought") is True:
        return "text" in block
    return block.get("type") in _BLOCKS or "reasoningContent" in block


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
    if isinstance(kept.get("provider_specific_fields"), dict):  # LiteLLM's second copy
        kept["provider_specific_fields"] = _without_fields(kept["provider_specific_fields"])
    return item if kept == item else kept


def _without_fields(message: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in message.items() if name not in _FIELDS}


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
    for holder in (message, mapping(message.get("provider_specific_fields"))):
        holder.update({name: _blank(holder[name]) for name in _FIELDS if name in holder})
    _blank_blocks(message.get("content"))


def _blank_blocks(blocks: Json) -> None:
    for block in filter(_is_reasoning, mappings(blocks)):
        block.update(_blank(block))


def _blank(value: Json) -> Json:
    """A value that is known to be reasoning, with its shape and ids but not its words."""
    if isinstance(value, str):
        return ""
    if isinstance(value, list):
        return [_blank(item) for item in value]
    if not isinstance(value, dict):
        return value
    words = {name: _blank(value[name]) for name in _WORDS if name in value}
    return value | words | {name: _SEAL for name in _SEALED if value.get(name)}
